"""The forms of NumPy's functions that make an array from a shape, a range or another array's type."""

from typing import Any

import numpy as np

from zyxc._numpy.form import Ops
from zyxc._tensor.base import TensorBase
from zyxc._tensor.conversion import optional_dtype


def filled(op: str, ops: Ops, shape: Any, dtype: Any = None) -> TensorBase:
    return ops.apply(op, dtype=optional_dtype(dtype), shape=shape)


def filled_like(op: str, ops: Ops, a: Any, dtype: Any = None, *, shape: Any = None) -> TensorBase:
    x = ops.as_tensor(a)
    return filled(op, ops, x.shape if shape is None else shape, x.dtype if dtype is None else dtype)


def full(ops: Ops, shape: Any, fill_value: Any, dtype: Any = None) -> TensorBase:
    return ops.apply("broadcast_to", ops.as_tensor(np.asarray(fill_value, dtype)), shape=shape)


def full_like(ops: Ops, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> TensorBase:
    x = ops.as_tensor(a)
    value = ops.as_tensor(fill_value, optional_dtype(x.dtype if dtype is None else dtype))
    return ops.apply("broadcast_to", value, shape=x.shape if shape is None else shape)


def arange(ops: Ops, start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None) -> TensorBase:
    return ops.apply("arange", dtype=optional_dtype(dtype), start=start, stop=stop, step=step)


def linspace(
    ops: Ops, start: Any, stop: Any, /, num: Any, *, dtype: Any = None, endpoint: bool = True
) -> TensorBase:
    return ops.apply(
        "linspace", dtype=optional_dtype(dtype), start=start, stop=stop, num=num, endpoint=endpoint
    )


def eye(ops: Ops, N: Any, M: Any = None, k: int = 0, dtype: Any = None) -> TensorBase:
    return ops.apply("eye", dtype=optional_dtype(dtype), n_rows=N, n_cols=M, k=k)


def tri(ops: Ops, N: Any, M: Any = None, k: int = 0, dtype: Any = None) -> TensorBase:
    return ops.apply("tril", filled("ones", ops, (N, N if M is None else M), dtype), k=k)
