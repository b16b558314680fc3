"""The CPU back end: picks schedules, generates LLVM IR, and compiles it to an object file."""

from functools import cached_property

import llvmlite.binding as llvm

from zyxc.compiler.backend import Roofline, Variant
from zyxc.compiler.cpu import loop_kernel, matmul_kernel, sort_kernel
from zyxc.compiler.cpu.emitter import Function
from zyxc.compiler.cpu.loop_kernel import LoopSchedule
from zyxc.compiler.cpu.matmul_kernel import Feed, TileSchedule
from zyxc.compiler.cpu.schedules import Core, schedules
from zyxc.compiler.cpu.sort_kernel import SortSchedule
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.packing import pack_right
from zyxc.compiler.plan import KernelCode
from zyxc.compiler.target import Target

_CYCLES_PER_MICROSECOND = 3500
_BYTES_PER_CYCLE = 20


class CpuBackend:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._core = Core.of(target)

    @cached_property
    def roofline(self) -> Roofline:
        lanes, cycles = self._core.vector_bytes // 4, _CYCLES_PER_MICROSECOND * self._core.threads
        return Roofline(0.5, cycles * _BYTES_PER_CYCLE, cycles * lanes * 3, cycles * lanes * 4, lanes)

    def variants(self, kernel: Kernel) -> list[Variant]:
        variants = []
        for schedule in schedules(kernel, self._core):
            if isinstance(schedule, TileSchedule) and schedule.right is Feed.PREPARED:
                packer, main = pack_right(kernel, schedule.columns)
                variants.append(Variant(main, schedule, packer))
            else:
                variants.append(Variant.of(kernel, schedule))
        return variants

    def build(self, variant: Variant, name: str) -> KernelCode:
        f, kernel, schedule = Function(self._target), variant.main.kernel, variant.schedule
        if isinstance(schedule, TileSchedule):
            scratch_bytes = matmul_kernel.generate(f, kernel, schedule)
        elif isinstance(schedule, SortSchedule):
            scratch_bytes = sort_kernel.generate(f, kernel, schedule)
        else:
            assert isinstance(schedule, LoopSchedule)
            scratch_bytes = loop_kernel.generate(f, kernel, schedule)
        source = f.module(name)
        module = llvm.parse_assembly(source)
        module.verify()
        return KernelCode(
            name, "cpu", source, self._machine.emit_object(module), schedule.tasks, scratch_bytes
        )

    @cached_property
    def _machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = self._target
        features = ",".join(f"+{feature}" for feature in target.features)
        return llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.model, features=features, opt=1, reloc="pic", codemodel="small"
        )
