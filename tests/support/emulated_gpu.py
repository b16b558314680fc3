"""A GPU for tests, which runs the very same CUDA source on the CPU and is stricter than a real one.

A block's threads are fibers. Each warp runs as far ahead as it can, in any order, which shows a missing barrier. Guard
pages and poison show overruns, fresh memory holds NaNs, and g++'s sanitizer finds misaligned vectors and overflowing
indices. Work stays queued until a wait or a download, which shows a missing wait.

It cannot see a missing atomic, an overrun from one array of an arena into the next, inline PTX, a GPU's own rounding
of elementary functions, or speed.
"""

import bisect
import mmap
import random
import threading
import time
import weakref
from collections import Counter, deque
from contextlib import suppress
from functools import partial, wraps

import numpy as np
from emulated_kernels import ORDERS, POISON, KernelFault, forbid, is_poison, load_kernels

from zyxc.compiler.ir.errors import OutOfMemoryError
from zyxc.compiler.ir.sizes import round_up

__all__ = ["GUARDS", "ORDERS", "EmulatedGpu", "KernelFault"]

GUARDS = ("end", "start")
MOST_BLOCKS = 2**31 - 1
_GUARD_BYTES = 1 << 20
_WIDEST_ACCESS = 16
_LARGE_BYTES = 4 << 20


def _recordable(method):
    """Like a CUDA graph, a recording holds addresses and does not keep their memory alive."""

    @wraps(method)
    def record_or_queue(gpu, *args):
        with gpu._lock:
            if gpu._recording is None:
                method(gpu, *args)
            else:
                gpu._recording.append(partial(record_or_queue, gpu, *args))

    return record_or_queue


class EmulatedGpu:
    """`order` is that of blocks and of warps. `guard` is the side of an allocation that touches a guard page.

    On the other side lies poison, so that a write is caught and a read spoils the result.
    """

    name = "emulated GPU"
    is_hardware = False

    def __init__(self, order="shuffled", guard="end", seed=0, architecture="sm_90", memory_bytes=16 << 30):
        assert order in ORDERS and guard in GUARDS
        self.order, self.guard, self.architecture, self.memory_bytes = (
            order,
            guard,
            architecture,
            memory_bytes,
        )
        self.counts = Counter()
        """How many times each of upload, download, copy, launch, gemm and hand_over has been asked for."""
        self._random = random.Random(seed)
        self._live = []
        self._queue = deque()
        self._recording = None
        self._lock = threading.RLock()

    @property
    def allocated_bytes(self):
        return sum(block.nbytes for block in self._live if not block.is_released)

    @property
    def queued(self):
        """How much work has yet to run."""
        return len(self._queue)

    def allocate(self, nbytes):
        with self._lock:
            self._refuse_in_recording("an allocation")
            self._live = [block for block in self._live if not block.is_released]
            if self.allocated_bytes + nbytes > self.memory_bytes:
                raise OutOfMemoryError(f"out of GPU memory: cannot allocate {nbytes} bytes")
            block = _Block(nbytes, self.guard)
            bisect.insort(self._live, block, key=_Block.lowest)
        return _Memory(block)

    def release_idle_memory(self):
        self.counts["release_idle_memory"] += 1

    def upload(self, pointer, data):
        self._refuse_in_recording("an upload")
        source = _bytes_of(data)
        block, target = self._span(pointer, len(source))
        if block.is_fresh and len(source) == block.nbytes > _LARGE_BYTES:
            block.fill_sparsely(source)
            self.counts["upload"] += 1
        else:
            snapshot = source.copy()
            self._submit("upload", [block], lambda: np.copyto(target, snapshot))

    def download(self, data, pointer):
        self._refuse_in_recording("a download")
        target = _bytes_of(data)
        block, source = self._span(pointer, len(target))
        self._submit("download", [block], lambda: np.copyto(target, source))
        self.wait()

    @_recordable
    def copy(self, target, source, nbytes):
        (first, to), (second, origin) = self._span(target, nbytes), self._span(source, nbytes)
        if abs(target - source) < nbytes:
            raise KernelFault("the two sides of a copy overlap")
        self._submit("copy", [first, second], lambda: np.copyto(to, origin))

    def load(self, codes):
        with self._lock:
            kernels = iter(load_kernels([code for code in codes if not code.gemm]))
        return [None if code.gemm else next(kernels) for code in codes]

    @_recordable
    def launch(self, kernel, blocks, threads, args):
        if not (1 <= blocks <= MOST_BLOCKS and 1 <= threads <= kernel.most_threads):
            raise KernelFault(f"{kernel.name} cannot be launched as {blocks} blocks of {threads} threads")
        if len(args) != len(kernel.parameters):
            raise KernelFault(f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(args)}")
        args = [int(arg) for arg in args]
        pointers = [arg for arg, type in zip(args, kernel.parameters, strict=True) if "*" in type]
        touched = [self._find(pointer) for pointer in pointers]
        if any(pointer and not block for pointer, block in zip(pointers, touched, strict=True)):
            raise KernelFault(f"{kernel.name} is given a pointer that is not to the GPU's memory")
        touched = [*filter(None, touched)]
        self._submit("launch", touched, lambda: self._run(kernel, blocks, threads, args, touched))

    def gemm(self, gemm, left, right, result):
        self._refuse_in_recording("a call of cuBLAS")
        m, n, k = gemm.rows, gemm.columns, gemm.depth
        layouts = zip(
            (left, right), ((m, k), (k, n)), gemm.transposed, gemm.leading, gemm.strides, strict=True
        )
        layouts = [*layouts, (result, (m, n), False, max(n, 1), m * n)]
        blocks, (a, b, c) = zip(*(self._matrices(gemm, *layout) for layout in layouts), strict=True)

        def multiply():
            with np.errstate(all="ignore"):
                c[...] = a.astype(np.float64) @ b.astype(np.float64)

        self._submit("gemm", blocks, multiply)

    def record(self, work):
        with self._lock:
            self._refuse_in_recording("another recording")
            self._recording = recorded = []
            try:
                work()
            finally:
                self._recording = None
        return lambda: [call() for call in recorded]

    def hand_over(self, stream):
        self.counts["hand_over"] += 1

    def wait(self):
        with self._lock:
            self._refuse_in_recording("a wait")
            try:
                while self._queue:
                    self._queue.popleft()()
            finally:
                self._queue.clear()

    def mark(self):
        """The emulator's own time, which says nothing of a GPU."""
        self.wait()
        return time.monotonic_ns()

    def between(self, start, end):
        return (end - start) / 1000

    def microseconds(self, work):
        start = self.mark()
        work()
        return self.between(start, self.mark())

    def _submit(self, kind, blocks, action):
        with self._lock:
            for block in blocks:
                block.poison_if_fresh()
            self.counts[kind] += 1
            self._queue.append(action)

    def _refuse_in_recording(self, what):
        with self._lock:
            if self._recording is not None:
                raise KernelFault(f"{what} cannot be recorded")

    def _run(self, kernel, blocks, threads, args, touched):
        if any(block.nbytes > _LARGE_BYTES * blocks for block in touched):
            kernel.optimise()  # A block cannot be interrupted to do that later.
        try:
            kernel.run(blocks, threads, args, self.order, self._random)
        except KernelFault as fault:
            near = next((block for block in touched if block.is_around(fault.address or 0)), None)
            if near:
                raise KernelFault(
                    f"{fault}, at byte {fault.address - near.pointer} of {near.nbytes}"
                ) from None
            raise
        for block in touched:
            if not block.has_whole_margins():
                raise KernelFault(f"{kernel.name} writes beside an allocation of {block.nbytes} bytes")

    def _find(self, pointer):
        live = self._live
        place = bisect.bisect(live, pointer, key=_Block.lowest)
        block = live[place - 1] if place else None
        return block if block and block.is_around(pointer) and not block.is_released else None

    def _span(self, pointer, nbytes):
        block = self._find(pointer)
        if not block or not 0 <= (offset := pointer - block.pointer) <= block.nbytes - nbytes:
            raise KernelFault(f"the {nbytes} bytes at {pointer:#x} are not all in one allocation of the GPU")
        return block, block.data[offset : offset + nbytes]

    def _matrices(self, gemm, pointer, shape, is_transposed, leading, stride):
        (rows, columns), dtype = shape[::-1] if is_transposed else shape, gemm.dtype.numpy
        if leading < max(columns, 1) or pointer % dtype.itemsize:
            raise KernelFault(f"cuBLAS refuses rows of {columns} that lie {leading} apart, at {pointer:#x}")
        stored, steps = (gemm.batch, rows, columns), (stride, leading, 1)
        elements = (
            1 + sum((n - 1) * step for n, step in zip(stored, steps, strict=True)) if all(stored) else 0
        )
        block, data = self._span(pointer, elements * dtype.itemsize)
        matrices = np.ndarray(stored, dtype, data, strides=[step * dtype.itemsize for step in steps])
        return block, matrices.mT if is_transposed else matrices


class _Block:
    """An allocation between guard pages. Queued work keeps it mapped after its release."""

    def __init__(self, nbytes, guard):
        usable = round_up(nbytes, mmap.PAGESIZE)
        pages = mmap.mmap(-1, usable + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE)
        if nbytes > _LARGE_BYTES:
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(pages, np.uint8)
        self._base, self._length = whole.ctypes.data, len(whole)
        forbid(self._base, _GUARD_BYTES)
        forbid(self._base + _GUARD_BYTES + usable, _GUARD_BYTES)
        # Less aligned than the interface promises, but no kernel can tell.
        before = usable - round_up(nbytes, _WIDEST_ACCESS) if guard == "end" else 0
        inside = whole[_GUARD_BYTES:-_GUARD_BYTES]
        inside[:before] = inside[before + nbytes :] = POISON
        self.data, self.nbytes = inside[before : before + nbytes], nbytes
        self.pointer = self._base + _GUARD_BYTES + before
        self._margins = (self.pointer - before, before), (self.pointer + nbytes, usable - before - nbytes)
        self.is_fresh, self.is_released = True, False

    def lowest(self):
        return self._base

    def is_around(self, address):
        return 0 <= address - self._base < self._length

    def has_whole_margins(self):
        return all(is_poison(*margin) for margin in self._margins)

    def poison_if_fresh(self):
        if self.is_fresh:
            self.data.fill(POISON)
            self.is_fresh = False

    def fill_sparsely(self, source):
        """Pages that are never written take no memory, so a test may have a huge array that is mostly zeros."""
        for start in range(0, self.nbytes, _LARGE_BYTES):
            if (part := source[start : start + _LARGE_BYTES]).max():
                self.data[start : start + _LARGE_BYTES] = part
        self.is_fresh = False


class _Memory:
    def __init__(self, block):
        self.pointer = block.pointer
        weakref.finalize(self, setattr, block, "is_released", True)


def _bytes_of(array):
    if not array.flags.c_contiguous:
        raise KernelFault("an array that is not contiguous is transferred")
    return np.asarray(array).reshape(-1).view(np.uint8)
