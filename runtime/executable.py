"""Runs a plan on arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

import numpy as np

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadInputError, BadValueError
from zyxc.compiler.ir.primitives.control import InaccurateError
from zyxc.compiler.ir.sizes import Size, fixed
from zyxc.compiler.plan import Address, Plan, Space, Stage, Step, Transfer
from zyxc.runtime import buffers
from zyxc.runtime.callees import Functions, LoadedCallee
from zyxc.runtime.check_results import Limits, up_to_checks, verify_checks
from zyxc.runtime.host.targets import check_runnable, host_threads
from zyxc.runtime.memory import LARGE_BYTES, aligned_bytes, output_allocator
from zyxc.runtime.native.library import Entry
from zyxc.runtime.native.loader import LoadedKernel
from zyxc.runtime.native.steps import ARENA, KernelCall, PlacedKernel, StepTable
from zyxc.runtime.shapes.call_layout import CallLayout
from zyxc.runtime.timeline.active import recordings

if TYPE_CHECKING:
    from zyxc.runtime.cuda.plan import GpuPlan
    from zyxc.runtime.cuda.steps import GpuSteps

_PIECE_BYTES = 2 << 20
"""The prepare stage pauses whenever it has read this many bytes of weights."""


@dataclass(frozen=True, eq=False)
class Prepared:
    """What the prepare stage made of one set of frozen inputs."""

    memory: Any
    """An array, or with a GPU one for each device."""
    moved: Mapping[int, Any] = field(default_factory=dict)
    """By position, the frozen inputs that calls read on another device than they were given on."""
    unguarded: list[Prepared] = field(default_factory=list)
    """The same for the plan as written, once a call has needed that."""


class Executable:
    """A plan, loaded into this process. Any number of threads may use it at once.

    Arrays given to it are C-contiguous, in native byte order, and of the plan's types.
    `places` says where nodes of the canonical graph were written, for the errors of failed checks.

    If the plan uses a GPU, an input may be a `GpuArray` too, and is moved if the plan reads it on the other device.
    The outputs in `plan.gpu_outputs` are `GpuArray`s, and the work that writes them may only be queued.

    A call whose accuracy guard trips is run again on the plan that `as_written` makes. Without that it raises, as it
    does if the plan draws random numbers. `functions` are the user's own that the plan calls.
    """

    def __init__(
        self,
        plan: Plan,
        places: Mapping[int, str] | None = None,
        as_written: Callable[[Plan], Plan] | None = None,
        functions: Functions | None = None,
    ) -> None:
        check_runnable(plan.target)
        self.plan = plan
        self._places = places or {}
        self._functions = functions or {}
        may_repeat = plan.is_guarded and not plan.is_stateful
        self._as_written = as_written if may_repeat else None
        self._unguarded: Executable | None = None
        self._gpu = gpu = _gpu_part(plan)
        constants = aligned_bytes(len(plan.constants))
        constants[:] = np.frombuffer(plan.constants, np.uint8)
        self._constants: Any = gpu.constants(constants) if gpu else constants
        on_gpu = gpu.allocators if gpu else {}
        self._layout = CallLayout(plan, self._places, on_gpu) if plan.sizes else None
        fixed_outputs = enumerate(() if plan.sizes else plan.outputs)
        self._allocators = [on_gpu.get(n) or output_allocator(type) for n, type in fixed_outputs]
        self._limits = [] if plan.sizes else [(fixed(c.length), fixed(c.count)) for c in plan.checks]
        self._kernels: list[Any] = [
            gpu.kernels[n] if gpu and n in gpu.kernels else LoadedKernel(code)
            for n, code in enumerate(plan.kernels)
        ]
        self._callees = [LoadedCallee(callee, self._functions) for callee in plan.callees]
        self._threads = host_threads()
        pieces = () if gpu else _pieces(plan)
        self._pieces = [
            (_piece_table(plan, steps, self._kernels, self._threads), read) for steps, read in pieces
        ]
        self._scalars = buffers.GatheredScalars(plan)
        self._call = self._steps(plan.call)
        self._donations = [spec.donate for spec in plan.inputs]
        may_donate = any(output is not None for output in self._donations)
        may_fail = len(plan.checks) > plan.is_guarded and not plan.stops_at_a_fault
        self._checking = self._steps(up_to_checks(plan)) if may_donate and may_fail else None
        self._entry = None
        if not plan.sizes and isinstance(self._call, StepTable):
            given = range(1 + len(plan.inputs))
            self._entry = self._make_entry(self._call, given, self._allocators, self._limits)

    @property
    def uses_gpu(self) -> bool:
        return self._gpu is not None

    def prepare(
        self, frozen: Mapping[int, Array], was_read: Callable[[Array], None] = lambda array: None
    ) -> Prepared:
        """Runs the prepare stage on the frozen inputs, which are given by position.

        `was_read` hears of each soon after a step has read it, so that they need not all be in memory at once.
        """
        length = fixed(self.plan.prepared_bytes)
        if self._gpu:
            return self._prepare_with_gpu(self._gpu, aligned_bytes(length), frozen, was_read)
        memory = aligned_bytes(self._scalars.memory_bytes)
        self._scalars.write(memory, frozen)
        arena = aligned_bytes(fixed(self.plan.prepare.arena_bytes))
        inputs = [frozen.get(position) for position in range(len(self.plan.inputs))]
        for steps, read in self._pieces:
            steps.run(self._constants, memory[:length], *inputs, arena)
            steps.free_workspaces()
            for position in read:
                was_read(frozen[position])
        return Prepared(memory)

    def entry(
        self, prepared: Prepared, inputs: Sequence[int | Array], sizes: Sequence[int] = ()
    ) -> Entry | None:
        """The quickest way to `run` without donation: a function of a list of values, which gives the outputs.

        Each input is an array, or its place among the values. The function gives None if a value is not
        contiguous. With named sizes, it serves these `sizes` alone, and exists only if they make
        the call a small one: it has memory of its own, and a large call would gain nothing. A plan that uses a
        GPU has none.
        """
        entry = self._entry_at([prepared.memory, *inputs], sizes)
        if entry is None or self._as_written is None:
            return entry

        def guarded(values: list[Array]) -> list[Array] | None:
            try:
                return entry(values)
            except InaccurateError:
                arrays = [values[x] if isinstance(x, int) else x for x in inputs]
                return self._run_as_written(prepared, arrays, (), sizes or None)

        return guarded

    def run(
        self,
        prepared: Prepared,
        inputs: Sequence[Array],
        donated: Collection[int] = (),
        sizes: Sequence[int] | None = None,
    ) -> list[Array]:
        """The outputs for `inputs`, among which are the frozen ones that `prepared` was made from.

        `donated` are the positions of inputs, each with `Input.donate` set, whose arrays become their outputs.
        Those must be writable and aligned, and overlap no other input. A call that raises leaves them as they were,
        unless Ctrl-C came as it wrote them: then it has written them all.

        `sizes` are the values of `plan.sizes`. Without them, they are found from the inputs' shapes.
        """
        if len(inputs) != len(self._donations):
            raise BadValueError(f"the plan takes {len(self._donations)} inputs, not {len(inputs)}")
        try:
            return self._run_call(prepared, inputs, donated, sizes)
        except BadInputError as error:
            # Checks that run before the guard may have failed on an inaccurate value.
            if self._as_written is None or not (isinstance(error, InaccurateError) or self._checking):
                raise
        return self._run_as_written(prepared, inputs, donated, sizes)

    def _entry_at(self, given: Sequence[int | Array], sizes: Sequence[int]) -> Entry | None:
        if not isinstance(self._call, StepTable):
            return None
        if self._layout is None:
            return self._make_entry(self._call, given, self._allocators, self._limits)
        _, outputs, limits = self._layout.lay_out((), sizes, None)
        steps = self._call.at(sizes)
        if steps.workspace_bytes + sum(output.nbytes for output in outputs) >= LARGE_BYTES:
            return None
        return self._make_entry(steps, given, [partial(np.empty, x.shape, x.dtype) for x in outputs], limits)

    def _run_as_written(
        self,
        prepared: Prepared,
        inputs: Sequence[Array],
        donated: Collection[int],
        sizes: Sequence[int] | None,
    ) -> list[Array]:
        """Threads that come here together may each compile and prepare, which only costs time."""
        assert self._as_written
        if self._unguarded is None:
            self._unguarded = type(self)(self._as_written(self.plan), self._places, None, self._functions)
        if not prepared.unguarded:
            frozen = {n: inputs[n] for n, spec in enumerate(self.plan.inputs) if spec.frozen}
            prepared.unguarded[:] = [self._unguarded.prepare(frozen)]
        return self._unguarded.run(prepared.unguarded[0], inputs, donated, sizes)

    def _run_call(
        self,
        prepared: Prepared,
        inputs: Sequence[Array],
        donated: Collection[int],
        sizes: Sequence[int] | None,
    ) -> list[Array]:
        if recordings and (recording := recordings.get(get_ident())):
            return recording.run(self, prepared, inputs, donated, sizes)  # type: ignore[no-any-return]
        if self._entry and not donated and (results := self._entry([prepared.memory, *inputs])) is not None:
            return results
        if self._gpu:
            inputs = self._gpu.move_inputs(inputs, prepared.moved)
            donated = self._gpu.can_donate(inputs, donated)
        taken = {self._donations[position]: inputs[position] for position in donated} if donated else None
        if self._layout:
            sizes, outputs, limits = self._layout.lay_out(inputs, sizes, taken)
        elif taken:
            outputs = [taken[n] if n in taken else allocate() for n, allocate in enumerate(self._allocators)]
            sizes, limits = None, self._limits
        else:
            sizes, outputs, limits = None, [allocate() for allocate in self._allocators], self._limits
        if taken and self._checking:
            self._run(self._checking, prepared, inputs, outputs, sizes, limits)
        return self._run(self._call, prepared, inputs, outputs, sizes, limits)

    def _steps(self, stage: Stage, is_call: bool = True) -> StepTable | GpuSteps:
        plan, kernels = self.plan, self._kernels
        lengths, locate = buffers.lengths(plan), partial(buffers.locate, plan)
        if not is_call:  # Its named sizes have no values yet, and it reads nothing that has one.
            lengths = [length if isinstance(length, int) else 0 for length in lengths]
        symbols, in_place = plan.sizes if is_call else (), buffers.in_place(plan)
        veto = buffers.veto(plan)
        if self._gpu:
            return self._gpu.steps(
                stage, kernels, self._callees, locate, lengths, self._threads, symbols, in_place, veto
            )
        launches, lengths = (
            kernel_calls(stage.steps, kernels, self._scalars.locate, self._callees),
            self._scalars.lengths(),
        )
        return StepTable(launches, lengths, self._threads, stage.arena_bytes, symbols, in_place, veto)

    def _prepare_with_gpu(
        self, gpu: GpuPlan, memory: Array, frozen: Mapping[int, Array], was_read: Callable[[Array], None]
    ) -> Prepared:
        inputs, moved = gpu.move_frozen(frozen)
        prepared = Prepared(gpu.prepared(memory), moved)
        if self.plan.prepare.steps:
            self._steps(self.plan.prepare, is_call=False).run(self._constants, prepared.memory, *inputs)
        for array in frozen.values():
            was_read(array)
        return prepared

    def _make_entry(
        self,
        steps: StepTable,
        given: Sequence[int | Array],
        allocators: Sequence[Callable[[], Array]],
        limits: Limits,
    ) -> Entry:
        """`given` are the prepared memory and the inputs."""
        given, checks = [self._constants, *given], self.plan.checks
        if not checks:
            return steps.entry(given, allocators)
        unchecked = steps.entry(given, [*allocators, partial(np.zeros, len(checks), np.uint64)])
        verify = partial(verify_checks, checks, self._places, limits)

        def checked(values: list[Array]) -> list[Array] | None:
            if (results := unchecked(values)) is not None:
                verify(results.pop())
            return results

        return checked

    def _run(
        self,
        steps: StepTable | GpuSteps,
        prepared: Prepared,
        inputs: Sequence[Array],
        outputs: list[Array],
        sizes: Sequence[int] | None,
        limits: Limits,
    ) -> list[Array]:
        scalars = np.zeros(len(limits), np.uint64) if limits else None
        if sizes is None:
            steps.run(self._constants, prepared.memory, *inputs, *outputs, scalars)
        else:
            steps.run_at(sizes, self._constants, prepared.memory, *inputs, *outputs, scalars)
        if scalars is not None:
            verify_checks(self.plan.checks, self._places, limits, scalars)
        return outputs


def _gpu_part(plan: Plan) -> GpuPlan | None:
    """A plan for both devices that keeps to the CPU is run as any other for the CPU."""
    addresses = (at for stage in (plan.prepare, plan.call) for step in stage.steps for at in step.args)
    if "cuda" not in plan.target.devices:
        return None
    if not (plan.gpu_inputs or plan.gpu_outputs or any(at.device == "cuda" for at in addresses)):
        return None
    from zyxc.runtime.cuda.plan import GpuPlan

    return GpuPlan(plan)


def _pieces(plan: Plan) -> Iterator[tuple[list[Step | Transfer], set[int]]]:
    """The prepare stage as runs of steps, each with the inputs that it reads."""
    steps: list[Step | Transfer] = []
    read: dict[int, int] = {}
    for step in plan.prepare.steps:
        steps.append(step)
        positions = (at.position for at in step.args if at.space is Space.INPUT)
        read |= {position: fixed(plan.inputs[position].type.nbytes) for position in positions}
        if sum(read.values()) >= _PIECE_BYTES:
            yield steps, set(read)
            steps, read = [], {}
    if steps:
        yield steps, set(read)


def _piece_table(
    plan: Plan, steps: Sequence[Step | Transfer], kernels: Sequence[LoadedKernel], threads: int
) -> StepTable:
    """The arena lasts from piece to piece, so it is a buffer: the one after the inputs."""
    lengths = buffers.lengths_read(plan)

    def locate(address: Address) -> tuple[int, Size]:
        buffer, offset = buffers.locate(plan, address)
        return len(lengths) if buffer == ARENA else buffer, offset

    return StepTable(kernel_calls(steps, kernels, locate), [*lengths, plan.prepare.arena_bytes], threads)


def kernel_calls(
    steps: Sequence[Step | Transfer],
    kernels: Sequence[PlacedKernel],
    locate: Callable[[Address], tuple[int, Size]],
    functions: Sequence[LoadedCallee] = (),
) -> list[KernelCall]:
    """Of a plan that keeps to the CPU, and so has no transfers."""
    loaded: dict[Space, Sequence[PlacedKernel | LoadedCallee]] = {
        Space.KERNEL: kernels,
        Space.CALLEE: functions,
    }

    def call(step: Step) -> KernelCall:
        callees = {at: loaded[at.space][at.position] for at in step.args if at.space in loaded}
        args = [locate(at._replace(offset=callees[at].address) if at in callees else at) for at in step.args]
        return KernelCall(kernels[step.kernel], args, list(callees.values()))

    return [call(step) for step in steps if isinstance(step, Step)]
