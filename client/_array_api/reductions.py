"""The namespace's reductions, running totals and products of arrays."""

from collections.abc import Sequence
from typing import Protocol

from zyxc._array_api.elementwise import named
from zyxc._tensor.base import Axes, DTypeLike, TensorLike
from zyxc._tensor.conversion import optional_dtype
from zyxc._tensor.tensor import Tensor, apply

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_prod", "cumulative_sum", "diff", "einsum",
    "logsumexp", "matmul", "matrix_transpose", "max", "mean", "min", "prod", "std", "sum", "tensordot", "var",
    "vecdot",
]  # fmt: skip


class Reduction(Protocol):
    def __call__(self, x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor: ...


def _reduction(op: str, doc: str) -> Reduction:
    def function(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return apply(op, x, axis=axis, keepdims=keepdims)

    return named(function, op, doc)


all = _reduction("all", "Whether every element is true, over `axis` or over all axes.")
any = _reduction("any", "Whether some element is true, over `axis` or over all axes.")
argmax = _reduction("argmax", "The position of the first greatest element along one axis, or of all.")
argmin = _reduction("argmin", "The position of the first least element along one axis, or of all.")
count_nonzero = _reduction("count_nonzero", "How many elements are not zero, over `axis` or over all axes.")
logsumexp = _reduction("logsumexp", "`log(sum(exp(x)))` without overflow, over `axis` or over all axes.")
max = _reduction("max", "The greatest element, over `axis` or over all axes.")
mean = _reduction("mean", "The mean, over `axis` or over all axes.")
min = _reduction("min", "The least element, over `axis` or over all axes.")


def sum(
    x: TensorLike, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """The sum, over `axis` or over all axes. Integers are summed in 64 bits unless told."""
    return apply("sum", x, axis=axis, dtype=optional_dtype(dtype), keepdims=keepdims)


def prod(
    x: TensorLike, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """The product, over `axis` or over all axes. Integers are multiplied in 64 bits unless told."""
    return apply("prod", x, axis=axis, dtype=optional_dtype(dtype), keepdims=keepdims)


def var(x: TensorLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The variance, whose divisor is the count less `correction`."""
    return apply("var", x, axis=axis, correction=correction, keepdims=keepdims)


def std(x: TensorLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The standard deviation: the square root of `var`."""
    return apply("std", x, axis=axis, correction=correction, keepdims=keepdims)


def cumulative_sum(
    x: TensorLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sums along an axis, which only a vector may leave out."""
    return apply("cumulative_sum", x, axis=axis, dtype=optional_dtype(dtype), include_initial=include_initial)


def cumulative_prod(
    x: TensorLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running products along an axis, which only a vector may leave out."""
    return apply(
        "cumulative_prod", x, axis=axis, dtype=optional_dtype(dtype), include_initial=include_initial
    )


def diff(
    x: TensorLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """The differences between neighbours along an axis, taken `n` times."""
    return apply("diff", x, prepend, append, axis=axis, n=n)


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 @ x2`."""
    return apply("matmul", x1, x2)


def matrix_transpose(x: TensorLike, /) -> Tensor:
    """`x` with its last two axes swapped."""
    return apply("matrix_transpose", x)


def tensordot(x1: TensorLike, x2: TensorLike, /, *, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """The product that contracts so many axes, the last of `x1` with the first of `x2`, or two lists of them."""
    return apply("tensordot", x1, x2, axes=axes)


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`."""
    return apply("vecdot", x1, x2, axis=axis)


def einsum(subscripts: str, /, *operands: TensorLike) -> Tensor:
    """The sum of products that `subscripts` spells, such as `"ij,jk->ik"`, as in NumPy."""
    return apply("einsum", *operands, subscripts=subscripts)
