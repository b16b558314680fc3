"""An emulated GPU that counts how each launch uses memory, in the place of computing results.

It counts the accesses that the source spells, so it knows nothing of caches, or of loads that NVRTC merges or drops.
"""

import ctypes
import math
from functools import cache
from typing import NamedTuple

from emulated_gpu import EmulatedGpu
from emulated_kernels import Kernel, build, load_library

SAMPLED_REQUESTS = 20_000
SAMPLED_BLOCKS = 3
"""A launch stops once it has made so many requests, and so many of its blocks have done work."""

_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


class Counts(NamedTuple):
    """Those of sectors and wavefronts are totals over the blocks that were sampled."""

    threads: int
    working_blocks: int
    """Those that write to global memory, scaled from the sample to the grid."""
    load_sectors: int
    store_sectors: int
    ideal_load_sectors: int
    ideal_store_sectors: int
    """The fewest that could hold the distinct bytes of each request."""
    wavefronts: int
    """The passes through shared memory's banks."""
    ideal_wavefronts: int
    worst_conflict: int
    """The most words that one bank had to serve for lanes that could have shared a pass."""


class _Counters(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in ("requests", *Counts._fields[2:]))


class CountingGpu(EmulatedGpu):
    """Only a sample of a launch's blocks runs, so results mean nothing. Downloads are zeros, which trip no check."""

    def __init__(self):
        super().__init__("forward", guard="start")  # That side keeps allocations aligned as a GPU's are.
        self.launches = {}
        """The counts of each kernel's first launch, by its name. No later one runs."""
        self.wanted = set()
        """The names of the only kernels that run."""

    def load(self, codes):
        return [None if code.gemm else Kernel(code.name, code.source) for code in codes]

    def download(self, data, pointer):
        self.wait()
        data[...] = 0

    def _run(self, kernel, blocks, threads, args, touched):
        if kernel.name in self.wanted and kernel.name not in self.launches:
            self.launches[kernel.name] = _count(kernel, blocks, threads, args)


def _count(kernel, blocks, threads, args):
    library = _library()
    if kernel.entry is None:
        # Unoptimised, each access of the source stays one access at one place in the code.
        build([kernel], "-O0", "-fsanitize=thread", "-fno-sanitize=undefined", headers=["memory_counters.h"])
    library.emulated_start_counting(kernel.shared_spans(), ctypes.c_long(len(kernel.shared)))
    may_stop = (
        "atomic" not in kernel.source
    )  # Or else what a block does may depend on how many came before it.
    sampled = working = stored = 0
    for _ in kernel.run_singly(blocks, threads, args, _scattering_stride(blocks)):
        totals = library.emulated_counters().contents
        sampled, working, stored = (
            sampled + 1,
            working + (totals.store_sectors > stored),
            totals.store_sectors,
        )
        if may_stop and working >= SAMPLED_BLOCKS and totals.requests >= SAMPLED_REQUESTS:
            break
    return Counts(threads, blocks * working // sampled, *(getattr(totals, x) for x in Counts._fields[2:]))


def _scattering_stride(blocks):
    """Any number of steps of this length spread evenly over the grid, and all of them visit each block once."""
    return next(n for n in range(round(blocks * _GOLDEN_SECTION), blocks + 1) if math.gcd(n, blocks) == 1)


@cache
def _library():
    library = load_library("memory_counters.cpp", "-fno-omit-frame-pointer")
    library.emulated_counters.restype = ctypes.POINTER(_Counters)
    return library
