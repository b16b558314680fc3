"""Builds the kernels of a cover, and gives every array that they touch an address."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from zyxc.compiler.ir.sizes import Size, fixed
from zyxc.compiler.kernel.description import Operand
from zyxc.compiler.memory import Lifetime, aligned, lay_out_arena
from zyxc.compiler.plan import Address, KernelCode, Space, Stage, Step, Transfer
from zyxc.compiler.search.catalog import Catalog, Entry
from zyxc.compiler.search.cover import Cover, Launch
from zyxc.compiler.search.egraph import EGraph
from zyxc.compiler.target import Device, opposite


class Use(NamedTuple):
    array: int
    offset: int = 0
    """In bytes."""


@dataclass(frozen=True)
class Run:
    """A launch, with the variant that runs it. One that packs weights for another has no `launch`."""

    entry: Entry
    inputs: tuple[Use, ...]
    outputs: tuple[int, ...]
    launch: Launch | None
    device: Device

    @property
    def written(self) -> dict[int, Size]:
        """The bytes of each output."""
        return dict(zip(self.outputs, map(_nbytes, self.entry.variant.main.kernel.outputs), strict=True))


@dataclass(frozen=True)
class Move:
    """Copies an array to `device`, where it has another number."""

    source: int
    target: int
    nbytes: Size
    device: Device

    @property
    def inputs(self) -> tuple[Use, ...]:
        return (Use(self.source),)

    @property
    def written(self) -> dict[int, Size]:
        return {self.target: self.nbytes}


class Itinerary(NamedTuple):
    """All that each stage does, in order, and the array that becomes each output."""

    prepare: Sequence[Run | Move]
    call: Sequence[Run | Move]
    outputs: Sequence[int | None]


@dataclass(frozen=True)
class Assembly:
    kernels: tuple[KernelCode, ...]
    constants: bytes
    prepare: Stage
    prepared_bytes: Mapping[Device, Size]
    call: Stage


def choose_runs(cover: Cover, catalogs: Mapping[Device, Catalog]) -> tuple[list[Run], list[Run]]:
    """The runs of the prepare stage, and those of a call."""
    packed: dict[tuple[Entry, tuple[Use, ...], Device], int] = {}
    spare = count(-1, -1)

    def run(launch: Launch) -> Run:
        catalog = catalogs[launch.device]
        lowered, rivals = catalog.lowered(launch.group)
        variant = catalog.best(rivals).variant
        uses = [
            Use(launch.inputs[source.position], launch.start(source) * operand.dtype.itemsize)
            for source, operand in zip(lowered.sources, lowered.kernel.inputs, strict=True)
        ]
        if variant.packer:
            packing = (
                catalog.rivals(variant.packer.kernel).best,
                tuple(uses[i] for i in variant.packer.operands),
                launch.device,
            )
            if packing not in packed:
                packed[packing] = next(spare)
            uses.append(Use(packed[packing]))
        inputs = tuple(uses[i] for i in variant.main.operands)
        return Run(rivals.best, inputs, launch.outputs, launch, launch.device)

    prepare, call = [run(launch) for launch in cover.prepare], [run(launch) for launch in cover.call]
    packers = [Run(entry, uses, (array,), None, device) for (entry, uses, device), array in packed.items()]
    return _one_weight_at_a_time(prepare + packers), call


def _one_weight_at_a_time(runs: list[Run]) -> list[Run]:
    """The prepare stage in an order that needs little memory beyond its results.

    Each run waits until the first result that needs it. The largest results come first, while there is room.
    """
    needed_by: dict[int, tuple[int, int]] = {}
    turns = {}
    for number, run in reversed(list(enumerate(runs))):
        written = sum(map(fixed, run.written.values()))
        turn = min((needed_by[x] for x in run.outputs if x in needed_by), default=(-written, number))
        for use in run.inputs:
            needed_by[use.array] = min(turn, needed_by.get(use.array, turn))
        turns[number] = turn
    return [runs[number] for number in sorted(range(len(runs)), key=turns.__getitem__)]


def assemble(egraph: EGraph, itinerary: Itinerary, catalogs: Mapping[Device, Catalog]) -> Assembly:
    prepare, call, outputs = itinerary
    homes = {array: Address(Space.OUTPUT, j, 0) for j, array in enumerate(outputs) if array is not None}
    constants = bytearray()
    read = {use.array for work in (*prepare, *call) for use in work.inputs}
    for array in sorted(array for array in read if 0 <= array < len(egraph.classes)):
        node = egraph.classes[array].nodes[0]
        if node.op == "input":
            homes[array] = Address(Space.INPUT, node.attrs[0], 0)
        elif node.op == "constant":
            homes[array] = Address(Space.CONSTANT, 0, len(constants))
            constants += node.attrs[1].ljust(fixed(aligned(len(node.attrs[1]))), b"\0")

    prepared_bytes: dict[Device, Size] = {"cpu": 0, "cuda": 0}
    prepared = {array: (work.device, nbytes) for work in prepare for array, nbytes in work.written.items()}
    for array in dict.fromkeys(use.array for work in call for use in work.inputs if use.array in prepared):
        device, nbytes = prepared[array]
        homes[array] = Address(Space.PREPARED, 0, prepared_bytes[device])
        prepared_bytes[device] += aligned(nbytes)

    distinct = {run.entry.digest: run for run in (*prepare, *call) if isinstance(run, Run)}
    numbers = {digest: number for number, digest in enumerate(distinct)}
    return Assembly(
        tuple(catalogs[run.device].code(run.entry) for run in distinct.values()),
        bytes(constants),
        _stage(prepare, homes, numbers),
        prepared_bytes,
        _stage(call, homes, numbers),
    )


def _stage(works: Sequence[Run | Move], homes: dict[int, Address], numbers: dict[str, int]) -> Stage:
    lifetimes: defaultdict[Device, dict[int, Lifetime]] = defaultdict(dict)
    for turn, work in enumerate(works):
        read = lifetimes[opposite(work.device) if isinstance(work, Move) else work.device]
        for use in work.inputs:
            if use.array not in homes:
                read[use.array] = read[use.array]._replace(last=turn)
        for array, nbytes in work.written.items():
            if array not in homes:
                lifetimes[work.device][array] = Lifetime(turn, turn, nbytes)
    cpu_offsets, arena_bytes = lay_out_arena(lifetimes["cpu"])
    gpu_offsets, gpu_arena_bytes = lay_out_arena(lifetimes["cuda"])
    offsets = cpu_offsets | gpu_offsets

    def address(use: Use, device: Device) -> Address:
        home = homes.get(use.array) or Address(Space.ARENA, 0, offsets[use.array])
        return Address(home.space, home.position, home.offset + use.offset, device)

    def step(work: Run | Move) -> Step | Transfer:
        if isinstance(work, Move):
            source = address(Use(work.source), opposite(work.device))
            return Transfer(source, address(Use(work.target), work.device), work.nbytes)
        arrays = (address(use, work.device) for use in (*work.inputs, *map(Use, work.outputs)))
        sizes = (Address(Space.SIZE, 0, size.expr) for size in work.entry.variant.main.kernel.sizes)
        return Step(numbers[work.entry.digest], (*arrays, *sizes))

    return Stage(tuple(map(step, works)), arena_bytes, gpu_arena_bytes)


def _nbytes(operand: Operand) -> Size:
    return operand.elements * operand.dtype.itemsize
