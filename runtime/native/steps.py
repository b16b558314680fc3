"""Writes a sequence of kernel launches as the table that `executor.ll` runs."""

import copy
from array import array
from collections import deque
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import Size, Symbol, room_for, round_up
from zyxc.compiler.plan import ALIGNMENT, KernelCode
from zyxc.runtime.memory import aligned_bytes, with_headroom
from zyxc.runtime.native.library import Entry, make_entry, stage_runner, thread_pool
from zyxc.runtime.shapes.formulas import Clamped, Formulas

ARENA = -1
"""In place of a buffer's position: memory that the table provides for the length of one run."""
NUMBER = -2
"""In place of a buffer's position: the kernel gets the offset itself, as a 64-bit integer."""
RUNTIME = -3
"""Likewise: the kernel gets the `%Runtime` of `executor.ll`, through which it can use the threads."""
MAX_TASKS = 2**32 - 1
"""A range of tasks is two halves of one word."""
IDLE_WORKSPACES = 4
"""Each run at the same time needs a workspace. This many are kept for later runs."""
SCRATCH_GAP_BYTES = 4096
"""A core prefetches past the end of its scratch memory, and would take lines that the next thread is writing."""

UNFIT = "an array does not have the size or layout that the plan was made for"
_SPECIAL_SLOTS = {NUMBER: -1, RUNTIME: -2}
_HELD, _MADE = -1, -2
"""What a route of `entry.ll` has for a buffer that the caller does not give."""
_WORKSPACE_BYTES = 6
"""The word of a table that holds the length of slot 0."""


class PlacedKernel(Protocol):
    """A kernel, and where it lies. Until an exported one is linked, that is a symbol."""

    @property
    def code(self) -> KernelCode: ...

    @property
    def address(self) -> Size: ...


class KernelCall(NamedTuple):
    kernel: PlacedKernel
    args: Sequence[tuple[int, Size]]
    """For each argument, the position of a buffer and an offset into it."""
    callees: Sequence[object] = ()
    """The kernels and functions whose addresses it is given."""


class StepTable:
    """Launches that run in order, in one native call, on buffers whose lengths are `buffer_bytes`.

    Its sizes may hold `symbols`. Each run then works on its own copy of the table, with their values filled in.
    Any number of threads may run it at once.

    A signal handler that raises ends a run on the main thread, unless that has reached one of the buffers
    `in_place`. Those may be the memory of inputs, which must not be left half written. A run also ends before
    it reaches one if the 64-bit word at `veto`, a buffer and an offset, is not zero by then.
    """

    def __init__(
        self,
        launches: Sequence[KernelCall],
        buffer_bytes: Sequence[Size],
        threads: int,
        arena_bytes: Size = 0,
        symbols: Sequence[Symbol] = (),
        in_place: Container[int] = (),
        veto: tuple[int, Size] | None = None,
    ) -> None:
        self._threads = threads if _most_tasks(launches) > 1 or _forks(launches) else 1
        self._workspaces: deque[Array] = deque(maxlen=IDLE_WORKSPACES)
        self._symbols, self._memory = symbols, (buffer_bytes, self._threads, arena_bytes, in_place, veto)
        self._write(launches)
        self._run_stage = stage_runner()

    def run(self, *buffers: Array | None) -> None:
        """For a table without symbols. Buffers that no launch uses are not looked at."""
        workspace = self._take_workspace()
        pool = thread_pool(self._threads) if self._threads > 1 else 0
        unfit = self._run_stage(self._address, [workspace, *buffers], pool)
        self._workspaces.append(workspace)
        if unfit >= 0:
            raise BadValueError(UNFIT)

    def run_at(self, sizes: Sequence[int], *buffers: Array | None) -> None:
        """As `run`, with a value within its range for each symbol."""
        words = self._formulas.evaluate(sizes)
        count = words[_WORKSPACE_BYTES]
        workspace = self._idle_workspace(count)
        if workspace is None:
            workspace = aligned_bytes(with_headroom(count))
        pool = thread_pool(self._threads) if self._threads > 1 else 0
        unfit = self._run_stage(words.buffer_info()[0], [workspace[:count], *buffers], pool)
        self._workspaces.append(workspace)
        if unfit >= 0:
            raise BadValueError(UNFIT)

    def at(self, sizes: Sequence[int]) -> "StepTable":
        """A table without symbols, in which they have these values. It has workspaces of its own."""
        table = copy.copy(self)
        table._fix(sizes)
        table._workspaces = deque(maxlen=IDLE_WORKSPACES)
        return table

    def with_launches(self, launches: Sequence[KernelCall]) -> "StepTable":
        """One on the same threads and workspaces, so they must need the same scratch memory as this one's."""
        table = copy.copy(self)
        table._write(launches)
        return table

    @property
    def workspace_bytes(self) -> int:
        """For a table without symbols."""
        return self._words[_WORKSPACE_BYTES]

    def entry(self, given: Sequence[int | Array | None], results: Sequence[Callable[[], Array]]) -> Entry:
        """`run` as one native function of a list of values. It gives None, and runs nothing, where `run` raises.

        Each of the first buffers is `given` as itself, or as its place among the values. Each of the others
        is made by one of `results`, and the function returns these.
        """
        # Runs can share a workspace of no bytes.
        workspace = (self._take_workspace, _MADE) if self.workspace_bytes else (aligned_bytes(0), _HELD)
        sources = [workspace, *((x, x if isinstance(x, int) else _HELD) for x in given)]
        items, places = zip(*sources, *((make, _MADE) for make in results), strict=True)
        route = array("q", [self._address, len(items), 1 + len(given), *places])
        find_pool = partial(thread_pool, self._threads) if self._threads > 1 else int
        return make_entry(route.tobytes(), items, find_pool, self._workspaces.append, self)

    def free_workspaces(self) -> None:
        self._workspaces.clear()

    def _write(self, launches: Sequence[KernelCall]) -> None:
        self.launches = launches  # The table holds only the addresses of their kernels.
        self._formulas = Formulas(table_words(launches, *self._memory), self._symbols)
        if not self._symbols:
            self._fix(())

    def _fix(self, sizes: Sequence[int]) -> None:
        self._words = self._formulas.evaluate(sizes)
        self._address = self._words.buffer_info()[0]

    def _take_workspace(self) -> Array:
        try:
            return self._workspaces.pop()
        except IndexError:
            return aligned_bytes(self.workspace_bytes)

    def _idle_workspace(self, count: int) -> Array | None:
        """One of at least `count` bytes. One that is too small goes, so they never outnumber the runs."""
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            return None
        return workspace if len(workspace) >= count else None


def table_words(
    launches: Sequence[KernelCall],
    buffer_bytes: Sequence[Size],
    threads: Size,
    arena_bytes: Size,
    in_place: Container[int] = (),
    veto: tuple[int, Size] | None = None,
) -> list[Size | Clamped]:
    """A `%Table` of `executor.ll`. Its slots count the workspace as buffer 0, and the others from 1."""
    if (most_tasks := _most_tasks(launches)) > MAX_TASKS:
        raise BadValueError(f"a kernel has {most_tasks} tasks, and at most {MAX_TASKS} can run")
    launches = [launch for launch in launches if launch.kernel.code.tasks != 0]
    codes = [kernel.code for kernel in {launch.kernel for launch in launches}]

    # A workspace is each thread's scratch memory, and then the arena.
    scratch_bytes = room_for({round_up(code.scratch_bytes, ALIGNMENT) for code in codes})
    if threads != 1 and scratch_bytes != 0:
        scratch_bytes += SCRATCH_GAP_BYTES
    arena_start = threads * scratch_bytes
    slots = {ARENA: 0}
    steps: list[Size | Clamped] = []
    calls = [(kernel.address, task_count(kernel.code), args) for kernel, args, _ in launches]
    writers = (n for n, launch in enumerate(launches) if any(x in in_place for x, _ in launch.args))
    if (overwriting := next(writers, len(calls))) < len(calls) and veto:
        calls.insert(overwriting, (0, 1, [veto]))
    for address, tasks, args in calls:
        steps += address, tasks, len(args)
        for buffer, offset in args:
            steps.append(_SPECIAL_SLOTS.get(buffer) or slots.setdefault(buffer, len(slots)))
            steps.append(arena_start + offset if buffer == ARENA else offset)
    most_args = max((len(launch.args) for launch in launches), default=0)
    words: list[Size | Clamped] = [len(slots), len(calls), most_args, scratch_bytes, overwriting]
    for buffer in slots:
        words += buffer + 1, arena_start + arena_bytes if buffer == ARENA else buffer_bytes[buffer]
    return words + steps


def _most_tasks(launches: Sequence[KernelCall]) -> int:
    codes = (launch.kernel.code for launch in launches)
    return max((code.tasks if isinstance(code.tasks, int) else code.most_tasks for code in codes), default=1)


def _forks(launches: Sequence[KernelCall]) -> bool:
    return any(buffer == RUNTIME for launch in launches for buffer, _ in launch.args)


def task_count(code: KernelCode) -> Size | Clamped:
    return code.tasks if isinstance(code.tasks, int) else Clamped(code.tasks, code.most_tasks)
