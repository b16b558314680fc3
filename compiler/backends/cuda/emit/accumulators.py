"""A thread's share of a reduction, and the merging of a team's shares in a fixed order."""

from collections.abc import Callable, Sequence
from typing import Any

from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.split import Reader
from zyxc.compiler.backends.cuda.emit.teams import Teams, TeamThread
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Primitive
from zyxc.compiler.kernel.description import Reduce

LONGEST_RUN = 128
"""A thread that may add more terms than this to a float sum keeps it in float64."""


def identity(op: Primitive[Any], dtype: DType) -> str:
    return expressions.number(op.identity(dtype), dtype)


def combine(op: Primitive[Any], dtype: DType, x: str, y: str) -> str:
    assert op.combiner
    return expressions.apply(op.combiner, [x, y], dtype, dtype)


def combiner(op: Primitive[Any], dtype: DType) -> str:
    """As a C++ lambda."""
    type = expressions.register_type(dtype)
    return f"[]({type} x, {type} y) -> {type} {{ return {combine(op, dtype, 'x', 'y')}; }}"


class Accumulator:
    def __init__(self, w: Writer, reduction: Reduce, most_steps: int) -> None:
        self._w, self._reduction = w, reduction
        self._term = w.kernel.values[reduction.arg].dtype
        is_long_sum = reduction.op is prims.SUM and self._term.is_float and most_steps > LONGEST_RUN
        self._dtype = DType.FLOAT64 if is_long_sum else self._term
        starts = [(self._dtype, identity(reduction.op, self._dtype))]
        if reduction.op.finds_position:
            starts.append((DType.INT64 if w.is_wide else DType.INT32, "0"))
        self.state = {w.variable(expressions.register_type(d), start, "total"): d for d, start in starts}
        """Its variables: the result so far and, for `argmax` and `argmin`, where that was found."""
        self._starts = [start for _, start in starts]

    def reset(self) -> None:
        for name, start in zip(self.state, self._starts, strict=True):
            self._w.line(f"{name} = {start};")

    def take(self, values: Sequence[str], places: Sequence[str]) -> None:
        if (op := self._reduction.op).finds_position:
            for value, place in zip(values, places, strict=True):
                self._merge(value, place)
            return
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            type = expressions.register_type(self._term)
            values = [self._w.let(type, combine(op, self._term, x, y)) for x, y in pairs]
        self._merge(values[0])

    def merge_with(self, fetch: Callable[[str], str]) -> None:
        """Takes in another thread's state. Given a variable's name, `fetch` says how to read that thread's."""
        types = {name: f"const {expressions.register_type(dtype)}" for name, dtype in self.state.items()}
        self._merge(*(self._w.variable(type, fetch(name), "other") for name, type in types.items()))

    def _merge(self, *other: str) -> None:
        op, mine = self._reduction.op, list(self.state)
        if op.combiner:
            self._w.line(f"{mine[0]} = {combine(op, self._dtype, mine[0], other[0])};")
        else:
            self._w.line(f"keep_best<{str(op is prims.ARGMAX).lower()}>({', '.join((*mine, *other))});")

    def result(self) -> str:
        type = expressions.register_type(self._reduction.dtype)
        return self._w.variable(f"const {type}", [*self.state][-1])


def merge_team(w: Writer, accumulators: Sequence[Accumulator], teams: Teams, thread: TeamThread) -> None:
    """Leaves the whole team's result with each member."""
    if teams.size == 1 or not accumulators:
        return
    if teams.spacing < WARP:
        reach = min(teams.size * teams.spacing, WARP)
        w.line("#pragma unroll")
        with w.scope(f"for (int by = {teams.spacing}; by < {reach}; by *= 2)"):
            for each in accumulators:
                each.merge_with(lambda name: f"__shfl_xor_sync(~0u, {name}, by)")
    if teams.warps > 1:
        _merge_warps(w, accumulators, teams, thread)


def _merge_warps(w: Writer, accumulators: Sequence[Accumulator], teams: Teams, thread: TeamThread) -> None:
    boards = {
        name: w.shared(expressions.register_type(dtype), dtype.widened.itemsize, teams.warps * teams.count)
        for each in accumulators
        for name, dtype in each.state.items()
    }
    w.barrier_between_shares()
    with w.scope(f"if (threadIdx.x % {WARP} < {teams.count})"):
        for name, board in boards.items():
            w.line(f"{board}[threadIdx.x / {WARP} * {teams.count} + {thread.team}] = {name};")
    w.barrier()
    for name, board in boards.items():
        w.line(f"{name} = {board}[{thread.team}];")
    with w.loop(teams.warps, start=1, unroll=4) as warp:
        place = f"{warp} * {teams.count} + {thread.team}"
        for each in accumulators:
            each.merge_with(lambda name: f"{boards[name]}[{place}]")


class TeamPartials:
    """The results of a block's teams as they pass to other blocks. Each variable takes a word, whatever its type."""

    type = "unsigned long long"

    def __init__(
        self, w: Writer, accumulators: Sequence[Accumulator], teams: Teams, thread: TeamThread
    ) -> None:
        self._w, self._accumulators, self._teams, self._thread = w, accumulators, teams, thread
        self._dtypes = {name: dtype for each in accumulators for name, dtype in each.state.items()}
        self._places = {name: f"{n * teams.count} + {thread.team}" for n, name in enumerate(self._dtypes)}
        self.elements = len(self._places) * teams.count

    def store(self, pointer: str) -> None:
        with self._w.only_if(f"{self._thread.member} == 0"):
            for name, place in self._places.items():
                self._w.line(f"{pointer}[{place}] = same_bits<{self.type}>({name});")

    def merge(self, parts: str, read: Reader) -> None:
        """Leaves with each member the result of the first `parts` blocks."""

        def fetch(name: str) -> str:
            return f"same_bits<{expressions.register_type(self._dtypes[name])}>({read(part, self._places[name])})"

        for each in self._accumulators:
            each.reset()
        with self._w.loop(parts, self._thread.member, self._teams.size, unroll=4) as part:
            for each in self._accumulators:
                each.merge_with(fetch)
        merge_team(self._w, self._accumulators, self._teams, self._thread)
