"""Reads a model's symbolic dimensions, and the ranges that the user chose for them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import onnx

from zyxc._shapes.env import ShapeEnv
from zyxc._shapes.ranges import LENGTH, SizeRequest, is_ordered, request_by_name
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes_from_inputs import spell_shape
from zyxc.compiler.ir.typecheck.messages import describe, unknown
from zyxc.onnx._values import dtype_of

SizeChoices: TypeAlias = Mapping[str, int | Sequence[int]]
"""For each name a number, or the least, typical and greatest values."""


class WideRange(NamedTuple):
    """A range that zyxc chose for a call. Like a default, it is narrowed to what the model allows."""

    low: int
    typical: int
    high: int


@dataclass(frozen=True)
class SameAs:
    """zyxc's choice that a name stands for the size of another."""

    name: str


def shape_env_of(inputs: Sequence[onnx.ValueInfoProto], choices: Mapping[str, object]) -> ShapeEnv[str]:
    """Its sources are the names in the inputs' shapes. A range that the user chose never changes."""
    if not isinstance(choices, Mapping):
        raise BadTypeError(f"sizes must be a mapping from names, not {type(choices).__name__}")
    env: ShapeEnv[str] = ShapeEnv(
        rigid=frozenset(name for name, x in choices.items() if not isinstance(x, WideRange | SameAs))
    )
    for value in inputs:
        for axis, addends in enumerate(dimensions(value)):
            for name in addends:
                if isinstance(name, str) and name not in env.sizes:
                    env.create_symbol([name], request_by_name(name, axis))
    for name, choice in choices.items():
        if name not in env.sizes:
            raise BadValueError(
                unknown("size", name, env.sizes) if env.sizes else "the model has no named sizes"
            )
        if isinstance(choice, SameAs):
            continue
        low, usual, high = _read_choice(name, choice)
        if low == high:
            env.sizes[name] = low
        else:
            env.create_symbol([name], SizeRequest(name, LENGTH, low, usual, high))
    env.sizes |= {name: env.sizes[x.name] for name, x in choices.items() if isinstance(x, SameAs)}
    return env


def input_type(value: onnx.ValueInfoProto, env: ShapeEnv[str]) -> TensorType:
    if not value.type.tensor_type.HasField("shape"):
        raise BadValueError(f"input {describe(value.name)} has no declared rank")
    shape = (sum(env.sizes[x] if isinstance(x, str) else x for x in dim) for dim in dimensions(value))
    return TensorType(dtype_of(value.type.tensor_type.elem_type), tuple(shape))


def dimensions(value: onnx.ValueInfoProto) -> list[list[int | str]]:
    """Each axis of an input as a sum of numbers and names, as exporters write `past_length + 1`."""
    result: list[list[int | str]] = []
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            result.append([dim.dim_value])
        elif re.fullmatch(r"\w{1,64}( ?\+ ?\w{1,64}){1,3}", name := str(dim.dim_param), re.ASCII):
            result.append([int(word) if word.isdigit() else word for word in re.findall(r"\w+", name)])
        else:
            result.append([f"{value.name}_{axis}" if name in ("", "?") else name])
    return result


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...]:
    return tuple(dim[0] if len(dim) == 1 else " + ".join(map(str, dim)) for dim in dimensions(value))


def check_shape(value: onnx.ValueInfoProto, shape: tuple[int, ...]) -> None:
    """Holds an input to its declared rank and numbers.

    As in ONNX Runtime, a name binds nothing, and what is declared as a scalar may have any shape.
    """
    if not (dims := value.type.tensor_type.shape.dim):
        return
    if len(dims) != len(shape) or any(
        dim.HasField("dim_value") and 0 <= dim.dim_value != size
        for dim, size in zip(dims, shape, strict=True)
    ):
        expected = describe(spell_shape(declared_shape(value)))[1:-1]
        raise BadValueError(f"input {describe(value.name)}: expected shape {expected}, not {shape}")


def _read_choice(name: str, choice: object) -> tuple[int, int, int]:
    numbers: list[Any] = list(choice) if isinstance(choice, list | tuple) else [choice] * 3
    if len(numbers) != 3 or not all(isinstance(n, Integral) and not isinstance(n, bool) for n in numbers):
        raise BadTypeError(f"size {describe(name)} takes an integer, or three: (min, typical, max)")
    low, usual, high = map(int, numbers)
    if not is_ordered(low, usual, high):
        raise BadValueError(
            f"size {describe(name)} needs 0 <= min <= typical <= max <= 2**62, not {low}:{usual}:{high}"
        )
    return low, usual, high
