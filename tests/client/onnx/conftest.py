"""Builds small ONNX models from text."""

import onnx
import pytest


@pytest.fixture(scope="session")
def parse():
    def parse(text, opset=18, **initialisers):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>\n{text}')
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(x, name) for name, x in initialisers.items()
        )
        return model

    return parse


@pytest.fixture
def save(tmp_path):
    def save(model, **options):
        path = tmp_path / "folder" / "model.onnx"
        path.parent.mkdir(exist_ok=True)
        onnx.save(model, path, **options)
        return path

    return save
