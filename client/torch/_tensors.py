"""Tensors as a Program's arrays and back, over the same memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from zyxc.compiler.ir.dtypes import Array, DType

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.value): dtype for dtype in DType}


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return to_array(tensor.detach().resolve_neg().view(torch.int16)).view(DType.BFLOAT16.numpy)
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    if array.size == 0:  # NumPy gives it strides of 0.
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    # NumPy knows bfloat16 only as an extension, which PyTorch does not read.
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_on_gpu(value: object) -> bool:
    return bool(getattr(value, "is_cuda", False))


def to_input(value: Any, order: tuple[int, ...] | None) -> Any:
    """What a Program takes for a tensor or a number, with its axes in `order`."""
    if is_on_gpu(value):
        return value.detach().permute(order) if order else value.detach()
    array = to_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    return array.transpose(order) if order else array


def from_output(result: Any, axes: tuple[int, ...] | None, device: torch.device | None) -> torch.Tensor:
    """The tensor of what a Program gave. A part that keeps to the CPU needs no `device`."""
    tensor: torch.Tensor
    if type(result) is np.ndarray:
        tensor = to_tensor(result.transpose(axes) if axes else result)
    else:
        tensor = result.permute(axes) if axes else result
    return tensor if device is None else tensor.to(device)


def storage_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost in memory to the innermost. None if the elements overlap or leave gaps."""
    waiting = [axis for axis, size in enumerate(tensor.shape) if not statically_known_true(size == 1)]
    if any(statically_known_true(size == 0) for size in tensor.shape):
        waiting = []
    places, inward = list(waiting), list[int]()
    step = 1
    while waiting:
        axis = next((a for a in waiting if statically_known_true(tensor.stride(a) == step)), None)
        if axis is None:
            return None
        waiting.remove(axis)
        inward.insert(0, axis)
        step = step * tensor.shape[axis]
    # An axis of size 1 may stand anywhere, so it stays where it is.
    moved = dict(zip(places, inward, strict=True))
    return tuple(moved.get(axis, axis) for axis in range(tensor.ndim))


def storages(values: Iterable[object]) -> set[int]:
    """What identifies the storages of the tensors among `values`, also of tensors without data."""
    tensors = (x for x in values if isinstance(x, torch.Tensor) and torch._C._has_storage(x))
    return {x.untyped_storage()._cdata for x in tensors}


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))
