"""What the compiler gets of the GPU: a profiler for kernels and transfers, and a runner for its checks."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import DeviceError
from zyxc.compiler.plan import ALIGNMENT, KernelCode
from zyxc.compiler.profiler import Timing, Trial
from zyxc.compiler.target import Device
from zyxc.runtime.cuda.array import GpuArray
from zyxc.runtime.cuda.device import Gpu
from zyxc.runtime.cuda.steps import extents_of, load_kernels
from zyxc.runtime.memory import aligned_bytes
from zyxc.runtime.profiling.cpu import (
    MEMORY_SHARE,
    MOST_COLD_BYTES,
    MOST_REPEATS,
    SAMPLE_SECONDS,
    RacingProfiler,
    samples_for,
    summarize,
)
from zyxc.runtime.profiling.trial_data import TrialData, lay_out

TRANSFER_SAMPLES = 7


class GpuProfiler(RacingProfiler):
    """A `Profiler` and a `TransferWatch`. Only hardware has one, so nothing else is ever called measured."""

    def __init__(self, gpu: Gpu) -> None:
        if not gpu.is_hardware:
            raise DeviceError(f"{gpu.name} is not hardware, and its timings say nothing of a GPU")
        self._gpu = gpu
        memory_bytes = int(gpu.memory_bytes * MEMORY_SHARE)
        data = TrialData(min(MOST_COLD_BYTES, memory_bytes // 4), partial(GpuArray.upload, gpu))
        super().__init__(data, memory_bytes, threads=1)

    @property
    def hardware(self) -> str:
        return f"{self._gpu.architecture} {self._gpu.name}"

    def time_transfer(self, nbytes: int, to: Device) -> Timing | None:
        """By the CPU's clock, since a transfer also costs it the copy through pinned memory and the wait."""
        gpu = self._gpu
        if not 0 < nbytes <= self._memory_bytes:
            return None
        try:
            near = np.ones(nbytes, np.uint8)
            far = GpuArray.upload(gpu, near)
        except MemoryError:
            return None
        move = (
            partial(gpu.upload, far.pointer, near)
            if to == "cuda"
            else partial(gpu.download, near, far.pointer)
        )
        gpu.wait()
        samples = []
        for _ in range(TRANSFER_SAMPLES):
            start = perf_counter()
            move()
            gpu.wait()
            samples.append(perf_counter() - start)
        return summarize(samples)

    def close(self) -> None:
        """A worker outlives its compile, and would keep the trials' memory from the plan that it made."""
        self._data = TrialData(0)
        self._gpu.release_idle_memory()

    def _timer(self, trial: Trial) -> "_GpuTrial":
        return _GpuTrial(self._gpu, trial, self._data)


class _GpuTrial:
    """Takes the samples of one trial. Its launches are replayed as a graph, as a plan's are."""

    def __init__(self, gpu: Gpu, trial: Trial, data: TrialData) -> None:
        self._gpu, self._trial, self._data = gpu, trial, data
        self._layout = lay_out(trial)
        [self._kernel] = load_kernels(gpu, [trial.code])
        self._extents: list[Any] = extents_of(trial.code)
        self._seconds(1)  # The first launch may load the kernel.
        seconds = self._seconds(1)
        self._repeats = max(1, min(int(SAMPLE_SECONDS / seconds), MOST_REPEATS))
        self.samples_wanted = samples_for(seconds)
        self.samples: list[float] = []

    def take_sample(self) -> None:
        self.samples.append(self._seconds(self._repeats))

    def _seconds(self, repeats: int) -> float:
        launches = [self._next_args() for _ in range(repeats)]

        def queue() -> None:
            for args in launches:
                self._kernel.queue(self._gpu, self._extents, args)

        work = queue if self._trial.code.gemm else self._gpu.record(queue)
        return max(self._gpu.microseconds(work), 1.0) / 1e6 / repeats

    def _next_args(self) -> list[int]:
        """The same hot buffers each time, and the cold ones that have rested longest."""
        places, footprint = self._layout
        blocks = {block: self._data.take(block, count) for block, count in footprint.items()}
        return [*(blocks[block].pointer + start for block, start in places), *self._trial.sizes]


class GpuRunner:
    """A `KernelRunner`. All the memory that its arguments are views of goes to the GPU and back, so overruns show."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def allocate(self, count: int) -> Array:
        return aligned_bytes(count)

    def run(self, code: KernelCode, args: Sequence[Array], sizes: Sequence[int] = ()) -> None:
        if code.tasks == 0:
            return
        gpu, wholes = self._gpu, {id(whole): whole for whole in map(_whole, args)}
        rooms = {key: GpuArray.of_bytes(gpu, whole.nbytes + ALIGNMENT) for key, whole in wholes.items()}
        # Each argument keeps its alignment, on which a kernel's path may depend.
        starts = {key: rooms[key].pointer + whole.ctypes.data % ALIGNMENT for key, whole in wholes.items()}
        for key, whole in wholes.items():
            if whole.size:
                gpu.upload(starts[key], whole)
        pointers = [starts[id(_whole(arg))] + arg.ctypes.data - _whole(arg).ctypes.data for arg in args]
        [kernel] = load_kernels(gpu, [code])
        extents: list[Any] = extents_of(code)
        kernel.queue(gpu, extents, [*pointers, *sizes])
        for key, whole in wholes.items():
            if whole.size and whole.flags.writeable:
                gpu.download(whole, starts[key])


def _whole(array: Array) -> Array:
    base = array.base
    return base if isinstance(base, np.ndarray) and base.flags.c_contiguous else array
