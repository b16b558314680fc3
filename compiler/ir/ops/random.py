"""Random bits as a pure function of a key and a position, so that they fuse into whatever uses them.

The generator is SplitMix64, by Steele, Lea and Flood, whose n-th output needs none before it. The seed's
generator gives each stream a seed of its own.
"""

import math

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadTypeError
from zyxc.compiler.ir.sizes import Shape, product
from zyxc.compiler.ir.typecheck.attributes import check_sizes
from zyxc.compiler.ir.typecheck.extents import check_shape_limits

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
SIGNIFICANT_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}
"""A random fraction with no more bits than these is exact, and so never rounds to 1."""


def random_bits(key: Value, /, *, shape: Shape, dtype: DType = DType.UINT32) -> Value:
    if key.type != (DType.UINT64, (2,)):
        raise BadTypeError(f"a key is uint64[2], a seed and a stream's number, not {key.type}")
    if dtype not in (DType.UINT32, DType.UINT64):
        raise BadTypeError(f"random bits are uint32 or uint64, not {dtype}")
    positions = key.iota(product(check_sizes(check_shape_limits(shape)))).astype(DType.UINT64)
    bits = _split_mix(_split_mix(key.slice(0, 0, 1), key.slice(0, 1, 1)), positions)
    if dtype is DType.UINT32:
        bits = bits.apply(prims.BITWISE_RIGHT_SHIFT, 32)
    return bits.astype(dtype).reshape(shape)


def random_uniform(key: Value, /, *, shape: Shape, bits: int) -> Value:
    """Multiples of `2**-bits` in [0, 1), in the first of float32 and float64 that holds them all."""
    is_single = bits <= SIGNIFICANT_BITS[DType.FLOAT32]
    signed, dtype = (DType.INT32, DType.FLOAT32) if is_single else (DType.INT64, DType.FLOAT64)
    whole = random_bits(key, shape=shape, dtype=DType.UINT64).apply(prims.BITWISE_RIGHT_SHIFT, 64 - bits)
    return whole.astype(signed).astype(dtype) * 2.0**-bits


def box_muller(radius: Value, angle: Value, /) -> Value:
    """Standard normal values, from two independent draws of `random_uniform`."""
    return ((1 - radius).apply(prims.LOG) * -2).apply(prims.SQRT) * (angle * math.tau).apply(prims.COS)


def _split_mix(seed: Value, positions: Value) -> Value:
    state = (seed + GOLDEN_GAMMA).broadcast_to(positions.shape) + positions * GOLDEN_GAMMA
    state = _fold(state, 30) * 0xBF58476D1CE4E5B9
    return _fold(_fold(state, 27) * 0x94D049BB133111EB, 31)


def _fold(x: Value, shift: int) -> Value:
    return x.apply(prims.BITWISE_XOR, x.apply(prims.BITWISE_RIGHT_SHIFT, shift))
