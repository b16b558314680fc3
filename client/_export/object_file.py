"""Builds a model's object file: the runtime's IR, the functions of `model.ll`, the model's data, and its kernels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template

import llvmlite.binding as llvm

from zyxc._export.cpu_check import cpu_check_source
from zyxc._export.elf import join_objects
from zyxc._export.interface import CallInterface
from zyxc._export.stages import THREADS, ExportedStage
from zyxc._export.status import ExportStatus
from zyxc._export.weights_file import WeightsFile
from zyxc.compiler.backends.cpu.object_code import emit_object
from zyxc.compiler.ir.sizes import Size, Symbol, fixed
from zyxc.compiler.plan import ALIGNMENT, KernelCode
from zyxc.compiler.target import Target
from zyxc.runtime.host.targets import MAX_THREADS
from zyxc.runtime.native.library import plain_source
from zyxc.runtime.shapes.formulas import Clamped, assemble_formulas

_FUNCTIONS = ("open", "close", "shape", "run")
_CLOCK_MONOTONIC, _PROT_READ, _PROT_WRITE = 1, 1, 2
"""As on Linux."""


def build_model_object(
    name: str,
    target: Target,
    interface: CallInterface,
    prepare: Sequence[ExportedStage],
    calls: Sequence[ExportedStage],
    stamp: bytes,
    weights: WeightsFile,
) -> bytes:
    """`calls` are the plan's call, and then its form as written if it has a guard."""
    data = _ModelData()
    data.define("stamp", "i8", stamp)
    data.define("checksum", "i64", weights.checksum)
    data.define("ranges", "i64", [end for size in interface.sizes for end in (size.low, fixed(size.high))])
    data.define("shapes", "%Formulas", [data.formulas(_shapes(interface), interface.sizes, {})])
    data.define("found_axes", "%FoundAxis", _found_axes(interface))
    data.define("prepare_stages", "%Stage", [data.stage(stage) for stage in prepare])
    data.define("call_stages", "%Stage", [data.stage(stage) for stage in calls])
    functions = Template(Path(__file__).with_name("model.ll").read_text(encoding="utf-8")).substitute(
        {status.name: status.value for status in ExportStatus},
        ALIGNMENT=ALIGNMENT,
        ARRAYS=len(interface.arrays),
        DRAWS=int(interface.draws),
        FOUND_AXES=len(interface.found),
        INPUTS=len(interface.inputs),
        MAX_RANK=interface.max_rank,
        MAX_THREADS=MAX_THREADS,
        POOLS=MAX_THREADS + 1,
        PREPARE_STAGES=len(prepare),
        PROTECTION=_PROT_READ | _PROT_WRITE * bool(prepare),
        SIZES=len(interface.sizes),
        STAMP_BYTES=len(stamp),
        WEIGHT_BYTES=weights.nbytes,
    )
    runtime = plain_source(target.architecture, _CLOCK_MONOTONIC)
    source = "\n".join((runtime, functions, cpu_check_source(target), *data.lines))
    llvm.initialize_native_asmparser()
    # This part is for any CPU of the architecture, since it has to tell one that it lacks a feature.
    own = emit_object(source, Target("cpu", target.architecture, target.system), in_written_order=False)
    public = {f"model_{function}": f"{name}_{function}" for function in _FUNCTIONS}
    kernels = [(code.binary, {code.name: symbol}) for code, symbol in data.kernels.items()]
    return join_objects([(own, public), *kernels], set(public.values()))


def _shapes(interface: CallInterface) -> list[Size]:
    """A `%Shape` for each array."""
    words: list[Size] = []
    for _, type in interface.arrays:
        words += type.nbytes, len(type.shape), *type.shape, *[1] * (interface.max_rank - len(type.shape))
    return words


def _found_axes(interface: CallInterface) -> list[str]:
    numbers = [interface.output_numbers[x.output] for x in interface.found]
    return [
        f"{{ i64 {n}, i64 {x.axis}, i64 {interface.arrays[n].type.dtype.numpy.itemsize} }}"
        for n, x in zip(numbers, interface.found, strict=True)
    ]


class _ModelData:
    """Constants in LLVM IR. Methods that give text give a constant without its type."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.kernels: dict[KernelCode, str] = {}
        """The symbol of each. Two forms of a plan may give one name to different code."""

    def define(self, name: str, type: str, items: Sequence[object]) -> str:
        elements = ", ".join(f"{type} {item}" for item in items)
        self.lines.append(f"@{name} = private constant [{len(items)} x {type}] [{elements}], align 8")
        return f"@{name}"

    def formulas(
        self,
        formulas: Sequence[Size | Clamped],
        sizes: Sequence[Symbol],
        kernels: Mapping[Symbol, KernelCode],
    ) -> str:
        numbers, instructions = assemble_formulas(formulas, (THREADS, *sizes, *kernels))
        words: list[object] = list(numbers)
        for word, code in enumerate(kernels.values(), len(formulas) + 1 + len(sizes)):
            words[word] = f"ptrtoint (ptr {self._kernel(code)} to i64)"
        return (
            f"{{ ptr {self._array('i64', words)}, i64 {8 * len(words)},"
            f" ptr {self._array('i32', instructions)}, i64 {len(instructions) // 4},"
            f" i64 {len(formulas)}, i64 {8 * len(sizes)} }}"
        )

    def stage(self, stage: ExportedStage) -> str:
        formulas = self.formulas(stage.formulas, stage.sizes, stage.kernels)
        sources = self._array("i64", [word for source in stage.sources for word in source])
        return (
            f"{{ %Formulas {formulas}, ptr {sources}, i64 {stage.first_condition}, i64 {stage.conditions} }}"
        )

    def _array(self, type: str, items: Sequence[object]) -> str:
        return self.define(f"data{len(self.lines)}", type, items)

    def _kernel(self, code: KernelCode) -> str:
        if code not in self.kernels:
            self.kernels[code] = f"{code.name}.{len(self.kernels)}"
            self.lines.append(f"declare void @{self.kernels[code]}(ptr, i64, ptr)")
        return f"@{self.kernels[code]}"
