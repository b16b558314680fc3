"""Runs one kernel on arrays, so that the compiler can check it."""

from collections.abc import Sequence

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.plan import KernelCode
from zyxc.runtime.host.targets import host_threads
from zyxc.runtime.memory import aligned_bytes
from zyxc.runtime.native.loader import LoadedKernel
from zyxc.runtime.native.steps import NUMBER, KernelCall, StepTable


class CpuRunner:
    """A `KernelRunner` for kernels whose target this machine can run."""

    def allocate(self, count: int) -> Array:
        return aligned_bytes(count)

    def run(self, code: KernelCode, args: Sequence[Array], sizes: Sequence[int] = ()) -> None:
        places = [(position, 0) for position in range(len(args))] + [(NUMBER, value) for value in sizes]
        launch = KernelCall(LoadedKernel(code), places)
        StepTable([launch], [arg.nbytes for arg in args], host_threads()).run(*args)
