"""Generates an argsort, in scratch memory: a radix sort for long rows, and a sorting network for short ones.

Both sort unsigned keys that carry their positions along, and both are stable.
"""

from __future__ import annotations

from dataclasses import dataclass

from zyxc.compiler.backends.cpu.core import Core, fitted
from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.backends.cpu.emit.scratch import Matrix, Scratch
from zyxc.compiler.backends.cpu.emit.tasks import Tasks, count_units, each_unit
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol, bounds, ceil_div, typical
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.shares import is_ragged
from zyxc.compiler.kernel.work import points, volume

SORT_PRICE = 64
MOST_NETWORKED = 64
"""For each lane that it fills, a sorting network suits rows of about this many elements."""


def sort_schedules(kernel: Kernel, core: Core) -> list[NetworkSchedule | RadixSchedule]:
    row, ops = kernel.stores[0].loops, volume(kernel.outer + kernel.stores[0].loops) * SORT_PRICE
    # Wider digits save passes, but their buckets take longer to clear than a short row takes to sort.
    widths = [11, 8] if points(row) >= 1 << 13 and _key_bits(kernel) > 16 else [8]
    radix = [RadixSchedule(bits, core.tasks(ops, 1, volume(kernel.outer))) for bits in widths]
    rows = max(reversed(kernel.outer), key=lambda loop: min(typical(loop.extent), 32), default=None)
    lanes = fitted(core.vector_bytes // 8, rows) if rows else 1
    units = count_units(kernel, {rows: lanes} if rows else {})
    network = NetworkSchedule(rows, lanes, core.tasks(ops, 1, units))
    if bounds(volume(row))[1] > 8 * lanes * MOST_NETWORKED:
        return [*radix]
    return [network, *radix] if points(row) <= lanes * MOST_NETWORKED else [*radix, network]


@dataclass(frozen=True)
class RadixSchedule:
    """Deals a row into buckets by each digit of its keys, the lowest first."""

    digit_bits: int
    tasks: Tasks

    def __str__(self) -> str:
        return f"radix sort by {self.digit_bits} bits, {self.tasks}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        f, kernel = origin.f, origin.kernel
        loop, half, buckets = kernel.stores[0].loops[0], _half_item(kernel), 1 << self.digit_bits
        length, item = origin.index(loop.extent), f"i{2 * half}"
        digits = ceil_div(_key_bits(kernel), self.digit_bits)
        buffers = [scratch.take((loop.extent + 1) * (half // 4)) for _ in range(2)]
        counts = Matrix(scratch.take(digits * buckets * half // 8), f"i{half}", buckets)

        def bucket(of: Reg, digit: Reg) -> Reg:
            key = of.binary("lshr", half).cast("trunc", "i64")
            return key.binary("lshr", digit * self.digit_bits) & buckets - 1

        def count(of: Reg, digit: Reg) -> Reg:
            before = counts.load(digit, bucket(of, digit))
            counts.store(digit, bucket(of, digit), before + 1)
            return before.cast("zext", "i64")

        with each_unit(origin, {}, self.tasks) as (row, _, _):
            with f.loop(0, digits * buckets) as step:
                counts.store(0, step.index, f.literal(0, counts.element))
            with f.loop(0, length) as step:
                new = _key(row.at({loop: step.index})).cast("zext", item) << half
                f.store(buffers[0].offset(item, step.index), new | step.index.cast("zext", item))
                for number in range(digits):
                    count(new, f.literal(number))
            with f.loop(0, digits, buffers) as digit:
                source, target = digit.carried
                # A digit that all keys share orders nothing. Small integers have many.
                like_first = counts.load(digit.index, bucket(f.load(source, item), digit.index))
                differs = like_first.cast("zext", "i64") < length
                with f.only_if(differs):
                    _counts_to_starts(counts.shifted(digit.index, 0), buckets)
                    with f.loop(0, length) as step:
                        dealt = f.load(source.offset(item, step.index), item)
                        f.store(target.offset(item, count(dealt, digit.index)), dealt)
                digit.carried = [differs.select(target, source), differs.select(source, target)]
            with f.loop(0, length) as step:
                position = f.load(digit.carried[0].offset(item, step.index), item).cast("trunc", f"i{half}")
                _store(row.at({loop: step.index}), position)


@dataclass(frozen=True)
class NetworkSchedule:
    """Batcher's merge exchange. Which items it compares depends on no key, so each lane sorts a row of its own."""

    rows: Symbol | None
    lanes: int
    tasks: Tasks

    def __str__(self) -> str:
        return f"sorting network{f' in {self.lanes} lanes along {self.rows}' * bool(self.rows)}, {self.tasks}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        f, kernel, lanes = origin.f, origin.kernel, self.lanes
        loop, is_packed = kernel.stores[0].loops[0], _half_item(kernel) == 32
        length = origin.index(loop.extent)
        words = [Matrix(scratch.take(loop.extent * lanes * 8), "i64", lanes) for _ in range(2 - is_packed)]
        with each_unit(origin, {self.rows: lanes} if self.rows else {}, self.tasks) as (rows, blocks, _):
            if self.rows:
                rows = rows.along(self.rows, blocks[0], lanes, masked=is_ragged(self.rows, lanes))
            with f.loop(0, length) as step:
                key = _key(rows.at({loop: step.index})).cast("zext", "i64")
                item = [key << 32 | step.index] if is_packed else [key, step.index]
                for word, part in zip(words, item, strict=True):
                    word.store(step.index, 0, part.stretch(lanes))
            _merge_exchange(words, length)
            with f.loop(0, length) as step:
                last = words[-1].load(step.index, 0, lanes)
                _store(rows.at({loop: step.index}), last.cast("trunc", "i32") if is_packed else last)


def _sorted_value(kernel: Kernel) -> int:
    return kernel.reductions[kernel.stores[0].value].arg


def _key_bits(kernel: Kernel) -> int:
    return _key_dtype(kernel).widened.bits


def _key_dtype(kernel: Kernel) -> DType:
    return kernel.values[_sorted_value(kernel)].dtype


def _half_item(kernel: Kernel) -> int:
    """An item is a key above a position, and each takes this many bits."""
    return 32 if _key_bits(kernel) <= 32 and bounds(kernel.stores[0].loops[0].extent)[1] < 2**32 else 64


def _key(point: Point) -> Reg:
    """An unsigned integer that sorts as the element does, with both zeros equal and NaN last."""
    kernel = point.kernel
    x, dtype = point.value(_sorted_value(kernel)), _key_dtype(kernel)
    if not dtype.is_float:
        return x ^ 1 << dtype.bits - 1 if dtype.kind == "i" else x
    width = dtype.widened.bits
    bits = (x + 0.0).cast("bitcast", f"i{width}")
    return (~x.is_nan()).select(bits ^ (bits >> width - 1 | 1 << width - 1), -1)


def _store(point: Point, position: Reg) -> None:
    point.values[point.kernel.stores[0].value] = position.cast("zext", "i64")
    point.store(point.kernel.stores)


def _counts_to_starts(counts: Matrix, buckets: int) -> None:
    f = counts.start.function
    with f.loop(0, buckets, [f.literal(0, counts.element)]) as bucket:
        [start], count = bucket.carried, counts.load(0, bucket.index)
        counts.store(0, bucket.index, start)
        bucket.carried = [start + count]


def _merge_exchange(words: list[Matrix], length: Reg) -> None:
    """For each bit of a position, from the highest, orders pairs that differ in it, at falling distances."""
    f, one = length.function, length.like(1)
    levels = 64 - f.call("llvm.ctlz.i64", [length.at_least(1) - 1, f.literal(0, "i1")], "i64", 1)
    with f.loop(0, levels) as level, f.loop(0, level.index + 1) as round:
        bit, is_first = levels - 1 - level.index, round.index.equals(0)
        run = one << bit
        start = (~is_first).select(run, 0)
        distance = is_first.select(run, (one << levels - round.index) - run)
        # The lower items of the pairs lie in every other run, from `start` on.
        reach = (length - distance - start).at_least(0)
        with f.loop(0, (reach >> bit + 1 << bit) + (reach & run * 2 - 1).at_most(run)) as pair:
            low = start + pair.index + (pair.index & -run)
            _order(words, low, low + distance)


def _order(words: list[Matrix], low: Reg, high: Reg) -> None:
    first, second = ([word.load(place, 0, word.stride) for word in words] for place in (low, high))
    if len(words) == 1:
        pairs = [(first[0].intrinsic("umin", second[0]), first[0].intrinsic("umax", second[0]))]
    else:
        swaps = first[0].compare("ugt", second[0]) | first[0].equals(second[0]) & (first[1] > second[1])
        pairs = [(swaps.select(b, a), swaps.select(a, b)) for a, b in zip(first, second, strict=True)]
    for word, (lesser, greater) in zip(words, pairs, strict=True):
        word.store(low, 0, lesser)
        word.store(high, 0, greater)
