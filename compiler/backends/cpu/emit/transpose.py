"""Loads and stores whose lanes are not side by side, done with whole vectors and shuffles.

A gather or a scatter takes several cycles for each lane, and a shuffle about one for them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from zyxc.compiler.backends.cpu.emit import numbers
from zyxc.compiler.backends.cpu.emit.access import is_scattered, plain_stride
from zyxc.compiler.backends.cpu.emit.blocks import transpose_square
from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.backends.cpu.emit.scratch import Matrix, Scratch
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size, Symbol, ceil_div, fixed, round_up, stride
from zyxc.compiler.kernel.description import Kernel, Load, Store
from zyxc.compiler.kernel.shares import is_ragged

MOST_INTERLEAVED = 6
"""Parting n interleaved vectors takes about n * n shuffles. Past this many, transposing a square is as quick."""


def short_step(kernel: Kernel, id: int, loop: Symbol) -> int | None:
    """If a value is a load that runs along `loop` backwards, or skipping a few elements: its step."""
    if id in kernel.loads and not kernel.needs[id]:
        step = stride(kernel.loads[id].index, loop)
        if isinstance(step, int) and step not in (0, 1) and abs(step) <= MOST_INTERLEAVED:
            return step
    return None


def load_by_steps(point: Point, load: Load, loop: Symbol, step: int) -> Reg:
    """Reads from the lowest lane's element to the highest's, and picks the lanes out."""
    f, lanes, element = point.f, point.lanes, numbers.memory_element(load.dtype)
    low = min(0, step * (lanes - 1))
    places = [step * lane - low for lane in range(lanes)]
    start = _first_address(point, load.operand, load.dtype, load.index, loop).offset(element, low)
    conditions = [
        *(point.index(predicate) > -1 for predicate in load.predicates),
        *filter(None, [point.mask]),
    ]
    offsets = [*range(0, max(places) + 1 - lanes, lanes), max(places) + 1 - lanes]

    def piece(offset: int) -> Reg:
        mask = None
        if conditions:
            wanted, never = reduce(Reg.__and__, conditions).stretch(lanes), f.literal(0, "i1").stretch(lanes)
            owners = [places.index(at) if at in places else lanes for at in range(offset, offset + lanes)]
            mask = wanted.shuffle(owners, never)
        return f.load_input(start.offset(element, offset), element, lanes, mask)

    last = (len(offsets) - 1) * lanes
    picks = [at if at < last else at - offsets[-1] + last for at in places]
    return numbers.from_memory(_picked([piece(offset) for offset in offsets], picks), load.dtype)


def transposed_loads(kernel: Kernel, rows: Symbol, along: Symbol, lanes: int) -> list[int]:
    """The loads that run along a row in memory, so that a vector of rows would have to gather them."""
    return [
        id
        for id, load in kernel.loads.items()
        if load.dtype is not DType.BOOL
        and plain_stride(kernel, id, along) == 1
        and is_scattered(load.index, rows, lanes)
    ]


def transposed_stores(kernel: Kernel, rows: Symbol, along: Symbol, lanes: int) -> list[Store]:
    return [
        store
        for store in kernel.stores
        if kernel.outputs[store.output].dtype is not DType.BOOL
        and stride(store.index, along) == 1
        and is_scattered(store.index, rows, lanes)
    ]


def is_interleaved(index: Size, rows: Symbol, along: Symbol) -> bool:
    """Whether rows are very short and lie end to end."""
    return along.extent in range(MOST_INTERLEAVED + 1) and stride(index, rows) == along.extent


class TransposedRows:
    """Keeps one row for each lane in scratch memory, transposed so that a step `along` them all is one vector."""

    def __init__(self, kernel: Kernel, scratch: Scratch, rows: Symbol, along: Symbol, lanes: int) -> None:
        def room(id: int) -> Matrix:
            dtype = kernel.values[id].dtype
            start = scratch.take(round_up(along.extent, lanes) * lanes * dtype.widened.itemsize)
            return Matrix(start, numbers.register_element(dtype), lanes)

        self.along, self._kernel, self._rows, self._lanes = along, kernel, rows, lanes
        self.loads = {id: room(id) for id in transposed_loads(kernel, rows, along, lanes)}
        self.stores = {store: room(store.value) for store in transposed_stores(kernel, rows, along, lanes)}

    def read(self, point: Point) -> None:
        """Fills `loads` from the rows that the lanes of `point` stand at."""
        f, lanes = point.f, self._lanes
        for id, room in self.loads.items():
            load = self._kernel.loads[id]
            if is_interleaved(load.index, self._rows, self.along):
                places = self._vectors(point, load.operand, load.dtype, load.index)
                element = numbers.memory_element(load.dtype)
                vectors = [numbers.from_memory(f.load_input(at, element, lanes), load.dtype) for at in places]
                for step in range(len(vectors)):
                    room.store(step, 0, _picked(vectors, range(step, len(vectors) * lanes, len(vectors))))
            else:
                for first, square in self._squares(point):
                    for step, vector in enumerate(transpose_square([row.value(id) for row in square])):
                        room.store(first + step, 0, vector)

    def write(self, point: Point) -> None:
        """Makes the stores whose values wait in `stores`."""
        kernel, lanes = self._kernel, self._lanes
        for store, room in self.stores.items():
            dtype = kernel.outputs[store.output].dtype
            if is_interleaved(store.index, self._rows, self.along):
                places = self._vectors(point, len(kernel.inputs) + store.output, dtype, store.index)
                steps = [room.load(step, 0, lanes) for step in range(len(places))]
                order = [step * lanes + row for row in range(lanes) for step in range(len(places))]
                for number, place in enumerate(places):
                    vector = _picked(steps, order[number * lanes : (number + 1) * lanes])
                    point.f.store(place, numbers.to_memory(vector, dtype))
            else:
                for first, square in self._squares(point):
                    steps = [room.load(first + step, 0, lanes) for step in range(lanes)]
                    for row, vector in zip(square, transpose_square(steps), strict=True):
                        row.values[store.value] = vector
                        row.store([store])

    def _vectors(self, point: Point, argument: int, dtype: DType, index: Size) -> list[Reg]:
        """Where each vector of some interleaved rows starts."""
        start = _first_address(point.at({self.along: point.f.literal(0)}), argument, dtype, index, self._rows)
        count = fixed(self.along.extent)
        return [start.offset(numbers.memory_element(dtype), n * self._lanes) for n in range(count)]

    def _squares(self, point: Point) -> Iterator[tuple[Reg, list[Point]]]:
        """Loops over the vectors of a row. Gives the first step of one, and that vector in each row."""
        lanes, masked = self._lanes, is_ragged(self.along, self._lanes)
        with point.f.loop(0, point.index(ceil_div(self.along.extent, lanes))) as block:
            rows = [_in_lane(point, self._rows, lane) for lane in range(lanes)]
            square = [row.along(self.along, block.index, lanes, masked=masked) for row in rows]
            yield block.index * lanes, square


def _in_lane(point: Point, loop: Symbol, lane: int) -> Point:
    return Point(point.f, point.kernel, point.bound | {loop: point.first(loop) + lane})


def _first_address(point: Point, argument: int, dtype: DType, index: Size, loop: Symbol) -> Reg:
    return _in_lane(point, loop, 0).address(argument, dtype, index)[0]


def _picked(vectors: Sequence[Reg], picks: Sequence[int]) -> Reg:
    """The lanes at `picks`, counting on through all the vectors."""
    lanes = vectors[0].lanes
    first, *others = sorted({pick // lanes for pick in picks})
    result = vectors[first].shuffle([pick % lanes for pick in picks])
    for other in others:
        merged = [lanes + pick % lanes if pick // lanes == other else n for n, pick in enumerate(picks)]
        result = result.shuffle(merged, vectors[other])
    return result
