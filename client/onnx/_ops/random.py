"""ONNX's ops that draw random numbers. Each call brings a key, and each node has a stream of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.ops.random import SIGNIFICANT_BITS
from zyxc.compiler.ir.sizes import Shape
from zyxc.onnx._ops.context import Lowering, NodeContext, op, unsupported, widened
from zyxc.onnx._values import dtype_of


def _fractions(site: NodeContext, shape: Shape, dtype: DType, seed: float | None) -> Value:
    """From 0 up to 1. A seed gives the same ones in the first call of every Program, and so on."""
    if site.found.is_in_body:
        raise unsupported("drawing random numbers in a loop or a branch that depends on data")
    if not dtype.is_float:
        raise BadTypeError(f"random numbers are floats, not {dtype}")
    return op("random_uniform", site.new_key(seed), shape=shape, bits=SIGNIFICANT_BITS[dtype])


def _uniform(
    site: NodeContext,
    shape: Shape,
    dtype: DType,
    *,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return (_fractions(site, shape, dtype, seed) * (high - low) + low).astype(dtype)


def _normal(
    site: NodeContext,
    shape: Shape,
    dtype: DType,
    *,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    pairs = _fractions(site, (2, *shape), dtype.widened, seed)
    return (op("box_muller", *(op("unstack", pairs, index=n) for n in (0, 1))) * scale + mean).astype(dtype)


def _of_shape(draw: Callable[..., Value]) -> Lowering:
    def lowering(site: NodeContext, *, shape: Sequence[int], dtype: int = 1, **settings: Any) -> Value:
        return draw(site, tuple(shape), dtype_of(dtype), **settings)

    return lowering


def _like(draw: Callable[..., Value]) -> Lowering:
    def lowering(site: NodeContext, x: Value, *, dtype: int = 0, **settings: Any) -> Value:
        return draw(site, x.shape, dtype_of(dtype) if dtype else x.dtype, **settings)

    return lowering


def bernoulli(site: NodeContext, chances: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    is_one = _fractions(site, chances.shape, chances.dtype.widened, seed) < widened(chances)
    return is_one.astype(dtype_of(dtype) if dtype else chances.dtype)


def multinomial(
    site: NodeContext, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    if logits.ndim != 2:
        raise BadValueError(f"its input must have 2 axes, not {logits.ndim}")
    ends = op("cumulative_sum", op("softmax", logits.astype(DType.FLOAT64), axis=-1), axis=1)
    ends = op("expand_dims", ends, axis=1)
    points = _fractions(site, (logits.shape[0], sample_size, 1), DType.FLOAT32, seed)
    points = op("multiply", points, op("slice", ends, axis=2, start=-1))
    return op("count_nonzero", op("less_equal", ends, points), axis=2).astype(dtype_of(dtype))


LOWERINGS: dict[str, Lowering] = {
    "Bernoulli": bernoulli,
    "Multinomial": multinomial,
    "RandomNormal": _of_shape(_normal),
    "RandomNormalLike": _like(_normal),
    "RandomUniform": _of_shape(_uniform),
    "RandomUniformLike": _like(_uniform),
}
