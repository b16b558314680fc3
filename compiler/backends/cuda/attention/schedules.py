"""Picks the schedules of attention that are worth timing. The first has the largest tiles that fill a GPU."""

from collections.abc import Iterator
from dataclasses import replace

from zyxc.compiler.backends.cuda.attention.tiled_kernel import AttentionSchedule
from zyxc.compiler.backends.cuda.contraction.schedules import (
    RESULT_BYTES,
    halvings,
    likeliest_first,
    planned,
    tensor_core_dtype,
)
from zyxc.compiler.backends.cuda.contraction.tiles import FRAGMENT, ScalarTile, TensorTile, Tile
from zyxc.compiler.backends.cuda.emit.access import PACK_BYTES
from zyxc.compiler.backends.cuda.emit.writer import MOST_SHARED_BYTES, WARP
from zyxc.compiler.backends.interface import Variant
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import ceil_div, fixed
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.shares import even_share, power_of_two
from zyxc.compiler.kernel.work import points


def attention_variants(kernel: Kernel, architecture: str) -> list[Variant]:
    parts = kernel.attention
    rows, columns = planned(parts.rows), planned(parts.columns)
    lines = rows if parts.softmax else max(rows, columns)
    # Totals are kept for a gradient, whose scores must round as these did. Its weights are too wide for halves.
    is_inference = bool(parts.softmax) and all(parts.features in store.loops for store in kernel.stores)
    operands = (*(id for p in parts.scores for id in (p.left, p.right)), parts.results[0].right)
    half = tensor_core_dtype(kernel, architecture, operands) if is_inference else None
    sizes = dict.fromkeys(max(FRAGMENT, power_of_two(lines, most)) for most in (64, 32, 16))
    found = [each for kept in sizes if (each := next(_attention(kernel, half, kept), None))]

    def blocks(schedule: AttentionSchedule) -> int:
        return points(kernel.outer) * ceil_div(lines, schedule.score_tile.rows)

    return [Variant.of(kernel, schedule) for schedule in likeliest_first(found, blocks)]


def _attention(kernel: Kernel, half: DType | None, kept: int) -> Iterator[AttentionSchedule]:
    """Those that keep this many lines and fit, with the longest slabs first."""
    parts = kernel.attention
    dtype, features = half or kernel.values[parts.scores[0].total].dtype, fixed(parts.features.extent)
    scores: Tile
    results: Tile
    if half:
        scores = TensorTile(kept, 2 * WARP, kept // FRAGMENT, 1, 1)
        results = replace(scores, columns=even_share(features, 128, FRAGMENT))
    else:
        scores = ScalarTile(kept, WARP, 16, 8, 1)
        run = power_of_two(ceil_div(features, scores.across), PACK_BYTES // dtype.itemsize)
        each = RESULT_BYTES // dtype.itemsize // scores.share[0] // (1 if parts.softmax else 2)
        widest = min(each * scores.across, 512 // dtype.itemsize)
        if kept > FRAGMENT and widest < min(features, 512 // dtype.itemsize):
            return  # Fewer lines are better than computing the scores for each part of the features.
        results = replace(scores, columns=even_share(features, widest, scores.across * run), runs=(1, run))
    totals_bytes = 2 * kept * dtype.widened.itemsize
    for longest in halvings(1024 // dtype.itemsize, FRAGMENT):
        slab = even_share(fixed(parts.depth.extent), longest, scores.steps_at_once(dtype))
        schedule = AttentionSchedule(scores, results, dtype, slab)
        if schedule.shared_bytes(parts) + totals_bytes <= MOST_SHARED_BYTES:
            yield schedule
