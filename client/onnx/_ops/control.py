"""ONNX's control flow. A graph has none, so branches are chosen or both computed, and loops are unrolled."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import onnx

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.typecheck.extents import axis_of, mismatch
from zyxc.onnx._expansion import MOST_NODES
from zyxc.onnx._ops.context import Lowering, NodeContext, known, op, scalar, unsupported, where

MOST_ITERATIONS = 4096
MARGIN = 2
"""A loop is refused early if its steps so far promise this many times the nodes that a model may have."""


class _Forecast:
    """Takes each step to come for as small as the smallest so far, once two have shown that it is no exception."""

    def __init__(self, site: NodeContext) -> None:
        self._expansion = site.expansion
        self._count, self._least, self._steps = site.expansion.count, MOST_NODES, 0

    def after_step(self, steps_left: int) -> None:
        self._least = min(self._least, self._expansion.count - self._count)
        self._count, self._steps = self._expansion.count, self._steps + 1
        if self._steps > 1:
            self._expansion.foresee(steps_left * self._least // MARGIN)


def if_(
    site: NodeContext, condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> list[Value]:
    if site.folder.peek(condition) is None:
        first = len(site.builder.nodes)
        # A branch may be valid only when it is taken. Then the condition must be known.
        with suppress(BadInputError):
            pairs = list(zip(site.run(then_branch, []), site.run(else_branch, []), strict=True))
            may_raise = any(node.op.takes_indices for node in site.builder.nodes[first:])
            if not may_raise and all(a.type == b.type for a, b in pairs):
                return [where(scalar(condition), a, b) for a, b in pairs]
    return site.run(then_branch if site.number(condition) else else_branch, [])


def loop(
    site: NodeContext,
    trips: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: onnx.GraphProto,
) -> list[Value]:
    limit = None if trips is None else site.number(trips)
    state, going = list(initial), condition or site.make("constant", value=True)
    scanned: list[list[Value]] = []
    forecast, is_steady = _Forecast(site), condition is None or _has_one_answer(body)
    for iteration in count():
        if (limit is not None and iteration >= limit) or not site.number(going):
            break
        check_unrolled(iteration + 1)
        answer, *results = site.run(body, [site.make("size", value=iteration), going, *state])
        going = going if condition is None else answer
        if limit is not None and iteration + 1 < limit and is_steady and site.number(going):
            forecast.after_step(check_unrolled(limit) - iteration - 1)
        state = results[: len(state)]
        scanned.append(results[len(state) :])
    return [*state, *(op("stack", *parts) for parts in zip(*scanned, strict=True))]


def _has_one_answer(body: onnx.GraphProto) -> bool:
    """Whether the condition is the last step's, a constant or from outside. If true once, it never ends the loop."""
    makers = {name: node for node in body.node for name in node.output}
    name = body.output[0].name if body.output else ""
    while (node := makers.pop(name, None)) is not None:
        if node.op_type not in ("Identity", "Cast") or not node.input:
            return bool(node.op_type == "Constant")
        name = node.input[0]
    return all(name != x.name for position, x in enumerate(body.input) if position != 1)


def scan(
    site: NodeContext,
    *inputs: Value,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    if site.version < 9:
        raise unsupported("its form before opset 9")
    state, sources = list(inputs[:-num_scan_inputs]), []
    for n, x in enumerate(inputs[-num_scan_inputs:]):
        x = op("moveaxis", x, source=scan_input_axes[n] if scan_input_axes else 0, destination=0)
        sources.append(x.flip(0) if scan_input_directions and scan_input_directions[n] else x)
    if len({x.shape[0] for x in sources}) > 1:
        raise mismatch("the scanned axes differ in length", *sources)
    scanned, forecast, steps = [], _Forecast(site), check_unrolled(known(sources[0].shape[0]))
    for step in range(steps):
        results = site.run(body, [*state, *(op("unstack", x, index=step) for x in sources)])
        forecast.after_step(steps - step - 1)
        state = results[: len(state)]
        scanned.append(results[len(state) :])
    for n, parts in enumerate(zip(*scanned, strict=True)):
        axis = axis_of(scan_output_axes[n] if scan_output_axes else 0, parts[0].ndim + 1)
        backwards = scan_output_directions and scan_output_directions[n]
        state.append(op("stack", *(reversed(parts) if backwards else parts), axis=axis))
    return state


def check_unrolled(iterations: int) -> int:
    if iterations > MOST_ITERATIONS:
        raise unsupported(f"unrolling more than {MOST_ITERATIONS:,} iterations")
    return iterations


LOWERINGS: dict[str, Lowering] = {"If": if_, "Loop": loop, "Scan": scan}
