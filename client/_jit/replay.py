"""A compiled trace, which does to a call's registers what the function would have done."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np

from zyxc._api.compiler import compile_named
from zyxc._api.program import Program
from zyxc._api.targets import default_targets
from zyxc._array_api.creation import from_dlpack
from zyxc._jit.donation import can_give, is_alone, overlapping
from zyxc._jit.fallback import Untraceable
from zyxc._jit.guards.key import Registers
from zyxc._jit.recorder import InputFeed, Recorder, Source
from zyxc._jit.trace import FunctionTrace
from zyxc._jit.tracers.generators import drawing
from zyxc._tensor.executables import run_to_homes
from zyxc._tensor.node import LazyNode, SearchSettings
from zyxc._tensor.tensor import Tensor
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.control import all_nodes
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.options import Options
from zyxc.compiler.target import Target
from zyxc.runtime.executable import Prepared
from zyxc.runtime.native.library import Entry

MOST_ENTRIES = 32
"""The first values of a program's named sizes get a native entry each. Later ones are worked out in each call."""

Compile: TypeAlias = Callable[[NamedGraph, tuple[Target, ...], Options, str | None], Program]


class Replay:
    """Any number of threads may run it at once."""

    def __init__(
        self,
        trace: FunctionTrace,
        recorder: Recorder,
        labels: Sequence[str],
        search: SearchSettings,
        compile: Compile = compile_named,
    ) -> None:
        """`labels` name the registers that are slots."""
        registers = recorder.registers
        self._epilogue, self._result, self._labels = trace.epilogue, trace.result, labels
        self._writes, self.has_control_flow = trace.writes, trace.named.graph.has_control_flow
        self._streams = trace.streams
        self.has_calls = self.has_control_flow and any(
            x.op is prims.CALL for x in all_nodes(trace.named.graph)
        )
        is_on_gpu = not {"cuda", "caller"}.isdisjoint(
            (*trace.homes, *(x.device for x in trace.named.graph.inputs))
        )
        self.program = _compile(trace, search, is_on_gpu, compile) if trace.named.graph.outputs else None
        by_position = {} if self.program is None else self.program._positions
        sources = dict(zip(trace.named.input_names, trace.sources, strict=True))
        private = {} if self.program is None else self.program._attachment.private_weights
        sources |= {name: Source(name, None, array) for name, array in private.items()}
        used = [sources[name] for name in sorted(by_position, key=by_position.__getitem__)]
        self._feed = InputFeed(used, registers, trace.sealed)
        self._positions = {source.register: position for position, source in enumerate(used)}
        if self.program is not None:
            self._executable = self.program._load()
            self._execute = run_to_homes(self._executable, trace.homes, is_on_gpu, from_dlpack)
            self._prepared = cast(Prepared, self.program._prepared)
            symbols = self.program._attachment.sizes[: len(self._executable.plan.sizes)]
            self._sizes = [recorder.symbols[symbol] for symbol in symbols]

        donations = [donation for donation in trace.donations if donation.slot in self._positions]
        self._tensors = [donation for donation in donations if type(registers[donation.slot]) is Tensor]
        self._arrays = [*trace.writes, *(d.slot for d in donations if type(registers[d.slot]) is not Tensor)]
        arrays = [slot for slot in range(len(labels)) if type(registers[slot]) in (Tensor, np.ndarray)]
        firsts = {id(registers[slot]): slot for slot in reversed(arrays) if slot not in trace.sealed}
        self._all_arrays = list(firsts.values())
        self.raises_for_itself = is_on_gpu or any(type(registers[slot]) is Tensor for slot in arrays)
        """If not, the function as it is gets to handle an error in the data, as it would NumPy's."""
        self._changes_memory = bool(self._tensors or self._arrays)
        self._inputs = [cast(Array, x.constant) if x.register is None else x.register for x in used]
        self._entry: Entry | None = None
        self._entries: dict[tuple[int, ...], Entry | None] = {}
        if self.program is not None and not (self._changes_memory or self.raises_for_itself):
            self._entry = self._enter_at_sizes if self._sizes else self._make_entry(())
        is_plain = trace.is_one_array and not (self._sizes or self._executable.plan.checks)
        self.shortcut = self._entry if is_plain else None
        """A native function whose first output is the call's result, and which no data can make fail."""

    def run(self, registers: Registers) -> Any:
        """An error leaves everything as it was."""
        if self._streams:
            with drawing(self._streams, registers):
                registers.append((self._entry and self._entry(registers)) or self._run_program(registers))
        elif self._entry and (outputs := self._entry(registers)) is not None:
            registers.append(outputs)
        else:
            registers.append(None if self.program is None else self._run_program(registers))
        for step in self._epilogue:
            registers.append(step(registers))
        return registers[self._result]

    def without_entries(self) -> "Replay":
        """One whose runs all go through `Executable.run`, where a profile can see them."""
        twin = copy.copy(self)
        twin._entry = twin.shortcut = None
        return twin

    def rehearse(self, registers: Registers) -> None:
        """Runs the program, and writes to nothing of the call's. What fails is left for `run` to handle."""
        with suppress(Exception):
            self._execute(self._prepared, self._feed(registers), (), [registers[n] for n in self._sizes])

    def _make_entry(self, sizes: Sequence[int]) -> Entry | None:
        return self._executable.entry(self._prepared, self._inputs, sizes)

    def _enter_at_sizes(self, registers: Registers) -> list[Array] | None:
        sizes = tuple(map(registers.__getitem__, self._sizes))
        if (entry := self._entries.get(sizes)) is None:
            if sizes not in self._entries and len(self._entries) < MOST_ENTRIES:
                self._entries[sizes] = self._make_entry(sizes)
            return None
        return entry(registers)

    def _run_program(self, registers: Registers) -> list[Array]:
        if self._changes_memory:
            return self._run_in_place(registers)
        sizes = self._sizes and [registers[size] for size in self._sizes]
        return self._execute(self._prepared, self._feed(registers), (), sizes)

    def _run_in_place(self, registers: Registers) -> list[Array]:
        shared = overlapping(self._arrays, self._all_arrays, registers) if self._arrays else set()
        for slot in shared.intersection(self._writes):
            raise Untraceable(f"it writes to {self._labels[slot]}, which overlaps another array that it uses")
        alone = self._tensors and is_alone()
        given = [
            each for each in self._tensors if (alone or each.counts is None) and can_give(each, registers)
        ]

        inputs = self._feed(registers)
        donated = [self._positions[donation.slot] for donation in given]
        for slot in self._arrays:
            position = self._positions.get(slot)
            if position is not None and slot not in shared and inputs[position].flags.behaved:
                donated.append(position)
        outputs = self._execute(self._prepared, inputs, donated, [registers[n] for n in self._sizes])

        for slot, output in self._writes.items():
            if outputs[output] is not registers[slot]:
                np.copyto(registers[slot], outputs[output])
        for donation in given:
            if donation.counts is None:  # The caller still holds this Tensor, and must not see it change.
                tensor = registers[donation.slot]
                tensor._node = LazyNode(tensor._node.type)
        return outputs


def finished_graph(trace: FunctionTrace) -> tuple[NamedGraph, dict[str, Array]]:
    """The trace's graph with its donations and frozen inputs marked, and the values of those inputs."""
    named = trace.named
    donations = trace.writes | {donation.slot: donation.output for donation in trace.donations}
    inputs = tuple(
        replace(spec, frozen=True)
        if source.register is None
        else replace(spec, donate=donations.get(source.register))
        for spec, source in zip(named.graph.inputs, trace.sources, strict=True)
    )
    sources = zip(named.input_names, trace.sources, strict=True)
    constants = {name: source.constant for name, source in sources if source.constant is not None}
    return replace(named, graph=replace(named.graph, inputs=inputs)), constants


def _compile(trace: FunctionTrace, search: SearchSettings, is_on_gpu: bool, compile: Compile) -> Program:
    named, constants = finished_graph(trace)
    targets = search.targets or default_targets(is_on_gpu)
    return compile(named.with_rules(search.rules), targets, search.options, search.server).bind(constants)
