"""Checks what layers, losses and optimizers are given. An `owner` is one of those, or its name."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import zyxc._array_api as xp
from zyxc._tensor.tensor import Tensor
from zyxc.compiler.ir.errors import BadTypeError, BadValueError


def name_of(owner: object) -> str:
    return owner if isinstance(owner, str) else type(owner).__name__


def check_range(owner: object, most: float = math.inf, **settings: object) -> None:
    """Each setting is a number from 0 to `most`."""
    for name, value in settings.items():
        if not isinstance(value, numbers.Real):
            raise BadTypeError(f"{name_of(owner)}: {name!r} must be a number, not {value!r}")
        if not 0 <= float(value) <= most:
            allowed = "0 or more" if most == math.inf else f"from 0 to {most}"
            raise BadValueError(f"{name_of(owner)}: {name!r} must be {allowed}, not {value}")


def check_sizes(owner: object, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral):
            raise BadTypeError(f"{name_of(owner)}: {name!r} must be an integer, not {size!r}")
        if size < 1:
            raise BadValueError(f"{name_of(owner)}: {name!r} must be 1 or more, not {size}")


def check_divides(owner: object, divisor_name: str, divisor: int, **sizes: int) -> None:
    check_sizes(owner, **{divisor_name: divisor}, **sizes)
    for name, size in sizes.items():
        if size % divisor:
            raise BadValueError(
                f"{name_of(owner)}: {name!r} ({size}) must be a multiple of {divisor_name!r} ({divisor})"
            )


def check_choice(owner: object, name: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        allowed = ", ".join(map(repr, choices))
        raise BadValueError(f"{name_of(owner)}: {name!r} must be one of {allowed}, not {value!r}")


def sizes_of(owner: object, name: str, sizes: int | Sequence[int], count: int = 1) -> tuple[int, ...]:
    """The sizes as a tuple, where a lone one stands for `count` of itself."""
    every = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) * count
    for size in every:
        check_sizes(owner, **{name: size})
    return every


def shaped(owner: object, name: str, array: Any, *layouts: Sequence[int | str]) -> Tensor:
    """`array` as a Tensor, if it has one of the layouts. A word is any size, and one "..." is any sizes."""
    tensor = xp.asarray(array)
    if not any(_fits(tensor.shape, layout) for layout in layouts):
        expected = " or ".join(f"({', '.join(map(str, layout))})" for layout in layouts)
        raise BadValueError(f"{name_of(owner)}: {name} must have the shape {expected}, not {tensor.shape}")
    return tensor


def _fits(shape: tuple[int, ...], layout: Sequence[int | str]) -> bool:
    sizes = list(layout)
    if "..." in sizes:
        gap = sizes.index("...")
        sizes[gap : gap + 1] = ["any"] * (len(shape) - len(sizes) + 1)
    return len(sizes) == len(shape) and all(
        isinstance(size, str) or size == actual for size, actual in zip(sizes, shape, strict=True)
    )
