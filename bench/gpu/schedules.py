"""Compiles a graph once for each schedule that the search could pick. It needs the compiler, but no GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

from zyxc import Program
from zyxc.compiler.backends.cuda.backend import CudaBackend
from zyxc.compiler.backends.interface import Variant
from zyxc.compiler.kernel.description import Kernel


@contextmanager
def favouring(pick: int) -> Iterator[set[int]]:
    """Puts each kernel's variant of that number first, if it has one. Gathers how many each kernel has."""
    offered, counts = CudaBackend.variants, set()

    def reordered(backend: CudaBackend, kernel: Kernel) -> list[Variant]:
        variants = offered(backend, kernel)
        counts.add(len(variants))
        return variants[pick:] + variants[:pick]  # The others stay, in case this one spills.

    with patch.object(CudaBackend, "variants", reordered):
        yield counts


def under_each_schedule(compile_afresh: Callable[[], Program]) -> Iterator[Program]:
    pick, most = 0, 1
    while pick < most:
        with favouring(pick) as counts:
            program = compile_afresh()
        yield program
        pick, most = pick + 1, max({most, *counts})
