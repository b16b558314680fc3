"""ONNX's reductions and running totals."""

from collections.abc import Callable
from functools import partial

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.ops.reductions import extreme, vector_norm
from zyxc.compiler.ir.typecheck.extents import axes_of, axis_of
from zyxc.onnx._ops.context import Lowering, NodeContext, Setting, op, subtract, widened

_Reduce = Callable[[Value, tuple[int, ...]], Value]
"""Reduces these axes to size 1, in any dtype."""


def _reduction(reduce: _Reduce) -> Lowering:
    def lowering(
        site: NodeContext,
        x: Value,
        axes: Setting | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        listed = () if axes is None else tuple(site.numbers(axes))
        chosen = axes_of(listed if listed or noop_with_empty_axes else None, x.ndim)
        y = reduce(x, chosen).astype(x.dtype)
        return y if keepdims else op("squeeze", y, axis=chosen)

    return lowering


def _plain(name: str) -> _Reduce:
    return lambda x, axes: op(name, x, axis=axes, keepdims=True)


_sum = _plain("sum")


def _position(name: str) -> Lowering:
    def lowering(
        site: NodeContext, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        axis = axis_of(axis, x.ndim)
        if not select_last_index:
            return op(name, x, axis=axis, keepdims=bool(keepdims))
        from_the_end = op(name, op("flip", x, axis=axis), axis=axis, keepdims=bool(keepdims))
        return subtract(site.make("size", value=x.shape[axis] - 1), from_the_end)

    return lowering


def _cumulative(name: str) -> Lowering:
    def lowering(site: NodeContext, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        along = axis_of(site.number(axis), x.ndim)
        flipped = [along] if reverse else []
        y = op(name, op("flip", x, axis=flipped), axis=along, dtype=x.dtype, include_initial=bool(exclusive))
        return op("flip", y.slice(along, 0, x.shape[along]), axis=flipped)

    return lowering


def log_of_exponentials(x: Value, axes: tuple[int, ...]) -> Value:
    """`log(sum(exp(x)))`, which keeps the digits that a sum just above 1 would round away.

    ONNX's log-softmax owes them to the likeliest class, whose shifted score is 0.
    """
    is_one = x.equals(0)
    ones, rest = is_one.astype(x.dtype).sum(axes), is_one.select(x.like(0), x.apply(prims.EXP)).sum(axes)
    return (ones > 0).select((rest + (ones - 1)).apply(prims.LOG1P), rest.apply(prims.LOG))


LOWERINGS: dict[str, Lowering] = {
    "ArgMax": _position("argmax"),
    "ArgMin": _position("argmin"),
    "CumProd": _cumulative("cumulative_prod"),
    "CumSum": _cumulative("cumulative_sum"),
    "ReduceL1": _reduction(lambda x, axes: vector_norm(x, axis=axes, keepdims=True, ord=1)),
    "ReduceL2": _reduction(lambda x, axes: vector_norm(widened(x), axis=axes, keepdims=True)),
    "ReduceLogSum": _reduction(lambda x, axes: op("log", _sum(widened(x), axes))),
    "ReduceLogSumExp": _reduction(_plain("logsumexp")),
    "ReduceMax": _reduction(partial(extreme, prims.MAX)),
    "ReduceMean": _reduction(_plain("mean")),
    "ReduceMin": _reduction(partial(extreme, prims.MIN)),
    "ReduceProd": _reduction(_plain("prod")),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda x, axes: _sum(op("square", widened(x)), axes)),
}
