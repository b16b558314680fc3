"""The real device's code, on a fake of CuPy whose every name and signature is held to the installed CuPy's."""

import ctypes
import inspect
import re
import sys
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import DeviceError, OutOfMemoryError
from zyxc.compiler.plan import Gemm, KernelCode
from zyxc.compiler.target import Target
from zyxc.runtime.cuda import cupy_device
from zyxc.runtime.cuda.array import GpuArray
from zyxc.runtime.cuda.cupy_device import STAGING_BYTES, CupyGpu

FLOATS = {0: DType.FLOAT32, 1: DType.FLOAT64, 2: DType.FLOAT16, 14: DType.BFLOAT16}


def fake_cupy():
    """As `cupy.cuda`. Its one queue runs only when something waits, and no further than it must."""
    queue, log = [], []

    def run_until(item):
        while item in queue:
            queue.pop(0)()

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            self.ptr, self._non_blocking, self._captured = 0 if null else 7, non_blocking, None

        def use(self):
            cuda._current = self

        def begin_capture(self, mode=None):
            assert self.ptr and self._non_blocking
            self._captured = []

        def end_capture(self):
            graph = Graph()
            graph._launches, self._captured = self._captured, None
            return graph

    class Graph:
        def launch(self, stream=None):
            log.extend((stream.ptr, *launch) for launch in self._launches)

    class Event:
        def __init__(self, block=False, disable_timing=False):
            self.ptr, self._mark = 9, None

        def record(self, stream=None):
            queue.append(mark := lambda: None)
            self._mark = mark

        def synchronize(self):
            run_until(self._mark)

    class Module:
        def load(self, cubin):
            if cubin == b"old cubin":
                raise driver.CUDADriverError("no binary for this GPU")
            self._image = cubin

        def get_function(self, name):
            def call(grid, block, args, stream):
                launch = self._image, grid, block, args
                stream._captured.append(launch) if stream.ptr else log.append((0, *launch))

            return call

    class MemoryPool:
        def malloc(self, size):
            assert cuda._current is Stream.null
            return _pointed(size)

        def free_all_blocks(self):
            log.append("freed")

    class Device:
        def __init__(self, device=None):
            assert device == 0

        def __enter__(self):
            return self

        def __exit__(self, *args):
            pass

    def memcpyAsync(dst, src, size, kind, stream):
        queue.append(lambda: ctypes.memmove(dst, src, size))

    def streamWaitEvent(stream, event):
        log.append((stream, event))

    def deviceSynchronize():
        run_until(queue[-1] if queue else None)

    def gemmStridedBatchedEx(
        handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
        beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
    ):  # fmt: skip
        """As NVIDIA documents it: every matrix is column-major."""
        assert cuda._current is Stream.null and log[0] == ("math mode", 16)
        deviceSynchronize()
        scalar = {68: ctypes.c_float, 70: ctypes.c_double}[computeType]
        assert (scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0)
        assert (computeType == 70) == (FLOATS[Ctype] is DType.FLOAT64)
        a = _columns(A, Atype, (batchCount, m, k), transa, lda, strideA)
        b = _columns(B, Btype, (batchCount, k, n), transb, ldb, strideB)
        _columns(C, Ctype, (batchCount, m, n), 0, ldc, strideC)[...] = a.astype(float) @ b.astype(float)

    Stream.null = Stream(null=True)
    driver = SimpleNamespace(CUDADriverError=type("CUDADriverError", (RuntimeError,), {}))
    runtime = SimpleNamespace(
        **{f.__name__: f for f in (memcpyAsync, streamWaitEvent, deviceSynchronize)},
        CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        memcpyDeviceToDevice=3,
        streamCaptureModeRelaxed=2,
    )
    cuda = SimpleNamespace(
        **{kind.__name__: kind for kind in (Stream, Graph, Event, Module, MemoryPool, Device)},
        driver=driver,
        runtime=runtime,
        cublas=SimpleNamespace(
            create=lambda: 5,
            setMathMode=lambda handle, mode: log.append(("math mode", mode)),
            gemmStridedBatchedEx=gemmStridedBatchedEx,
        ),
        alloc_pinned_memory=lambda size: _pointed(size),
        get_current_stream=lambda: cuda._current,
        get_elapsed_time=lambda start_event, end_event: 0.25,
        _current=Stream(),
        _log=log,
    )
    return cuda


def _pointed(size):
    memory = type("Memory", (bytearray,), {})(size)
    memory.ptr = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return memory


def _columns(pointer, kind, shape, is_transposed, leading, stride):
    dtype, (batch, rows, columns) = FLOATS[kind].numpy, shape
    stored = (batch, columns, rows) if is_transposed else shape
    assert leading >= stored[1]
    memory = (ctypes.c_char * (1 << 20)).from_address(pointer)
    matrices = np.ndarray(stored, dtype, memory, strides=[dtype.itemsize * n for n in (stride, 1, leading)])
    return matrices.mT if is_transposed else matrices


@pytest.fixture
def cuda():
    return fake_cupy()


@pytest.fixture
def gpu(cuda):
    return CupyGpu(SimpleNamespace(cuda=cuda), "sm_90", "fake", 1 << 30)


def members(owner, path=()):
    for name, value in vars(owner).items():
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            yield (*path, name), value
            if isinstance(value, SimpleNamespace | type):
                yield from members(value, (*path, name))


def parameters(function):
    """Cython tells a compiled function's only in its docstring."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return parameters_in(function.__doc__)


def parameters_in(text):
    listed = text[text.index("(") + 1 : text.index(")")]
    return [part.partition("=")[0].split()[-1] for part in listed.split(",") if part]


def test_the_installed_cupy_has_every_name_signature_and_constant_that_is_used(cuda):
    if sys.platform != "linux":
        pytest.skip("CuPy, like a GPU for it, exists only for Linux")
    import cupy

    # Importing CuPy's cublas needs NVIDIA's library, so its signatures are read from the module's file.
    blas = Path(find_spec("cupy_backends.cuda.libs.cublas").origin).read_bytes()
    for path, ours in members(cuda):
        if path[0] == "cublas":
            if path[1:]:
                theirs = re.search(rb"\0%s\([^)]*\)" % path[1].encode(), blas)[0].decode()
                assert parameters(ours) == parameters_in(theirs), path
            continue
        theirs = reduce(getattr, path, cupy.cuda)
        if isinstance(ours, int):
            assert ours == theirs, path
        elif callable(ours) and not path[-1].endswith(("Error", "__", "Graph", "Module")):
            assert parameters(ours) == parameters(theirs)[: len(parameters(ours))], path
    assert b"CUBLASError" in blas and issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    runtime = cupy.cuda.runtime
    assert list(FLOATS) == [runtime.CUDA_R_32F, runtime.CUDA_R_64F, runtime.CUDA_R_16F, runtime.CUDA_R_16BF]
    assert all(hasattr(kind, "ptr") for kind in (cupy.cuda.MemoryPointer, cupy.cuda.PinnedMemoryPointer))


def test_transfers_of_many_pieces_never_reuse_pinned_memory_too_soon(gpu, cuda):
    callers = cuda.get_current_stream()
    data = np.random.default_rng(0).integers(0, 256, 3 * STAGING_BYTES + 5, np.uint8)
    sent = data.copy()
    first, second = GpuArray.upload(gpu, sent), GpuArray.upload(gpu, sent[:9])
    sent.fill(0)
    assert np.array_equal(first.copy().download(), data) and np.array_equal(second.download(), data[:9])
    assert cuda.get_current_stream() is callers


@pytest.mark.parametrize("dtype", FLOATS.values())
@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
def test_a_row_major_product_is_right_through_column_major_cublas(gpu, dtype, transposed):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(dtype.numpy) for shape in ((2, 3, 5), (1, 5, 4)))
    stored = [
        np.pad(x.mT if turn else x, [(0, 0), (0, 0), (0, 2)])
        for x, turn in zip((a, b), transposed, strict=True)
    ]
    left, right = (GpuArray.upload(gpu, np.ascontiguousarray(x)) for x in stored)
    result = GpuArray.empty(gpu, (2, 3, 4), dtype.numpy)
    gemm = Gemm(dtype, 2, 3, 4, 5, transposed, (left.shape[2], right.shape[2]), (stored[0][0].size, 0))
    gpu.gemm(gemm, left.pointer, right.pointer, result.pointer)
    np.testing.assert_array_equal(result.download().astype(float), a.astype(float) @ b.astype(float))


def test_a_recording_is_captured_aside_and_replayed_on_the_default_stream(gpu, cuda):
    codes = [KernelCode("k", "cuda", "", binary, 1, ptx="ptx") for binary in (b"cubin", b"old cubin")]
    kernels = gpu.load(codes)
    replay = gpu.record(lambda: gpu.launch(kernels[0], 3, 64, [1 << 40, 5]))
    assert cuda._log == []
    assert gpu.microseconds(replay) == 250
    gpu.launch(kernels[1], 1, 32, [])
    gpu.hand_over(0x5000)
    gpu.release_idle_memory()
    assert cuda._log.pop() == "freed"
    assert cuda._log == [(0, b"cubin", (3,), (64,), (1 << 40, 5)), (0, b"ptx", (1,), (32,), ()), (0x5000, 9)]


def test_each_failure_names_its_cause(gpu, monkeypatch):
    with pytest.raises(DeviceError, match="NVRTC was missing"):
        gpu.load([KernelCode("k", "cuda", "", b"", 1)])
    with pytest.raises(DeviceError, match="CUDA failed: no binary"):
        gpu.load([KernelCode("k", "cuda", "", b"old cubin", 1)])
    with pytest.raises(OutOfMemoryError, match="out of GPU memory"):
        gpu.allocate(1 << 60)
    monkeypatch.setattr(gpu, "_process", 0)
    with pytest.raises(DeviceError, match="fork"):
        gpu.wait()
    monkeypatch.setattr(cupy_device, "driver_gpu", lambda: Target("cuda", "sm_90"))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"needs CuPy: install zyxc\[cuda\]"):
        cupy_device.open_gpu.__wrapped__()


@pytest.mark.parametrize("function", ["create", "setMathMode", "gemmStridedBatchedEx"])
def test_a_failure_of_cublas_is_zyxcs_error_and_the_next_product_is_right(gpu, cuda, function, monkeypatch):
    def fail(*args):
        raise cuda.cublas.CUBLASError("CUBLAS_STATUS_ALLOC_FAILED")

    cuda.cublas.CUBLASError = type("CUBLASError", (RuntimeError,), {})
    x, y = (GpuArray.upload(gpu, np.full((1, 1, 1), 3, np.float32)) for _ in range(2))
    args = Gemm(DType.FLOAT32, 1, 1, 1, 1, (False, False), (1, 1), (1, 1)), x.pointer, x.pointer, y.pointer
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match=r"cuBLAS failed: .*ALLOC_FAILED"):
        patch.setattr(cuda.cublas, function, fail)
        gpu.gemm(*args)
    gpu.gemm(*args)
    assert y.download().item() == 9


@pytest.mark.gpu
def test_cupy_and_a_real_gpu_exchange_arrays_under_another_stream():
    import cupy

    import zyxc

    f, x = zyxc.jit(lambda x: (x * 2 + 1).sum(0), fallback=False), np.arange(4096.0).reshape(64, 64)
    with cupy.cuda.Stream(non_blocking=True):
        for n in range(8):
            np.testing.assert_array_equal(f((cupy.asarray(x) + n).T).get(), ((x + n).T * 2 + 1).sum(0))
