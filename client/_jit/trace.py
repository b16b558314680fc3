"""Runs a function on tracers, and gives the graph and the epilogue that repeat the call."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc._jit.control.twins import Twins
from zyxc._jit.donation import Donation, plan_donations
from zyxc._jit.fallback import TraceRace, Untraceable, fallback_for, reraising_fallback
from zyxc._jit.frames import LoopDecisions
from zyxc._jit.guards.cached_calls import cached_tracer
from zyxc._jit.guards.error_modes import keeping_settings
from zyxc._jit.guards.key import Aspect, Guard
from zyxc._jit.guards.kinds import is_array, is_foreign_gpu_array
from zyxc._jit.guards.random_sources import GENERATORS, no_draws
from zyxc._jit.guards.side_effects import SideEffectMonitor
from zyxc._jit.guards.slots import ARGS, FUNCTION, KWARGS, SlotAccess
from zyxc._jit.guards.state_walk import StateWalk
from zyxc._jit.index_checks import unchecked
from zyxc._jit.lineage import repeat_lineage
from zyxc._jit.naming import Place
from zyxc._jit.reconstruct import Output, Reconstruction, Reconstructor
from zyxc._jit.recorder import Recorder, Register, Source
from zyxc._jit.sized_ops import SizedOps
from zyxc._jit.tracers.array import TracedArray
from zyxc._jit.tracers.closures import closed
from zyxc._jit.tracers.generators import Stream, generator_tracer
from zyxc._jit.tracers.memory import Memory
from zyxc._jit.tracers.module_table import tracers_for_modules
from zyxc._jit.tracers.number import Number
from zyxc._jit.tracers.opaque import Opaque
from zyxc._jit.tracers.ragged import padded
from zyxc._jit.tracers.swap import Swap
from zyxc._quantized.array import QuantizedArray
from zyxc._shapes.env import ShapeEnv
from zyxc._tensor.bodies import BindOp
from zyxc._tensor.node import LazyNode
from zyxc._tensor.tensor import Tensor, tensor_of
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.ir.primitives.attributes import Violation

if TYPE_CHECKING:
    from zyxc._api.gpu_exchange import Home


@dataclass(frozen=True)
class FunctionTrace:
    named: NamedGraph
    sources: Sequence[Source]
    """One for each input of the graph."""
    epilogue: Sequence[Reconstruction]
    result: int
    """The register of the return value."""
    writes: dict[int, int]
    """For the slot of each array that the function writes, the output that holds its new values."""
    donations: Sequence[Donation]
    guards: Sequence[Guard]
    """What the trace relied on beyond the key of the walk."""
    is_one_array: bool
    """Whether the epilogue does nothing but return the first output as it is."""
    homes: "Sequence[Home]"
    """Where each output goes."""
    sealed: Collection[int]
    """The slots of arrays whose memory nobody can write: the parts of quantised ones."""
    streams: Sequence[Stream]
    """Its draws from NumPy's generators."""


def start_recording(state: StateWalk, env: ShapeEnv[Place], decisions: LoopDecisions) -> Recorder:
    recorder = Recorder(state.values, env, _as_array, closed, decisions)
    recorder.scope.sizes = SizedOps(recorder)
    return recorder


def trace_call(state: StateWalk, recorder: Recorder, donated: Collection[object]) -> FunctionTrace:
    """Leaves arguments and state as it found them, whether it succeeds or not."""
    with recorder, reraising_fallback():
        twins = Twins(state)
        tracers = _tracers(state, recorder, twins)
        for slot in state.cached_functions:
            tracers[slot] = cached_tracer(state.values[slot], state, recorder, lambda: swap)
        swap: Swap = Swap(state, tracers)
        monitor = SideEffectMonitor(state, recorder.prologue)

        recorder.given = list(swap.values)
        recorder.stand_ins = [twins.stand_in(value) for value in state.values]
        recorder.holders = [(state.values[each.slot], each.access, each.children) for each in state.holders]

        def call() -> Any:
            twins.copy_defaults()
            result = swap.values[FUNCTION](*swap.values[ARGS], **swap.values[KWARGS])
            recorder.require_unchanged_containers()
            return result

        try:
            with no_draws(state.generators), swap:
                result = keeping_settings(lambda: monitor.run(call))
            recorder.require_innermost(None)
            if swap.has_raced or not state.unloaded.isdisjoint(sys.modules):
                raise TraceRace
            return _conclude(state, swap, recorder, result, donated, twins)
        except Exception as error:
            raise fallback_for(error) from error


def _tracers(state: StateWalk, recorder: Recorder, twins: Twins) -> dict[int, object]:
    by_id = tracers_for_modules(state, recorder.prologue)
    by_id |= {id(state.values[n]): Opaque(state.values[n], state.slots[n].label) for n in state.natives[::-1]}
    # A module that is imported meanwhile would keep what it found in `sys.modules`.
    tables = {n for n, value in enumerate(state.values) if value is sys.modules and state.slots[n].parent < 0}
    tracers: dict[int, object] = {}
    for n, (place, value) in enumerate(zip(state.slots, state.values, strict=True)):
        if id(value) in by_id:
            tracer = by_id[id(value)]
        elif issubclass(type(value), GENERATORS) and place.access is not SlotAccess.PART:
            tracer = generator_tracer(recorder, value, Register(n))
        else:  # A twin's namespace has the others, so the user's module keeps its own.
            tracer = value if place.access is SlotAccess.GLOBAL else twins.stand_in(value)
        if tracer is not value and tables.isdisjoint((n, place.parent)):
            tracers[n] = tracer
    for slot in state.leaves:
        value, label = state.values[slot], state.slots[slot].label
        if type(value) is Tensor:
            tracers[slot] = recorder.placeholder(slot, label)
        elif is_array(value):
            memory = Memory(recorder.placeholder(slot, label), slot=slot)
            is_dense = type(value) is np.ndarray and value.flags.c_contiguous
            tracers[slot] = TracedArray(recorder, memory, (), is_dense)
        elif isinstance(size := recorder.env.sizes.get(Place(slot, None)), int):
            recorder.require(slot, f"the value of {label}")
        else:
            origins = [(slot, label)] if Place(slot, None) in recorder.env.latent else []
            tracers[slot] = Number(recorder, Register(slot), label, size, origins)
    return tracers | _quantized_tracers(state, recorder)


def _quantized_tracers(state: StateWalk, recorder: Recorder) -> dict[int, object]:
    """A quantised array stays one, and its words and scales are traced."""
    tracers: dict[int, object] = {}
    for part in state.quantized_parts:
        tracers[part] = tensor = recorder.placeholder(part, state.slots[part].label)
        if type(state.values[part]) is not Tensor:
            tracers[part] = TracedArray(recorder, Memory(tensor, slot=part, is_writeable=False))
    for slot, (words, scales) in state.quantized.items():
        tracers[slot] = QuantizedArray._of(tracers[words], tracers[scales], state.values[slot]._layout)
    return tracers


def _as_array(recorder: Recorder, tensor: Tensor, is_writeable: bool = True) -> TracedArray:
    return TracedArray(recorder, Memory(tensor, is_writeable=is_writeable), is_scalar=tensor.ndim == 0)


def _conclude(
    state: StateWalk, swap: Swap, recorder: Recorder, result: Any, donated: Collection[object], twins: Twins
) -> FunctionTrace:
    def build(shared: Collection[Memory]) -> tuple[Reconstructor, int]:
        reconstructor = Reconstructor(swap.values, len(recorder.registers), shared, twins.stand_in)
        register = reconstructor.build(result)
        for change in swap.changes:
            reconstructor.repeat(change, state.values[change.holder.slot])
        return reconstructor, register

    reconstructor, result_register = build(())
    if shared := {memory for memory, uses in reconstructor.uses.items() if uses > 1 and memory.slot is None}:
        reconstructor, result_register = build(shared)
    repeat_lineage(recorder, reconstructor)

    for slot in state.leaves:
        if is_foreign_gpu_array(state.values[slot]) and swap.values[slot].memory.writes:
            raise Untraceable(f"it writes to {state.slots[slot].label}, which lies on the GPU")
    arrays = {slot: swap.values[slot] for slot in state.leaves if type(state.values[slot]) is np.ndarray}
    written = {slot: array for slot, array in arrays.items() if array.memory.writes}
    writes = {slot: reconstructor.output(array.as_tensor(), np.ndarray) for slot, array in written.items()}
    effects = recorder.outermost.effects
    for node in unchecked(recorder.indexing, [*effects, *(x.tensor._node for x in reconstructor.outputs)]):
        reconstructor.output(padded(tensor_of(node)), Tensor)
    if failing := [node for node in effects if not _is_count(node)]:
        reconstructor.output(reduce(or_, map(tensor_of, failing)), np.ndarray)
    guards = [Guard(slot, Aspect.WRITEABLE, True) for slot in writes]
    if recorder.has_writes:  # Layout says whether a reshape is a view, which only a write can show.
        guards += [Guard(slot, Aspect.LAYOUT, array.is_dense) for slot, array in arrays.items()]

    arguments = [recorder.placeholders[slot] for slot in state.leaves if _is_input(state, slot, written)]
    graph, leaves, places = recorder.lower(
        [output.tensor for output in reconstructor.outputs], arguments, effects
    )
    sources = recorder.sources(leaves)
    written_names = {position: f"new {state.slots[slot].label}" for slot, position in writes.items()}
    names = _unique(
        [
            *(source.name for source in sources),
            *(written_names.get(position, f"output{position}") for position in range(len(graph.outputs))),
        ]
    )
    named = NamedGraph(graph, names[: len(sources)], names[len(sources) :], places)
    donations = plan_donations(state, swap, reconstructor, donated, writes.values())
    is_first = len(reconstructor.steps) == 1 and reconstructor.position_of(result) == 0
    is_one_array = is_first and reconstructor.outputs[0].kind is np.ndarray
    homes = [None if n in written_names else _home(output) for n, output in enumerate(reconstructor.outputs)]
    sealed = frozenset(state.quantized_parts)
    return FunctionTrace(
        named,
        sources,
        reconstructor.steps,
        result_register,
        writes,
        donations,
        guards,
        is_one_array,
        homes,
        sealed,
        [stream for stream in recorder.streams.values() if stream.is_compiled],
    )


def _is_count(effect: LazyNode) -> bool:
    op = effect.signature and effect.signature.attrs["build"]
    return isinstance(op, BindOp) and op.binding.problem is Violation.COUNT


def _home(output: Output) -> "Home":
    device = output.tensor._node.device
    return "caller" if device == "cuda" and output.kind is not Tensor else device


def _is_input(state: StateWalk, slot: int, written: Collection[int]) -> bool:
    """An argument is an input of the graph even if nothing reads it."""
    return is_array(state.values[slot]) and (slot in written or state.slots[slot].parent in (ARGS, KWARGS))


def _unique(names: Iterable[str]) -> tuple[str, ...]:
    counts: Counter[str] = Counter()
    unique = []
    for name in names:
        counts[name] += 1
        unique.append(name if counts[name] == 1 else f"{name} #{counts[name]}")
    return tuple(unique)
