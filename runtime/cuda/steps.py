"""Runs a stage that has steps on the GPU: launches, calls of cuBLAS, transfers, and runs of the CPU's steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import Size, Symbol, fixed
from zyxc.compiler.plan import Address, KernelCode, Space, Stage, Step, Transfer
from zyxc.runtime.callees import LoadedCallee
from zyxc.runtime.cuda.array import GpuArray
from zyxc.runtime.cuda.device import Gpu
from zyxc.runtime.cuda.driver import Host, is_driven, load_driver
from zyxc.runtime.memory import aligned_bytes, as_bytes, with_headroom
from zyxc.runtime.native.steps import (
    ARENA,
    IDLE_WORKSPACES,
    NUMBER,
    RUNTIME,
    UNFIT,
    KernelCall,
    StepTable,
    task_count,
)
from zyxc.runtime.shapes.formulas import Clamped, Formulas

RUNS_BEFORE_RECORDING = 2
"""Making a CUDA graph costs many launches, so a call's addresses must first have shown that they repeat."""
MOST_RECORDINGS = 32
"""For each workspace. A loop that rebinds its results goes round a few sets of addresses."""


class GpuKernel(NamedTuple):
    code: KernelCode
    handle: Any
    """None for a call of cuBLAS."""

    def queue(self, gpu: Gpu, extents: Sequence[int], args: Sequence[int]) -> None:
        """`extents` are the values of what `extents_of` gives."""
        if (gemm := self.code.gemm) is None:
            gpu.launch(self.handle, extents[0], self.code.block_threads, args)
            return
        gpu.gemm(gemm.with_extents(extents), *args[:3])


def extents_of(code: KernelCode) -> list[Size | Clamped]:
    if (gemm := code.gemm) is not None:
        return [*gemm.extents]
    return [task_count(code)]


def load_kernels(gpu: Gpu, codes: Sequence[KernelCode]) -> list[GpuKernel]:
    handles = iter(gpu.load([code for code in codes if code.gemm is None]))
    return [GpuKernel(code, next(handles) if code.gemm is None else None) for code in codes]


class Twin(NamedTuple):
    """A space of which each device has its own."""

    cpu: Array
    gpu: GpuArray


Buffer: TypeAlias = Array | GpuArray | Twin | None


@dataclass
class _Workspace:
    """The arenas of one run at a time. The next may have them at once, as its work queues behind."""

    arenas: Twin
    runs: dict[Hashable, tuple[int, dict[int, Callable[[], None]]]] = field(default_factory=dict)
    """By sizes and addresses, the latest last: how often they came, and the recording of each part."""


class _Run(NamedTuple):
    """What one run works with. Each list has an item for each buffer, then the arena, then `NUMBER`'s."""

    sizes: Sequence[int]
    words: Sequence[int]
    arrays: list[Any]
    pointers: list[int]


_Part: TypeAlias = Callable[[_Run], None]


class GpuSteps:
    """Runs as a `StepTable` does, on buffers that may lie on either device. Any number of threads may at once.

    `locate` gives an address's buffer and offset. `kernels` has a `GpuKernel` for each one that is not the CPU's.
    """

    def __init__(
        self,
        gpu: Gpu,
        stage: Stage,
        kernels: Sequence[Any],
        callees: Sequence[LoadedCallee],
        locate: Callable[[Address], tuple[int, Size]],
        buffer_bytes: Sequence[Size],
        threads: int,
        symbols: Sequence[Symbol] = (),
        in_place: Container[int] = (),
        veto: tuple[int, Size] | None = None,
    ) -> None:
        self._gpu, self._kernels, self._threads, self._symbols = gpu, kernels, threads, symbols
        self._callees, self._locate_in_plan, self._in_place = callees, locate, in_place
        self._buffer_bytes = [*buffer_bytes, stage.arena_bytes]
        self._wanted: list[Size | Clamped] = [*self._buffer_bytes, stage.gpu_arena_bytes]
        self._parts: list[tuple[_Part, bool]] = []
        self._workspaces: deque[_Workspace] = deque(maxlen=IDLE_WORKSPACES)

        steps = [x for x in stage.steps if isinstance(x, Transfer) or kernels[x.kernel].code.tasks != 0]
        writers = (n for n, x in enumerate(steps) if any(locate(at)[0] in in_place for at in x.args))
        vetoed = next(writers, len(steps)) if veto else len(steps)
        self._add_parts(steps[:vetoed])
        self._veto = veto and (len(self._parts), veto[0], fixed(veto[1]))
        self._add_parts(steps[vetoed:])
        addresses = [at for step in steps for at in step.args]
        used = {(self._locate(at)[0], at.device) for at in addresses}
        self._given = sorted((buffer, device) for buffer, device in used if buffer < len(buffer_bytes))
        self._can_record = any(can_record for _, can_record in self._parts)
        self._formulas = Formulas(self._wanted, symbols)

    def run(self, *buffers: Buffer) -> None:
        self.run_at((), *buffers)

    def run_at(self, sizes: Sequence[int], *buffers: Buffer) -> None:
        """It returns once the CPU's steps are done and the GPU's are queued."""
        words = self._formulas.evaluate(sizes)
        arena = len(self._buffer_bytes) - 1
        workspace = self._take_workspace(words[arena], words[arena + 1])
        run = _Run(sizes, words, [None] * (arena + 2), [0] * (arena + 2))
        run.arrays[arena] = workspace.arenas.cpu[: words[arena]]
        run.pointers[arena] = workspace.arenas.gpu.pointer
        for position, device in self._given:
            _enter(run, position, device == "cuda", buffers[position])

        recordings = self._recordings(workspace, run) if self._can_record else None
        for number, (part, can_record) in enumerate(self._parts):
            if self._is_vetoed(number, run):
                break
            if recordings is None or not can_record:
                part(run)
                continue
            if number not in recordings:
                recordings[number] = self._record(part, run)
            recordings[number]()
        self._workspaces.append(workspace)

    def _add_parts(self, steps: Sequence[Step | Transfer]) -> None:
        for make_part, group in groupby(steps, self._maker_of):
            together = list(group)
            self._parts.append((make_part(together), make_part == self._launches and len(together) > 1))

    def _is_vetoed(self, part: int, run: _Run) -> bool:
        if not self._veto or part != self._veto[0]:
            return False
        _, buffer, offset = self._veto
        return bool(as_bytes(run.arrays[buffer])[offset : offset + 8].any())

    def _record(self, part: _Part, run: _Run) -> Callable[[], None]:
        without_arrays = run._replace(arrays=[])  # Whatever holds the work must not keep the caller's alive.
        return self._gpu.record(lambda: part(without_arrays))

    def _recordings(self, workspace: _Workspace, run: _Run) -> dict[int, Callable[[], None]] | None:
        key = (*run.sizes, *run.pointers)
        count, recordings = workspace.runs.pop(key, (0, {}))
        if len(workspace.runs) == MOST_RECORDINGS:
            del workspace.runs[next(iter(workspace.runs))]
        workspace.runs[key] = count + 1, recordings
        return recordings if count >= RUNS_BEFORE_RECORDING else None

    def _take_workspace(self, cpu_bytes: int, gpu_bytes: int) -> _Workspace:
        """One that is too small goes, so they never outnumber the runs."""
        with suppress(IndexError):
            idle = self._workspaces.pop()
            if idle.arenas.cpu.size >= cpu_bytes and idle.arenas.gpu.size >= gpu_bytes:
                return idle
            del idle  # Before its successor is allocated.
        if self._symbols:
            cpu_bytes, gpu_bytes = with_headroom(cpu_bytes), with_headroom(gpu_bytes)
        return _Workspace(Twin(aligned_bytes(cpu_bytes), GpuArray.of_bytes(self._gpu, gpu_bytes)))

    def _maker_of(self, step: Step | Transfer) -> Callable[[Sequence[Any]], _Part]:
        if isinstance(step, Transfer):
            return self._transfers
        if is_driven(step):
            return self._driven
        code = self._kernels[step.kernel].code
        if code.device == "cpu":
            return self._cpu_steps
        return self._launches if code.gemm is None else self._products

    def _cpu_steps(self, steps: Sequence[Step]) -> _Part:
        def place(address: Address) -> tuple[int, Size]:
            buffer, offset = self._locate(address)
            return NUMBER if buffer == len(self._buffer_bytes) else buffer, offset

        launches = [KernelCall(self._kernels[step.kernel], list(map(place, step.args))) for step in steps]
        table = self._table(steps, launches)
        if self._symbols:
            return lambda run: table.run_at(run.sizes, *run.arrays)
        return lambda run: table.run(*run.arrays)

    def _table(self, steps: Sequence[Step], launches: Sequence[KernelCall]) -> StepTable:
        return StepTable(launches, self._buffer_bytes, self._threads, 0, self._symbols, self._in_place)

    def _launches(self, steps: Sequence[Step]) -> _Part:
        launches = []
        for step in steps:
            kernel = self._kernels[step.kernel]
            extents = list(map(self._word, extents_of(kernel.code)))
            launches.append((kernel, extents, list(map(self._place, step.args))))
        gpu = self._gpu

        def queue(run: _Run) -> None:
            words, pointers = run.words, run.pointers
            for kernel, extents, places in launches:
                args = [pointers[buffer] + words[offset] for buffer, offset in places]
                kernel.queue(gpu, [words[extent] for extent in extents], args)

        return queue

    def _driven(self, steps: Sequence[Step]) -> _Part:
        [step] = steps
        drive, host = load_driver(self._kernels[step.kernel].code), Host(self._gpu)
        places = [
            self._loaded(at) if at.space in (Space.KERNEL, Space.CALLEE) else self._place(at)
            for at in step.args
        ]

        def run_driver(run: _Run) -> None:
            args = [run.pointers[x[0]] + run.words[x[1]] if type(x) is tuple else x for x in places]
            if fault := drive(host, args):
                run.arrays[places[-1][0]].view(np.int64)[: len(fault)] = fault

        return run_driver

    def _loaded(self, at: Address) -> Any:
        return (self._kernels if at.space is Space.KERNEL else self._callees)[at.position]

    def _products(self, steps: Sequence[Step]) -> _Part:
        """They are parts of their own, since CuPy refuses cuBLAS while a graph is recorded."""
        return self._launches(steps)

    def _transfers(self, steps: Sequence[Transfer]) -> _Part:
        copies = []
        for source, target, nbytes in steps:
            is_upload = target.device == "cuda"
            near, far = (source, target) if is_upload else (target, source)
            copies.append((is_upload, *self._place(near), *self._place(far), self._word(nbytes)))
        gpu = self._gpu

        def transfer(run: _Run) -> None:
            words = run.words
            for is_upload, near, start, far, offset, nbytes in copies:
                data = as_bytes(run.arrays[near])[words[start] :][: words[nbytes]]
                if data.size and is_upload:
                    gpu.upload(run.pointers[far] + words[offset], data)
                elif data.size:
                    gpu.download(data, run.pointers[far] + words[offset])

        return transfer

    def _locate(self, address: Address) -> tuple[int, Size]:
        """As a position in the lists of a `_Run`."""
        buffer, offset = self._locate_in_plan(address)
        arena = len(self._buffer_bytes) - 1
        return {ARENA: arena, NUMBER: arena + 1, RUNTIME: arena + 1}.get(buffer, buffer), offset

    def _place(self, address: Address) -> tuple[int, int]:
        """The buffer, and the word that holds the offset."""
        buffer, offset = self._locate(address)
        return buffer, self._word(offset)

    def _word(self, size: Size | Clamped) -> int:
        self._wanted.append(size)
        return len(self._wanted) - 1


def _enter(run: _Run, position: int, is_on_gpu: bool, buffer: Buffer) -> None:
    """Nothing checks a kernel's arguments later, so a buffer of another size or device is refused here."""
    if isinstance(buffer, Twin):
        run.arrays[position], run.pointers[position] = buffer.cpu, buffer.gpu.pointer
    elif buffer is None or buffer.nbytes != run.words[position] or isinstance(buffer, GpuArray) != is_on_gpu:
        raise BadValueError(UNFIT)
    elif isinstance(buffer, GpuArray):
        run.pointers[position] = buffer.pointer
    elif buffer.flags.c_contiguous:
        run.arrays[position] = buffer
    else:
        raise BadValueError(UNFIT)
