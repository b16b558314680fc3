"""Scales the rows of float32 weights by powers of two, so that float16 terms can hold them on the tensor cores."""

from zyxc.compiler.backends.cuda.attention.online_softmax import across_lanes
from zyxc.compiler.backends.cuda.contraction.tiles import Tile, unrolled
from zyxc.compiler.backends.cuda.emit.writer import Writer
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType

SOFTMAX_SCALE = 1 << 15
"""For weights whose largest is 1."""

_SCALE_FOR = """
// The power of two that brings a magnitude between 2^14 and 2^15, or as near as a normal float's reciprocal can.
__device__ inline float float16_scale_for(float magnitude) {
  const int exponent = (int)(__float_as_uint(magnitude) >> 23) - 127;
  return __uint_as_float((unsigned)(min(14 - exponent, 126) + 127) << 23);
}
"""


class RunningScale:
    """For weights of any size, such as a gradient's. A row's scale suits its largest so far, and its sums follow."""

    def __init__(self, w: Writer, weight_tile: Tile, sum_tile: Tile, sums: str) -> None:
        self._w, self._weight_tile, self._sum_tile, self._sums = w, weight_tile, sum_tile, sums
        self._scales = w.fresh("scales")
        w.helpers["float16_scale_for"] = _SCALE_FOR
        w.line(f"float {self._scales}[{sum_tile.share[0]}];")
        with unrolled(w, sum_tile.share[0]) as i:
            w.line(f"{self._scales}[{i}] = float16_scale_for(0);")

    def apply(self, weights: str) -> None:
        w, tile = self._w, self._weight_tile
        with unrolled(w, tile.share[0]) as i:
            largest, old = w.variable("float", "0", "largest"), f"{self._scales}[{i}]"
            with unrolled(w, tile.share[1]) as j:
                w.line(f"{largest} = fmax({largest}, fabs({weights}[{i}][{j}]));")
            largest = across_lanes(w, prims.MAXIMUM, largest, DType.FLOAT32, tile.lanes_in_row)
            scale = w.variable("float", f"fmin({old}, float16_scale_for({largest}))", "scale")
            scale_row(w, self._sum_tile, self._sums, i, f"{scale} / {old}")
            scale_row(w, tile, weights, i, scale)
            w.line(f"{old} = {scale};")

    def undo(self) -> None:
        with unrolled(self._w, self._sum_tile.share[0]) as i:
            scale_row(self._w, self._sum_tile, self._sums, i, f"1 / {self._scales}[{i}]")


def scale_row(w: Writer, tile: Tile, array: str, i: str, factor: str) -> None:
    factor = w.variable("const float", factor, "factor")
    with unrolled(w, tile.share[1]) as j:
        w.line(f"{array}[{i}][{j}] *= {factor};")
