"""State as named arrays: checking it against its owner's, and safetensors files of it."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import zyxc._array_api as xp
from zyxc._tensor.tensor import Tensor
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error, TooLargeError
from zyxc.compiler.ir.typecheck.messages import format_names
from zyxc.server.system.limited_file import as_regular_file

FilePath: TypeAlias = str | os.PathLike[str]


def conform(
    given: Mapping[str, Any], current: Mapping[str, Tensor], owner: str, strict: bool = True
) -> dict[str, Tensor]:
    """The given arrays as Tensors with the shapes and dtypes of the current ones."""
    if not isinstance(given, Mapping):
        raise BadTypeError(f"{owner}: a state must map names to arrays, but is a {type(given).__name__}")
    strays = {"lacks": current.keys() - given.keys(), "has the unexpected": given.keys() - current.keys()}
    if strict and any(strays.values()):
        faults = (f"{fault} {format_names(sorted(x, key=repr))}" for fault, x in strays.items() if x)
        raise BadValueError(f"{owner}: the state {', and '.join(faults)}")
    conformed = {}
    for name, tensor in current.items():
        if name in given:
            try:
                conformed[name] = _like(given[name], tensor)
            except Error as error:
                raise error.at(f"{owner}: {name!r} in the state") from None
    return conformed


def _like(value: Any, current: Tensor) -> Tensor:
    tensor = xp.asarray(value)
    if tensor.shape != current.shape:
        raise BadValueError(f"its shape must be {current.shape}, not {tensor.shape}")
    return converted(tensor, current.dtype).to(current.device)


def converted(tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """`astype` by NumPy, which saves compiling a kernel for each shape."""
    return tensor if tensor.dtype == dtype else xp.asarray(tensor.numpy().astype(dtype), device=tensor.device)


def save_state(state: Mapping[str, Tensor], path: FilePath) -> None:
    """Writes the state of a module or an optimizer as a safetensors file."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file({name: np.asarray(_value(tensor), order="C") for name, tensor in state.items()}, path)
    except (OSError, SafetensorError) as error:
        raise BadValueError(f"{path}: the file cannot be written: {error}") from None


def _value(array: Any) -> Any:
    """Read on purpose, so that a tape does not take it for a lost gradient."""
    return array.numpy() if isinstance(array, Tensor) else array


def load_state(path: FilePath) -> dict[str, Array]:
    """The arrays of a safetensors file, for a `load_state_dict`."""
    import ml_dtypes  # noqa: F401  (It teaches NumPy the name that safetensors asks for.)
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        with as_regular_file(Path(path), math.inf) as file:
            return load_file(file)
    except (OSError, TooLargeError, SafetensorError, TypeError, AttributeError) as error:
        # The last two are how safetensors meets a dtype that NumPy lacks.
        raise BadValueError(f"{path}: it cannot be read as a safetensors file: {error}") from None
