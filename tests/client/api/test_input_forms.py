"""Arrays in Fortran order, big-endian or of another dtype, through each way in."""

import json
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from command_line import RefusedError, command
from safetensors.numpy import save_file
from service_harness import small_graph

import zyxc

A = np.arange(15, dtype=np.float32).reshape(3, 5)
B = A[::-1] ** 2
EXPECTED = (A - B) * 2
FORMS = {
    "Fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "wider": lambda x: x.astype(np.float64),
    "all at once": lambda x: np.asfortranarray(x.astype(">i2")),
}
MODEL = """
<ir_version: 10, opset_import: ["": 18]>
g (float{0} a, float{0} b) => (float{0} y) <float two = {{2}}> {{ d = Sub (a, b)  y = Mul (d, two) }}
"""


@pytest.fixture(params=["graph.json", "fixed.onnx", "named.onnx", "rankless.onnx"])
def source(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shape = {"fixed.onnx": "[3, 5]", "named.onnx": "[n, 5]", "rankless.onnx": "[]"}.get(request.param)
    if shape:
        onnx.save(onnx.parser.parse_model(MODEL.format(shape)), request.param)
    else:
        (tmp_path / request.param).write_text(json.dumps(small_graph()))
    return request.param


def run(source, *files):
    flags = [word for file in files for word in ("--inputs", file)]
    command("run", source, *flags, "--budget", "0", "-o", "out.npz")
    return np.load("out.npz")["y"]


def test_a_program_and_the_command_line_take_every_form(source):
    program = zyxc.compile(source, budget=0)
    for form in FORMS.values():
        np.savez_compressed("a.npz", a=form(A))
        np.save("b.npy", form(B))
        for y in program({"a": form(A), "b": form(B)})["y"], run(source, "a.npz", "b=b.npy"):
            np.testing.assert_array_equal(y, EXPECTED, strict=True)


def test_a_dtype_is_converted_if_that_loses_nothing_and_else_named(source):
    save_file({"a": A.astype(np.float64), "b": B.astype(np.uint8)}, "whole.safetensors")
    np.testing.assert_array_equal(run(source, "whole.safetensors"), EXPECTED, strict=True)
    save_file({"a": A.astype(np.float64) / 10}, "tenths.safetensors")
    with pytest.raises(RefusedError, match=r"input 'a'.* float32.* float64 changes values"):
        run(source, "whole.safetensors", "tenths.safetensors")


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_jit_and_tensors_take_every_form(form):
    jitted, a, b = zyxc.jit(lambda a, b: (a - b) * 2, budget=0), form(A), form(B)
    with nullcontext() if a.dtype.isnative else pytest.warns(Warning, match="array of >"):
        np.testing.assert_array_equal(jitted(a, b), (a - b) * 2, strict=True)
    assert len(jitted.programs) == a.dtype.isnative
    np.testing.assert_array_equal(((zyxc.asarray(a) - b) * 2).numpy(), (a - b) * 2, strict=True)
