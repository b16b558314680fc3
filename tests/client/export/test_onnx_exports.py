"""An export handles the random key and the lengths that depend on data, as a Program does."""

import numpy as np
import onnx
import pytest
from command_line import RefusedError
from compiling import compile_document, document
from exporting import Linked, cc, export, joined, run_example

from tests.client.export.test_export import refused, rng
from tests.client.onnx.test_onnx_found_sizes import RAMP
from zyxc._api.compile import read_source


def program_of(text, folder):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]>\n{text}')
    onnx.save(model, folder / "model.onnx")
    graph = read_source(folder / "model.onnx")
    return compile_document(graph.to_dict()).bind(graph.constants)


def test_outputs_are_cut_to_their_lengths_along_any_axes(tmp_path):
    text = """g (float[rows, 3, 2] x, bool[rows] a, bool[3] b) => (int64[1, ?] places, float[?, ?, 2] both) {
        places = NonZero (a)
        some = Compress <axis = 0> (x, a)
        both = Compress <axis = 1> (some, b) }"""
    linked = Linked(program_of(text, tmp_path), tmp_path)
    for a, b in [("1", "111"), ("000", "101"), ("11", "000"), ("0110101", "101")]:
        a, b = (np.array([digit == "1" for digit in digits]) for digits in (a, b))
        x = rng.random((len(a), 3, 2), np.float32)
        linked.assert_same_bits({"x": x, "a": a, "b": b}, rows=len(a))
    cc(tmp_path, "-std=c99", "example.c", "model.o")
    assert run_example(tmp_path, [7], [x, a, b]).stdout == joined([np.flatnonzero(a), x[a][:, b]])
    header = (tmp_path / "model.h").read_text()
    assert "zyxc.length" not in header and r'"[\077, \077, 2]"' in header
    with refused("BAD_ARGUMENT"):
        linked.check(linked.library.model_run(linked.handle, np.array([7]).ctypes, np.zeros(10).ctypes, None))


def test_a_length_beyond_the_room_has_a_status(tmp_path):
    linked = Linked(program_of(RAMP, tmp_path), tmp_path)
    assert linked({"x": np.float32([1, 2])}, length=2)["y"].tolist() == [[[0, 1, 2]]]
    with refused("NO_ROOM"):
        linked({"x": np.float32([9999])}, length=1)


def test_each_run_takes_its_key_from_the_system(tmp_path, monkeypatch):
    program = program_of("g (float[40] x) => (float[40] y) { y = RandomUniformLike (x) }", tmp_path)
    linked, inputs = Linked(program, tmp_path), {"x": np.zeros(40, np.float32)}
    assert not np.any(linked(inputs)["y"] == linked(inputs)["y"])

    (other := tmp_path / "other").mkdir()
    (other / "key.c").write_text(
        "int __wrap_getentropy(char *key) { static int runs; for (int n = 0; n < 8; n++) key[n] = n; return runs++; }"
    )
    linked = Linked(program, other, flags=["key.c", "-Wl,--wrap=getentropy"])
    monkeypatch.setattr(
        "zyxc._api.program.new_random_key", lambda calls: np.frombuffer(bytes(range(8)) + bytes(8), np.uint64)
    )
    linked.assert_same_bits(inputs)
    with refused("NO_ENTROPY"):
        linked(inputs)


def test_a_seeded_node_gives_the_sequence_that_its_program_does(tmp_path):
    program = program_of(
        "g (float[40] x) => (float[40] y) { y = RandomUniformLike <seed = 3.0> (x) }", tmp_path
    )
    linked = Linked(program, tmp_path)
    for _ in range(3):
        linked.assert_same_bits({"x": np.zeros(40, np.float32)})


@pytest.mark.parametrize(("x", "y"), [("zyxc.random_key", "y"), ("x", "zyxc.length.0.x")])
def test_a_reserved_name_with_another_type_is_refused(tmp_path, x, y):
    with pytest.raises(RefusedError, match="must be"):
        export(compile_document(document({x: np.ones(3)}, [(y, "negative", [x])])), tmp_path)
