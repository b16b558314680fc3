"""The real GPU, through CuPy. Only hardware can check this file, so it holds no logic that could live elsewhere."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import DeviceError, OutOfMemoryError
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.plan import Gemm, KernelCode
from zyxc.runtime.host.targets import NO_CUPY, NO_GPU, driver_gpu
from zyxc.runtime.memory import as_bytes

STAGING_BYTES = 4 << 20
"""A transfer goes through pinned memory in pieces of this size, one on the bus while the next is copied."""

# The values of cudaDataType, cublasComputeType_t, cublasGemmAlgo_t and cublasMath_t.
_DATA_TYPES = {DType.FLOAT32: 0, DType.FLOAT64: 1, DType.FLOAT16: 2, DType.BFLOAT16: 14}
_COMPUTE_TYPES = {DType.FLOAT32: 68, DType.FLOAT64: 70}
"""CUBLAS_COMPUTE_32F and 64F, which never round to TF32."""
_DEFAULT_ALGORITHM = -1
_NO_REDUCED_PRECISION_REDUCTION = 16


@cache
def open_gpu() -> "CupyGpu":
    if (target := driver_gpu()) is None:
        raise DeviceError(NO_GPU)
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(f"{NO_CUPY} ({error})") from None
    return CupyGpu(cupy, target.architecture, target.gpu_model, target.gpu_bytes)


class _Memory(NamedTuple):
    pointer: int
    block: object


class _Staging(NamedTuple):
    """Pinned bytes, and the event after which the GPU is done with them."""

    data: Array
    pointer: int
    done: Any


class CupyGpu:
    """The first GPU, on its legacy default stream."""

    is_hardware = True

    def __init__(self, cupy: Any, architecture: str, name: str, memory_bytes: int) -> None:
        self.architecture, self.name, self.memory_bytes = architecture, name, memory_bytes
        self._cuda, self._runtime = cupy.cuda, cupy.cuda.runtime
        self._failures = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
        self._process = os.getpid()
        # CUDA refuses to wait for the device while a stream is captured, and the staging memory is shared.
        self._lock = threading.RLock()
        self._main = self._stream = cupy.cuda.Stream.null
        self._blas: int | None = None
        with self._turn():
            self._pool = self._cuda.MemoryPool()
            self._capturing = self._cuda.Stream(non_blocking=True)
            self._staging = [self._pin(), self._pin()]

    def allocate(self, nbytes: int) -> _Memory:
        with self._turn(), self._on_main():  # The pool reuses memory in the order of the current stream.
            try:
                block = self._pool.malloc(nbytes)
            except MemoryError:
                raise OutOfMemoryError(
                    f"out of GPU memory: cannot allocate {nbytes / 2**20:,.0f} MiB"
                ) from None
        return _Memory(block.ptr, block)

    def release_idle_memory(self) -> None:
        with self._turn():
            self._pool.free_all_blocks()

    def upload(self, pointer: int, data: Array) -> None:
        with self._turn():
            for start, piece in _pieces(data):
                staging = self._next_staging()
                staging.done.synchronize()
                staging.data[: piece.size] = piece
                self._copy(pointer + start, staging.pointer, piece.size, self._runtime.memcpyHostToDevice)
                staging.done.record(self._main)

    def download(self, data: Array, pointer: int) -> None:
        arriving: list[tuple[Array, _Staging]] = []

        def finish_oldest() -> None:
            piece, staging = arriving.pop(0)
            staging.done.synchronize()
            piece[:] = staging.data[: piece.size]

        with self._turn():
            for start, piece in _pieces(data):
                staging = self._next_staging()
                self._copy(staging.pointer, pointer + start, piece.size, self._runtime.memcpyDeviceToHost)
                staging.done.record(self._main)
                arriving.append((piece, staging))
                if len(arriving) == len(self._staging):
                    finish_oldest()
            while arriving:
                finish_oldest()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self._turn():
            self._copy(target, source, nbytes, self._runtime.memcpyDeviceToDevice)

    def load(self, codes: Sequence[KernelCode]) -> list[Any]:
        with self._turn():
            return list(map(self._function, codes))

    def launch(self, kernel: Any, blocks: int, threads: int, args: Sequence[int]) -> None:
        with self._turn():  # CuPy passes a Python int as 64 bits.
            kernel((blocks,), (threads,), tuple(args), stream=self._stream)

    def gemm(self, gemm: Gemm, left: int, right: int, result: int) -> None:
        """cuBLAS is column-major, so it computes the result's transpose, from the operands in the other order."""
        rows, columns = fixed(gemm.rows), fixed(gemm.columns)
        kind, wide = _DATA_TYPES[gemm.dtype], gemm.dtype.widened
        one, zero = np.ones((), wide.numpy), np.zeros((), wide.numpy)
        # CuPy gives the handle the current stream.
        with self._turn(), self._on_main(), self._cublas() as cublas:
            cublas.gemmStridedBatchedEx(
                *(self._blas, int(gemm.transposed[1]), int(gemm.transposed[0])),
                *(columns, rows, gemm.depth, one.ctypes.data),
                *(right, kind, gemm.leading[1], gemm.strides[1]),
                *(left, kind, gemm.leading[0], gemm.strides[0]),
                *(zero.ctypes.data, result, kind, columns, rows * columns),
                *(gemm.batch, _COMPUTE_TYPES[wide], _DEFAULT_ALGORITHM),
            )

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        with self._turn():  # The legacy stream cannot be captured, but a graph can be launched on it.
            self._capturing.begin_capture(self._runtime.streamCaptureModeRelaxed)
            self._stream = self._capturing
            try:
                work()
            finally:
                self._stream = self._main
                graph = self._capturing.end_capture()

        def replay() -> None:
            with self._turn():
                graph.launch(self._main)

        return replay

    def hand_over(self, stream: int) -> None:
        with self._turn():
            event = self._cuda.Event(disable_timing=True)
            event.record(self._main)
            self._runtime.streamWaitEvent(stream, event.ptr)

    def wait(self) -> None:
        with self._turn():
            self._runtime.deviceSynchronize()

    def mark(self) -> Any:
        with self._turn():
            (event := self._cuda.Event()).record(self._main)
        return event

    def between(self, start: Any, end: Any) -> float:
        with self._turn():
            end.synchronize()
            return 1000 * float(self._cuda.get_elapsed_time(start, end))

    def microseconds(self, work: Callable[[], None]) -> float:
        with self._turn():
            start, end = self._cuda.Event(), self._cuda.Event()
            start.record(self._main)
            work()
            end.record(self._main)
            return self.between(start, end)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """One thread at a time, on this device whichever is the caller's, and with CUDA's errors as zyxc's."""
        if os.getpid() != self._process:
            raise DeviceError("CUDA does not survive a fork: start the process with 'spawn' instead")
        try:
            with self._lock, self._cuda.Device(0):
                yield
        except self._failures as error:
            raise DeviceError(f"CUDA failed: {error}") from None

    @contextmanager
    def _on_main(self) -> Iterator[None]:
        """A stream's own context would end on the wrong one, if the caller had chosen its stream by `use`."""
        callers = self._cuda.get_current_stream()
        self._main.use()
        try:
            yield
        finally:
            callers.use()

    def _function(self, code: KernelCode) -> Any:
        """Its bytes are loaded as they are. CuPy's own compiler would flush subnormals."""
        if not (code.binary or code.ptx):
            raise DeviceError(
                "the plan has CUDA source but no code, as NVRTC was missing: install zyxc[cuda]"
            )
        module = self._cuda.Module()
        try:
            module.load(code.binary or code.ptx.encode())
        except self._failures:
            if not (code.binary and code.ptx):
                raise
            module.load(code.ptx.encode())  # The driver builds it for a GPU that is newer than the cubin.
        return module.get_function(code.name)

    @contextmanager
    def _cublas(self) -> Iterator[Any]:
        """The library, with its errors as zyxc's. The handle is not CuPy's, whose modes are its user's to set."""
        try:
            cublas = self._cuda.cublas  # CuPy loads it only now.
        except (ImportError, RuntimeError) as error:
            raise DeviceError(f"the plan calls cuBLAS, which cannot be loaded: {error}") from None
        try:
            if self._blas is None:
                handle = cublas.create()
                cublas.setMathMode(handle, _NO_REDUCED_PRECISION_REDUCTION)
                self._blas = handle  # Only now, so that no product runs in another mode.
            yield cublas
        except cublas.CUBLASError as error:
            raise DeviceError(f"cuBLAS failed: {error}") from None

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        self._runtime.memcpyAsync(target, source, nbytes, kind, self._stream.ptr)

    def _pin(self) -> _Staging:
        memory = self._cuda.alloc_pinned_memory(STAGING_BYTES)
        done = self._cuda.Event(disable_timing=True)
        return _Staging(np.frombuffer(memory, np.uint8, STAGING_BYTES), memory.ptr, done)

    def _next_staging(self) -> _Staging:
        self._staging.reverse()
        return self._staging[0]


def _pieces(data: Array) -> Iterator[tuple[int, Array]]:
    flat = as_bytes(data)
    return ((start, flat[start : start + STAGING_BYTES]) for start in range(0, flat.size, STAGING_BYTES))
