"""What is recorded: nodes, the scopes that they are recorded in, and the history that gradients need."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet, ref

import numpy as np

from zyxc._tensor.signature import Signature
from zyxc.compiler.ir.dtypes import Array, Number
from zyxc.compiler.ir.graph import TensorType, UserRule
from zyxc.compiler.ir.sizes import Expr, Size
from zyxc.compiler.options import Options
from zyxc.compiler.target import Device, Target

FEWEST_STEPS, MOST_STEPS, MOST_BYTES = 2, 16, 64 << 20
"""Limits on the realised training steps that a tape can still differentiate through."""
MOST_ESCAPES = 128

next_serial = itertools.count().__next__


class LazyNode:
    """Data, a lazy application of an op, a placeholder (neither), or data with its history (both).

    Nodes refer to nodes and never to Tensors, so `handle` tells whether the user can still ask for one. Long
    chains are freed without recursion, by the interpreter's own deferred deallocation.
    """

    __slots__ = (
        *("__weakref__", "args", "data", "device", "handle", "heavy", "numbers", "origin", "pending"),
        *("place", "scope", "serial", "signature", "stale", "step", "type", "version"),
    )

    def __init__(
        self,
        type: TensorType,
        signature: Signature | None = None,
        args: tuple[LazyNode, ...] = (),
        numbers: tuple[Number, ...] = (),
        scope: Scope | None = None,
        device: Device | None = None,
    ) -> None:
        self.type = type
        self.signature = signature
        self.args = args
        self.numbers = numbers
        self.scope = scope
        self.serial = next_serial()  # Above those of all that it depends on.
        self.origin: int | None = self.serial  # Shared by its copies. None if its numbers are literals.
        self.device = device  # None for one on the CPU that may join either device's ops, as a literal may.
        self.data: Any = None  # A NumPy array, or for the device cuda a GpuArray.
        self.handle: ref[Handle] | None = None
        self.place: str | None = None
        self.pending = 0  # In eager mode, at least the number of ops that wait in its kernel.
        self.heavy = False  # And whether one of those is heavy.
        self.stale = False  # Lazy: computed once, but not kept. With data: kept without being asked for.
        self.step = 0  # How many realised gradients, one after another, lie behind it in its history.
        self.version: Version | None = None  # If it is or was a module's parameter.

    @property
    def held(self) -> bool:
        return self.handle is not None and self.handle() is not None

    @property
    def holds_floats(self) -> bool:
        """A loop or a branch may, through its results."""
        return self.type.dtype.is_inexact or (self.signature is not None and self.signature.op == "control")

    @property
    def forgotten(self) -> bool:
        """Whether it was computed from other nodes, which it no longer knows."""
        return self.signature is not None and not self.args and _has_arrays(self.signature)

    @property
    def history(self) -> History | None:
        return None if self.scope is None or self.scope.history is None else self.scope.history()

    def settle(self, device: Device | None) -> None:
        """Gives a new node its device, and takes there the data that it may have."""
        self.device = device
        if self.data is not None and (device == "cuda") == (type(self.data) is np.ndarray):
            # Here, so that the CPU's Tensors never load it.
            from zyxc.runtime.cuda.array import on_cpu, on_gpu

            self.data = on_gpu(self.data) if device == "cuda" else on_cpu(self.data)

    def keep(self, data: Array) -> None:
        """Gives the node its value. Its history stays for as long as a tape may need it."""
        self.data = data
        if (history := self.history) is None:
            self.forget()
        else:
            history.remember(self)

    def forget(self) -> None:
        if self.data is not None:
            self.args = ()


def _has_arrays(signature: Signature) -> bool:
    return any(isinstance(operand, TensorType) for operand in signature.operands)


@dataclass(eq=False, slots=True)
class Parameter:
    """What all the versions of a parameter share. Tying two parameters unites them."""

    serial: int
    """That of its first version."""
    united_with: Parameter | None = None


@dataclass(slots=True)
class Version:
    of: Parameter
    is_stepped: bool = False
    """Whether an optimizer made it."""
    is_replaced: bool = False
    has_named_successor: bool = False
    """Whether a gradient that was asked for it was taken with respect to a later version."""

    @property
    def parameter(self) -> Parameter:
        while (other := self.of.united_with) is not None:
            self.of = other
        return self.of


class Handle:
    """The part of a Tensor that the layers below it see."""

    __slots__ = ("__weakref__", "_node")
    _node: LazyNode


class Escape(NamedTuple):
    """That a value left a tape for code through which no gradient flows."""

    node: int
    time: int
    """Both are serial numbers."""
    reader: str
    sample: Array | None
    """The first elements of what the reader made of it. None if that is a Python number."""


class History:
    """The realised nodes that keep their arguments. Tapes own it, and it lets go when the last one dies."""

    def __init__(self) -> None:
        self._steps: dict[int, WeakSet[LazyNode]] = {}
        self.escapes: deque[Escape] = deque(maxlen=MOST_ESCAPES)

    def remember(self, node: LazyNode) -> None:
        if (nodes := self._steps.get(node.step)) is None:
            nodes = self._steps[node.step] = WeakSet()
            if not this_thread.watched:  # A running grad is sure to need all of it.
                self._forget_before(node.step)
        nodes.add(node)

    def _forget_before(self, latest: int) -> None:
        """A loop that trains within one tape would otherwise hold every step that it ever took."""
        last_step = self._steps.get(latest - 1, ())
        step_bytes = sum(node.data.nbytes for node in last_step if node.data is not None)
        kept = min(max(MOST_BYTES // (step_bytes + 1), FEWEST_STEPS), MOST_STEPS)
        for step in [step for step in self._steps if 0 < step <= latest - kept]:
            self._forget(step)

    def _forget(self, step: int) -> None:
        for node in list(self._steps.pop(step)):
            node.forget()

    def __del__(self) -> None:
        for step in list(self._steps):
            self._forget(step)


@dataclass(frozen=True)
class SearchSettings:
    """How a tape's graphs are compiled: the keywords of `zyxc.compile`."""

    targets: tuple[Target, ...]
    """Empty for this machine's, which take longer to describe than a small step takes to run."""
    options: Options
    server: str | None
    wait: bool = True
    rules: tuple[UserRule, ...] = ()


class SizeHooks(Protocol):
    """How `jit` sees to named sizes."""

    def show(self, size: Expr) -> Any:
        """The tracer that a Tensor's shape shows for the size. It behaves as an int."""

    def record(self, op: str, operands: Sequence[Any], attrs: Mapping[str, Any]) -> LazyNode:
        """Records an op whose attributes may hold what `show` gave."""


class ControlHooks(Protocol):
    """How `jit` sees to control flow that is written as calls, and to what only a call can tell."""

    def function_body(self) -> AbstractContextManager[list[LazyNode]]:
        """It gives the checks that are recorded within it."""

    def untraced(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function on plain arrays, as if nothing were being traced."""

    def closed(self, name: str, function: Callable[..., Any]) -> tuple[Callable[..., Any], list[Any]]:
        """One that holds nothing traced, and the Tensors that it takes after its own arguments instead."""

    def select(self, mask: Any) -> Any:
        """The positions of the true elements of a flattened Tensor, whose number is a size that the graph finds."""

    def count(self, value: Any, most: Size | None, guess: int) -> Any:
        """A Tensor's one integer as such a size. If no bound is known, the plan is given room for a guess."""

    def check(self, condition: Any) -> None:
        """Unless a Tensor's one boolean holds, the call fails, and the function runs as it is."""

    def keep(self, node: LazyNode) -> None:
        """For one that may fail, and so must run even if nothing uses it."""


@dataclass(eq=False, slots=True)
class Scope:
    """A stretch of one thread's work in which ops are lazy."""

    search: SearchSettings | None = None
    """None for greedy fusion."""
    history: ref[History] | None = None
    on_read: Callable[[Any, str], Array] | None = None
    """Set while `jit` traces."""
    as_array: Callable[..., Any] | None = None
    """While `jit` traces, makes the tracer that shows a Tensor's value as a NumPy array. It takes `is_writeable`."""
    sizes: SizeHooks | None = None
    control: ControlHooks | None = None
    is_body: bool = False
    """Whether it is that of a function which `scan` or the like traces."""
    caller: FrameType | None = None
    """While `jit` traces, the user's frame that made the call. Its literals are the trace's arguments."""
    sources: list[LazyNode] = field(default_factory=list)
    """While `jit` traces, what its tapes were asked to differentiate by."""
    at_once: bool = False
    recorded: list[ref[Handle]] = field(default_factory=list)
    """Among these are all its Tensors that are lazy and held."""

    def waiting(self) -> list[LazyNode]:
        """Its lazy nodes that the user still holds, oldest first."""
        handles = [x for handle in self.recorded if (x := handle()) is not None and x._node.data is None]
        self.recorded = list(map(ref, handles))
        return [x._node for x in handles]


class _ThreadScopes(threading.local):
    scope: Scope | None = None
    """None in eager mode."""
    watched: tuple[LazyNode, ...] = ()
    """The arguments of the `grad` calls that are running."""


this_thread = _ThreadScopes()


def is_tracing() -> bool:
    return this_thread.scope is not None and this_thread.scope.on_read is not None
