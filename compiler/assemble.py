"""Builds the kernels of a cover, and gives every array that they touch an address."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from zyxc.compiler.ir.sizes import Size, fixed
from zyxc.compiler.kernel.description import Operand
from zyxc.compiler.memory import Lifetime, aligned, lay_out_arena
from zyxc.compiler.plan import Address, KernelCode, Space, Stage, Step
from zyxc.compiler.search.catalog import Catalog, Entry
from zyxc.compiler.search.cover import Cover, Launch
from zyxc.compiler.search.egraph import EGraph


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


@dataclass(frozen=True)
class Assembly:
    kernels: tuple[KernelCode, ...]
    constants: bytes
    prepare: Stage
    prepared_bytes: Size
    call: Stage


def choose_runs(cover: Cover, catalog: Catalog) -> tuple[list[Run], list[Run]]:
    """The runs of the prepare stage, and those of a call."""
    packed: dict[tuple[Entry, tuple[Use, ...]], int] = {}
    spare = count(-1, -1)

    def run(launch: Launch) -> Run:
        lowered, rivals = catalog.lowered(launch.group)
        variant = rivals.best.variant
        uses = [
            Use(launch.inputs[source.position], launch.start(source) * operand.dtype.itemsize)
            for source, operand in zip(lowered.sources, lowered.kernel.inputs, strict=True)
        ]
        if variant.packer:
            packing = (
                catalog.rivals(variant.packer.kernel).best,
                tuple(uses[i] for i in variant.packer.operands),
            )
            if packing not in packed:
                packed[packing] = next(spare)
            uses.append(Use(packed[packing]))
        return Run(rivals.best, tuple(uses[i] for i in variant.main.operands), launch.outputs, launch)

    prepare, call = [run(launch) for launch in cover.prepare], [run(launch) for launch in cover.call]
    packers = [Run(entry, uses, (array,), None) for (entry, uses), array in packed.items()]
    return _one_weight_at_a_time(prepare + packers), call


def _one_weight_at_a_time(runs: list[Run]) -> list[Run]:
    """The prepare stage in an order that needs little memory beyond its results.

    Each run waits until the first result that needs it. The largest results come first, while there is room.
    """
    needed_by: dict[int, tuple[int, int]] = {}
    turns = {}
    for number, run in reversed(list(enumerate(runs))):
        written = sum(fixed(_nbytes(operand)) for operand in run.entry.variant.main.kernel.outputs)
        turn = min((needed_by[x] for x in run.outputs if x in needed_by), default=(-written, number))
        for use in run.inputs:
            needed_by[use.array] = min(turn, needed_by.get(use.array, turn))
        turns[number] = turn
    return [runs[number] for number in sorted(range(len(runs)), key=turns.__getitem__)]


def assemble(
    egraph: EGraph, cover: Cover, stages: tuple[list[Run], list[Run]], build: Callable[[Entry], KernelCode]
) -> Assembly:
    prepare, call = stages
    homes = {array: Address(Space.OUTPUT, j, 0) for j, array in enumerate(cover.outputs) if array is not None}
    constants = bytearray()
    for array in sorted({use.array for run in (*prepare, *call) for use in run.inputs if use.array >= 0}):
        node = egraph.classes[array].nodes[0]
        if node.op == "input":
            homes[array] = Address(Space.INPUT, node.attrs[0], 0)
        elif node.op == "constant":
            homes[array] = Address(Space.CONSTANT, 0, len(constants))
            constants += node.attrs[1].ljust(fixed(aligned(len(node.attrs[1]))), b"\0")

    prepared_bytes: Size = 0
    prepared = {
        array: operand
        for run in prepare
        for array, operand in zip(run.outputs, run.entry.variant.main.kernel.outputs, strict=True)
    }
    for array in dict.fromkeys(use.array for run in call for use in run.inputs if use.array in prepared):
        homes[array] = Address(Space.PREPARED, 0, prepared_bytes)
        prepared_bytes += aligned(_nbytes(prepared[array]))

    entries = {run.entry.digest: run.entry for run in (*prepare, *call)}
    numbers = {digest: number for number, digest in enumerate(entries)}
    kernels = tuple(map(build, entries.values()))
    return Assembly(
        kernels,
        bytes(constants),
        _stage(prepare, homes, numbers),
        prepared_bytes,
        _stage(call, homes, numbers),
    )


def _stage(runs: Sequence[Run], homes: dict[int, Address], numbers: dict[str, int]) -> Stage:
    lifetimes: dict[int, Lifetime] = {}
    for turn, run in enumerate(runs):
        for use in run.inputs:
            if use.array not in homes:
                lifetimes[use.array] = lifetimes[use.array]._replace(last=turn)
        for array, operand in zip(run.outputs, run.entry.variant.main.kernel.outputs, strict=True):
            if array not in homes:
                lifetimes[array] = Lifetime(turn, turn, _nbytes(operand))
    offsets, arena_bytes = lay_out_arena(lifetimes)

    def address(use: Use) -> Address:
        home = homes.get(use.array) or Address(Space.ARENA, 0, offsets[use.array])
        return home._replace(offset=home.offset + use.offset)

    def step(run: Run) -> Step:
        sizes = (Address(Space.SIZE, 0, size.expr) for size in run.entry.variant.main.kernel.sizes)
        return Step(numbers[run.entry.digest], (*map(address, (*run.inputs, *map(Use, run.outputs))), *sizes))

    return Stage(tuple(map(step, runs)), arena_bytes)


def _nbytes(operand: Operand) -> Size:
    return operand.elements * operand.dtype.itemsize
