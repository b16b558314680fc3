"""The stand-in for a number that changes from call to call, such as a learning rate.

Arithmetic among numbers is repeated by Python in each call, so it means exactly what it did. Where a number
meets an array it becomes an input. Any other use reads it, and holds the specialisation to that value.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from zyxc._jit.numpy_functions import TAKE_NUMBERS
from zyxc._jit.recorder import Recorder, Register
from zyxc._jit.stand_in import StandIn, replace_within, unhide
from zyxc._tensor.creation import asarray
from zyxc._tensor.tensor import Tensor

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
}
_UNARY: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    "pos": operator.pos,
    "abs": operator.abs,
    "invert": operator.invert,
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_READS: dict[str, Callable[..., Any]] = {
    **{read.__name__: read for read in (int, float, complex, hash, str, repr, format, round, divmod)},
    **{read.__name__: read for read in (operator.index, math.floor, math.ceil, math.trunc)},
}


class Number(StandIn):
    __slots__ = ("label", "register")

    def __init__(self, recorder: Recorder, register: Register, label: str) -> None:
        super().__init__(recorder)
        self.register = register
        self.label = label

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.hidden())

    def hidden(self) -> Any:
        return self.recorder.registers[self.register]

    def read(self) -> Any:
        return (
            self.recorder.require(self.register, f"the value of {self.label}")
            if self.is_live
            else self.hidden()
        )

    def as_tensor(self, *beside: Any) -> Tensor:
        """A Python number takes its dtype from the arrays `beside` it."""
        value = self.hidden()
        dtypes = [other.dtype for other in beside if hasattr(other, "dtype") and other is not self]
        dtype = value.dtype if isinstance(value, np.generic) else np.result_type(*dtypes, value)
        return self.recorder.placeholder(self.recorder.compute(np.array, self.register, dtype), self.label)

    def __zyxc_number__(self, operands: Any) -> Any:
        """What it is as an operand of a Tensor's op."""
        return self.as_tensor(*operands) if self.is_live else self.hidden()

    def __zyxc_tensor__(self) -> Tensor:
        return self.as_tensor() if self.is_live else asarray(self.hidden())

    def __bool__(self) -> bool:
        return bool(self._compute(bool, self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.hidden(), name):
            raise AttributeError(f"{type(self.hidden()).__name__!r} object has no attribute {name!r}")
        return getattr(self.hidden() if name in ("dtype", "shape", "ndim") else self.read(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.read(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if not self.is_live:
            return getattr(ufunc, method)(*unhide(operands), **keywords)
        if method == "__call__" and not keywords and ufunc.nout == 1 and all(map(_is_number, operands)):
            return self._compute(ufunc, *operands)
        if any(isinstance(other, StandIn) and type(other) is not Number for other in operands):
            return NotImplemented
        has_tensor = any(type(other) is Tensor for other in operands)
        plain = (
            x if type(x) is not Number else x.as_tensor(*operands) if has_tensor else x.read()
            for x in operands
        )
        return getattr(ufunc, method)(*plain, **keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, StandIn) and kind is not Number for kind in types):
            return NotImplemented
        if self.is_live and function in TAKE_NUMBERS:
            if Tensor in types:
                return function(
                    *(x.as_tensor(*args) if type(x) is Number else x for x in args), **read_numbers(kwargs)
                )
            if all(map(_is_number, args)) and not kwargs:
                return self._compute(function, *args)
        return function(*read_numbers(args), **read_numbers(kwargs))

    def _compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not self.is_live:
            return function(*unhide(operands))
        register = self.recorder.compute(
            function, *(x.register if type(x) is Number else x for x in operands)
        )
        result = Number(self.recorder, register, self.label)
        if isinstance(result.hidden(), bool | np.bool):
            return self.recorder.require(register, f"a comparison of {self.label}")
        return (
            result if isinstance(result.hidden(), int | float | np.integer | np.floating) else result.read()
        )


def read_numbers(value: Any) -> Any:
    return replace_within(value, lambda x: x.read() if type(x) is Number else x)


def _is_number(value: Any) -> bool:
    is_other_stand_in = isinstance(value, StandIn) and not isinstance(value, Number)
    return isinstance(value, int | float | np.number | np.bool) and not is_other_stand_in


def _binary(function: Callable[..., Any], is_reflected: bool = False) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if _is_number(other):
            return self._compute(function, *((other, self) if is_reflected else (self, other)))
        if isinstance(other, StandIn):
            return NotImplemented
        own = self.as_tensor(other) if type(other) is Tensor and self.is_live else self.read()
        return function(other, own) if is_reflected else function(own, other)

    return method


def _define_operators() -> None:
    for name, function in _ARITHMETIC.items():
        setattr(Number, f"__{name}__", _binary(function))
        setattr(Number, f"__r{name}__", _binary(function, is_reflected=True))
    for name in _COMPARISONS:
        setattr(Number, f"__{name}__", _binary(getattr(operator, name)))
    for name, function in _UNARY.items():
        setattr(Number, f"__{name}__", lambda self, function=function: self._compute(function, self))
    for name, function in _READS.items():
        setattr(Number, f"__{name}__", lambda self, *more, function=function: function(self.read(), *more))


_define_operators()
