"""Plans with steps on the GPU, written by hand and run on the emulated one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from emulated_gpu import EmulatedGpu
from hand_plans import at, elementwise, floats, make_plan, sum_plan

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadValueError, DeviceError
from zyxc.compiler.ir.graph import Input
from zyxc.compiler.plan import Address, Gemm, KernelCode, Space, Stage, Step, Transfer
from zyxc.compiler.profiler import Trial, TrialBuffer
from zyxc.compiler.target import Target
from zyxc.runtime.cuda.array import GpuArray
from zyxc.runtime.cuda.device import emulating
from zyxc.runtime.cuda.steps import RUNS_BEFORE_RECORDING
from zyxc.runtime.executable import Executable
from zyxc.runtime.host import targets
from zyxc.runtime.profiling.cuda import GpuProfiler, GpuRunner

N, SM_90 = 64, Target("cuda", "sm_90")
BYTES = 4 * N
SOURCE = """extern "C" __global__ void __launch_bounds__(32) add(const float* x, const float* y, float* z) {
  int i = blockIdx.x * 32 + threadIdx.x;
  z[i] = x[i] + y[i];
}
"""
ADD = KernelCode("add", "cuda", SOURCE, b"", 2, block_threads=32)
X, W = np.random.default_rng(0).standard_normal((2, N), np.float32)


class CountingGpu(EmulatedGpu):
    def record(self, work):
        self.counts["record"] += 1
        replay = super().record(work)
        return lambda: (self.counts.update(["replay"]), replay())


@pytest.fixture
def gpu():
    with emulating(gpu := CountingGpu()):
        yield gpu


def far(space, position=0, offset=0):
    return Address(Space(space), position, offset, "cuda")


def plan_of(inputs, kernels, call, **fields):
    target = targets.host_target().beside(SM_90)
    return replace(make_plan(inputs, [floats(N)], kernels, [], target=target, **fields), call=call)


def mixed_plan():
    """(x + 2w + 1)² + x: the GPU adds, the CPU squares, and the GPU's constant is the ones."""
    steps = (
        Transfer(at("input", 0), far("arena"), BYTES),
        Step(0, (far("arena"), far("prepared"), far("arena", 0, BYTES))),
        Step(0, (far("arena", 0, BYTES), far("constant"), far("arena", 0, 2 * BYTES))),
        Transfer(far("arena", 0, 2 * BYTES), at("arena"), BYTES),
        Step(1, (at("arena"), at("arena"), at("arena", 0, BYTES))),
        Transfer(at("arena", 0, BYTES), far("arena", 0, BYTES), BYTES),
        Step(0, (far("arena", 0, BYTES), far("arena"), far("arena", 0, 2 * BYTES))),
        Transfer(far("arena", 0, 2 * BYTES), at("output"), BYTES),
    )
    doubling = (
        Transfer(at("input", 1), far("arena"), BYTES),
        Step(0, (far("arena"), far("arena"), far("prepared"))),
    )
    return plan_of(
        [floats(N), Input(floats(N), frozen=True)],
        [ADD, elementwise("fmul float %x0, %x1", 2, 2, 32)],
        Stage(steps, 2 * BYTES, 3 * BYTES),
        prepare=Stage(doubling, 0, BYTES),
        gpu_prepared_bytes=BYTES,
        constants=np.ones(N, np.float32).tobytes(),
    )


def resident_plan():
    """x + w + w, all on the GPU. x may be donated."""
    steps = (
        Step(0, (far("input", 0), far("input", 1), far("arena"))),
        Step(0, (far("arena"), far("input", 1), far("output"))),
    )
    inputs = [Input(floats(N), donate=0), Input(floats(N), frozen=True)]
    return plan_of(
        inputs, [ADD], Stage(steps, 0, BYTES), gpu_inputs=frozenset({0, 1}), gpu_outputs=frozenset({0})
    )


def test_threads_run_a_plan_that_goes_back_and_forth_between_the_devices(gpu):
    executable = Executable(mixed_plan())
    prepared = executable.prepare({1: W})
    xs = [X + np.float32(n) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: executable.run(prepared, [x, W])[0], xs))
    np.testing.assert_array_equal(results, [(x + 2 * W + 1) ** 2 + x for x in xs])
    assert gpu.counts["replay"]


def test_a_frozen_input_moves_once_and_a_call_only_queues_its_work(gpu):
    executable = Executable(resident_plan())
    prepared, x = executable.prepare({1: W}), GpuArray.upload(gpu, X)
    gpu.counts.clear()
    [y] = executable.run(prepared, [x, W])
    assert gpu.counts == {"launch": 2} and gpu.queued
    np.testing.assert_array_equal(y.download(), X + W + W)
    np.testing.assert_array_equal(x.download(), X)


def test_launches_are_replayed_only_for_addresses_that_repeat(gpu):
    executable = Executable(resident_plan())
    prepared, x, expected = executable.prepare({1: W}), GpuArray.upload(gpu, X), X
    for _ in range(6):
        assert executable.run(prepared, [x, W], donated=[0])[0] is x
        expected = expected + W + W
    assert (gpu.counts["record"], gpu.counts["replay"]) == (1, 6 - RUNS_BEFORE_RECORDING)
    [y] = executable.run(prepared, [GpuArray.upload(gpu, 2 * X), W])
    np.testing.assert_array_equal(y.download(), 2 * X + W + W)
    np.testing.assert_array_equal(x.download(), expected)


def test_cublas_runs_between_recordings(gpu):
    gemm = Gemm(DType.FLOAT32, 1, 8, 8, 8, (False, True), (8, 8), (0, 0))
    double = [
        Step(0, (far("arena", 0, n * BYTES),) * 2 + (far("arena", 0, (n + 1) * BYTES),)) for n in range(4)
    ]
    steps = (
        Transfer(at("input"), far("arena"), BYTES),
        *double[:2],
        Step(1, (far("arena", 0, 2 * BYTES), far("arena"), far("arena", 0, 3 * BYTES))),
        double[3],
        Transfer(far("arena", 0, 4 * BYTES), at("output"), BYTES),
    )
    product = KernelCode("product", "cuda", "", b"", 1, gemm=gemm)
    executable = Executable(plan_of([floats(N)], [ADD, product], Stage(steps, 0, 5 * BYTES)))
    prepared, matrix = executable.prepare({}), X.reshape(8, 8).astype(np.float64)
    for _ in range(4):
        np.testing.assert_allclose(
            executable.run(prepared, [X])[0], 8 * (matrix @ matrix.T).ravel(), atol=1e-4
        )
    assert (gpu.counts["gemm"], gpu.counts["record"]) == (4, 1)


def test_an_array_of_another_size_never_reaches_a_kernel(gpu):
    executable = Executable(resident_plan())
    with pytest.raises(BadValueError, match="size"):
        executable.run(executable.prepare({1: W}), [GpuArray.upload(gpu, X[1:]), W])
    assert not gpu.counts["launch"]


@pytest.mark.parametrize(
    ("name", "runs"), [("sm_80", True), ("sm_90a", True), ("sm_80a", False), ("sm_100", False)]
)
def test_a_gpu_runs_its_own_plans_and_portable_older_ones(gpu, name, runs):
    assert targets.can_run(Target("cuda", name)) is runs


def test_the_default_targets_are_the_devices_that_can_run_plans(monkeypatch):
    monkeypatch.setattr(targets, "driver_gpu", lambda: SM_90)
    monkeypatch.setattr(targets, "_has_cupy", lambda: True)
    assert targets.present_targets() == (targets.host_target(), SM_90)
    monkeypatch.setattr(targets, "_has_cupy", lambda: False)
    assert targets.present_targets() == (targets.host_target(),)
    with pytest.raises(DeviceError, match="needs CuPy"):
        Executable(resident_plan())
    monkeypatch.setattr(targets, "driver_gpu", lambda: None)
    with pytest.raises(DeviceError, match="no CUDA GPU"):
        Executable(resident_plan())


def test_a_plan_for_both_devices_that_keeps_to_the_cpu_has_the_native_entry(gpu):
    executable = Executable(replace(sum_plan(2, 32), target=targets.host_target().beside(SM_90)))
    np.testing.assert_array_equal(executable.entry(executable.prepare({}), [0, 1])([X, W]), [X + W])


def test_work_on_the_cpu_loads_nothing_of_the_gpu(tmp_path):
    code = (
        "import sys, numpy as np, zyxc\n"
        "zyxc.jit(lambda x: x + 1, budget=0, target='cpu')(np.ones(3)); (zyxc.ones(3) + 1).numpy()\n"
        "print(*(name for name in sys.modules if name.startswith(('zyxc', 'cupy'))))"
    )
    names = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert [name for name in names if any(word in name for word in ("gpu", "cupy", "dlpack"))] == []


def test_the_runner_brings_back_what_a_kernel_writes_beside_its_output(gpu):
    runner = GpuRunner(gpu)
    block = runner.allocate(BYTES + 64).view(np.float32)
    block.fill(7)
    runner.run(ADD, [X, W, block[8:16]])
    np.testing.assert_array_equal(block, [*[7] * 8, *(X + W), *[7] * 8])


def test_only_hardware_is_timed(gpu):
    with pytest.raises(DeviceError, match="not hardware"):
        GpuProfiler(gpu)


def test_the_profiler_gives_the_devices_time_for_one_launch():
    class Clocked(EmulatedGpu):
        is_hardware = True

        def microseconds(self, work):
            before = self.counts["launch"]
            work()
            self.wait()
            return 200.0 * (self.counts["launch"] - before)

    profiler = GpuProfiler(Clocked(memory_bytes=1 << 20))
    hot, cold, huge = (TrialBuffer(DType.FLOAT32, *x) for x in ((N, False), (N, True), (1 << 20, False)))
    timing, none = profiler.time([Trial(ADD, (hot, cold), (hot,)), Trial(ADD, (huge, hot), (hot,))])
    assert (timing.microseconds, none) == (pytest.approx(200), None)
    assert all(profiler.time_transfer(4096, to).samples > 1 for to in ("cpu", "cuda"))
    assert profiler.time_transfer(1 << 30, "cuda") is None
