"""Turns a plan's stages into the data that `model.ll` runs: tables of steps, their buffers and their conditions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from zyxc._api.reserved_names import RANDOM_KEY
from zyxc._export.interface import CallInterface
from zyxc._export.status import ExportStatus
from zyxc._export.weights_file import WeightsFile
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.primitives.attributes import Violation
from zyxc.compiler.ir.sizes import Size, Symbol, fixed, substitute
from zyxc.compiler.plan import FAULTS, Address, KernelCode, Plan, Space, Stage, Step, fault_code
from zyxc.compiler.plan.file import Attachment
from zyxc.runtime import buffers
from zyxc.runtime.executable import kernel_calls
from zyxc.runtime.host.targets import MAX_THREADS, can_run, host_threads
from zyxc.runtime.memory import aligned_bytes
from zyxc.runtime.native.loader import LoadedKernel
from zyxc.runtime.native.steps import PlacedKernel, StepTable, table_words
from zyxc.runtime.shapes.formulas import Clamped

THREADS = Symbol("threads", 1, MAX_THREADS, 1)
_WORKSPACE, _WEIGHTS, _WORDS, _RESERVED = -1, -2, -3, -4
"""As in a `%Source`."""
_FIRST_LENGTH = 16
"""Its offset in a `%Reserved`."""
_UNUSED = (_WEIGHTS, 0)
_STATUSES = {
    Violation.INDEX: ExportStatus.BAD_INDEX,
    Violation.SIZE: ExportStatus.BAD_SIZE,
    Violation.EMPTY: ExportStatus.BAD_SIZE,
    Violation.CAPACITY: ExportStatus.NO_ROOM,
}


class _Condition(NamedTuple):
    """As `%Condition`, with the number of a check for its scalar. The scalar after the last is always zero."""

    check: int
    applies: Size
    limit: Size
    status: ExportStatus


@dataclass(frozen=True, eq=False)
class _UnlinkedKernel:
    """Its address is one more symbol of a table, whose value the linker gives."""

    code: KernelCode
    symbol: Symbol

    @property
    def address(self) -> Size:
        return self.symbol.expr


@dataclass(frozen=True)
class ExportedStage:
    """A `%Stage`. Its formulas hold `THREADS`, its `sizes` and the symbols of its `kernels`."""

    formulas: Sequence[Size | Clamped]
    sizes: Sequence[Symbol]
    kernels: Mapping[Symbol, KernelCode]
    sources: Sequence[tuple[int, int]]
    first_condition: int
    conditions: int


def export_stages(
    plan: Plan, attachment: Attachment, interface: CallInterface, file: WeightsFile
) -> tuple[list[ExportedStage], ExportedStage]:
    """What is left to prepare when the model is opened, and the call. What they read goes into `file`."""
    named = {x.position: x for x in attachment.inputs if x.position is not None}
    frozen = {position: attachment.weights[x.name] for position, x in named.items() if x.frozen}
    constants = aligned_bytes(len(plan.constants))
    constants[:] = np.frombuffer(plan.constants, np.uint8)
    # Only a CPU that runs the plan's kernels can prepare its weights.
    is_deferred = bool(plan.prepare.steps) and not can_run(plan.target)
    length = fixed(plan.prepared_bytes)
    prepared = file.reserve(length) if is_deferred else file.add(_prepare(plan, constants, frozen))

    inputs = {x.name: (number, 0) for number, x in enumerate(interface.inputs)} | {RANDOM_KEY: (_RESERVED, 0)}
    outputs = {name: (number, 0) for name, number in interface.output_numbers.items()}
    outputs |= {x.length_name: (_RESERVED, _FIRST_LENGTH + 8 * n) for n, x in enumerate(interface.found)}
    steps = (*plan.call.steps, *(plan.prepare.steps if is_deferred else ()))
    read = {at.position for step in steps for at in step.args if at.space is Space.INPUT}
    sources = {
        (Space.CONSTANT, 0): (_WEIGHTS, file.add(constants)),
        (Space.PREPARED, 0): (_WEIGHTS, prepared),
        **{(Space.INPUT, n): (_WEIGHTS, file.add(x)) for n, x in frozen.items() if n in read},
        **{(Space.INPUT, n): inputs[x.name] for n, x in named.items() if not x.frozen},
        **{(Space.OUTPUT, n): outputs[name] for n, name in enumerate(attachment.output_names)},
    }
    # The others are sizes that only the shapes of unused inputs hold. Their names could be the plan's too.
    others = enumerate(attachment.sizes[len(plan.sizes) :])
    unused = (replace(x, name=f"unused{n}") for n, x in others)
    ours = dict(zip(attachment.sizes, (*plan.sizes, *unused), strict=True))
    sizes = [ours[x] for x in interface.sizes]
    conditions = [*_data_conditions(plan), *_size_conditions(plan, attachment, ours)]
    deferred = [_stage(plan, plan.prepare, (), sources, [])] if is_deferred else []
    return deferred, _stage(plan, plan.call, sizes, sources, conditions)


def _prepare(plan: Plan, constants: Array, frozen: Mapping[int, Array]) -> Array:
    memory = aligned_bytes(fixed(plan.prepared_bytes))
    memory[:] = 0  # The gaps between arrays would otherwise ship whatever this process had there.
    used = {step.kernel for step in plan.prepare.steps if isinstance(step, Step)}
    used |= {at.position for step in plan.prepare.steps for at in step.args if at.space is Space.KERNEL}
    kernels: list[PlacedKernel] = [
        LoadedKernel(x.code) if n in used else x for n, x in enumerate(_unlinked_kernels(plan))
    ]
    launches = kernel_calls(plan.prepare.steps, kernels, partial(buffers.locate, plan))
    table = StepTable(launches, buffers.lengths_read(plan), host_threads(), plan.prepare.arena_bytes)
    table.run(constants, memory, *map(frozen.get, range(len(plan.inputs))))
    return memory


def _unlinked_kernels(plan: Plan) -> list[_UnlinkedKernel]:
    return [_UnlinkedKernel(x, Symbol(f"kernel{n}", 0, 2**63 - 1, 0)) for n, x in enumerate(plan.kernels)]


def _stage(
    plan: Plan,
    stage: Stage,
    sizes: Sequence[Symbol],
    sources: Mapping[tuple[Space, int], tuple[int, int]],
    conditions: Sequence[_Condition],
) -> ExportedStage:
    kernels, lengths = _unlinked_kernels(plan), buffers.lengths(plan)
    launches = kernel_calls(stage.steps, kernels, partial(buffers.locate, plan))
    formulas = table_words(
        launches, lengths, THREADS.expr, stage.arena_bytes, buffers.in_place(plan), buffers.veto(plan)
    )
    first_scalar = len(formulas)
    formulas += [0] * (len(plan.checks) + 1)
    first_condition = len(formulas)
    for check, applies, limit, status in conditions:
        formulas += first_scalar + check, applies, limit, int(status)

    places = [_UNUSED] * len(lengths)
    scalars = {(Space.OUTPUT, len(plan.outputs)): (_WORDS, 8 * first_scalar)}
    for (space, position), source in {**sources, **scalars}.items():
        places[buffers.locate(plan, Address(space, position, 0))[0]] = source
    needed = {kernel for launch in launches for kernel in (launch.kernel, *launch.callees)}
    codes = {kernel.symbol: kernel.code for kernel in kernels if kernel in needed}
    return ExportedStage(formulas, sizes, codes, [(_WORKSPACE, 0), *places], first_condition, len(conditions))


def _data_conditions(plan: Plan) -> Iterator[_Condition]:
    """In the order of `verify_checks`."""
    if plan.stops_at_a_fault:
        statuses = _STATUSES | ({Violation.ACCURACY: ExportStatus.AS_WRITTEN} if plan.is_guarded else {})
        # From the highest code down, so that the first limit that the scalar reaches is its own.
        for problem in reversed(FAULTS):
            yield _Condition(0, 1, fault_code(problem), statuses.get(problem, ExportStatus.BAD_VALUE))
        return
    if plan.is_guarded:
        yield _Condition(len(plan.checks) - 1, 1, 1, ExportStatus.AS_WRITTEN)
    for number, check in enumerate(plan.checks):
        if check.kind == "index":
            yield _Condition(number, check.count, 2 * check.length, ExportStatus.BAD_INDEX)
        elif check.kind == "exponent":
            yield _Condition(number, check.count, 1, ExportStatus.BAD_VALUE)


def _size_conditions(
    plan: Plan, attachment: Attachment, ours: Mapping[Symbol, Symbol]
) -> Iterator[_Condition]:
    """No reduction without an identity has an empty axis, and the weights have the shapes that the sizes give."""
    zero, names = len(plan.checks), {theirs: symbol.expr for theirs, symbol in ours.items()}
    for axis in plan.nonempty:
        yield _Condition(zero, 1, axis.length, ExportStatus.BAD_SIZE)
    for x in attachment.inputs:
        if x.name in attachment.weights and not x.type.is_fixed:
            for declared, actual in zip(x.type.shape, attachment.weights[x.name].shape, strict=True):
                yield _Condition(zero, substitute(declared, names) - actual, 0, ExportStatus.BAD_SIZE)
