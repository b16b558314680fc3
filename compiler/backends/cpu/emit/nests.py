"""Writes a nest of inner loops around a body that carries registers from step to step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from zyxc.compiler.backends.cpu.emit import numbers
from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.backends.cpu.emit.transpose import MOST_INTERLEAVED
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol, ceil_div, fixed
from zyxc.compiler.kernel.description import Kind, Loops
from zyxc.compiler.kernel.shares import is_ragged
from zyxc.compiler.kernel.work import volume

MAX_RUN = 512
"""A float sum takes at most this many values in a row before it is added to a float64 total."""
MOST_TAPS = 9
"""A window of no more elements than this is written out step by step."""

State: TypeAlias = list[Reg]
Body: TypeAlias = Callable[[Point, State], State]


class Nests:
    """A step of `vector_loop` covers `lanes` points. Every other loop takes one at a time."""

    def __init__(self, origin: Point, vector_loop: Symbol | None, lanes: int) -> None:
        self._origin, self._f, self._kernel = origin, origin.f, origin.kernel
        self._vector_loop, self._vector_lanes = vector_loop, lanes

    def run(self, point: Point, loops: Loops, state: State, body: Body) -> State:
        if not loops:
            return body(point, state)

        def inner(point: Point, state: State) -> State:
            return self.run(point, loops[1:], state, body)

        state = self._steps(point, loops[0], 0, self.whole_steps(loops[0]), state, inner)
        return self._last_step(point, loops[0], state, inner)

    def run_in_runs(self, point: Point, loops: Loops, start: State, sums: list[bool], body: Body) -> State:
        """As `run`, but the registers marked in `sums` restart every `MAX_RUN` steps, and their totals are wide."""
        innermost, whole = loops[-1], self.whole_steps(loops[-1])

        def restarted(totals: State) -> State:
            parts = zip(start, totals, sums, strict=True)
            return [zero if is_sum else total for zero, total, is_sum in parts]

        def added(totals: State, ends: State) -> State:
            parts = zip(totals, ends, sums, strict=True)
            return [total + end.cast("fpext", "double") if is_sum else end for total, end, is_sum in parts]

        def runs(point: Point, totals: State) -> State:
            with self._f.loop(0, whole.ceil_div(MAX_RUN), totals) as run:
                first = run.index * MAX_RUN
                stop = (first + MAX_RUN).at_most(whole)
                ends = self._steps(point, innermost, first, stop, restarted(run.carried), body)
                run.carried = added(run.carried, ends)
            return added(run.carried, self._last_step(point, innermost, restarted(run.carried), body))

        zero = numbers.number(self._f, 0, DType.FLOAT64)
        totals = [zero.stretch(reg.lanes) if is_sum else reg for reg, is_sum in zip(start, sums, strict=True)]
        return self.run(point, loops[:-1], totals, runs)

    def whole_steps(self, loop: Symbol) -> Reg:
        return self._origin.index(loop.extent // self._lanes(loop))

    def _lanes(self, loop: Symbol) -> int:
        return self._vector_lanes if loop == self._vector_loop else 1

    def _steps(
        self, point: Point, loop: Symbol, start: Reg | int, stop: Reg | int, state: State, body: Body
    ) -> State:
        if self.whole_steps(loop).number == 0:
            return state
        if self._is_written_out(loop):
            for number in range(fixed(loop.extent)):
                state = body(point.at({loop: self._f.literal(number)}), state)
            return state
        with self._f.loop(start, stop, state) as step:
            step.carried = body(point.along(loop, step.index, self._lanes(loop), masked=False), step.carried)
        return step.carried

    def _is_written_out(self, loop: Symbol) -> bool:
        """Then each step of a stack computes only its own source, and the taps of a small window cost no branches."""
        if self._kernel.kind is Kind.MAP:
            return loop.extent in range(MOST_INTERLEAVED + 1)
        loops = self._kernel.passes[0].loops
        is_window = len(loops) > 1 and loop in loops and self._vector_loop not in loops
        steps = volume(loops[loops.index(loop) :]) if is_window else 0
        return steps in range(1, MOST_TAPS + 1) and volume(loops) in range(MAX_RUN)

    def _last_step(self, point: Point, loop: Symbol, state: State, body: Body) -> State:
        """The step that has too few points to fill the lanes, if there is one."""
        lanes = self._lanes(loop)
        if not is_ragged(loop, lanes):
            return state
        with self._f.loop(self.whole_steps(loop), point.index(ceil_div(loop.extent, lanes)), state) as step:
            step.carried = body(point.along(loop, step.index, lanes, masked=True), step.carried)
        return step.carried
