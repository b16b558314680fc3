"""Writes each kernel's source, the bound weights, and a manifest that says how a plan launches the kernels."""

import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from zyxc._export.weights_file import WeightsFile
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import Size, fixed, typical
from zyxc.compiler.plan import (
    ALIGNMENT,
    FAULTS,
    Address,
    Gemm,
    KernelCode,
    Plan,
    Space,
    Stage,
    Step,
    Transfer,
)
from zyxc.compiler.plan.file import Attachment, NamedInput

MANIFEST, WEIGHTS = "manifest.json", "weights.bin"
_SUFFIXES = {"cpu": ".ll", "cuda": ".cu"}


def emitted_files(plan: Plan, attachment: Attachment) -> dict[str, Sequence[bytes | memoryview]]:
    """The parts of each file, by its name."""
    weights = WeightsFile()
    manifest = json.dumps(_ManifestWriter(plan, attachment, weights).manifest(), indent=2)
    return {
        **{_file_name(code): [code.source.encode()] for code in plan.kernels},
        WEIGHTS: [weights.stamp(()), *weights.parts],
        MANIFEST: [f"{manifest}\n".encode()],
    }


def _size(size: Size) -> int | str:
    """In the plan's own symbols, since a user's name for a size may be any text."""
    return size if isinstance(size, int) else str(size)


def _file_name(code: KernelCode) -> str:
    return PurePath(code.name).name + _SUFFIXES[code.device]


class _ManifestWriter:
    def __init__(self, plan: Plan, attachment: Attachment, weights: WeightsFile) -> None:
        self._plan, self._attachment, self._weights = plan, attachment, weights

    def manifest(self) -> dict[str, Any]:
        plan, attachment, target = self._plan, self._attachment, self._plan.target
        named = {x.position: x for x in attachment.inputs}
        cpu = {"triple": target.triple, "model": target.model, "features": target.features}
        return {
            "version": 1,
            "llvm": ".".join(map(str, llvm.llvm_version_info)) if "cpu" in target.devices else None,
            "cpu": cpu if "cpu" in target.devices else None,
            "cuda": target.on("cuda").architecture if "cuda" in target.devices else None,
            "alignment": ALIGNMENT,
            "sizes": [
                {
                    "name": x.name,
                    "symbol": ours.name,
                    "min": x.low,
                    "max": fixed(x.high),
                    "typical": typical(x.expr),
                }
                for ours, x in zip(plan.sizes, attachment.sizes, strict=False)
            ],
            "inputs": [
                self._array(named[n].name, x.type, n in plan.gpu_inputs) | self._given(named[n])
                for n, x in enumerate(plan.inputs)
            ],
            "outputs": [
                self._array(name, type, n in plan.gpu_outputs)
                for n, (name, type) in enumerate(zip(attachment.output_names, plan.outputs, strict=True))
            ],
            "checks": [
                {"kind": x.kind, "length": _size(x.length), "count": _size(x.count)} for x in plan.checks
            ],
            "faults": FAULTS if plan.stops_at_a_fault else [],
            "nonempty": [_size(axis.length) for axis in plan.nonempty],
            "callees": [callee.name for callee in plan.callees],
            "constants_offset": self._weights.add(np.frombuffer(plan.constants, np.uint8)),
            "prepared_bytes": self._by_device(plan.prepared_bytes, plan.gpu_prepared_bytes),
            "prepare": self._stage(plan.prepare),
            "call": self._stage(plan.call),
        }

    def _given(self, x: NamedInput) -> dict[str, Any]:
        """A private constant, or a weight that a front end has rearranged, can come from nowhere but this file."""
        array = self._attachment.weights.get(x.name)
        value = None if array is None else {"offset": self._weights.add(array), "shape": array.shape}
        return {"frozen": x.frozen, "bounds": x.bounds, "value": value}

    def _by_device(self, cpu: Size, cuda: Size) -> dict[str, int | str]:
        return {"cpu": _size(cpu), "cuda": _size(cuda)}

    def _array(self, name: str, type: TensorType, is_on_gpu: bool) -> dict[str, Any]:
        shape = [_size(size) for size in type.shape]
        return {"name": name, "dtype": type.dtype, "shape": shape, "device": "cuda" if is_on_gpu else "cpu"}

    def _stage(self, stage: Stage) -> dict[str, Any]:
        return {
            "arena_bytes": self._by_device(stage.arena_bytes, stage.gpu_arena_bytes),
            "launches": [self._launch(step) for step in stage.steps],
        }

    def _launch(self, step: Step | Transfer) -> dict[str, Any]:
        arguments = [self._argument(at) for at in step.args]
        if isinstance(step, Transfer):
            return {"copy_bytes": _size(step.nbytes), "arguments": arguments}
        code = self._plan.kernels[step.kernel]
        launch = self._kernel(code) | {
            "arguments": arguments,
            "scratch_bytes": _size(code.scratch_bytes),
        }
        tasks = _size(code.tasks)
        if not isinstance(code.tasks, int):
            tasks = f"max(1, min({tasks}, {code.most_tasks}))"
        if code.gemm:
            return launch | {"cublas": self._gemm(code.gemm)}
        if code.device == "cuda":
            return launch | {"grid": [tasks, 1, 1], "block": [code.block_threads, 1, 1]}
        return launch | {"tasks": tasks}

    def _kernel(self, code: KernelCode) -> dict[str, Any]:
        return {"kernel": code.name, "file": _file_name(code), "device": code.device}

    def _gemm(self, gemm: Gemm) -> dict[str, Any]:
        sizes = {key: _size(getattr(gemm, key)) for key in ("batch", "rows", "columns", "depth")}
        pairs = {key: [_size(x) for x in getattr(gemm, key)] for key in ("leading", "strides")}
        return {"dtype": gemm.dtype, "transposed": gemm.transposed, **sizes, **pairs}

    def _argument(self, at: Address) -> dict[str, Any]:
        space: dict[str, Any] = {"space": at.space}
        memory = {"offset": _size(at.offset), "device": at.device}
        match at.space:
            case Space.SIZE:
                return space | {"value": _size(at.offset)}
            case Space.KERNEL:
                return space | self._kernel(self._plan.kernels[at.position])
            case Space.CALLEE:
                return space | {"position": at.position}
            case Space.RUNTIME:
                return space
            case Space.OUTPUT if at.position >= len(self._plan.outputs):
                return {"space": "check", "position": at.position - len(self._plan.outputs)} | memory
            case Space.INPUT | Space.OUTPUT:
                return space | {"position": at.position} | memory
            case _:
                return space | memory
