"""A form records one of NumPy's functions. It takes `Ops`, and then the function's own parameters."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from zyxc._tensor.base import TensorBase
from zyxc.compiler.ir.errors import Error

T_co = TypeVar("T_co", bound=TensorBase, covariant=True)


class TensorOps(NamedTuple, Generic[T_co]):
    """The two ways to make a Tensor. `Tensor` imports the forms, so it passes these to them."""

    apply: Callable[..., T_co]
    as_tensor: Callable[..., T_co]


Ops: TypeAlias = TensorOps[TensorBase]
Form: TypeAlias = Callable[..., Any]


class UnsupportedError(Error, NotImplementedError):
    """A call cannot be recorded. `jit` then falls back, and elsewhere NumPy itself is given the values."""
