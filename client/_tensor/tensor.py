"""`Tensor`, the immutable array that users hold, and `apply`, through which every op is recorded.

Within the library:

    apply("sum", x, axis=0)   records an op of `OPS`. Operands are Tensors, Python numbers, None, or array-likes
    as_tensor(x)              a Tensor as it is, or a snapshot. An object may stand for a Tensor by having
                              `__zyxc_tensor__()`, as an operand of any function too
    adopt(array)              a Tensor over an array that nobody will write, with no copy
    x._node.type              its `TensorType`
"""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn, TypeAlias, Union
from weakref import ref

import numpy as np
import numpy.typing as npt

from zyxc._tensor.conversion import check_device, gpu_node, optional_dtype, to_array, to_dtype
from zyxc._tensor.indexing import encode_index
from zyxc._tensor.node import Handle, LazyNode, this_thread
from zyxc._tensor.reading import is_differentiated, note_escape, read
from zyxc._tensor.realize import value_of
from zyxc._tensor.record import constant_node, data_node, record, record_move
from zyxc.compiler.ir.dtypes import Array, DType, lies_on_gpu
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.target import Device

Axes: TypeAlias = int | Sequence[int] | None
DTypeLike: TypeAlias = npt.DTypeLike
TensorLike: TypeAlias = Union["Tensor", npt.ArrayLike]

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
_NUMBERS = (float, int, bool)


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    return lambda self: wrap(record(op, (self._node,), {}))


def _binary(op: str, reflected: bool = False) -> Callable[[Tensor, TensorLike], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if type(other) is Tensor:
            other = other._node
        elif type(other) not in _NUMBERS:
            if not _is_array_like(other):
                return NotImplemented
            if op == "multiply" and isinstance(other, np.matrix):
                raise BadTypeError("`*` of an np.matrix is a matrix product: write `@`, or use np.asarray")
            other = _operand(other, (self,))
        return wrap(record(op, (other, self._node) if reflected else (self._node, other), {}))

    return method


def _is_array_like(x: object) -> bool:
    return (
        isinstance(x, int | float | list | tuple) or hasattr(x, "__array__") or hasattr(x, "__zyxc_tensor__")
    )


def _numpy_method(name: str) -> Callable[..., Any]:
    """The method that is NumPy's function of the same name, with the same parameters."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(np, name), (Tensor,), (self, *args), kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.{name}` of this Tensor."
    return method


def _dispatch() -> ModuleType:
    # NumPy's functions are written in terms of Tensor, and load when the first is called.
    return sys.modules.get("zyxc._numpy.dispatch") or import_module("zyxc._numpy.dispatch")


class Tensor(Handle):
    """An immutable array, which is computed when it is read. `zyxc.asarray` makes one."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise BadTypeError("make a Tensor with zyxc.asarray")

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.type.dtype.numpy

    @property
    def shape(self) -> tuple[int, ...]:
        node = self._node
        if node.scope is None or (hooks := node.scope.sizes) is None:
            return node.type.shape  # type: ignore[return-value]
        return tuple([size if isinstance(size, int) else hooks.show(size) for size in node.type.shape])

    @property
    def ndim(self) -> int:
        return len(self._node.type.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self._node.type.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        """`cpu` or `cuda`."""
        return self._node.device or "cpu"

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The last two axes, swapped."""
        return apply("matrix_transpose", self)

    @property
    def at(self) -> At:
        """Updates that give a new Tensor: `x.at[index].set(values)` and `x.at[index].add(values)`."""
        return At(self)

    def numpy(self) -> Array:
        """The value, as a read-only array."""
        view = read(self, "numpy").view()
        view.flags.writeable = False
        return view

    def item(self) -> Any:
        """The one element, as a Python number."""
        return self._scalar("item", BadValueError)

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return read(self, "tolist").tolist()

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
        """The elements, converted to `dtype`."""
        return apply("astype", self, dtype=to_dtype(dtype))

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in another shape, of which one size may be -1."""
        return apply("reshape", self, shape=shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: int | Sequence[int] | None) -> Tensor:
        """The axes in the given order, or reversed."""
        order = axes[0] if len(axes) == 1 else axes or None
        return apply("permute_dims", self, axes=tuple(range(self.ndim))[::-1] if order is None else order)

    def flatten(self) -> Tensor:
        """The elements along one axis."""
        return self.reshape(self.size)

    def copy(self) -> Tensor:
        """Another Tensor of the same value, which a gradient can tell from this one."""
        return apply("asarray", self)

    def to(self, device: str, /) -> Tensor:
        """The same value on `cpu` or `cuda`. A gradient flows back through the move."""
        wanted = check_device(device)
        return self if wanted is None or wanted == self.device else wrap(record_move(self._node, wanted))

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """The array API's name for `to`."""
        if stream is not None:
            raise BadValueError("zyxc uses the GPU's default stream, and takes no other")
        return self.to(device)

    def sum(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
        """The sum over `axis`, or of all elements."""
        return apply("sum", self, axis=axis, dtype=optional_dtype(dtype), keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The greatest element over `axis`, or of all."""
        return apply("max", self, axis=axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The least element over `axis`, or of all."""
        return apply("min", self, axis=axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
        """The mean over `axis`, or of all elements."""
        return apply("mean", self if dtype is None else self.astype(dtype), axis=axis, keepdims=keepdims)

    all, any, prod = _numpy_method("all"), _numpy_method("any"), _numpy_method("prod")
    argmax, argmin, argsort = _numpy_method("argmax"), _numpy_method("argmin"), _numpy_method("argsort")
    clip, round, dot = _numpy_method("clip"), _numpy_method("round"), _numpy_method("dot")
    cumprod, cumsum = _numpy_method("cumprod"), _numpy_method("cumsum")
    diagonal, trace = _numpy_method("diagonal"), _numpy_method("trace")
    ravel, squeeze, swapaxes = _numpy_method("ravel"), _numpy_method("squeeze"), _numpy_method("swapaxes")
    repeat, take, nonzero = _numpy_method("repeat"), _numpy_method("take"), _numpy_method("nonzero")
    std, var = _numpy_method("std"), _numpy_method("var")

    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")
    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __lshift__, __rlshift__ = _binary("bitwise_left_shift"), _binary("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _binary("bitwise_right_shift"), _binary("bitwise_right_shift", True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]

    def __divmod__(self, other: TensorLike) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: TensorLike) -> tuple[Tensor, Tensor]:
        return apply("floor_divide", other, self), apply("remainder", other, self)

    def __len__(self) -> int:
        if not self.ndim:
            raise BadTypeError("a Tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: TensorLike) -> bool:
        return bool(apply("any", self == value))

    def __getitem__(self, index: Any) -> Tensor:
        if _is_truth(index):
            return self[None][: int(bool(index))]
        key, arrays = encode_index(index, self.shape, as_tensor)
        return apply("getitem", self, *arrays, key=key)

    def __setitem__(self, index: Any, value: object) -> NoReturn:
        raise BadTypeError("a Tensor never changes: write x = x.at[index].set(value)")

    def __bool__(self) -> bool:
        return bool(self._scalar("bool", BadValueError))

    def __float__(self) -> float:
        if is_differentiated(self):  # It may be hidden, as in math.exp(x) or array[i] = x.
            warnings.warn(
                "float() of a Tensor loses its gradient: if that is meant, use .item()", stacklevel=2
            )
        note_escape(self, "float()", is_array=False)
        return float(self._scalar("float", BadTypeError))

    def __int__(self) -> int:
        return int(self._scalar("int", BadTypeError))

    def __index__(self) -> int:
        if self.ndim or not self._node.type.dtype.is_integer:
            raise BadTypeError(f"only an integer scalar can be an index, not {self._node.type}")
        return int(self._scalar("index", BadTypeError))

    def _scalar(self, how: str, error: type[Exception]) -> Any:
        if self.size != 1:
            raise error(f"{how}() needs a Tensor of one element, not {self._node.type}")
        return read(self, how).item()

    def __repr__(self) -> str:
        if self._node.scope and self._node.scope.on_read and this_thread.scope is not self._node.scope:
            return f"<Tensor {self._node.type}, traced by jit>"
        text = np.array2string(read(self, "repr"), separator=", ", prefix="Tensor(")
        device = ", device='cuda'" if self.device == "cuda" else ""
        return f"Tensor({text}, {'' if self.size else f'shape={self.shape}, '}dtype={self.dtype}{device})"

    def __format__(self, spec: str) -> str:
        return format(self._scalar("format", BadTypeError), spec) if spec else repr(self)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Tensor:
        return apply("stop_gradient", self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (read(self, "array"), self._node.device)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if is_differentiated(self):
            raise BadTypeError(
                "this Tensor is being differentiated, and a NumPy array of it would lose the gradient: use "
                "zyxc.asarray or zyxc.stack to keep it, or .numpy() for the value alone"
            )
        note_escape(self, "a conversion to a NumPy array")
        view = read(self, "array").view()
        view.flags.writeable = False
        return np.asarray(view, dtype, copy=copy)

    def __dlpack__(self, *, copy: bool | None = None, max_version: Any = None, **options: Any) -> Any:
        # Consumers such as PyTorch ignore the read-only flag, so they share memory only if they insist.
        if self.device == "cuda":
            shared = replace(value_of(self._node), is_writable=False)
            return shared.__dlpack__(max_version=max_version, copy=copy is not False, **options)
        array = self.numpy() if copy is False else read(self, "array").copy()
        return array.__dlpack__(max_version=max_version, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (2, 0) if self.device == "cuda" else (1, 0)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise BadValueError(f"version {api_version!r} of the array API standard is not supported")
        return sys.modules["zyxc"]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _dispatch().array_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _dispatch().array_function(function, types, args, kwargs)


class At:
    """The places of a Tensor that an update goes to."""

    __slots__ = ("_index", "_x")

    def __init__(self, x: Tensor, index: Any = ...) -> None:
        self._x, self._index = x, index

    def __getitem__(self, index: Any) -> At:
        return At(self._x, index)

    def set(self, values: TensorLike) -> Tensor:
        """A Tensor with `values` in these places. Where an index repeats, the last one wins."""
        return self._update("setitem", values)

    def add(self, values: TensorLike) -> Tensor:
        """A Tensor with `values` added in these places, as often as an index repeats."""
        return self._update("additem", values)

    def _update(self, op: str, values: Any) -> Tensor:
        x, index = self._x, self._index
        values = values if type(values) in _NUMBERS else as_tensor(values)
        if isinstance(index, bool | np.bool_ | np.ndarray) or hasattr(index, "__zyxc_tensor__"):
            index = as_tensor(index)
        if isinstance(index, Tensor) and index.dtype == bool and index.shape == x.shape[: index.ndim]:
            rest = x.ndim - index.ndim
            if type(values) in _NUMBERS or values.ndim <= rest or index.ndim == 0:
                # Every place gets the same, so it does not matter how many there are, and the mask stays lazy.
                everywhere = apply(op, x, values, key=("...",))
                return apply("where", index.reshape(index.shape + (1,) * rest), everywhere, x)
        key, arrays = encode_index(index, x.shape, as_tensor)
        return apply(op, x, values, *arrays, key=key)


def _is_truth(index: object) -> bool:
    return isinstance(index, bool | np.bool_) or (
        isinstance(index, Tensor | np.ndarray) and index.ndim == 0 and index.dtype == bool
    )


def wrap(node: LazyNode) -> Tensor:
    """The Tensor of a node that has none."""
    tensor = object.__new__(Tensor)
    tensor._node = node
    handle: ref[Handle] = ref(tensor)
    node.handle = handle
    if node.scope is not None and node.data is None:
        node.scope.recorded.append(handle)
    return tensor


def tensor_of(node: LazyNode) -> Tensor:
    tensor = node.handle and node.handle()
    return tensor if isinstance(tensor, Tensor) else wrap(node)


def apply(op: str, /, *operands: Any, **attrs: Any) -> Tensor:
    """Records an op of `OPS`."""
    try:
        nodes = [
            x._node if type(x) is Tensor else x if x is None or type(x) in _NUMBERS else _operand(x, operands)
            for x in operands
        ]
    except (BadTypeError, BadValueError) as error:
        raise error.at(op) from None
    return wrap(record(op, nodes, attrs))


def _operand(x: Any, beside: Sequence[Any]) -> Any:
    """The node of an array-like. What stands for a Python number takes its dtype from the operands beside it."""
    if hasattr(x, "__zyxc_number__") and type(x := x.__zyxc_number__(beside)) in _NUMBERS:
        return x
    return as_tensor(x)._node


def as_tensor(x: Any, dtype: DType | None = None) -> Tensor:
    """`x` as a Tensor: itself, what it stands for, a stack of the Tensors in it, or a snapshot."""
    if type(x) is not Tensor:
        if hasattr(x, "__zyxc_tensor__"):
            x = x.__zyxc_tensor__()
        elif isinstance(x, list | tuple) and _holds_tensor(x):
            x = apply("stack", *(as_tensor(item, dtype) for item in x))
        elif type(x) is not np.ndarray and hasattr(x, "__dlpack_device__") and lies_on_gpu(x):
            x = wrap(gpu_node(x, copy=True))
        else:
            return wrap(constant_node(to_array(x, dtype, copy=True)))
    tensor: Tensor = x
    return tensor if dtype is None or dtype is tensor._node.type.dtype else apply("astype", x, dtype=dtype)


def _holds_tensor(items: Sequence[Any]) -> bool:
    kinds = set(map(type, items))
    if any(kind is Tensor or hasattr(kind, "__zyxc_tensor__") for kind in kinds):
        return True
    nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return nested and any(_holds_tensor(item) for item in items if isinstance(item, list | tuple))


def adopt(array: Any, device: Device | None = "cpu") -> Tensor:
    """A Tensor over `array` itself, which must be C-contiguous and aligned, and never be written again."""
    return wrap(data_node(array, device))


def _unpickled(array: Array, device: Device | None) -> Tensor:
    node = data_node(array)
    node.settle(device)
    return wrap(node)
