"""Allocates aligned memory, and recycles large outputs, since each fresh page costs a fault."""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import OutOfMemoryError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.plan import ALIGNMENT

LARGE_BYTES = 64 * 1024
IDLE_BLOCKS = 2
"""How many released blocks are kept for each large output. A loop that rebinds its result needs one."""
MOST_SLACK = 4
"""An output takes no block of more than this many times its bytes, since it may keep the block for long."""


def aligned_bytes(count: int) -> Array:
    """Uninitialised bytes that start on a multiple of `ALIGNMENT`."""
    try:
        block = np.empty(count + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):  # NumPy raises the second for a size that no machine could have.
        raise OutOfMemoryError(f"out of memory: cannot allocate {count / 2**20:,.0f} MiB") from None
    start = -ctypes.addressof(ctypes.c_char.from_buffer(block.data)) % ALIGNMENT
    return block[start : start + count]


def aligned_array(type: TensorType) -> Array:
    """An uninitialised array that starts on a multiple of `ALIGNMENT`."""
    return aligned_bytes(fixed(type.nbytes)).view(type.dtype.numpy).reshape(fixed_shape(type))


def as_bytes(array: Array) -> Array:
    """A view of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


def fixed_shape(type: TensorType) -> tuple[int, ...]:
    return tuple(map(fixed, type.shape))


def output_allocator(type: TensorType) -> Callable[[], Array]:
    """A function that gives uninitialised arrays of `type`, none sharing memory with one still in use."""
    if fixed(type.nbytes) < LARGE_BYTES:
        return partial(np.empty, fixed_shape(type), type.dtype.numpy)
    return partial(_Recycler().take, fixed_shape(type), type.dtype.numpy, fixed(type.nbytes))


def varying_allocator(dtype: DType) -> Callable[[Sequence[int]], Array]:
    """As `output_allocator`, for an output whose shape changes from call to call."""
    take, element, itemsize = _Recycler(may_grow=True).take, dtype.numpy, dtype.itemsize

    def allocate(shape: Sequence[int]) -> Array:
        count = math.prod(shape) * itemsize
        return np.empty(shape, element) if count < LARGE_BYTES else take(shape, element, count)

    return allocate


def with_headroom(count: int) -> int:
    """Room for a size that grows a little with every call. Pages that nothing touches cost nothing."""
    return count + count // 4


class _Block:
    def __init__(self, count: int) -> None:
        self.count = count
        self.memory = aligned_bytes(count)
        self.interface = self.memory.__array_interface__


class _Lease:
    """The base of an output and of every view of it. It gives the block back when the last of them goes."""

    __slots__ = ("__array_interface__", "_block", "_idle")

    def __init__(self, block: _Block, idle: weakref.ref[deque[_Block]]) -> None:
        self.__array_interface__ = block.interface
        self._block = block
        self._idle = idle

    def __del__(self) -> None:
        if (idle := self._idle()) is not None:
            idle.append(self._block)


class _Recycler:
    """Takes no lock, as a lease may end in any thread at any time. A deque's ends are atomic."""

    def __init__(self, may_grow: bool = False) -> None:
        self._may_grow = may_grow
        self._idle: deque[_Block] = deque(maxlen=IDLE_BLOCKS)

    def take(self, shape: Sequence[int], dtype: np.dtype[Any], count: int) -> Array:
        try:
            block = self._idle.pop()
        except IndexError:
            block = None
        if block is None or not count <= block.count <= MOST_SLACK * count:
            block = _Block(with_headroom(count) if self._may_grow else count)
        return np.ndarray(shape, dtype, np.asarray(_Lease(block, weakref.ref(self._idle))))
