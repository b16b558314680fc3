"""Published weights through `zyxc.compile`, against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import zyxc
import zyxc.onnx


def relative_error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def errors_on(path, calls):
    program, session = zyxc.compile(path, budget=0), onnxruntime.InferenceSession(path)
    pairs = [pair for x in calls for pair in zip(program(x).values(), session.run(None, x), strict=True)]
    return [relative_error(*pair) for pair in pairs]


@pytest.mark.models
@pytest.mark.parametrize("in_4_bits", [False, True])
def test_minilm_matches_onnx_runtime(tmp_path, in_4_bits):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if in_4_bits:
        # The quantiser would raise the opset's number, and leave the nodes in their older forms.
        model = onnx.version_converter.convert_version(onnx.load(path), 21)
        quantizer = MatMulNBitsQuantizer(model, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
        quantizer.process()
        onnx.save(quantizer.model.model, path := tmp_path / "minilm.onnx")
    random = np.random.default_rng(0)
    calls = [
        {
            "input_ids": random.integers(0, 30522, (batch, length)),
            "attention_mask": (np.arange(length) < random.integers(1, length + 1, (batch, 1))).astype(
                np.int64
            ),
            "token_type_ids": random.integers(0, 2, (batch, length)),
        }
        for batch, length in [(1, 1), (3, 17), (1, 512)]
    ]
    errors = errors_on(path, calls)
    assert max(errors) < 1e-4


@pytest.mark.models
def test_an_exported_resnet_50_matches_onnx_runtime(tmp_path):
    import torch
    from transformers import ResNetForImageClassification

    module, path = (
        ResNetForImageClassification.from_pretrained("microsoft/resnet-50"),
        tmp_path / "resnet.onnx",
    )
    names = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporter that needs no other package is deprecated.
        torch.onnx.export(module.eval(), (torch.zeros(1, 3, 224, 224),), path, dynamo=False, **names)
    random = np.random.default_rng(0)
    calls = [{"pixels": random.standard_normal((batch, 3, 224, 224), np.float32)} for batch in (1, 2)]
    errors = errors_on(str(path), calls)
    assert max(errors) < 1e-4


@pytest.mark.models
def test_minilm_with_fused_ops_matches_onnx_runtime(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), num_heads=12, hidden_size=384
    )
    assert {"Attention", "BiasGelu", "SkipLayerNormalization"} <= {node.op_type for node in model.nodes()}
    model.save_model_to_file(path := str(tmp_path / "minilm.onnx"))
    random, calls = np.random.default_rng(0), []
    for shape in [(1, 1), (3, 17), (1, 512)]:
        mask = np.arange(shape[1]) < random.integers(1, shape[1] + 1, (shape[0], 1))
        ids, types = (random.integers(0, high, shape) for high in (30522, 2))
        calls.append({"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": types})
    assert max(errors_on(path, calls)) < 1e-4


@pytest.mark.models
@pytest.mark.filterwarnings("error:zyxc has made a third plan")
def test_a_piper_voice_matches_onnx_runtime_at_twenty_lengths_without_a_third_plan():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    random, without_noise = np.random.default_rng(0), np.array([0, 1, 0], np.float32)
    calls = [
        {"input": random.integers(1, 100, (1, n)), "input_lengths": np.array([n]), "scales": without_noise}
        for n in range(3, 123, 6)
    ]
    assert max(errors_on(path, calls)) < 1e-3


@pytest.mark.models
@pytest.mark.filterwarnings("error:zyxc has made a third plan")
def test_kokoro_matches_onnx_runtime_in_a_session_on_both_sides_of_its_phases(tmp_path):
    """Its vocoder takes the phases of bins that hold only rounding errors, which a made-up voice amplifies.

    The two must find the same magnitudes, phases that lean the same way, and the same samples from one spectrum.
    """
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    [joined] = (node for node in model.graph.node if node.name == "/decoder/decoder/generator/Concat_3")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, joined.input))
    onnx.save(model, path := tmp_path / "published.onnx")
    published = zyxc.onnx.InferenceSession(path, fallback=False, budget=0)

    # ONNX Runtime then gets zyxc's spectrum in the place of its own.
    for position, name in enumerate(["magnitudes", "phases"]):
        joined.input[position] = name
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, random = (
        onnxruntime.InferenceSession(model.SerializeToString(), options),
        np.random.default_rng(0),
    )
    voice = {"style": random.normal(0, 0.1, (1, 256)).astype(np.float32), "speed": np.full(1, 2, np.float32)}
    drifts = []
    for length in range(3, 23):
        inputs = {"input_ids": random.integers(43, 100, (1, length)), **voice}
        samples, magnitudes, phases = published.run(None, inputs)
        theirs = session.run(None, inputs | {"magnitudes": magnitudes, "phases": phases})
        assert relative_error(samples, theirs[0]) < 1e-3
        drifts.append((relative_error(magnitudes, theirs[1]), abs((phases - theirs[2]).mean(-1)).max()))
    # An oscillator sums the pitch over thousands of radians, and with it the pitch's rounding errors.
    assert (np.median(drifts, axis=0) < (1e-2, np.pi / 10)).all()
