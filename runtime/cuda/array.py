"""`GpuArray`: a C-contiguous array in the GPU's memory, which is all that kernels there read and write."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadValueError, DeviceError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import fixed
from zyxc.runtime.cuda import dlpack
from zyxc.runtime.cuda.capture import CAPTURING, is_capturing
from zyxc.runtime.cuda.device import STREAM, Gpu, current_gpu
from zyxc.runtime.memory import aligned_array, as_bytes

_NO_ORDERING = -1
"""What a DLPack consumer gives for its stream if it sees to the order itself."""

_returned: deque[GpuArray] = deque()
"""Arrays that two streams shared and that nobody holds any more. Either may still be reading them."""


@dataclass(frozen=True, eq=False, slots=True)
class GpuArray:
    gpu: Gpu
    owner: object
    """What keeps the memory alive."""
    pointer: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_writable: bool = True

    @classmethod
    def empty(cls, gpu: Gpu, shape: Sequence[int], dtype: np.dtype[Any]) -> GpuArray:
        if _returned:
            _release_returned()
        memory = gpu.allocate(math.prod(shape) * dtype.itemsize or 1)
        return cls(gpu, memory, memory.pointer, dtype, tuple(shape))

    @classmethod
    def of_bytes(cls, gpu: Gpu, count: int) -> GpuArray:
        return cls.empty(gpu, (count,), DType.UINT8.numpy)

    @classmethod
    def upload(cls, gpu: Gpu, array: Array) -> GpuArray:
        result = cls.empty(gpu, array.shape, array.dtype)
        if array.size:
            gpu.upload(result.pointer, as_bytes(array))
        return result

    @classmethod
    def borrow(cls, producer: Any) -> GpuArray:
        """Another library's array, with no copy. Work that is queued from now on follows the producer's."""
        if is_capturing():
            raise DeviceError(CAPTURING)
        gpu, tensor = current_gpu(), dlpack.read_capsule(dlpack.ask_for_capsule(producer, STREAM))
        return cls(gpu, tensor.capsule, tensor.pointer, tensor.dtype.numpy, tensor.shape, tensor.is_writable)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def download(self) -> Array:
        array = aligned_array(TensorType(DType.of(self.dtype), self.shape))
        if array.size:
            self.gpu.download(as_bytes(array), self.pointer)
        return array

    def copy(self) -> GpuArray:
        result = GpuArray.empty(self.gpu, self.shape, self.dtype)
        if self.size:
            self.gpu.copy(result.pointer, self.pointer, self.nbytes)
        return result

    def reshape(self, shape: Sequence[int]) -> GpuArray:
        return replace(self, shape=tuple(shape))

    def __getitem__(self, rows: slice) -> GpuArray:
        """Consecutive rows, over the same memory."""
        taken = range(self.shape[0])[rows]
        start = taken.start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, pointer=self.pointer + start, shape=(len(taken), *self.shape[1:]))

    def on_loan(self) -> GpuArray:
        """The same array, for use by two streams. When it is dropped, its memory waits until both are done."""
        return replace(self, owner=_Loan(self))

    def overlaps(self, other: GpuArray) -> bool:
        return self.pointer < other.pointer + other.nbytes and other.pointer < self.pointer + self.nbytes

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.FIRST_GPU

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != dlpack.FIRST_GPU:
            if copy is False:
                raise BufferError("an array on the GPU cannot reach another device without a copy")
            return self.download().__dlpack__(max_version=max_version, dl_device=dl_device)
        if stream is not None and (type(stream) is not int or stream < _NO_ORDERING):
            raise BadValueError(f"a DLPack stream is None, -1 or a CUDA stream's number, not {stream!r}")
        array = self.copy() if copy else self
        if stream and stream not in (STREAM, _NO_ORDERING):
            self.gpu.hand_over(stream)
        keeper = array if stream in (None, STREAM) else array.on_loan()
        dtype = DType.of(array.dtype)
        return dlpack.make_capsule(
            dlpack.DLTensor(keeper, array.pointer, dtype, array.shape, array.is_writable), max_version
        )


AnyArray: TypeAlias = Array | GpuArray


class _Loan:
    def __init__(self, array: GpuArray) -> None:
        self._array, self._give_back = array, _returned.append

    def __del__(self) -> None:
        self._give_back(self._array)


def _release_returned() -> None:
    arrays = []
    try:
        while True:
            arrays.append(_returned.pop())
    except IndexError:
        for gpu in {array.gpu for array in arrays}:
            gpu.wait()


def on_cpu(array: AnyArray) -> Array:
    return array.download() if isinstance(array, GpuArray) else array


def on_gpu(array: AnyArray, gpu: Gpu | None = None) -> GpuArray:
    return array if isinstance(array, GpuArray) else GpuArray.upload(gpu or current_gpu(), array)


def gpu_allocator(gpu: Gpu, type: TensorType) -> Callable[..., GpuArray]:
    """A function that gives uninitialised arrays of `type`. It takes their shape, if that is not fixed."""
    return lambda shape=type.shape: GpuArray.empty(gpu, list(map(fixed, shape)), type.dtype.numpy)
