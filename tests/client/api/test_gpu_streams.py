"""Managed memory, and calls while the caller's library captures a CUDA graph, on the emulated GPU."""

import sys
from types import SimpleNamespace

import gpu_library as library
import numpy as np
import pytest
import torch
from compiling import document
from emulated_gpu import EmulatedGpu
from emulated_machine import machine_with

import zyxc

X = np.arange(12, dtype=np.float32).reshape(3, 4)
SQUARE = document({"x": X}, [("y", "multiply", ["x", "x"])])


class Managed(library.Array):
    def __dlpack_device__(self):
        return 13, 0


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(library, "events", [])
    with machine_with(gpu := EmulatedGpu()):
        yield gpu


def test_managed_memory_lies_on_the_gpu():
    x = library.asarray(X, Managed)
    np.testing.assert_array_equal(zyxc.compile(SQUARE, target="cuda", budget=0)({"x": x})["y"].get(), X * X)
    np.testing.assert_array_equal(zyxc.jit(lambda x: x * x, budget=0, fallback=False)(x).get(), X * X)
    tensor = zyxc.from_dlpack(x)
    assert tensor.device == "cuda" and tensor.tolist() == X.tolist()


def test_numpys_view_of_managed_memory_stays_on_the_cpu():
    capsule = Managed(X, X.dtype).__dlpack__(max_version=(1, 0))
    x = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    assert x.__dlpack_device__() == (13, 0) and zyxc.asarray(x).device == "cpu"


@pytest.fixture(params=["torch", "cupy"])
def begin_capture(request, monkeypatch):
    stream = SimpleNamespace(ptr=7, is_capturing=lambda: True)
    cupy = SimpleNamespace(cuda=SimpleNamespace(get_current_stream=lambda: stream))
    if request.param == "cupy":
        return lambda: monkeypatch.setitem(sys.modules, "cupy", cupy)
    return lambda: monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


def test_a_call_during_a_capture_is_refused_before_it_touches_a_stream(gpu, begin_capture):
    x, program = library.asarray(X), zyxc.compile(SQUARE, target="cuda", budget=0)
    jitted = zyxc.jit(lambda x: x * x, budget=0)
    jitted(x)
    begin_capture()
    gpu.counts.clear()
    library.events.clear()
    for call in (lambda: program({"x": x}), lambda: jitted(x), lambda: zyxc.from_dlpack(x)):
        with pytest.raises(zyxc.Error, match="while a CUDA graph is captured"):
            call()
    assert not library.events and not gpu.counts["launch"] and not gpu.counts["wait"]


def test_during_a_capture_torch_compile_runs_pytorchs_own_kernels(begin_capture, monkeypatch):
    monkeypatch.setattr("zyxc.torch._backend.is_on_gpu", torch.is_tensor)  # This PyTorch may have no GPU.
    torch.compiler.reset()
    compiled, x = torch.compile(lambda x: x * x, backend="zyxc", options={"budget": 0}), torch.from_numpy(X)
    compiled(x)
    begin_capture()
    monkeypatch.setattr(zyxc.Program, "__call__", None)
    with pytest.warns(UserWarning, match="in PyTorch, because a CUDA graph is being captured"):
        np.testing.assert_array_equal(compiled(x), X * X)
