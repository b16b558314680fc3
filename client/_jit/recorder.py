"""One trace's placeholders, and its prologue: the numbers that each call computes and checks."""

from __future__ import annotations

import operator
import threading
import warnings
from array import array
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias, cast

import numpy as np

from zyxc._jit.advice import reading
from zyxc._jit.fallback import (
    TraceError,
    Untraceable,
    fallback_here,
    fallback_on_error,
    unmonitored,
    users_line,
)
from zyxc._jit.frames import MOST_DEPTH, Frame, LoopDecisions
from zyxc._jit.guards.key import Registers, same
from zyxc._jit.guards.kinds import is_foreign_gpu_array
from zyxc._jit.guards.slots import SlotAccess
from zyxc._jit.naming import Place, shape_in
from zyxc._shapes.env import ShapeEnv
from zyxc._tensor.bodies import BindOp, CheckOp, Recorded, record_body, record_control, trace_of
from zyxc._tensor.node import LazyNode, Scope, this_thread
from zyxc._tensor.realize import value_of
from zyxc._tensor.record import dtype_of, record_as_given
from zyxc._tensor.signature import attribute_key
from zyxc._tensor.tensor import Tensor, apply, wrap
from zyxc._tensor.trace import ControlOp, walk
from zyxc._tensor.tracing import TracingScope
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.local_sizes import LocalSize, is_unbounded, locals_in, with_ranges
from zyxc.compiler.ir.primitives.attributes import Binding, Violation
from zyxc.compiler.ir.sizes import Expr, Shape, Size, Symbol, size_source, substitute, symbols, typical
from zyxc.compiler.target import Device

Check: TypeAlias = Callable[[Registers], str | None]
"""A step of a prologue. It names the part that has changed, if this call is not like the traced one."""


class Register(int):
    """A position among the registers, as opposed to a constant."""


class Source(NamedTuple):
    """Where a graph's input comes from: a register, or else an array that is the same in every call."""

    name: str
    register: int | None
    constant: Array | None = None


class InputFeed:
    """Gathers a graph's inputs from the registers, as arrays that kernels can read."""

    def __init__(self, sources: Sequence[Source], registers: Registers, sealed: Container[int] = ()) -> None:
        """The arrays in the `sealed` registers are zyxc's own, and need no look."""
        self._constants = [source.constant for source in reversed(sources)]
        # The constants follow the registers, and are counted from the end. An array of numbers takes little cache.
        self._places = array("q", (~n if x.register is None else x.register for n, x in enumerate(sources)))
        varying = {n: registers[x.register] for n, x in enumerate(sources) if x.register is not None}
        self._tensors = [n for n, x in varying.items() if type(x) is Tensor]
        self._arrays = [
            n
            for n, x in varying.items()
            if not (type(x) is Tensor or is_foreign_gpu_array(x) or self._places[n] in sealed)
        ]

    def __call__(self, registers: Registers) -> list[Array]:
        values = registers + self._constants
        inputs = [values[place] for place in self._places]
        for position in self._arrays:
            if not inputs[position].flags.c_contiguous:
                inputs[position] = np.require(inputs[position], None, "C")
        for position in self._tensors:
            inputs[position] = value_of(inputs[position]._node)
        return inputs


class _Placeholder(LazyNode):
    """It has no value within its trace. Another thread that finds it in an attribute sees the value."""

    __slots__ = ("_type", "_value")

    def __init__(self, value: Array, shape: Shape, scope: Scope | None, device: Device | None) -> None:
        super().__init__(TensorType(dtype_of(value.dtype), shape), scope=scope, device=device)
        self._value = value

    @property
    def type(self) -> TensorType:
        return self._type if this_thread.scope is self.scope else self._type._replace(shape=self._value.shape)

    @type.setter
    def type(self, type: TensorType) -> None:
        self._type = type

    @property
    def data(self) -> Array | None:
        return None if this_thread.scope is self.scope else self._value

    @data.setter
    def data(self, value: Array | None) -> None:
        """`LazyNode` starts by setting none."""


class _ThisThread(threading.local):
    recorder: Recorder | None = None


_running = _ThisThread()


def current_recorder() -> Recorder | None:
    return _running.recorder


class Recorder(TracingScope):
    """`slots` are the traced call's values. `as_array` makes the tracer for a NumPy array of a Tensor.

    `close` converts the closure of a user's function.
    """

    def __init__(
        self,
        slots: Sequence[Any],
        env: ShapeEnv[Place],
        as_array: Callable[..., object],
        close: Callable[..., tuple[Callable[..., Any], list[Tensor]]],
        decisions: LoopDecisions,
    ) -> None:
        super().__init__(_read, partial(as_array, self), slots)
        self.registers: Registers = [*slots, *env.values.values()]
        self.env, self._close = env, close
        self.revised: ShapeEnv[Place] | None = None
        """The environment for the next trace, if this one ended for want of it."""
        self.symbols = {symbol: Register(n) for n, symbol in enumerate(env.values, len(slots))}
        self._sizes = {symbol.expr: register for symbol, register in self.symbols.items()}
        self.prologue: list[Check] = []
        self.is_exported = False
        """Whether the graph will run without the prologue, so that its ranges alone must say which sizes it serves."""
        self._size_sources: dict[int, set[Symbol]] = {n: {symbol} for symbol, n in self.symbols.items()}
        """For a register, the named sizes that its value is computed from."""
        self.has_writes = False
        self.indexing: list[LazyNode] = []
        """The ops that an index or an exponent among their data can make fail."""
        self.placeholders: dict[int, Tensor] = {}
        self._sources: dict[LazyNode, Source] = {}
        self._required: set[int] = set()
        self._numbers: dict[tuple[int, Any], Tensor] = {}
        self.decisions, self.scope.control = decisions, self
        self.outermost = Frame()
        self._pinned: dict[int, tuple[Any, list[Any]]] = {}
        self.frames: list[Frame] = []
        """The bodies that the function is in, the innermost last."""
        self.loops: dict[LazyNode, Any] = {}
        """The site of each loop that has been recorded."""
        self.blamed: list[Any] = []
        self.counts: set[int] = set()
        """The slots of the ints that say how long a loop runs."""
        self.counted: set[Symbol] = set()
        """The named sizes that do."""
        self.unrolling: Any = None
        self.selected: set[Symbol] = set()
        """The local sizes that count what a mask has selected."""
        self.streams: dict[int, Any] = {}
        """By the id of a NumPy generator, its draws."""
        self.given: Sequence[Any] = ()
        """What the function finds in each slot."""
        self.stand_ins: Sequence[Any] = ()
        """The stand-in for the value of each slot."""
        self.holders: Sequence[tuple[Any, SlotAccess, Iterable[Any]]] = ()
        """The captured containers and namespaces, as `contents` takes them."""
        self._size_count = 0

    def __enter__(self) -> Self:
        _running.recorder = self
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        _running.recorder = None
        super().__exit__()

    def placeholder(self, register: int, name: str) -> Tensor:
        value = self.registers[register]
        array, device = value, None
        if type(value) is Tensor:
            array, device = value_of(value._node), value._node.device
        elif is_foreign_gpu_array(value):
            from zyxc._api.gpu_exchange import borrow  # Here, so that work on the CPU never loads it.

            with unmonitored(), fallback_on_error():
                array, device = borrow(value), "cuda"
        node = _Placeholder(array, shape_in(self.env, register, array.shape), self.scope, device)
        node.version = copy(value._node.version) if type(value) is Tensor else None
        self._sources[node] = Source(name, register)
        self.placeholders[register] = wrap(node)
        return self.placeholders[register]

    def number(self, register: Register, dtype: Any, name: str) -> Tensor:
        """The placeholder for the number in a register."""
        if (register, dtype) not in self._numbers:
            self._numbers[register, dtype] = self.placeholder(self.compute(np.array, register, dtype), name)
        return self._numbers[register, dtype]

    def sources(self, leaves: Sequence[LazyNode]) -> list[Source]:
        return [self._sources.get(node) or Source("constant", None, value_of(node)) for node in leaves]

    def compute(self, function: Callable[..., Any], *operands: Any) -> Register:
        """Calls `function` now and in each replay. An operand is a `Register` or a constant."""

        def result(registers: Registers) -> Any:
            return function(*[registers[x] if type(x) is Register else x for x in operands])

        with fallback_on_error():
            self.registers.append(result(self.registers))
        kind, part = type(self.registers[-1]), f"the kind of result of arithmetic{_at_users_line()}"

        def step(registers: Registers) -> str | None:
            try:
                registers.append(result(registers))
            except (ArithmeticError, ValueError):
                return part
            return None if type(registers[-1]) is kind else part

        self.prologue.append(step)
        register, sources = Register(len(self.registers) - 1), self._size_sources
        sources[register] = {s for x in operands if type(x) is Register for s in sources.get(x, ())}
        return register

    def start_again(self, env: ShapeEnv[Place]) -> Untraceable:
        self.revised = self.revised or env
        return fallback_here("its sizes need other names")

    def formula(self, size: Size) -> Callable[[Registers], int]:
        """A function that finds the size from a call's registers. Its source holds only numbers."""
        variables = {symbol: f"registers[{int(register)}]" for symbol, register in self.symbols.items()}
        function: Callable[[Registers], int] = eval(f"lambda registers: {size_source(size, variables)}")
        return function

    def register_of(self, size: Expr) -> Register:
        if size not in self._sizes:
            formula = self.formula(size)
            self._sizes[size] = Register(len(self.registers))
            self._size_sources[self._sizes[size]] = {*size.symbols}
            self.registers.append(formula(self.registers))
            self.prologue.append(lambda registers: registers.append(formula(registers)))
        return self._sizes[size]

    def require(self, register: int, part: str) -> Any:
        """The register's value, which each replay must then have too."""
        if self.is_exported and (used := self._size_sources.get(register)):
            raise self.start_again(self.env.specialised(used))
        value, part = self.registers[register], part + _at_users_line()
        if register not in self._required:
            self._required.add(register)
            self.prologue.append(lambda registers: None if same(registers[register], value) else part)
        return value

    @property
    def has_sizes(self) -> bool:
        """Whether a shape may hold more than numbers."""
        return bool(self.env.values or self._size_count)

    @property
    def is_in_loop(self) -> bool:
        return any(frame.index for frame in self.frames)

    @property
    def is_in_branch(self) -> bool:
        return not all(frame.index for frame in self.frames)

    def size_name(self) -> str:
        self._size_count += 1
        return f"t{self._size_count}"

    def present(self, size: Size) -> int:
        """Its value in the traced call, in the middle step of each loop."""
        highs = {
            x: typical(x.expr) if is_unbounded(x.high) else self.present(x.high) for x in locals_in(size)
        }
        return self.env.value_of(substitute(size, {x: max(high, 0) // 2 for x, high in highs.items()}))

    def enter(self, frame: Frame) -> Frame:
        if len(self.frames) == MOST_DEPTH:
            raise fallback_here(f"its loops and branches on data are nested more than {MOST_DEPTH} deep")
        self.frames.append(frame)
        return frame

    def require_innermost(self, frame: Frame | None) -> None:
        if self.frames[-1:] != [frame] * (frame is not None):
            raise fallback_here("an exception or a jump leaves a loop or a branch that depends on data")

    def pin(self, container: list[Any] | dict[Any, Any]) -> None:
        """A join takes a container by its items, which is right only for as long as nothing changes it."""
        self._pinned.setdefault(id(container), (container, _items(container)))

    def require_unchanged_containers(self) -> None:
        for container, items in self._pinned.values():
            if len(now := _items(container)) != len(items) or not all(map(operator.is_, now, items)):
                raise Untraceable(f"it changes a {type(container).__name__} whose identity depends on data")

    def leave(self, frame: Frame) -> dict[Any, Any]:
        """Gives older memories back what they held. For each, what the body has left in it, if it wrote."""
        self.require_innermost(frame)
        self.frames.pop()
        return {memory: memory.restore(*found) for memory, found in frame.memories.items()}

    @contextmanager
    def again(self, frame: Frame, contents: dict[Any, Any]) -> Iterator[None]:
        """Goes on at the end of a body that has been left."""
        self.enter(frame)
        for memory, (_, found) in frame.memories.items():
            memory.resume(found if contents.get(memory) is None else contents[memory])
        yield
        self.leave(frame)

    def body(self, frame: Frame, parameters: Sequence[Tensor], results: Sequence[Tensor]) -> Recorded:
        trace = trace_of(frame.start, results, frame.effects)
        self.share_origins(trace.positions)
        with fallback_on_error():
            return record_body(trace, parameters, results)

    def control(
        self, op: ControlOp, args: Sequence[LazyNode], bodies: Sequence[Recorded], site: object = None
    ) -> list[Tensor]:
        node, results = record_control(op, args, bodies[0].body.result_types if bodies else (), bodies)
        if not bodies or any(body.may_fail for body in bodies):
            self.keep(node)
        if site is not None:
            self.loops[node] = site
        return results

    def keep(self, node: LazyNode) -> None:
        (self.frames[-1] if self.frames else self.outermost).effects.append(node)

    @contextmanager
    def function_body(self) -> Iterator[list[LazyNode]]:
        yield (frame := self.enter(Frame())).effects
        if any(content is not None for content in self.leave(frame).values()):
            raise fallback_here("a function of scan, while_loop or cond writes to an array")

    def check(self, condition: Tensor, depth: int | None = None) -> None:
        """Unless it holds, the call fails. With a `depth`, that is so in the whole body that many deep."""
        frames = (self.outermost, *self.frames)
        frames[-1 if depth is None else depth].effects.append(record_control(CheckOp(), [condition._node])[0])

    def bind(self, value: Tensor, high: Size, problem: Violation) -> Size:
        """A size that an int64 gives. Equal expressions give the same one, so that two slices can be known to match."""
        frames, key = (self.outermost, *self.frames), (expression_key(value._node), high, problem)
        if not any(key in frame.bound for frame in frames):
            symbol = LocalSize.up_to(high, self.size_name())
            self.control(BindOp(Binding(symbol, problem)), [value._node], ())
            frames[-1].bound[key] = symbol.expr
        return next(frame.bound[key] for frame in frames if key in frame.bound)

    def select(self, mask: Tensor) -> Tensor:
        """Equal masks give the same positions, so that what they select is known to match."""
        frames, key = (self.outermost, *self.frames), expression_key(mask._node)
        if not any(key in frame.selections for frame in frames):
            count = self.count(apply("count_nonzero", mask), mask._node.type.elements, 0)
            frames[-1].selections[key] = apply("nonzero", mask, num=count)
        positions: Tensor = next(frame.selections[key] for frame in frames if key in frame.selections)
        return positions

    def count(self, value: Tensor, most: Size | None, guess: int) -> Any:
        assert self.scope.sizes
        if most is None:
            size = self.bind(value, max(guess, self.decisions.capacity), Violation.CAPACITY)
        else:
            size = self.bind(value, most, Violation.COUNT)
        self.selected |= symbols(size)
        return self.scope.sizes.show(cast(Expr, size))

    def closed(self, name: str, function: Callable[..., Any]) -> tuple[Callable[..., Any], list[Tensor]]:
        with fallback_on_error():
            return self._close(self, name, function)

    def untraced(self, function: Callable[..., Any], *args: Any) -> Any:
        scope, this_thread.scope, _running.recorder = this_thread.scope, None, None
        try:
            with unmonitored(), warnings.catch_warnings(action="ignore"):
                return function(*args)
        finally:
            this_thread.scope, _running.recorder = scope, self

    def unknown(self, reason: str, value: Tensor | Size) -> Untraceable:
        """For code that needs a value. The loops that it comes from are unrolled, if that could make it known."""
        if type(value) is not Tensor:
            used = with_ranges(symbols(value))  # type: ignore[arg-type]
            self.blamed = [frame.site for frame in self.frames[::-1] if frame.index in used]
        elif not comes_from_arrays(value):
            nodes = reversed(walk([value._node]).positions)
            self.blamed = [self.loops[node] for node in nodes if node in self.loops]
        return fallback_here(reason)

    def suspects(self) -> list[Any]:
        """The loops that may be why the trace has failed."""
        return [*self.blamed, *(frame.site for frame in self.frames[::-1] if frame.index)]

    def leaked(self) -> BaseException:
        message = "an array that was made in one trace of a jitted function is used outside it"
        return Untraceable(message) if current_recorder() else TraceError(message)


def number_tensor(size: Size) -> Tensor:
    """An int64 that is no secret, since it only tells a position."""
    node = record_as_given("size", (), {"value": size})
    node.origin = None
    return wrap(node)


def expression_key(node: LazyNode, depth: int = 10) -> Hashable:
    """Equal for nodes that are sure to have the same value."""
    if node.signature is None or node.signature.op in ("control", "result", "watch") or not depth:
        return node
    return (
        node.signature,
        attribute_key(node.numbers),
        tuple(expression_key(arg, depth - 1) for arg in node.args),
    )


def _read(tensor: Tensor, how: str) -> Array:
    recorder = current_recorder()
    assert recorder is not None
    raise recorder.unknown(reading(f"{how}()", "Tensor"), tensor)


def _at_users_line() -> str:
    place = users_line()
    return "" if place is None else f" at {place[0]}:{place[1]}"


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def comes_from_arrays(value: Tensor) -> bool:
    """If not, it comes from numbers alone, and is known once its loops are unrolled."""
    return any(isinstance(x, _Placeholder) and x.type.shape for x in walk([value._node]).leaves)
