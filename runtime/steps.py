"""Writes a sequence of kernel launches as the table that `stage.ll` runs."""

import array
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.plan import ALIGNMENT
from zyxc.runtime.loader import LoadedKernel
from zyxc.runtime.memory import OutOfMemoryError, aligned_bytes
from zyxc.runtime.native import stage_runner, thread_pool

ARENA = -1
"""In place of a buffer's position: memory that the table provides for the length of one run."""
MAX_TASKS = 2**32 - 1
"""A range of tasks is two halves of one word."""
IDLE_WORKSPACES = 4
"""Each run at the same time needs a workspace. This many are kept for later runs."""


class Launch(NamedTuple):
    kernel: LoadedKernel
    args: Sequence[tuple[int, int]]
    """For each argument, the position of a buffer and an offset into it."""


class StepTable:
    """Launches that run in order, in one native call, on buffers whose lengths are `buffer_bytes`."""

    def __init__(
        self, launches: Sequence[Launch], buffer_bytes: Sequence[int], threads: int, arena_bytes: int = 0
    ) -> None:
        launches = [launch for launch in launches if launch.kernel.code.tasks != 0]
        self._kernels = {launch.kernel for launch in launches}  # The table holds only their addresses.
        most_tasks = max((fixed(kernel.code.tasks) for kernel in self._kernels), default=1)
        if most_tasks > MAX_TASKS:
            raise BadValueError(f"a kernel has {most_tasks} tasks, and at most {MAX_TASKS} can run")
        self._threads = threads if most_tasks > 1 else 1

        # A workspace is each thread's scratch memory, and then the arena.
        scratch_bytes = max((fixed(kernel.code.scratch_bytes) for kernel in self._kernels), default=0)
        scratch_bytes += -scratch_bytes % ALIGNMENT
        arena_start = self._threads * scratch_bytes
        self._workspace_bytes = arena_start + arena_bytes
        self._workspaces: deque[Array] = deque(maxlen=IDLE_WORKSPACES)

        slots = {ARENA: 0}
        steps: list[int] = []
        for kernel, args in launches:
            steps += kernel.address, fixed(kernel.code.tasks), len(args)
            for buffer, offset in args:
                steps += slots.setdefault(buffer, len(slots)), offset + arena_start * (buffer == ARENA)
        most_args = max((len(launch.args) for launch in launches), default=0)
        words = [len(slots), len(launches), most_args, scratch_bytes]
        for buffer in slots:
            words += buffer + 1, self._workspace_bytes if buffer == ARENA else buffer_bytes[buffer]
        try:
            self._words = array.array("q", words + steps)
        except OverflowError:
            raise OutOfMemoryError("out of memory: the plan needs more than 64 bits can address") from None
        self._address = self._words.buffer_info()[0]
        self._run_stage = stage_runner()

    def run(self, *buffers: Array | None) -> None:
        """Buffers that no launch uses are not looked at. Any number of threads may call this at once."""
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = aligned_bytes(self._workspace_bytes)
        pool = thread_pool(self._threads) if self._threads > 1 else 0
        unfit = self._run_stage(self._address, [workspace, *buffers], pool)
        self._workspaces.append(workspace)
        if unfit >= 0:
            raise BadValueError("an array does not have the size that the plan was made for")

    def free_workspaces(self) -> None:
        self._workspaces.clear()
