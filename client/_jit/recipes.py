"""Turns what a traced function returned and stored into steps that build the same from a call's registers."""

import functools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from zyxc._jit.array import TracedArray
from zyxc._jit.key import Registers
from zyxc._jit.kinds import STATIC, has_dict, slot_names
from zyxc._jit.memory import Memory
from zyxc._jit.number import Number, has_sizes
from zyxc._jit.refusal import Untraceable
from zyxc._jit.slots import MISSING, Access, contents, member, refill, writer
from zyxc._jit.swap import Change
from zyxc._jit.views import Step, follow, sizes_of
from zyxc._tensor.tensor import Tensor, adopt

Recipe: TypeAlias = Callable[[Registers], Any]
"""Its result becomes the next register."""

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict)


class Output(NamedTuple):
    tensor: Tensor
    kind: type
    """What the caller gets: Tensor, np.ndarray or np.generic."""


class Recipes:
    """A replay puts the graph's outputs, as one list, in the register `first`. The recipes' results follow."""

    def __init__(self, slot_values: Sequence[Any], first: int) -> None:
        self.outputs: list[Output] = []
        self.steps: list[Recipe] = []
        self.kept: set[int] = set()
        """The ids of the values from slots that are returned or stored."""
        self._first = first
        self._slots = {id(value): slot for slot, value in enumerate(slot_values)}
        self._registers: dict[int, int] = {}
        self._positions: dict[int, int] = {}
        self._alive: list[object] = []  # Ids tell objects apart only while they live.
        self._open: set[int] = set()

    def output(self, tensor: Tensor, kind: type) -> int:
        self.outputs.append(Output(tensor, kind))
        return len(self.outputs) - 1

    def position_of(self, value: object) -> int | None:
        """The output that `value` was built from."""
        return self._positions.get(id(value))

    def build(self, value: Any) -> int:
        """The register in which a replay will have the like of `value`."""
        if id(value) in self._slots:
            self.kept.add(id(value))
            return self._slots[id(value)]
        if type(value) is Number and value.expr is None:
            return value.register
        if id(value) not in self._registers:
            if id(value) in self._open:
                raise Untraceable(f"it builds a {type(value).__name__} that contains itself")
            self._open.add(id(value))
            self._alive.append(value)
            self._registers[id(value)] = self._add(self._recipe(value))
        return self._registers[id(value)]

    def repeat(self, change: Change, owner: object) -> None:
        """Adds the writes of `change`. They follow no recipe that reads state: all was read beforehand."""
        slot = change.holder.slot
        if change.is_refill:
            items = self._items(change.items)
            self._add(lambda registers: refill(registers[slot], items(registers)))
            return
        write, writes = writer(owner, change.holder.access), self._registers_of(change.items)

        def write_all(registers: Registers) -> None:
            holder = registers[slot]
            for key, register in writes:
                write(holder, key, registers[register])

        self._add(write_all)

    def _add(self, recipe: Recipe) -> int:
        self.steps.append(recipe)
        return self._first + len(self.steps)

    def _recipe(self, value: Any) -> Recipe:
        kind = type(value)
        if kind is Tensor:
            return self._from_output(value, value, Tensor)
        if type(value) is Number and value.expr is not None:
            return value.recorder.formula(value.expr)
        if kind is TracedArray:
            return self._array(value)
        if kind is np.ndarray and value.dtype.kind != "O" and value.flags.owndata:
            return functools.partial(_copy_of, value.copy())
        if value is MISSING or issubclass(kind, (*STATIC, type, ModuleType, BuiltinFunctionType, np.ufunc)):
            if kind is slice:
                bounds = self.build((value.start, value.stop, value.step))
                return lambda registers: slice(*registers[bounds])
            if kind is not BuiltinFunctionType or isinstance(value.__self__, ModuleType):
                return lambda registers: value
        if issubclass(kind, tuple) and _builtin_base(kind) is tuple and not has_dict(value):
            parts = [self.build(item) for item in value]
            if kind is tuple and len(parts) > 1:
                return operator.itemgetter(*parts)
            return lambda registers: tuple.__new__(kind, [registers[part] for part in parts])
        if kind in (list, dict):
            items = self._items(contents(value, Access.ITEM, ()))
            return items if kind is dict else lambda registers: [*items(registers).values()]
        return self._object(value)

    def _array(self, array: TracedArray) -> Recipe:
        memory, steps = array.memory, array.steps
        is_on_gpu = not memory.is_known and memory.content.device == "cuda"
        if is_on_gpu and (steps or array.is_scalar):
            # Only NumPy's views can be taken again, so it is a copy.
            return self._from_output(array, array.as_tensor(), np.ndarray)
        if (slot := memory.slot) is not None:
            self.kept.add(id(memory))
            return self._view(steps, slot)
        if array.is_scalar:
            return self._from_output(array, array.as_tensor(), np.generic)
        if (whole := self._registers.get(id(memory))) is not None:
            return self._view(steps, whole)
        if memory.is_known:
            return functools.partial(_copy_of, follow(steps, memory.content).copy())
        if not steps:
            self._remember(memory, self._first + len(self.steps) + 1)
        return self._from_output(array, array.as_tensor(), np.ndarray)

    def _view(self, steps: Sequence[Step], root: int) -> Recipe:
        if not has_sizes(list(map(sizes_of, steps))):
            return lambda registers: follow(steps, registers[root])
        parts = [(type(step), self.build(sizes_of(step))) for step in steps]
        return lambda registers: follow([kind(registers[part]) for kind, part in parts], registers[root])

    def _remember(self, memory: Memory, register: int) -> None:
        self._alive.append(memory)
        self._registers[id(memory)] = register

    def _from_output(self, value: object, tensor: Tensor, kind: type) -> Recipe:
        first = self._first
        position = self._positions[id(value)] = self.output(tensor, kind)
        if kind is Tensor:
            device = tensor._node.device
            return lambda registers: adopt(registers[first][position], device)
        if kind is np.generic:
            return lambda registers: registers[first][position][()]
        return lambda registers: registers[first][position]

    def _object(self, value: Any) -> Recipe:
        """A container, or an instance whose state is all in its attributes. Its constructor is not run again."""
        kind = type(value)
        base = _builtin_base(kind)
        if base not in (object, SimpleNamespace, *_CONTAINERS) or kind is object or hasattr(kind, "__del__"):
            raise Untraceable(f"it returns or stores a {kind.__name__}, which cannot be built again")
        items = self._items(contents(value, Access.ITEM, ())) if base in _CONTAINERS else None
        fields = self._items(vars(value) if has_dict(value) else {})
        names = [*slot_names(kind), *(["default_factory"] if base is defaultdict else [])]
        members = self._items({name: each for name in names if (each := member(value, name)) is not MISSING})
        maxlen = value.maxlen if base is deque else None

        def make(registers: Registers) -> Any:
            made = base.__new__(kind)
            if maxlen is not None:
                deque.__init__(made, (), maxlen)
            for name, each in fields(registers).items():
                made.__dict__[name] = each
            for name, each in members(registers).items():
                object.__setattr__(made, name, each)
            if items is not None:
                refill(made, items(registers))
            return made

        return make

    def _items(self, items: dict[Any, Any]) -> Callable[[Registers], dict[Any, Any]]:
        pairs = self._registers_of(items)
        return lambda registers: {key: registers[register] for key, register in pairs}

    def _registers_of(self, items: dict[Any, Any]) -> list[tuple[Any, int]]:
        return [(_static_key(key), self.build(value)) for key, value in items.items()]


def _static_key(key: Any) -> Any:
    """A stand-in that served as a key was hashed, which held the specialisation to its value."""
    if type(key) is TracedArray:
        raise Untraceable("it uses a traced value as the key of a dict")
    if type(key) is tuple:
        return tuple(map(_static_key, key))
    return key.hidden() if type(key) is Number else key


def _copy_of(array: Any, registers: Registers) -> Any:
    return array.copy()


def _builtin_base(kind: type) -> Any:
    """The nearest base that is not written in Python."""
    return next(
        base for base in kind.__mro__ if base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
    )
