"""Generates an argsort: a merge sort of each row, in scratch memory.

Each element becomes one unsigned integer, its key above its position, so no two are equal and the sort is stable.
"""

from dataclasses import dataclass

from zyxc.compiler.cpu.emitter import Reg
from zyxc.compiler.cpu.point import Point
from zyxc.compiler.cpu.scratch import Scratch
from zyxc.compiler.cpu.tasks import Tasks, each_unit
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import bounds


@dataclass(frozen=True)
class SortSchedule:
    tasks: Tasks

    def __str__(self) -> str:
        return f"merge sort, {self.tasks}"

    def generate(self, origin: Point, scratch: Scratch) -> None:
        f, kernel = origin.f, origin.kernel
        [store] = kernel.stores
        [loop], [key] = store.loops, kernel.needs[store.value]
        length, dtype = origin.index(loop.extent), kernel.values[key].dtype
        half = 32 if dtype.bits <= 32 and bounds(loop.extent)[1] < 2**32 else 64
        item = f"i{2 * half}"
        # The spare item lets a merge read one past the end of a run.
        buffers = [scratch.take((loop.extent + 1) * (half // 4)) for _ in range(2)]
        levels = 64 - f.call("llvm.ctlz.i64", [length.at_least(1) - 1, f.literal(0, "i1")], "i64", 1)
        with each_unit(origin, [outer.extent for outer in kernel.outer], self.tasks) as unit:
            row = origin.at(dict(zip(kernel.outer, unit.coordinates, strict=True)))
            with f.loop(0, length) as step:
                ordinal = _ordinal(row.at({loop: step.index}).value(key), dtype).cast("zext", item)
                f.store(buffers[0].offset(item, step.index), ordinal << half | step.index.cast("zext", item))
            with f.loop(0, levels, buffers) as level:
                source, target = level.carried
                _merge_runs(source, target, item, f.literal(1) << level.index, length)
                level.carried = [target, source]
            with f.loop(0, length) as step:
                point = row.at({loop: step.index})
                position = f.load(level.carried[0].offset(item, step.index), item).cast("trunc", f"i{half}")
                point.values[store.value] = position.cast("zext", "i64")
                point.store([store])


def _ordinal(x: Reg, dtype: DType) -> Reg:
    """An unsigned integer that sorts as `x` does, with both zeros equal and NaN last."""
    if not dtype.is_float:
        return x ^ 1 << dtype.bits - 1 if dtype.kind == "i" else x
    width = dtype.widened.bits
    bits = (x + 0.0).cast("bitcast", f"i{width}")
    return (~x.is_nan()).select(bits ^ (bits >> width - 1 | 1 << width - 1), -1)


def _merge_runs(source: Reg, target: Reg, item: str, width: Reg, length: Reg) -> None:
    f = source.function
    with f.loop(0, length.ceil_div(width * 2)) as pair:
        start = pair.index * width * 2
        middle, stop = (start + width).at_most(length), (start + width * 2).at_most(length)
        with f.loop(start, stop, [start, middle]) as step:
            left, right = step.carried
            a, b = f.load(source.offset(item, left), item), f.load(source.offset(item, right), item)
            takes_left = (left < middle) & (right.equals(stop) | a.compare("ult", b))
            f.store(target.offset(item, step.index), takes_left.select(a, b))
            step.carried = [left + takes_left.cast("zext", "i64"), right + (~takes_left).cast("zext", "i64")]
