"""Generates an argsort: a merge sort of each row, in scratch memory.

Each element becomes one unsigned integer, its key above its position, so no two are equal and the sort is stable.
"""

from dataclasses import dataclass

from zyxc.compiler.cpu.emitter import Function, Reg
from zyxc.compiler.cpu.point import Point
from zyxc.compiler.cpu.tasks import each_unit
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.kernel.description import Kernel


@dataclass(frozen=True)
class SortSchedule:
    tasks: int

    def __str__(self) -> str:
        return f"merge sort, {self.tasks} task{'s' * (self.tasks > 1)}"


def generate(f: Function, kernel: Kernel, schedule: SortSchedule) -> int:
    """Writes the kernel into `f`, and returns the bytes of scratch memory that it needs."""
    [store] = kernel.stores
    [loop], [key] = store.loops, kernel.needs[store.value]
    length, dtype = fixed(loop.extent), kernel.values[key].dtype
    half = 32 if dtype.bits <= 32 and length < 2**32 else 64
    item = f"i{2 * half}"
    with each_unit(f, [fixed(outer.extent) for outer in kernel.outer], schedule.tasks) as unit:
        row = Point(f, kernel).at(dict(zip(kernel.outer, unit.coordinates, strict=True)))
        with f.loop(0, length) as step:
            ordinal = _ordinal(row.at({loop: step.index}).value(key), dtype).cast("zext", item)
            f.store(f.scratch.offset(item, step.index), ordinal << half | step.index.cast("zext", item))
        # The spare item lets a merge read one past the end of a run.
        halves = [f.scratch, f.scratch.offset(item, length + 1)]
        with f.loop(0, (length - 1).bit_length(), halves) as level:
            source, target = level.carried
            _merge_runs(f, source, target, item, f.literal(1) << level.index, length)
            level.carried = [target, source]
        with f.loop(0, length) as step:
            point = row.at({loop: step.index})
            position = f.load(level.carried[0].offset(item, step.index), item).cast("trunc", f"i{half}")
            point.values[store.value] = position.cast("zext", "i64")
            point.store([store])
    return 2 * (length + 1) * half // 4


def _ordinal(x: Reg, dtype: DType) -> Reg:
    """An unsigned integer that sorts as `x` does, with both zeros equal and NaN last."""
    if not dtype.is_float:
        return x ^ 1 << dtype.bits - 1 if dtype.kind == "i" else x
    width = dtype.widened.bits
    bits = (x + 0.0).cast("bitcast", f"i{width}")
    return (~x.is_nan()).select(bits ^ (bits >> width - 1 | 1 << width - 1), -1)


def _merge_runs(f: Function, source: Reg, target: Reg, item: str, width: Reg, length: int) -> None:
    with f.loop(0, (width * 2 + (length - 1)) // (width * 2)) as pair:
        start = pair.index * width * 2
        middle, stop = (
            (start + width).intrinsic("smin", length),
            (start + width * 2).intrinsic("smin", length),
        )
        with f.loop(start, stop, [start, middle]) as step:
            left, right = step.carried
            a, b = f.load(source.offset(item, left), item), f.load(source.offset(item, right), item)
            takes_left = (left < middle) & (right.equals(stop) | a.compare("ult", b))
            f.store(target.offset(item, step.index), takes_left.select(a, b))
            step.carried = [left + takes_left.cast("zext", "i64"), right + (~takes_left).cast("zext", "i64")]
