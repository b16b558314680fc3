"""The CUDA back end: picks schedules, generates CUDA C++, and builds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from zyxc.compiler.backends.cuda import nvrtc
from zyxc.compiler.backends.cuda.attention.schedules import attention_variants
from zyxc.compiler.backends.cuda.contraction.byte_dots import BYTES
from zyxc.compiler.backends.cuda.contraction.cublas import CublasSchedule
from zyxc.compiler.backends.cuda.contraction.schedules import contraction_variants
from zyxc.compiler.backends.cuda.emit.writer import MOST_BLOCKS, MOST_SHARED_BYTES, Schedule, Writer
from zyxc.compiler.backends.cuda.map_kernel import map_schedules
from zyxc.compiler.backends.cuda.reduction_schedules import reduction_schedules
from zyxc.compiler.backends.cuda.scan_kernel import scan_schedules
from zyxc.compiler.backends.cuda.scatter_kernel import scatter_schedules
from zyxc.compiler.backends.cuda.sort_kernel import sort_schedules
from zyxc.compiler.backends.interface import Roofline, UnfitError, Variant
from zyxc.compiler.kernel.description import Kernel, Kind
from zyxc.compiler.plan import KernelCode

MOST_THREADS = 1024
MOST_REGISTERS = 1 << 16
MOST_PARAMETER_BYTES = 4 << 10

_SCHEDULES: dict[Kind, Callable[[Kernel], Sequence[Schedule]]] = {
    Kind.MAP: map_schedules,
    Kind.ROW: reduction_schedules,
    Kind.SCATTER: scatter_schedules,
    Kind.SCAN: scan_schedules,
    Kind.SORT: sort_schedules,
}
_TILED_VARIANTS = {Kind.CONTRACTION: contraction_variants, Kind.ATTENTION: attention_variants}


@dataclass(frozen=True)
class CudaBackend:
    architecture: str

    roofline = Roofline(
        launch_microseconds=3.0,
        bytes=5e6,
        far_bytes=3e6,
        cache_bytes=25 << 20,
        ops=3e7,
        flops=6e7,
        lanes=1,
        kinds=frozenset(Kind) - {Kind.BANDED},
        threads=256,  # Blocks, really: a whole block can share a result.
        columns=8,
        fuses_one_query=True,
        half_speedup=8.0,
        integer_speedups={(left, right): 2.0 for left in BYTES for right in BYTES},
    )
    """From the data sheet of an H100. Nothing here is measured."""

    def variants(self, kernel: Kernel) -> list[Variant]:
        if tiled := _TILED_VARIANTS.get(kernel.kind):
            return tiled(kernel, self.architecture)
        return [Variant.of(kernel, schedule) for schedule in dict.fromkeys(_SCHEDULES[kernel.kind](kernel))]

    def build(self, variant: Variant, name: str) -> KernelCode:
        if isinstance(variant.schedule, CublasSchedule):
            return variant.schedule.code(name)
        schedule = cast(Schedule, variant.schedule)
        w = Writer(variant.main.kernel)
        schedule.generate(w)
        _within(schedule.threads, MOST_THREADS, "threads in a block")
        _within(w.shared_bytes, MOST_SHARED_BYTES, "bytes of shared memory")
        _within(8 * len(w.parameters), MOST_PARAMETER_BYTES, "bytes of parameters")
        source = w.source(name, schedule.threads)
        built = nvrtc.build(source, name, self.architecture)
        if built.spilled_bytes and not w.wants_registers:
            w.wants_registers = True
            source = w.source(name, schedule.threads)
            built = nvrtc.build(source, name, self.architecture)
        _within(built.registers * schedule.threads, MOST_REGISTERS, "registers in a block")
        code = KernelCode(
            name,
            "cuda",
            source,
            built.cubin,
            max(1, min(w.grid, MOST_BLOCKS)) if isinstance(w.grid, int) else w.grid,
            block_threads=schedule.threads,
            most_tasks=MOST_BLOCKS,
            ptx=built.ptx,
        )
        if built.spilled_bytes:
            raise UnfitError(f"it spills {built.spilled_bytes} bytes of registers", code)
        return code


def _within(needed: int, limit: int, what: str) -> None:
    if needed > limit:
        raise UnfitError(f"it needs {needed} {what}, and the limit is {limit}")
