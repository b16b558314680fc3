"""How zyxc finds a GPU, on a fake of NVIDIA's driver, and what becomes of one that it cannot use."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from emulated_gpu import EmulatedGpu
from service_harness import small_graph

import zyxc
from zyxc._api.targets import resolve_targets
from zyxc.compiler.backends.cuda import nvrtc
from zyxc.runtime.cuda.device import emulating
from zyxc.runtime.host import targets

X = np.arange(15, dtype=np.float32).reshape(3, 5)


class Driver:
    """Stands in for NVIDIA's libcuda."""

    def __init__(self):
        self.capability, self.version, self.is_started = (9, 0), 13000, False

    def cuInit(self, flags):
        self.is_started = True

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = self.capability[attribute - 75]

    def cuDriverGetVersion(self, value):
        value._obj.value = self.version

    cuDeviceGet = cuDeviceGetName = cuDeviceTotalMem_v2 = staticmethod(lambda *args: 0)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    driver, load = Driver(), ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *a, **k: driver if name == "libcuda.so.1" else load(name, *a, **k)
    )
    monkeypatch.setattr(targets, "_has_cupy", lambda: True)
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    targets.driver_gpu.cache_clear()
    yield driver
    targets.driver_gpu.cache_clear()


def test_work_on_the_cpus_arrays_never_starts_cuda(driver, tmp_path):
    np.testing.assert_array_equal(zyxc.jit(lambda x: x * 3, budget=0, fallback=False)(X), X * 3)
    np.testing.assert_array_equal((zyxc.asarray(X) + 4).numpy(), X + 4)
    with zyxc.Tape(budget=0):
        y = zyxc.asarray(X) - 5
    np.testing.assert_array_equal(y.numpy(), X - 5)
    compiled = torch.compile(lambda x: x * 6, backend="zyxc", options={"budget": 0})
    np.testing.assert_array_equal(compiled(torch.from_numpy(X)), X * 6)
    zyxc.compile(small_graph(), target="cpu:aarch64", budget=0).save(tmp_path / "plan.zyxc")
    np.testing.assert_array_equal(zyxc.load(tmp_path / "plan.zyxc")({"a": X, "b": -X})["y"], X * 4)
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    np.testing.assert_array_equal(zyxc.onnx.Backend.run_node(node, [X], budget=0)[0], -X)
    assert not driver.is_started


@pytest.mark.parametrize("fault", ["an old driver", "sm_70", "no NVRTC", "a broken CuPy"])
def test_a_gpu_that_zyxc_cannot_use_is_left_out(driver, fault, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None if fault == "a broken CuPy" else SimpleNamespace())
    driver.version = 12040 if fault == "an old driver" else 13000
    driver.capability = (7, 0) if fault == "sm_70" else (9, 0)
    if fault == "no NVRTC":
        monkeypatch.setattr(nvrtc, "_library", lambda: None)
    program = zyxc.compile(small_graph(), budget=0)
    np.testing.assert_array_equal(program({"a": X, "b": -X})["y"], X * 4)
    assert driver.is_started and "cuda" not in program.report["target"]


def test_a_gpu_that_zyxc_can_use_is_not_left_out(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace())
    assert [target.architecture for target in resolve_targets(None)[1:]] == ["sm_90"]


def test_an_unchecked_cuda_plan_is_checked_once_there_is_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    monkeypatch.setattr(targets, "driver_gpu", lambda: None)
    gpu = EmulatedGpu()
    target = f"cuda:{gpu.architecture}"
    reports = [zyxc.compile(small_graph(), target=target, budget=0).report for _ in range(2)]
    with emulating(gpu):
        reports += [zyxc.compile(small_graph(), target=target, budget=0).report for _ in range(2)]
    assert [(report["cache"], report["kernels"][0]["check"]) for report in reports] == [
        ("miss", "unchecked"),
        ("hit", "unchecked"),
        ("miss", "passed"),
        ("hit", "passed"),
    ]
    assert reports[2]["miss_reason"] == "check"
