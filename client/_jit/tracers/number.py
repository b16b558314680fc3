"""The tracer for a number that changes from call to call, such as a learning rate.

Arithmetic among numbers is repeated by Python in each call, so it means exactly what it did. Where a number
meets an array it becomes an input. Any other use reads it, and holds the specialisation to that value.

A named size is such a number too, and so is a sum, product or quotient of sizes, which ops take as it is.

A number that depends on a loop or on data is computed by the graph. It has a Tensor, or a size that is local.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from zyxc._array_api.creation import asarray
from zyxc._jit.fallback import fallback_on_error, unmonitored
from zyxc._jit.guards.error_modes import require_quiet
from zyxc._jit.naming import Place, with_int
from zyxc._jit.recorder import Recorder, Register, comes_from_arrays, current_recorder
from zyxc._jit.tracers.python_numbers import MOST_INTEGER, checked_integer, compute
from zyxc._jit.tracers.tracer import Tracer, concretize, found_within, replace_within
from zyxc._numpy.dispatch import call_function
from zyxc._numpy.table import has
from zyxc._numpy.traits import Trait
from zyxc._shapes.env import ShapeEnv
from zyxc._tensor.conversion import to_dtype
from zyxc._tensor.indexing import stands_for_size
from zyxc._tensor.selection import as_size
from zyxc._tensor.tensor import TENSOR_OPS, Tensor, apply
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.local_sizes import locals_in
from zyxc.compiler.ir.sizes import Expr, Size, bounds, substitute, symbols
from zyxc.compiler.ir.typecheck.extents import always_at_least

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
_UNLIKE_ANY_NUMBER = (str, tuple, list, slice, type(None), type(...))
_DIVISIONS = (operator.floordiv, operator.mod)
_ON_SIZES = (operator.add, operator.sub, operator.mul, operator.neg, *_DIVISIONS)
_SIGNS: dict[Callable[..., Any], set[int]] = {
    test: {sign for sign in (-1, 0, 1) if test(sign, 0)}
    for test in map(vars(operator).__getitem__, _COMPARISONS)
}
"""For each comparison, the signs of the difference at which it is true."""
_READS: dict[str, Callable[..., Any]] = {
    **{read.__name__: read for read in (int, float, complex, hash, str, repr, format, round)},
    **{read.__name__: read for read in (operator.index, math.floor, math.ceil, math.trunc)},
}


class Number(Tracer):
    __slots__ = ("_register", "expr", "label", "origins", "tensor")

    def __init__(
        self,
        recorder: Recorder,
        register: Register | None,
        label: str,
        expr: Expr | None = None,
        origins: Collection[tuple[int, str]] = (),
        tensor: Tensor | None = None,
    ) -> None:
        super().__init__(recorder)
        self.tensor = tensor
        self._register = register
        self.label = label
        self.expr = expr
        """The size that it is. It then needs a register only if Python computes with it."""
        self.origins = origins
        """The slots and labels of the ints which, if they were named, would make it a size."""

    @property
    def is_computed(self) -> bool:
        return self.tensor is not None or bool(self.expr and locals_in(self.expr))

    @property
    def register(self) -> Register:
        if self._register is None:
            assert self.expr is not None
            self._register = self.recorder.register_of(self.expr)
        return self._register

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.concrete())

    def concrete(self) -> Any:
        """For one that is computed, only a value of the same kind."""
        if self.tensor is not None:
            return self.tensor.dtype.type(1).item()
        if self.expr is not None:
            return self.recorder.present(self.expr)
        return self.recorder.registers[self.register]

    def read(self) -> Any:
        if self.is_computed and not self.is_live:
            raise self.recorder.leaked()
        if self.is_computed:
            reason = (
                "it needs the value of a number that depends on a loop or on data; "
                "index an array and not a list, and for a size write a slice of a larger array"
            )
            if self.expr and not self.recorder.selected.isdisjoint(self.expr.symbols):
                reason = "it needs the length of what a mask selects: write np.where and a function such as np.nanmean"
            raise self.recorder.unknown(reason, self.expr or self.as_tensor())
        if not self.is_live:
            return self.concrete()
        if self.expr is not None:
            raise self.recorder.start_again(self.recorder.env.specialised(self.expr.symbols))
        return self.recorder.require(self.register, f"the value of {self.label}")

    def __zyxc_size__(self) -> bool:
        """Whether it is a named size, or may become one."""
        return self.is_live and (self.expr is not None or bool(self.origins))

    def as_size(self) -> Any:
        """What it is as a size, an index or a bound."""
        if self.origins:
            env = self.recorder.env
            for slot, label in self.origins:
                env = with_int(env, slot, label, self.recorder.registers[slot])
            raise self.recorder.start_again(env)
        return self.expr or self.read()

    def as_tensor(self, *beside: Any) -> Tensor:
        """A Python number takes its dtype from the arrays `beside` it."""
        value = self.concrete()
        dtypes = [other.dtype for other in beside if hasattr(other, "dtype") and other is not self]
        dtype = value.dtype if isinstance(value, np.generic) else np.result_type(*dtypes, value)
        if self.expr is not None and _always_fits(self.expr, dtype):
            return apply("size", value=self.expr, dtype=to_dtype(dtype))
        if not self.is_computed:
            return self.recorder.number(self.register, dtype, self.label)
        tensor = self.tensor if self.tensor is not None else apply("size", value=self.expr)
        if dtype.kind in "iu" and tensor.dtype.kind == "i" and dtype != tensor.dtype:
            own = to_dtype(dtype)
            self.recorder.check((tensor >= own.lowest) & (tensor <= min(own.highest, MOST_INTEGER)))
        return tensor if tensor.dtype == dtype else tensor.astype(dtype)

    def as_scalar(self, *beside: Any) -> Any:
        """As the tracer for one of NumPy's scalars."""
        assert self.recorder.scope.as_array
        return self.recorder.scope.as_array(self.as_tensor(*beside))

    def __zyxc_number__(self, operands: Any) -> Any:
        """What it is as an operand of a Tensor's op."""
        return self.as_tensor(*operands) if self.is_live else self.concrete()

    def __zyxc_tensor__(self) -> Tensor:
        return self.as_tensor() if self.is_live else asarray(self.concrete())

    def __bool__(self) -> bool:
        return bool(self.read() if is_computed(truth := self._compute(operator.ne, self, 0)) else truth)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        number: Any = self
        return number // other, number % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.concrete(), name):
            raise AttributeError(f"{type(self.concrete()).__name__!r} object has no attribute {name!r}")
        if name in ("real", "imag") and self.is_live and isinstance(self, complex):
            return (
                self._compute(getattr(np, name), self)
                if not self.is_computed
                else computed(self.recorder, getattr(self.as_tensor(), name))
            )
        if name == "conjugate" and is_computed(self):
            return lambda: computed(self.recorder, self.as_tensor().conj())
        return getattr(self.concrete() if name in ("dtype", "shape", "ndim") else self.read(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.read(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if not self.is_live:
            return getattr(ufunc, method)(*concretize(operands), **keywords)
        if method == "__call__" and not keywords and ufunc.nout == 1 and all(map(_is_number, operands)):
            return self._compute(ufunc, *operands)
        if any(isinstance(other, Tracer) and type(other) is not Number for other in operands):
            return NotImplemented
        if self.is_computed and not any(type(other) is Tensor for other in operands):
            return getattr(ufunc, method)(*_as_scalars(operands), **keywords)
        has_tensor = any(type(other) is Tensor for other in operands)
        plain = (
            x if type(x) is not Number else x.as_tensor(*operands) if has_tensor else x.read()
            for x in operands
        )
        return getattr(ufunc, method)(*plain, **keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Tracer) and kind is not Number for kind in types):
            return NotImplemented
        if self.is_live and has(function, Trait.WEAK_NUMBERS):
            if Tensor in types:
                return function(
                    *(x.as_tensor(*args) if type(x) is Number else x for x in args), **read_numbers(kwargs)
                )
            if all(map(_is_number, args)) and not kwargs:
                return self._compute(function, *args)
            if self.is_computed:
                return function(*_as_scalars(args), **kwargs)
        if self.is_live and Tensor in types and has_sizes((args, kwargs)):
            return call_function(TENSOR_OPS, function, *replace_within((args, kwargs), size_or_value))
        return function(*read_numbers(args), **read_numbers(kwargs))

    def _compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not self.is_live:
            return function(*concretize(operands))
        if (result := self._on_sizes(function, operands)) is not None:
            return result
        if any(map(is_computed, operands)):
            return self._in_graph(function, operands)
        register = self.recorder.compute(
            function, *(x.register if type(x) is Number else x for x in operands)
        )
        result = Number(self.recorder, register, self.label, origins=_origins(function, operands))
        if isinstance(result.concrete(), np.generic):
            require_quiet()
        if isinstance(result.concrete(), bool | np.bool):
            return self.recorder.require(register, f"a comparison of {self.label}")
        return result if isinstance(result.concrete(), int | float | complex | np.number) else result.read()

    def _in_graph(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        is_pythons = getattr(function, "__module__", None) == "_operator"
        if not is_pythons or any(isinstance(x, np.generic) for x in operands):
            return function(*_as_scalars(operands))
        if function in _SIGNS:
            self.recorder.counts.update(slot for x in operands if type(x) is Number for slot, _ in x.origins)
        args = (x.as_tensor() if type(x) is Number else x for x in operands)
        with fallback_on_error():
            return computed(self.recorder, compute(self.recorder, function, *args))

    def _on_sizes(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """The result, if it is a size too, or a comparison that the ranges decide."""
        sizes: list[Any] = [x.expr if type(x) is Number else x if type(x) is int else None for x in operands]
        if None in sizes:
            return None
        if function in _SIGNS:
            difference = sizes[0] - sizes[1]
            outcome = _outcome(function, difference)
            if outcome is None and self.recorder.is_exported and not locals_in(difference):
                raise self.recorder.start_again(_deciding(self.recorder.env, function, difference))
            return outcome
        if function not in _ON_SIZES or (function in _DIVISIONS and not always_at_least(sizes[1], 1)):
            return None
        size = function(*sizes)
        return (
            None
            if locals_in(size) and max(map(abs, bounds(size))) > MOST_INTEGER
            else size_number(self.recorder, size)
        )


def computed(recorder: Recorder, tensor: Tensor) -> Number:
    return Number(recorder, None, "a number", tensor=tensor)


def is_computed(x: Any) -> bool:
    """Whether it is the tracer for a number or an array whose value only the graph knows."""
    if type(x) is Number:
        return x.is_live and x.is_computed
    return issubclass(type(x), Tracer) and x.is_live and not x.memory.is_known


def traced_truth(x: Any) -> Any:
    """`bool(x)`, if `x` is traced and has one element. Otherwise None."""
    if type(x) is Number:
        return (x if x.__class__ is bool else operator.ne(x, 0)) if is_computed(x) else None
    recorder = current_recorder() if type(x) is Tensor or is_computed(x) else None
    if recorder is None or (tensor := asarray(x))._node.type.elements != 1:
        return None
    return computed(recorder, tensor.reshape(()).astype(bool))


def as_python_int(x: Any) -> Any:
    """`operator.index(x)`, or the tracer for that."""
    recorder = current_recorder()
    if type(x) is Number and x.__class__ is int:
        return x
    if (
        recorder
        and (type(x) is Tensor or is_computed(x))
        and not np.ndim(x)
        and asarray(x).dtype.kind in "iu"
    ):
        return computed(recorder, checked_integer(recorder, asarray(x)))
    return operator.index(x)


def _as_scalars(operands: Sequence[Any]) -> list[Any]:
    return [x.as_scalar(*operands) if type(x) is Number and x.is_computed else x for x in operands]


def size_number(recorder: Recorder, size: Size) -> Any:
    return size if isinstance(size, int) else Number(recorder, None, str(size), size)


def _outcome(comparison: Callable[..., Any], difference: Size) -> bool | None:
    signs = _possible_signs(difference)
    return True if signs <= _SIGNS[comparison] else None if signs & _SIGNS[comparison] else False


def _deciding(env: ShapeEnv[Place], comparison: Callable[..., Any], difference: Size) -> ShapeEnv[Place]:
    """An environment in which the comparison always comes out as it does in the traced call."""
    now = comparison(env.value_of(difference), 0)
    with unmonitored():
        return env.revised_for(
            symbols(difference), lambda changes: _outcome(comparison, substitute(difference, changes)) is now
        )


def _possible_signs(size: Size) -> set[int]:
    least = 1 if always_at_least(size, 1) else 0 if always_at_least(size, 0) else -1
    most = -1 if always_at_least(-1, size) else 0 if always_at_least(0, size) else 1
    return set(range(least, most + 1))


def _always_fits(size: Expr, dtype: np.dtype[Any]) -> bool:
    """If not, NumPy converts it in each call, and raises where it would have."""
    low, high = bounds(size)
    limits = np.iinfo(dtype if dtype.kind in "iu" else np.int64)
    return limits.min <= low and high <= limits.max


def _origins(function: Callable[..., Any], operands: tuple[Any, ...]) -> list[tuple[int, str]]:
    if function in _ON_SIZES and all(type(x) is int or stands_for_size(x) for x in operands):
        return sorted({origin for x in operands if type(x) is Number for origin in x.origins})
    return []


def size_or_value(x: Any) -> Any:
    """Reads a number, unless an op could take it as a size."""
    return x.read() if type(x) is Number and not stands_for_size(x) else x


def settle_sizes(value: Any) -> Any:
    """`value`, in which each number is a named size or is read."""
    return replace_within(value, lambda x: x.as_size() if type(x) is Number and x.expr is None else x)


def with_counts(shape: Any) -> Any:
    """`shape`, in which each integer that comes from data is a size."""

    def counted(x: Any) -> Any:
        if not is_computed(x) or stands_for_size(x) or (count := asarray(x)).ndim:
            return x
        op, args = count._node.signature and count._node.signature.op, count._node.args
        if op == "count_nonzero" or (op == "sum" and args[0].type.dtype is DType.BOOL):
            return as_size(count, args[0].type.elements)
        return as_size(count) if count.dtype.kind in "iu" and comes_from_arrays(count) else x

    return replace_within(shape, counted)


def has_sizes(value: Any) -> bool:
    return any(map(stands_for_size, found_within(value)))


def at_present(value: Any) -> Any:
    """`value` with the traced call's numbers, on which nothing that is recorded may depend."""
    return replace_within(value, lambda x: x.concrete() if type(x) is Number else x)


def read_numbers(value: Any) -> Any:
    return replace_within(value, lambda x: x.read() if type(x) is Number else x)


def _is_number(value: Any) -> bool:
    is_other_tracer = isinstance(value, Tracer) and not isinstance(value, Number)
    return isinstance(value, int | float | complex | np.number | np.bool) and not is_other_tracer


def _binary(function: Callable[..., Any], is_reflected: bool = False) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if _is_number(other):
            return self._compute(function, *((other, self) if is_reflected else (self, other)))
        if isinstance(other, Tracer) or (function in _SIGNS and type(other) in _UNLIKE_ANY_NUMBER):
            return NotImplemented
        if is_computed(self) and type(other) is np.ndarray:
            own = self.as_scalar(other)
        else:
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
