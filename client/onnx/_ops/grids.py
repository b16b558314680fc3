"""ONNX's GridSample, as a weighted sum over the neighbours of each point."""

from functools import reduce
from itertools import product

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.typecheck.extents import mismatch
from zyxc.onnx._ops.context import (
    Lowering,
    NodeContext,
    add,
    multiply,
    one_of,
    op,
    positions,
    unsupported,
    where,
    widened,
)

MOST_AXES = 3
"""A point has 2 neighbours along each."""


def grid_sample(
    site: NodeContext,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    rank = x.ndim - 2
    if grid.ndim != x.ndim or grid.shape[-1] != rank or grid.shape[0] != x.shape[0]:
        raise mismatch("the grid does not fit", x, grid)
    one_of("mode", mode, "linear", "bilinear", "nearest", "cubic", "bicubic")
    if "cubic" in mode or not 0 < rank <= MOST_AXES or not x.dtype.is_float:
        raise unsupported(f"the mode {mode!r} on {x.type}")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    taps = []
    for axis in range(rank):
        # The grid lists the innermost axis first.
        points = widened(op("unstack", grid, axis=-1, index=rank - 1 - axis))
        extent = site.make("size", value=x.shape[2 + axis], dtype=points.dtype).broadcast_to(points.shape)
        taps.append(_neighbours(_place(points, extent, align_corners, padding_mode), extent, mode))
    channels_last, terms = op("moveaxis", widened(x), source=1, destination=-1), []
    for corner in product(*taps):
        indices, weights = zip(*corner, strict=True)
        weight = op("expand_dims", reduce(multiply, weights), axis=-1)
        values = op("getitem", channels_last, positions(indices[0], 0), *indices, key=["array"] * (rank + 1))
        terms.append(where(weight.equals(0), 0, multiply(values, weight)))
    return op("moveaxis", reduce(add, terms), source=-1, destination=1).astype(x.dtype)


def _place(points: Value, extent: Value, align_corners: int, padding_mode: str) -> Value:
    """From coordinates, which run from -1 to 1, to positions along an axis."""
    if padding_mode == "reflection":
        points = (op("abs", points) > 1).select(op("abs", op("remainder", points - 1, 4) - 2) - 1, points)
    places = (points + 1) / 2 * (extent - 1) if align_corners else ((points + 1) * extent - 1) / 2
    return places if padding_mode == "zeros" else op("clip", places, 0, extent - 1)


def _neighbours(places: Value, extent: Value, mode: str) -> list[tuple[Value, Value]]:
    """The index and weight of each neighbour. One that lies outside has no weight."""
    below = op("floor", places)
    pairs = [(below, below + 1 - places), (below + 1, places - below)]
    result = []
    for place, weight in [(op("round", places), places.like(1))] if mode == "nearest" else pairs:
        is_inside = op("logical_and", place >= 0, place < extent)
        result.append((is_inside.select(place, 0).astype(DType.INT64), is_inside.select(weight, 0)))
    return result


LOWERINGS: dict[str, Lowering] = {"GridSample": grid_sample}
