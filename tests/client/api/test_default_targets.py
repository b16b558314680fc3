"""Which devices each front end uses unless it is told."""

import numpy as np
import pytest
from emulated_gpu import EmulatedGpu
from emulated_machine import machine_with
from service_harness import small_graph

import zyxc

X = np.arange(15, dtype=np.float32).reshape(3, 5)


@pytest.fixture
def gpu():
    with machine_with(EmulatedGpu()):
        yield


def devices(program):
    return [device for device in ("cpu", "cuda") if f"{device}:" in program.report["target"]]


@pytest.mark.parametrize(
    ("target", "setting", "of_jit", "of_compile"),
    [
        (None, "", ["cpu"], ["cpu", "cuda"]),
        ("auto", "", ["cpu", "cuda"], ["cpu", "cuda"]),
        (None, "auto", ["cpu", "cuda"], ["cpu", "cuda"]),
        (None, "cpu, cuda", ["cpu", "cuda"], ["cpu", "cuda"]),
        (None, "cpu", ["cpu"], ["cpu"]),
        ("cpu", "auto", ["cpu"], ["cpu"]),
    ],
)
def test_the_keyword_comes_before_the_setting_and_that_before_the_default(
    gpu, target, setting, of_jit, of_compile, monkeypatch
):
    monkeypatch.setenv("ZYXC_TARGET", setting)
    jitted = zyxc.jit(lambda x: x * 3, target=target, budget=0)
    np.testing.assert_array_equal(jitted(X), X * 3)
    assert devices(jitted.programs[0]) == of_jit
    assert devices(zyxc.compile(small_graph(), target=target, budget=0)) == of_compile


def test_arrays_on_the_gpu_stay_there_if_the_setting_names_only_a_cpu(gpu, monkeypatch):
    monkeypatch.setenv("ZYXC_TARGET", "cpu")
    y = zyxc.jit(lambda x: x * 3, budget=0)(zyxc.asarray(X, device="cuda"))
    assert y.device == "cuda" and y.tolist() == (X * 3).tolist()


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("ZYXC_TARGET", "gpu")
    with pytest.raises(ValueError, match="ZYXC_TARGET: unknown target 'gpu'"):
        zyxc.jit(lambda x: x * 3)(X)
