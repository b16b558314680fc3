"""Generates the driver of a graph with control flow: one kernel that holds its loops, and calls its other kernels.

Scalars and short arrays live on the stack, from where LLVM's optimiser takes them into registers.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from zyxc.compiler.backends.cpu.core import TASKS_PER_THREAD, Core
from zyxc.compiler.backends.cpu.emit.emitter import Function, Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.backends.cpu.emit.scratch import Scratch
from zyxc.compiler.backends.cpu.loop_schedules import inline_schedule
from zyxc.compiler.backends.cpu.object_code import emit_object
from zyxc.compiler.backends.cpu.sort_kernel import sort_schedules
from zyxc.compiler.ir.graph import expressions
from zyxc.compiler.ir.library.calls import is_lapack
from zyxc.compiler.ir.library.lapack import MOST_ARGUMENTS, Argument, ArrayAt, Stride, fortran_arguments
from zyxc.compiler.ir.local_sizes import LocalSize
from zyxc.compiler.ir.primitives.attributes import Violation
from zyxc.compiler.ir.sizes import Size, Symbol, fixed, product, room_for, round_up, substitute
from zyxc.compiler.ir.typecheck.extents import upper_bound
from zyxc.compiler.kernel.description import Kernel, Kind
from zyxc.compiler.loops.statements import (
    Bind,
    Buffer,
    CallOut,
    Choose,
    Inline,
    LaunchKernel,
    Pointer,
    Repeat,
    Require,
    RequireAccuracy,
    Suite,
    SwapBuffers,
)
from zyxc.compiler.plan import ALIGNMENT, DRIVER_PREFIX, Address, KernelCode, Space, fault_code
from zyxc.compiler.target import Target

_NO_KERNEL = Kernel(Kind.MAP, (), (), (), (), ())
_CALL_OUT = 4
"""The field of the `%Runtime` that holds `@call_out`."""


def build_driver(
    program: Suite, target: Target, sizes: Sequence[Symbol], fault: Address, scratch: set[Size], arena: Size
) -> tuple[KernelCode, tuple[Address, ...], Size]:
    """The kernel, its arguments, and the end of the arena, in which its buffers follow `arena` bytes.

    `fault` is the first of the words that tell why a call has failed. `scratch` is what the other kernels need.
    """
    shared = _Shared(Core.of(target), fault, set(scratch), arena)
    frame = _Frame(f := Function(target), shared, f.args)
    frame.bound |= {x: frame.argument(Address(Space.SIZE, 0, x.expr), "i64") for x in sizes}
    frame.declare(program)
    frame.run(program)
    name = f"{DRIVER_PREFIX}{hashlib.sha256(f.module('').encode()).hexdigest()[:10]}"
    source = f.module(name)
    binary = emit_object(source, target, in_written_order=False, optimizes=True)
    scratch_bytes = shared.private_bytes + room_for(
        {round_up(upper_bound(x), ALIGNMENT) for x in shared.scratch}
    )
    return (
        KernelCode(name, "cpu", source, binary, 1, scratch_bytes),
        tuple(shared.arguments),
        shared.arena_bytes,
    )


class _Shared:
    """What the driver has in common with the tasks of its parallel loops."""

    def __init__(self, core: Core, fault: Address, scratch: set[Size], arena_bytes: Size) -> None:
        self.core, self.fault, self.scratch, self.arena_bytes = core, fault, scratch, arena_bytes
        self.arguments: dict[Address, int] = {}
        self.private_bytes: Size = 0
        """Of the buffers that tasks keep at the start of their scratch memory."""


class _Frame:
    """One function's view of the buffers and the sizes. `args` are the driver's."""

    def __init__(self, f: Function, shared: _Shared, args: Reg, *, is_task: bool = False) -> None:
        self.f, self.shared, self.args, self.is_task = f, shared, args, is_task
        self.bound: dict[Symbol, Reg] = {}
        self.scratch = f.scratch
        self._places: dict[Buffer, Reg] = {}
        """The memory of each buffer or, if it is swapped and not small, where the pointer to that is kept."""

    def argument(self, address: Address, element: str = "ptr") -> Reg:
        position = self.shared.arguments.setdefault(address, len(self.shared.arguments))
        return self.f.load_input(self.args.offset("ptr", position), element)

    def declare(self, block: Suite) -> None:
        """Finds memory for the buffers of a block, before any of it runs."""
        f, shared = self.f, self.shared
        for buffer in block.buffers:
            nbytes = round_up(upper_bound(buffer.nbytes), ALIGNMENT)
            if buffer.is_small:
                self._places[buffer] = f.stack(fixed(buffer.nbytes))
            elif self.is_task:
                self._house(buffer, f.scratch.offset("i8", self._size(shared.private_bytes)))
                shared.private_bytes += nbytes
            else:
                self._house(buffer, self.argument(Address(Space.ARENA, 0, shared.arena_bytes)))
                shared.arena_bytes += nbytes
        for statement in block.statements:
            for pointer in _pointers(statement):
                buffer = pointer.buffer
                if (
                    buffer.home
                    and buffer.is_small
                    and buffer.home.space is Space.INPUT
                    and buffer not in self._places
                ):
                    self._places[buffer] = self._copied(self.argument(buffer.home), buffer)
            if self.is_task or not (isinstance(statement, Repeat) and statement.task_steps):
                for inner in (part for part in statement if isinstance(part, Suite)):
                    self.declare(inner)

    def run(self, block: Suite) -> None:
        for statement in block.statements:
            match statement:
                case Inline():
                    self._inline(statement)
                case LaunchKernel():
                    self._launch(statement)
                case CallOut():
                    self._call_out(statement)
                case SwapBuffers():
                    self._swap(*statement)
                case Bind():
                    self._bind(*statement)
                case Require(condition, problem):
                    self._fail_if(~self._truth(condition), problem)
                case RequireAccuracy(word):
                    self._fail_if(
                        self.f.load(self._pointer(word), "i64").compare("ne", 0), Violation.ACCURACY
                    )
                case Repeat() if statement.task_steps:
                    self._spread(statement)
                case Repeat():
                    self._repeat(statement, 0, self._size(statement.index.extent))
                case Choose(condition, then, otherwise):
                    for holds in self.f.either(self._truth(condition)):
                        self.run(then if holds else otherwise)

    def _house(self, buffer: Buffer, memory: Reg) -> None:
        self._places[buffer] = self.f.stack(8) if buffer.is_swapped else memory
        if buffer.is_swapped:
            self.f.store(self._places[buffer], memory)

    def _memory(self, buffer: Buffer) -> Reg:
        if buffer not in self._places:
            assert buffer.home
            return self.argument(buffer.home)
        place = self._places[buffer]
        return self.f.load(place, "ptr") if buffer.is_swapped and not buffer.is_small else place

    def _pointer(self, pointer: Pointer) -> Reg:
        return self._memory(pointer.buffer).offset("i8", self._size(pointer.offset))

    def _size(self, size: Size) -> Reg:
        return Point(self.f, _NO_KERNEL, self.bound).index(size)

    def _truth(self, buffer: Buffer) -> Reg:
        return self.f.load(self._memory(buffer), "i8").compare("ne", 0)

    def _copied(self, memory: Reg, buffer: Buffer) -> Reg:
        self.f.copy(copy := self.f.stack(fixed(buffer.nbytes)), memory, fixed(buffer.nbytes))
        return copy

    def _words(self, values: Sequence[Reg]) -> Reg:
        words = self.f.stack(8 * len(values))
        for position, value in enumerate(values):
            self.f.store(words.offset("ptr", position), value)
        return words

    def _inline(self, statement: Inline) -> None:
        kernel, alone = statement.kernel, replace(self.shared.core, threads=1)
        schedule = (
            sort_schedules(kernel, alone)[0] if kernel.kind is Kind.SORT else inline_schedule(kernel, alone)
        )
        with self.f.subroutine() as (name, inner):
            schedule.generate(origin := Point.origin(inner, kernel), scratch := Scratch(origin))
        sizes = (x for x in statement.args if not isinstance(x, Pointer))
        self.shared.scratch.add(substitute(scratch.nbytes, dict(zip(kernel.sizes, sizes, strict=True))))
        values = [self._pointer(x) if isinstance(x, Pointer) else self._size(x) for x in statement.args]
        self.f.run(name, self._words(values), self.scratch)

    def _launch(self, statement: LaunchKernel) -> None:
        f, kernel = self.f, self.argument(Address(Space.KERNEL, statement.kernel, statement.site))
        tasks = self._size(statement.tasks).at_most(statement.most_tasks).at_least(1)
        with self._spilled([x.buffer for x in _pointers(statement)], statement.written):
            words = self._words(
                [self._pointer(x) if isinstance(x, Pointer) else self._size(x) for x in statement.args]
            )
            if self.is_task or statement.most_tasks == 1:
                with f.loop(0, tasks) as task:
                    f.invoke(kernel, words, task.index, self.scratch)
            else:
                self._fork(kernel, tasks, words)

    def _call_out(self, statement: CallOut) -> None:
        call, arrays = statement.call, _pointers(statement)
        types = (*call.arguments, *call.results)
        with self._spilled([x.buffer for x in arrays], statement.outputs):
            pointers = list(map(self._pointer, arrays))
            if not is_lapack(call):
                words = (
                    word
                    for x, type in zip(pointers, types, strict=True)
                    for word in (x, *map(self._size, type.shape))
                )
                self._fail_if(~self._call(statement, list(words)), Violation.RAISED)
                return
            batch = call.results[-1].shape
            with self.f.loop(0, self._size(product(batch))) as step:
                strides = (
                    self._size(product(type.shape[len(batch) :]) * type.dtype.itemsize) for type in types
                )
                matrices = [
                    x.offset("i8", step.index * stride) for x, stride in zip(pointers, strides, strict=True)
                ]
                listed = [
                    self._by_reference(x, matrices)
                    for x in fortran_arguments(call.name, call.arguments, call.settings)
                ]
                self._call(statement, listed + listed[:1] * (MOST_ARGUMENTS - len(listed)))

    def _by_reference(self, argument: Argument, arrays: Sequence[Reg]) -> Reg:
        if isinstance(argument, ArrayAt):
            return arrays[argument.position]
        if isinstance(argument, str):
            return self._words([self.f.literal(ord(argument), "i8")])
        size = (
            self._size(argument.length).at_least(1) if isinstance(argument, Stride) else self._size(argument)
        )
        return self._words([size.cast("trunc", "i32")])

    def _call(self, statement: CallOut, words: Sequence[Reg]) -> Reg:
        """Whether it has returned, and not raised."""
        f, runtime = self.f, self.argument(Address(Space.RUNTIME, 0, 0))
        call_out = f.load_input(runtime.offset("ptr", _CALL_OUT), "ptr")
        callee = self.argument(Address(Space.CALLEE, statement.callee, statement.site))
        return f.ask(call_out, callee, self._words(words))

    def _fork(self, kernel: Reg, tasks: Reg, words: Reg) -> None:
        runtime = self.argument(Address(Space.RUNTIME, 0, 0))
        self.f.invoke(self.f.load_input(runtime, "ptr"), runtime, kernel, tasks, words)

    @contextmanager
    def _spilled(self, buffers: Sequence[Buffer], written: Sequence[Buffer]) -> Iterator[None]:
        """Other functions get copies of what is on the stack, or else it could never be in registers."""
        own = {x: self._places[x] for x in buffers if x.is_small and x in self._places}
        self._places |= {buffer: self._copied(memory, buffer) for buffer, memory in own.items()}
        yield
        for buffer in (buffer for buffer in own if buffer in written):
            self.f.copy(own[buffer], self._places[buffer], fixed(buffer.nbytes))
        self._places |= own

    def _swap(self, source: Buffer, target: Buffer, is_mutual: bool) -> None:
        f, first, second = self.f, self._places[source], self._places[target]
        nbytes = fixed(source.nbytes) if source.is_small else 8
        f.copy(spare := f.stack(nbytes), second, nbytes)
        f.copy(second, first, nbytes)
        if is_mutual or not source.is_small:
            f.copy(first, spare, nbytes)

    def _bind(self, symbol: LocalSize, buffer: Buffer, problem: Violation) -> None:
        given, length = self.f.load(self._memory(buffer), "i64"), self._size(symbol.extent).at_least(0)
        value = (given < 0).select(given + length, given) if problem is Violation.INDEX else given
        self._fail_if(value.compare("uge", length), problem, given, length)
        self.bound[symbol] = self.f.here(value)

    def _fail_if(self, condition: Reg, problem: Violation, *details: Reg) -> None:
        with self.f.only_if(condition):
            for position, word in enumerate((self.f.literal(fault_code(problem)), *details)):
                self.f.store(self.argument(self.shared.fault).offset("i64", position), word)
            self.f.finish()

    def _repeat(self, loop: Repeat, start: Reg | int, stop: Reg) -> None:
        with self.f.loop(start, stop, may_end=loop.condition is not None) as step:
            if loop.condition:
                with self.f.only_if(~self._truth(loop.condition)):
                    self.f.jump(step.end)
            self.bound[loop.index] = step.index
            self.run(loop.body)
        del self.bound[loop.index]

    def _spread(self, loop: Repeat) -> None:
        f, trips = self.f, self._size(loop.index.extent).at_least(0)
        tasks = (trips // loop.task_steps).at_most(TASKS_PER_THREAD * self.shared.core.threads).at_least(1)
        used = dict.fromkeys(x.buffer for statement in loop.body.walk() for x in _pointers(statement))
        buffers = [buffer for buffer in used if buffer in self._places]
        needed = reduce(set.union, (_symbols(statement) for statement in loop.body.walk()), set[Symbol]())
        sizes = [symbol for symbol in self.bound if symbol in needed or not isinstance(symbol, LocalSize)]
        with f.subroutine() as (name, inner):
            self._task(inner, loop, buffers, sizes)
        with self._spilled(buffers, ()):
            given = [
                self.args,
                trips,
                tasks,
                *map(self.bound.__getitem__, sizes),
                *map(self._memory, buffers),
            ]
            self._fork(f.address_of(name), tasks, self._words(given))
        if any(isinstance(statement, Bind | Require) for statement in loop.body.walk()):
            with f.only_if(f.load(self.argument(self.shared.fault), "i64").compare("ne", 0)):
                f.finish()

    def _task(self, f: Function, loop: Repeat, buffers: Sequence[Buffer], sizes: Sequence[Symbol]) -> None:
        elements = ["ptr", *["i64"] * (2 + len(sizes)), *["ptr"] * len(buffers)]
        args, trips, tasks, *given = (
            f.load_input(f.args.offset("ptr", n), x) for n, x in enumerate(elements)
        )
        frame = _Frame(f, self.shared, args, is_task=True)
        frame.bound = dict(zip(sizes, given, strict=False))
        for buffer, memory in zip(buffers, given[len(sizes) :], strict=True):
            if buffer.is_small:
                frame._places[buffer] = frame._copied(memory, buffer)
            else:
                frame._house(buffer, memory)
        frame.declare(loop.body)
        frame.scratch = f.scratch.offset("i8", frame._size(self.shared.private_bytes))
        frame._repeat(loop, f.task * trips // tasks, (f.task + 1) * trips // tasks)


def _pointers(statement: tuple[object, ...]) -> list[Pointer]:
    parts = statement.args if isinstance(statement, Inline | LaunchKernel) else statement
    parts = (*statement.inputs, *statement.outputs) if isinstance(statement, CallOut) else parts
    return [Pointer(x) if isinstance(x, Buffer) else x for x in parts if isinstance(x, Pointer | Buffer)]


def _symbols(statement: tuple[object, ...]) -> set[Symbol]:
    return {symbol for size in expressions(statement) for symbol in size.symbols}
