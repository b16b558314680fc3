"""Passes arrays on the GPU between a call and its caller's library, through DLPack and with no copy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from zyxc.compiler.ir.dtypes import lies_on_gpu
from zyxc.runtime.cuda.array import AnyArray, GpuArray, on_cpu, on_gpu
from zyxc.runtime.cuda.device import current_gpu
from zyxc.runtime.cuda.dlpack import NotContiguousError
from zyxc.runtime.executable import Executable, Prepared

Home: TypeAlias = Literal["cpu", "cuda", "caller"] | None
"""Where a result goes. The caller's is its library if it gave an array on the GPU. None is the CPU too."""


class Exchange:
    """The arrays of one call. It is a context, on leaving which the caller may change or drop what it gave.

    Handing a result to a library makes its stream wait for the call, so that holds with no wait on the CPU.
    `from_dlpack` makes the results for a caller whose library has no such function.
    """

    def __init__(self, from_dlpack: Callable[[GpuArray], Any]) -> None:
        self._from_dlpack = from_dlpack
        self._borrowed: list[GpuArray] = []
        self._libraries: list[Any] = []
        self._is_ordered = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._borrowed and not self._is_ordered:
            current_gpu().wait()

    def take(self, value: Any) -> Any:
        """`value` itself, unless it is another library's array on the GPU."""
        if type(value) in (np.ndarray, GpuArray) or not lies_on_gpu(value):
            return value
        self._borrowed.append(borrow(value))
        if (library := _library_of(value)) not in self._libraries:
            self._libraries.append(library)
        return self._borrowed[-1]

    def give(self, array: AnyArray, home: Home) -> Any:
        if home == "cuda":
            return on_gpu(array)
        if home != "caller" or not self._libraries:
            return on_cpu(array)
        library = self._libraries[0]
        result = (library.from_dlpack if library else self._from_dlpack)(on_gpu(array))
        self._is_ordered = library is not None and len(self._libraries) == 1
        return result


@dataclass(frozen=True)
class GpuCall:
    """Runs as an `Executable` does, on arrays of any library, and takes each output to its home."""

    executable: Executable
    homes: Sequence[Home]
    from_dlpack: Callable[[GpuArray], Any]

    def run(
        self, prepared: Prepared, inputs: Sequence[Any], donated: Collection[int], sizes: Sequence[int] | None
    ) -> list[Any]:
        with Exchange(self.from_dlpack) as exchange:
            outputs = self.executable.run(prepared, list(map(exchange.take, inputs)), donated, sizes)
            return list(map(exchange.give, outputs, self.homes))


def borrow(value: Any, may_copy: bool = True) -> GpuArray:
    """An array that is not contiguous is copied by its own library, if that is CuPy, PyTorch or like them."""
    if hasattr(value, "resolve_neg"):  # PyTorch keeps a sign aside, and DLPack has no place for it.
        value = value.resolve_neg()
    try:
        return GpuArray.borrow(value)
    except NotContiguousError:
        pack = getattr(type(value), "contiguous", None) or getattr(
            _library_of(value), "ascontiguousarray", None
        )
        if pack is None or not may_copy:
            raise
        return GpuArray.borrow(pack(value))


def hold(value: Any, copy: bool) -> GpuArray:
    """Another library's array for a Tensor: a snapshot, or else its own memory, which zyxc never writes."""
    if type(value) is GpuArray:
        return value
    array = borrow(value, may_copy=copy)
    if not copy:
        return replace(array.on_loan(), is_writable=False)
    snapshot = array.copy()
    array.gpu.wait()
    return snapshot


def _library_of(value: object) -> Any:
    """The namespace whose `from_dlpack` makes arrays like this one, or None."""
    packages = (sys.modules.get(base.__module__.partition(".")[0]) for base in type(value).__mro__)
    namespace = getattr(value, "__array_namespace__", None)
    candidates = (namespace() if namespace else None, *packages)
    return next((each for each in candidates if hasattr(each, "from_dlpack")), None)
