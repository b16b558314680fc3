"""Gives each statement its kernels, and gathers those, the constants and the prepare stages into one plan's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

from zyxc.compiler.assemble.buffer_assignment import aligned
from zyxc.compiler.autotune.catalog import Catalog, ScheduleCandidate
from zyxc.compiler.ir.canonical import Canonical, canonicalize, structural_hash
from zyxc.compiler.ir.graph import Graph, Role
from zyxc.compiler.ir.primitives.attributes import Destination
from zyxc.compiler.ir.sizes import Size, Symbol, fixed, substitute
from zyxc.compiler.ir.substitution import Substitution
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.lower import lower, lower_into
from zyxc.compiler.kernel.work import points
from zyxc.compiler.loops.bufferize import Constants
from zyxc.compiler.loops.places import AxisRange, whole
from zyxc.compiler.loops.provenance import of_driver, of_region_step, of_statement
from zyxc.compiler.loops.regions import plain_symbols
from zyxc.compiler.loops.selection import LoweredStatement, Selector
from zyxc.compiler.loops.statements import (
    Buffer,
    CallOut,
    CallRegion,
    Compute,
    Inline,
    LaunchKernel,
    Pointer,
    RequireAccuracy,
    Statement,
    Suite,
)
from zyxc.compiler.plan import Address, Callee, KernelCode, Plan, Provenance, Space, Stage, Step, Transfer
from zyxc.compiler.target import Device

MOST_INLINE_POINTS = 1024
"""A larger kernel gains nothing from LLVM's optimiser, which would take long over it."""


class Linker:
    def __init__(
        self,
        catalog: Catalog,
        selector: Selector,
        device: Device,
        constants: Constants,
        compile: Callable[[Graph], Plan],
    ) -> None:
        self._catalog, self.device, self._constants, self._compile = catalog, device, constants, compile
        self.selector = selector
        self.kernels: list[KernelCode] = []
        self.callees: dict[Callee, int] = {}
        self._prepare: list[Step | Transfer] = []
        self.prepared_bytes = 0
        self.regions: dict[str, Plan] = {}
        """By hash."""
        self.launched: dict[str, tuple[ScheduleCandidate, Graph]] = {}
        """By name, the kernels of statements, each with its group."""
        self.unlinked: dict[int, list[Statement]] = {}
        """By the `id` of each block, the statements that it had."""
        self.kernel_of: dict[int, str] = {}
        """By the `id` of each of those that is launched, its kernel's name."""
        self.region_of: dict[int, tuple[Plan, Canonical]] = {}
        self.scratch_bytes: set[Size] = set()
        self.driver_provenance = Provenance()
        self.sites: list[Provenance] = []
        """As `DebugInfo.driven`."""
        self._lowered: dict[int, tuple[Inline, LoweredStatement]] = {}

    def link(self, program: Suite) -> None:
        self._lowered = {id(x): lowered(x) for x in program.walk() if isinstance(x, Compute)}
        apart = (x.kernel for x, _ in self._lowered.values() if not self._is_inlined(x.kernel))
        self._catalog.build_together(self._catalog.schedules(kernel).best for kernel in apart)
        self.driver_provenance = of_driver(
            program, lambda x: self._is_inlined(self._lowered[id(x)][0].kernel)
        )
        for block in list(program.blocks()):
            self.unlinked[id(block)] = block.statements
            block.statements = [new for old in list(block.statements) for new in self._linked(old, block)]

    def step(self, code: KernelCode, args: Sequence[Address]) -> Step:
        self.kernels.append(code)
        return Step(len(self.kernels) - 1, tuple(args))

    def copy_step(self, statement: Compute) -> Step:
        """For a copy between buffers with homes, outside all loops."""
        inline, plain = lowered(statement)
        code = self._catalog.code(self.selector.choose(plain))
        sizes = dict(
            zip(inline.kernel.sizes, (x for x in inline.args if not isinstance(x, Pointer)), strict=True)
        )
        args = (x.address if isinstance(x, Pointer) else Address(Space.SIZE, 0, x) for x in inline.args)
        sized = replace(
            code, tasks=substitute(code.tasks, sizes), scratch_bytes=substitute(code.scratch_bytes, sizes)
        )
        return self.step(sized, [at._replace(device=self.device) for at in args])

    def prepare_stage(self) -> Stage:
        stages = [plan.prepare for plan in self.regions.values()]
        arenas = ([fixed(x.arena_bytes) for x in stages], [fixed(x.gpu_arena_bytes) for x in stages])
        return Stage(tuple(self._prepare), *(max(each, default=0) for each in arenas))

    def _apart(self, inline: Inline, plain: LoweredStatement, provenance: Provenance) -> LaunchKernel:
        entry = self.selector.choose(plain)
        code, kernel = self._catalog.code(entry), entry.variant.main.kernel
        self.launched[code.name] = entry, plain.group
        count = len(inline.kernel.inputs)
        sizes = dict(zip(inline.kernel.sizes, inline.args[count + 1 :], strict=True))
        args = (
            *(inline.args[n] for n in entry.variant.main.operands),
            inline.args[count],
            *map(sizes.get, kernel.sizes),
        )
        return self._launch(code, args, inline.written, sizes, provenance)  # type: ignore[arg-type]

    def _is_inlined(self, kernel: Kernel) -> bool:
        inner = max(points(each.loops) for each in kernel.passes)
        return self.device == "cpu" and points(kernel.outer) * inner <= MOST_INLINE_POINTS

    def _linked(self, statement: Statement, block: Suite) -> Iterator[Statement]:
        if isinstance(statement, CallRegion):
            yield from self._region(statement, block)
        elif isinstance(statement, CallOut):
            yield statement._replace(
                callee=self.callees.setdefault(Callee.of(statement.call), len(self.callees)),
                site=self._site(of_statement(statement)),
            )
        elif not isinstance(statement, Compute):
            yield statement
        elif statement.group.output_types[0].elements != 0:
            inline, plain = self._lowered[id(statement)]
            if self._is_inlined(inline.kernel):
                yield inline
            else:
                yield (launch := self._apart(inline, plain, of_statement(statement)))
                self.kernel_of[id(statement)] = self.kernels[launch.kernel].name

    def _launch(
        self,
        code: KernelCode,
        args: Sequence[Pointer | Size],
        written: Sequence[Buffer],
        sizes: Mapping[Symbol, Size],
        provenance: Provenance,
    ) -> LaunchKernel:
        self.scratch_bytes.add(substitute(code.scratch_bytes, sizes))
        tasks, most = (
            substitute(code.tasks, sizes),
            code.tasks if isinstance(code.tasks, int) else code.most_tasks,
        )
        extents = tuple(substitute(size, sizes) for size in code.gemm.extents) if code.gemm else ()
        return LaunchKernel(
            self._number(code), tuple(args), tuple(written), tasks, most, extents, self._site(provenance)
        )

    def _site(self, provenance: Provenance) -> int:
        self.sites.append(provenance)
        return len(self.sites) - 1

    def _number(self, code: KernelCode) -> int:
        """The driver works out what depends on sizes."""
        if not (isinstance(code.tasks, int) and isinstance(code.scratch_bytes, int)):
            code = replace(code, tasks=1, scratch_bytes=0)
        if code.gemm and not all(isinstance(size, int) for size in code.gemm.extents):
            code = replace(code, gemm=code.gemm.with_extents([0] * len(code.gemm.extents)))
        names = [each.name for each in self.kernels]
        if code.name not in names:
            self.kernels.append(code)
        return [*names, code.name].index(code.name)

    def _region(self, call: CallRegion, block: Suite) -> Iterator[Statement]:
        plain = plain_symbols(call.graph)
        canonical = canonicalize(
            Substitution({old: new.expr for old, new in plain.items()}).graph(call.graph)
        )
        if (hash := structural_hash(canonical.graph)) not in self.regions:
            self.regions[hash] = self._compile(canonical.graph)
        plan = self.regions[hash]
        self.region_of[id(call)] = plan, canonical
        originals = {new: old.expr for old, new in plain.items()}
        sizes = {
            own: originals.get(x, x.expr) for own, x in zip(plan.sizes, canonical.size_origins, strict=True)
        }
        arena_bytes = plan.call.arena_bytes if self.device == "cpu" else plan.call.gpu_arena_bytes
        arena, words = Buffer(substitute(arena_bytes, sizes)), [Buffer(8) for _ in plan.checks]
        block.buffers += [arena, *words]
        spaces = self._spaces(plan, call, canonical) | {
            Space.OUTPUT: list(map(Pointer, (*call.outputs, *words))),
            Space.ARENA: [Pointer(arena)],
        }

        def argument(at: Address) -> Pointer | Size:
            if at.space is Space.SIZE:
                return substitute(at.offset, sizes)
            buffer, start = spaces[at.space][at.position]
            return Pointer(buffer, start + substitute(at.offset, sizes))

        def before_calls(at: Address) -> Address:
            buffer, start = spaces[at.space][at.position]
            home = at._replace(offset=0) if buffer is arena else buffer.home
            assert home
            return home._replace(offset=home.offset + start + at.offset, device=at.device)

        for step in plan.prepare.steps:
            assert isinstance(step, Step)
            self._prepare.append(
                Step(self._number(plan.kernels[step.kernel]), tuple(map(before_calls, step.args)))
            )
        guard = Pointer(words[-1]) if plan.is_guarded else None
        for step, own in zip(plan.call.steps, plan.debug.steps, strict=True):
            if isinstance(
                step, Transfer
            ):  # Only the scalars of checks leave the GPU, and the guard's is the last.
                if guard and step.target.position == len(plan.outputs) + len(words) - 1:
                    yield RequireAccuracy(cast(Pointer, argument(step.source)))
                    guard = None
            elif plan.kernels[step.kernel].tasks != 0:
                args, written = list(map(argument, step.args)), (arena, *call.outputs, *words)
                provenance = of_region_step(own, call.graph, canonical)
                yield self._launch(plan.kernels[step.kernel], args, written, sizes, provenance)
        if guard:
            yield RequireAccuracy(guard)

    def _spaces(self, plan: Plan, call: CallRegion, canonical: Canonical) -> dict[Space, list[Pointer]]:
        """Those that a region only reads."""
        prepared_bytes = fixed(plan.prepared_bytes if self.device == "cpu" else plan.gpu_prepared_bytes)
        prepared = Buffer(prepared_bytes, Address(Space.PREPARED, 0, self.prepared_bytes))
        self.prepared_bytes += fixed(aligned(prepared_bytes))
        return {
            Space.INPUT: [call.inputs[origin] for origin in canonical.input_origins],
            Space.CONSTANT: [Pointer(self._constants.add(plan.constants))],
            Space.PREPARED: [Pointer(prepared)],
        }


def lowered(statement: Compute) -> tuple[Inline, LoweredStatement]:
    plain = plain_symbols(
        statement.group, statement.target.shape, tuple(x.start for x in statement.target.box)
    )
    changed = Substitution({old: new.expr for old, new in plain.items()})
    group, shape = changed.graph(statement.group), changed(statement.target.shape)
    box = tuple(AxisRange(changed(x.start), x.step, changed(x.length)) for x in statement.target.box)
    is_whole = box == whole(shape) or group.nodes[group.outputs[0]].op.role is Role.SCATTER
    place = Destination(tuple(cut.start for cut in box), tuple(cut.step for cut in box))
    found = lower(group) if is_whole else lower_into(group, shape, place)
    kernel, originals = found.kernel, {new: old for old, new in plain.items()}
    inputs = (
        Pointer(statement.inputs[source.position], source.offset * operand.dtype.itemsize)
        for source, operand in zip(found.sources, kernel.inputs, strict=True)
    )
    args: tuple[Pointer | Size, ...] = (
        *inputs,
        Pointer(statement.target.buffer),
        *(originals[symbol].expr for symbol in kernel.sizes),
    )
    return Inline(kernel, args, (statement.target.buffer,)), LoweredStatement(group, shape, box, found)
