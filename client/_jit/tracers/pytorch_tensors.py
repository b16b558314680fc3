"""A function sees PyTorch's tensors on the GPU as NumPy's arrays. What means another thing to PyTorch falls back.

Code that only NumPy takes, such as `np.std(x)` or `x.max(axis=0, keepdims=True)`, has one meaning, and compiles.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from zyxc._jit.fallback import fallback_here
from zyxc._jit.guards.kinds import is_foreign_gpu_array

_NUMPYS_KEYWORDS = frozenset({"ddof", "keepdims", "initial", "where", "kind"})
_ALWAYS_DIFFER = frozenset({"nonzero", "repeat", "sort", "std", "var"})
_OPERATORS = (np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power)


def has_pytorch_tensors(values: Iterable[object]) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any(isinstance(x, torch.Tensor) and is_foreign_gpu_array(x) for x in values)


def check_method(
    registers: Sequence[object], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    if name in ("max", "min"):  # Along an axis, PyTorch gives the indices too.
        differs = bool(args or kwargs)
    elif name == "transpose":  # PyTorch swaps the two axes.
        differs = tuple(args) == (0, 1) or tuple(args) == (-2, -1)
    else:
        differs = name in _ALWAYS_DIFFER
    if differs and _NUMPYS_KEYWORDS.isdisjoint(kwargs) and has_pytorch_tensors(registers):
        raise fallback_here(f"this call of .{name} means one thing to PyTorch and another to NumPy")


def check_promotion(
    registers: Sequence[object], function: object, arrays: Sequence[Any], result: Any
) -> None:
    """NumPy widens a float to hold an integer or a scalar, and divides integers in float64. PyTorch does neither."""
    if function in _OPERATORS and result.dtype.kind == "f":
        floats = [x for x in arrays if x.dtype.kind == "f"]
        widest = max((x.dtype.itemsize for x in [x for x in floats if x.ndim] or floats), default=4)
        if result.dtype.itemsize != widest and has_pytorch_tensors(registers):
            raise fallback_here(f"NumPy gives this arithmetic the dtype {result.dtype}, and PyTorch another")
