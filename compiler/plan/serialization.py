"""A plan as JSON, and back. `plan_file.py` gives the format.

What does not fit raises a built-in error, which the file's reader words.
"""

import operator
from collections.abc import Callable
from dataclasses import asdict
from functools import reduce
from typing import Any, TypeAlias, TypeVar, get_args

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Input, TensorType
from zyxc.compiler.ir.sizes import Atom, Quotient, Size, Symbol
from zyxc.compiler.options import Options
from zyxc.compiler.plan import (
    CONVENTION,
    Address,
    Check,
    Gemm,
    KernelCode,
    Nonempty,
    Plan,
    Space,
    Stage,
    Step,
    Transfer,
)
from zyxc.compiler.plan.validation import validate_plan
from zyxc.compiler.target import Device, Target

_OPERATORS = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
_DEVICES = get_args(Device)
_GEMM_SIZES = ("batch", "rows", "columns", "depth")

BlobWriter: TypeAlias = Callable[[bytes], list[int]]
"""Stores bytes outside the JSON, and gives what the JSON holds in their place."""
BlobReader: TypeAlias = Callable[[Any], memoryview]

T = TypeVar("T")


def write_plan(plan: Plan, blob: BlobWriter) -> dict[str, Any]:
    return {
        "convention": CONVENTION,
        "hash": plan.hash,
        "graph": blob(plan.graph.encode()),
        "target": asdict(plan.target),
        "options": asdict(plan.options),
        "inputs": [_write_input(spec) for spec in plan.inputs],
        "outputs": [write_type(type) for type in plan.outputs],
        "checks": [_write_check(check) for check in plan.checks],
        "constants": blob(plan.constants),
        "kernels": [_write_kernel(code, blob) for code in plan.kernels],
        "prepare": _write_stage(plan.prepare),
        "prepared_bytes": write_size(plan.prepared_bytes),
        "call": _write_stage(plan.call),
        "report": plan.report,
        "sizes": [write_atom(symbol) for symbol in plan.sizes],
        "nonempty": [[node, op, write_size(length)] for node, op, length in plan.nonempty],
        "gpu_prepared_bytes": write_size(plan.gpu_prepared_bytes),
        "gpu_inputs": sorted(plan.gpu_inputs),
        "gpu_outputs": sorted(plan.gpu_outputs),
    }


def _write_input(spec: Input) -> dict[str, Any]:
    return {
        "type": write_type(spec.type),
        "frozen": spec.frozen,
        "device": spec.device,
        "donate": spec.donate,
    }


def _write_check(check: Check) -> dict[str, Any]:
    sizes = {"length": write_size(check.length), "count": write_size(check.count)}
    return {"kind": check.kind, "node": check.node, **sizes}


def _write_kernel(code: KernelCode, blob: BlobWriter) -> dict[str, Any]:
    return {
        "name": code.name,
        "device": code.device,
        "source": blob(code.source.encode()),
        "binary": blob(code.binary),
        "tasks": write_size(code.tasks),
        "scratch_bytes": write_size(code.scratch_bytes),
        "block_threads": code.block_threads,
        "most_tasks": code.most_tasks,
        "ptx": blob(code.ptx.encode()),
        "gemm": code.gemm and _write_gemm(code.gemm),
    }


def _write_stage(stage: Stage) -> dict[str, Any]:
    return {
        "steps": [_write_step(step) for step in stage.steps],
        "arena_bytes": write_size(stage.arena_bytes),
        "gpu_arena_bytes": write_size(stage.gpu_arena_bytes),
    }


def _write_step(step: Step | Transfer) -> Any:
    args = [_write_address(address) for address in step.args]
    if isinstance(step, Transfer):
        return {"source": args[0], "target": args[1], "nbytes": write_size(step.nbytes)}
    return [step.kernel, args]


def _write_address(address: Address) -> list[Any]:
    space, position, offset, device = address
    written = [space, position, write_size(offset)]
    return written if device == "cpu" else [*written, device]


def _write_gemm(gemm: Gemm) -> dict[str, Any]:
    return {
        "dtype": gemm.dtype,
        **{key: write_size(getattr(gemm, key)) for key in _GEMM_SIZES},
        "transposed": gemm.transposed,
        "leading": [write_size(size) for size in gemm.leading],
        "strides": [write_size(size) for size in gemm.strides],
    }


def write_type(type: TensorType) -> dict[str, Any]:
    return {"dtype": type.dtype, "shape": [write_size(size) for size in type.shape]}


def write_size(size: Size) -> Any:
    if isinstance(size, int):
        return size
    products = [_chain("*", [factor, *map(write_atom, monomial)]) for monomial, factor in size.terms]
    return _chain("+", products)


def _chain(name: str, operands: list[Any]) -> Any:
    return reduce(lambda left, right: [name, left, right], operands)


def write_atom(atom: Atom) -> Any:
    if isinstance(atom, Symbol):
        return {"name": atom.name, "min": atom.low, "max": write_size(atom.high), "typical": atom.typical}
    return [
        "//" if isinstance(atom, Quotient) else "%",
        write_size(atom.dividend),
        write_size(atom.divisor),
    ]


def read_plan(value: Any, blob: BlobReader) -> Plan:
    plan = Plan(
        hash=typed(value["hash"], str),
        graph=str(blob(value["graph"]), "utf-8"),
        target=read_target(value["target"]),
        options=read_options(value["options"]),
        inputs=tuple(map(_read_input, value["inputs"])),
        outputs=tuple(map(read_type, value["outputs"])),
        checks=tuple(map(_read_check, value["checks"])),
        constants=bytes(blob(value["constants"])),
        kernels=tuple(_read_kernel(code, blob) for code in value["kernels"]),
        prepare=_read_stage(value["prepare"]),
        prepared_bytes=read_size(value["prepared_bytes"]),
        call=_read_stage(value["call"]),
        report=typed(value["report"], dict),
        sizes=tuple(map(read_symbol, value["sizes"])),
        nonempty=tuple(
            Nonempty(typed(node, int), typed(op, str), read_size(length))
            for node, op, length in value["nonempty"]
        ),
        gpu_prepared_bytes=read_size(value["gpu_prepared_bytes"]),
        gpu_inputs=frozenset(typed(position, int) for position in value["gpu_inputs"]),
        gpu_outputs=frozenset(typed(position, int) for position in value["gpu_outputs"]),
    )
    validate_plan(plan)
    return plan


def _read_kernel(value: Any, blob: BlobReader) -> KernelCode:
    return KernelCode(
        name=typed(value["name"], str),
        device=_one_of(value["device"], _DEVICES),
        source=str(blob(value["source"]), "utf-8"),
        binary=bytes(blob(value["binary"])),
        tasks=read_size(value["tasks"]),
        scratch_bytes=read_size(value["scratch_bytes"]),
        block_threads=typed(value["block_threads"], int),
        most_tasks=typed(value["most_tasks"], int),
        ptx=str(blob(value["ptx"]), "utf-8"),
        gemm=None if value["gemm"] is None else _read_gemm(value["gemm"]),
    )


def read_target(value: Any) -> Target:
    return Target(
        device=_one_of(value["device"], _DEVICES),
        architecture=typed(value["architecture"], str),
        system=typed(value["system"], str),
        features=tuple(typed(feature, str) for feature in value["features"]),
        model=typed(value["model"], str),
        threads=typed(value["threads"], int),
        gpu=typed(value["gpu"], str),
        gpu_model=typed(value["gpu_model"], str),
        gpu_bytes=typed(value["gpu_bytes"], int),
    )


def read_options(value: Any) -> Options:
    return Options(value["numerics"], value["budget"])


def _read_input(value: Any) -> Input:
    device = None if value["device"] is None else _one_of(value["device"], _DEVICES)
    donate = None if value["donate"] is None else typed(value["donate"], int)
    return Input(read_type(value["type"]), typed(value["frozen"], bool), device, donate)


def _read_check(value: Any) -> Check:
    kind, node = _one_of(value["kind"], ("index", "exponent", "accuracy")), typed(value["node"], int)
    return Check(kind, node, read_size(value["length"]), read_size(value["count"]))


def _read_stage(value: Any) -> Stage:
    steps = tuple(map(_read_step, value["steps"]))
    return Stage(steps, read_size(value["arena_bytes"]), read_size(value["gpu_arena_bytes"]))


def _read_step(value: Any) -> Step | Transfer:
    if isinstance(value, dict):
        return Transfer(
            _read_address(value["source"]), _read_address(value["target"]), read_size(value["nbytes"])
        )
    kernel, args = value
    return Step(typed(kernel, int), tuple(map(_read_address, args)))


def _read_address(value: Any) -> Address:
    space, position, offset, device = (*value, "cpu") if len(value) == 3 else value
    return Address(Space(space), typed(position, int), read_size(offset), _one_of(device, _DEVICES))


def _read_gemm(value: Any) -> Gemm:
    batch, rows, columns, depth = (read_size(value[key]) for key in _GEMM_SIZES)
    left, right = (typed(flag, bool) for flag in value["transposed"])
    leading, strides = _read_pair(value["leading"]), _read_pair(value["strides"])
    return Gemm(DType(value["dtype"]), batch, rows, columns, depth, (left, right), leading, strides)


def _read_pair(value: Any) -> tuple[Size, Size]:
    left, right = value
    return read_size(left), read_size(right)


def read_type(value: Any) -> TensorType:
    return TensorType(DType(value["dtype"]), tuple(map(read_size, value["shape"])))


def read_size(value: Any) -> Size:
    if isinstance(value, list):
        name, left, right = value
        size: Size = _OPERATORS[_one_of(name, tuple(_OPERATORS))](read_size(left), read_size(right))
        return size
    return read_symbol(value).expr if isinstance(value, dict) else typed(value, int)


def read_symbol(value: Any) -> Symbol:
    return Symbol(typed(value["name"], str), *(typed(value[key], int) for key in ("min", "max", "typical")))


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def _one_of(value: Any, choices: tuple[str, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}")
    return value
