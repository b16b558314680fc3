"""Closure conversion for `custom_call`, whose function runs after the trace, and in calls with other state."""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from zyxc._jit.fallback import fallback_here
from zyxc._jit.guards.code import is_library_file
from zyxc._jit.guards.kinds import STATIC
from zyxc._jit.recorder import Recorder, Register
from zyxc._jit.tracers.library_calls import Arguments, is_pure
from zyxc._jit.tracers.opaque import Opaque
from zyxc._jit.tracers.tracer import Tracer
from zyxc._tensor.tensor import Tensor

_CODE = (ModuleType, type, FunctionType, BuiltinFunctionType, np.ufunc)


def closed(recorder: Recorder, name: str, function: Any) -> tuple[Callable[..., Any], list[Tensor]]:
    """A function that holds what `function` holds now, and the traced values among those, which it takes last."""
    slots = {id(x): Register(n) for n, x in enumerate(recorder.given)}
    traced: list[Any] = []

    def copier(value: Any, within: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
        """What makes the value again, from those of the tracers."""
        if type(value) is Tensor or issubclass(type(value), Tracer):
            traced.append(value)
            return operator.itemgetter(len(traced) - 1)
        is_shared = id(value) in slots and type(value) in (list, dict)
        if not is_shared and not any(value is x for x in within) and (taken := _taken_apart(value)):
            join, parts = taken[0], [copier(x, (*within, value)) for x in taken[1]]
            return lambda values: join([part(values) for part in parts])
        if type(value) is Opaque or not (isinstance(value, STATIC + _CODE) or is_pure(value)):
            if id(value) not in slots:
                raise fallback_here(
                    f"{name} holds a {type(value).__name__}: give custom_call its arrays as arguments"
                )
            slot = slots[id(value)]
            value = recorder.registers[slot]
            recorder.require(recorder.compute(operator.is_, slot, value), f"what {name} holds")
        return lambda values: value

    copy = copier(function, ())
    if not (captured := Arguments(name, traced, {})).tensors:
        return copy(captured.filled(())[0]), []
    count = len(captured.tensors)
    return lambda *args: copy(captured.filled(args[-count:])[0])(*args[:-count]), captured.tensors


def _taken_apart(value: Any) -> tuple[Callable[[list[Any]], Any], list[Any]] | None:
    """How to join its parts, and those."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind, list(value)
    if kind is dict:
        return dict, list(value.items())
    if kind is MethodType:
        return lambda parts: MethodType(*parts), [value.__func__, value.__self__]
    if kind is partial:
        return lambda x: partial(x[0], *x[1], **x[2]), [value.func, value.args, value.keywords]
    if kind is not FunctionType or (
        is_library_file(value.__code__.co_filename) and not _wraps_users_code(value)
    ):
        return None
    parts = [
        value.__defaults__,
        value.__kwdefaults__,
        *(cell.cell_contents for cell in value.__closure__ or ()),
    ]
    return (partial(_function_like, value), parts) if any(x is not None for x in parts) else None


def _wraps_users_code(function: FunctionType) -> bool:
    inner = inspect.unwrap(function)
    return type(inner) is FunctionType and not is_library_file(inner.__code__.co_filename)


def _function_like(function: FunctionType, parts: list[Any]) -> FunctionType:
    defaults, keyword_defaults, *contents = parts
    copy = FunctionType(
        function.__code__, function.__globals__, None, defaults, tuple(map(CellType, contents))
    )
    copy.__kwdefaults__ = keyword_defaults
    return copy
