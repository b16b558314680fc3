"""The CUDA back end: picks schedules, generates CUDA C++, and builds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from zyxc.compiler.backends.cuda import nvrtc
from zyxc.compiler.backends.cuda.attention.schedules import attention_variants
from zyxc.compiler.backends.cuda.contraction.byte_dots import BYTES
from zyxc.compiler.backends.cuda.contraction.cublas import CublasSchedule
from zyxc.compiler.backends.cuda.contraction.schedules import contraction_variants
from zyxc.compiler.backends.cuda.emit.writer import MOST_BLOCKS, MOST_SHARED_BYTES, Schedule, Writer
from zyxc.compiler.backends.cuda.map_kernel import map_schedules
from zyxc.compiler.backends.cuda.occupancy import is_ampere_or_later, model_of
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
LAUNCH_MICROSECONDS = 3.0
_REACHABLE, _CACHE_SPEEDUP = 0.9, 1.5
"""Of a peak rate, and of the second level of cache over memory."""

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

    @cached_property
    def roofline(self) -> Roofline:
        """From the data sheet of the GPU that is most like the target. Nothing here is measured."""
        gpu = model_of(self.architecture)
        return Roofline(
            launch_microseconds=LAUNCH_MICROSECONDS,
            bytes=_CACHE_SPEEDUP * gpu.bytes_a_microsecond,
            far_bytes=_REACHABLE * gpu.bytes_a_microsecond,
            cache_bytes=gpu.cache_bytes // 2,  # A multiprocessor is wired to one half of it.
            ops=_REACHABLE * gpu.flops_a_microsecond / 2,
            flops=_REACHABLE * gpu.flops_a_microsecond,
            lanes=1,
            kinds=frozenset(Kind) - {Kind.BANDED},
            threads=2 * gpu.multiprocessors,  # Blocks, really: a whole block can share a result.
            columns=8,
            tile=64,
            fuses_one_query=True,
            half_speedup=8.0 if is_ampere_or_later(self.architecture) else 1.0,
            integer_speedups={(left, right): 2.0 for left in BYTES for right in BYTES},
        )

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
