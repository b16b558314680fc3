"""Compiles a graph once for each schedule that the search could pick. It needs the compiler, but no GPU."""

from collections.abc import Callable, Iterator
from unittest.mock import patch

from zyxc import Program
from zyxc.compiler.backend import Variant
from zyxc.compiler.cuda.backend import CudaBackend
from zyxc.compiler.kernel.description import Kernel


def under_each_schedule(compile_afresh: Callable[[], Program]) -> Iterator[Program]:
    """In the nth program every kernel has its nth variant, or its first if it has too few."""
    offered, pick, most = CudaBackend.variants, 0, 1

    def favouring(backend: CudaBackend, kernel: Kernel) -> list[Variant]:
        nonlocal most
        variants = offered(backend, kernel)
        most = max(most, len(variants))
        return variants[pick:] + variants[:pick]  # The others stay, in case this one spills.

    while pick < most:
        with patch.object(CudaBackend, "variants", favouring):
            program = compile_afresh()
        yield program
        pick += 1
