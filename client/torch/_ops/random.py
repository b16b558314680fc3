"""ATen's random draws. They follow `torch.manual_seed`, but are not the numbers that eager mode draws."""

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.ops.random import SIGNIFICANT_BITS, box_muller
from zyxc.torch._ops.context import Call, Operand, Table, aten, require


def _draw(c: Call, op: str, generator: object = None, **attrs: object) -> Value:
    require(generator is None, "a generator of its own")
    with c.builder.hiding(False):  # The generator's own constants owe nothing to the op's arguments.
        return c(op, c.random_key(), shape=c.shape, **attrs)


def _bits(c: Call) -> Value:
    return _draw(c, "random_bits", dtype=DType.UINT64)


def _fractions(c: Call, dtype: DType, generator: object = None) -> Value:
    """From 0 up to but not including 1, even once they are rounded to `dtype`."""
    return _draw(c, "random_uniform", generator, bits=SIGNIFICANT_BITS[dtype])


def _rand(c: Call, like: object, *, generator: object = None, **layout: object) -> Value:
    return _fractions(c, c.dtype, generator)


def _uniform(c: Call, like: object, low: float = 0, high: float = 1, *, generator: object = None) -> Value:
    return _fractions(c, c.dtype, generator) * (high - low) + low


def _randn(c: Call, like: object, *, generator: object = None, **layout: object) -> Value:
    return box_muller(*(_fractions(c, c.dtype.widened, generator) for _ in range(2)))


def _normal(c: Call, like: object, mean: Operand = 0, std: Operand = 1, *, generator: object = None) -> Value:
    return c("add", c("multiply", _randn(c, like, generator=generator), c.wide(std)), c.wide(mean))


def _integers(c: Call, low: Operand, high: Operand) -> Value:
    low, high = c.cast(low, DType.INT64), c.cast(high, DType.INT64)
    steps = c("remainder", _bits(c), (high - low).astype(DType.UINT64))
    return c.cast(c("add", steps.astype(DType.INT64), low))


def _bernoulli(c: Call, x: Value, p: Operand | None = None, *, generator: object = None) -> Value:
    chance = c.cast(x if p is None else p, DType.FLOAT32)
    return c.cast(c("less", _fractions(c, DType.FLOAT32, generator), chance))


def _dropout(c: Call, x: Value, p: float, train: bool | None) -> list[Value]:
    is_kept = _fractions(c, DType.FLOAT32) >= (0 if train is False else p)
    scale = 1 if train is False else 0 if p == 1 else 1 / (1 - p)
    return [c.wide(x) * is_kept.astype(c.dtype.widened) * scale, is_kept]


RANDOM: Table = {
    **aten("rand rand_like", _rand),
    **aten("randn randn_like", _randn),
    "aten.bernoulli": _bernoulli,
    "aten.native_dropout": _dropout,
    "aten.normal": lambda c, mean, std=1, size=None, generator=None, **layout: _normal(
        c, size, mean, std, generator=generator
    ),
    "aten.normal_functional": _normal,
    "aten.randint.default": lambda c, high, size, **layout: _integers(c, 0, high),
    "aten.randint.low": lambda c, low, high, size, **layout: _integers(c, low, high),
    "aten.randint_like.default": lambda c, like, high, **layout: _integers(c, 0, high),
    "aten.randint_like.low_dtype": lambda c, like, low, high, **layout: _integers(c, low, high),
    "aten.randperm.default": lambda c, n, **layout: c.cast(c("argsort", _bits(c))),
    "aten.uniform": _uniform,
}
