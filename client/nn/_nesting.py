"""Stores nested containers and Python values in a safetensors file. docs/training.md gives the format."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from zyxc._api.versioned_json import parse_versioned
from zyxc._quantized.array import QuantizedArray
from zyxc._tensor.tensor import Tensor
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadTypeError, BadValueError

METADATA_KEY = "zyxc.nested"
VERSION = 1
MOST_DEPTH = 32

_Keys: TypeAlias = tuple[str | int, ...]
_DTYPE_NAMES = frozenset(DType)
_NUMBER_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}


def split_nested(state: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The arrays of `state` by name, and the metadata that puts them back. A flat dict of arrays needs none."""
    if not isinstance(state, Mapping):
        raise BadTypeError(f"a state must be a dict, not a {type(state).__name__}")
    arrays: dict[str, Any] = {}
    tree = _described(state, (), arrays)
    is_flat = all(node == {"array": key} for key, node in tree["dict"])
    return arrays, {} if is_flat else {METADATA_KEY: json.dumps({"version": VERSION, "state": tree})}


def join_nested(arrays: dict[str, Any], metadata: Mapping[str, str] | None) -> dict[Any, Any]:
    """Undoes `split_nested`, taking the arrays out of `arrays`."""
    if (text := (metadata or {}).get(METADATA_KEY)) is None:
        return arrays
    match parse_versioned(text, VERSION, "its nesting is"):
        case {"version": 1, "state": {"dict": _} as tree}:
            state: dict[Any, Any] = _rebuilt(tree, arrays, 0)
            return state | arrays  # Another program may have added some.
    raise _damaged()


def _described(value: Any, keys: _Keys, arrays: dict[str, Any]) -> Any:
    """The node of the tree for `value`, whose arrays are added to `arrays`."""
    if len(keys) > MOST_DEPTH:
        raise BadValueError(f"{_place(keys[:3])} contains itself, or is nested more than {MOST_DEPTH} deep")
    if isinstance(value, QuantizedArray):
        return {"array": _add(value, keys, arrays)}
    if (numbers := _numbers(value)) is not None:
        return {"python": _described(numbers, keys, arrays)}
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str | int):
                raise BadTypeError(f"the key {key!r} of {_place(keys)} must be a string or an int")
        return {"dict": [[key, _described(x, (*keys, key), arrays)] for key, x in value.items()]}
    if isinstance(value, list | tuple):
        items = [_described(x, (*keys, position), arrays) for position, x in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    array = _array(value, keys)
    if array.dtype.name == "complex128":  # safetensors has no such dtype.
        return {"complex": _add(np.stack([array.real, array.imag], axis=-1), keys, arrays)}
    return {"array": _add(array, keys, arrays)}


def _numbers(value: Any) -> np.ndarray | None:
    """A number, or a list of numbers of one type, as an array that holds it exactly."""
    types = set(map(type, value)) if isinstance(value, list) else {type(value)}
    if len(types) != 1 or (kind := _NUMBER_KINDS.get(types.pop())) is None:
        return None
    array = np.asarray(value)
    return array if array.dtype.kind == kind else None


def _array(value: Any, keys: _Keys) -> np.ndarray:
    if not hasattr(value, "__array__") or isinstance(value, np.ma.MaskedArray):
        has_state = hasattr(value, "state_dict")
        advice = (
            "its state_dict()" if has_state else "arrays, numbers, strings, None, dicts, lists and tuples"
        )
        raise BadTypeError(
            f"{_place(keys)} is a {type(value).__name__}, which cannot be stored: give {advice}"
        )
    try:
        # A Tensor is read on purpose, so that a tape does not take it for a lost gradient.
        array = np.asarray(value.numpy() if isinstance(value, Tensor) else value, order="C")
    except (TypeError, RuntimeError) as error:
        raise BadTypeError(f"{_place(keys)} cannot be read as an array: {error}") from None
    if array.dtype.name not in _DTYPE_NAMES:
        raise BadTypeError(f"{_place(keys)} has the dtype {array.dtype}, which cannot be stored")
    return array


def _add(array: Any, keys: _Keys, arrays: dict[str, Any]) -> str:
    """The name is only a label, since the tree has the keys. It must be unique, and valid in safetensors."""
    name = "/".join(map(str, keys)).encode(errors="backslashreplace").decode()
    while name in arrays or name == "__metadata__":
        name += "~"
    arrays[name] = array
    return name


def _place(keys: _Keys) -> str:
    return "state" + "".join(f"[{key!r}]" for key in keys)


def _rebuilt(node: object, arrays: dict[str, Any], depth: int) -> Any:
    if depth > MOST_DEPTH + 1:  # A number's array lies one level below it.
        raise _damaged()

    def inner(child: object) -> Any:
        return _rebuilt(child, arrays, depth + 1)

    match node:
        case None | str() | int():
            return node
        case {"dict": list(pairs)} if all(map(_is_pair, pairs)):
            return {key: inner(child) for key, child in pairs}
        case {"list": list(items)}:
            return list(map(inner, items))
        case {"tuple": list(items)}:
            return tuple(map(inner, items))
        case {"array": str(name)}:
            return _taken(arrays, name)
        case {"python": child} if isinstance(array := inner(child), np.ndarray):
            return array.tolist()
        case {"complex": str(name)}:
            parts = _taken(arrays, name)
            if isinstance(parts, np.ndarray) and parts.dtype == np.float64 and parts.shape[-1:] == (2,):
                return parts.view(np.complex128)[..., 0]
    raise _damaged()


def _is_pair(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int)


def _taken(arrays: dict[str, Any], name: str) -> Any:
    if name not in arrays:
        raise BadValueError(f"its array {name!r} is missing")
    return arrays.pop(name)


def _damaged() -> BadValueError:
    return BadValueError(f"its metadata {METADATA_KEY!r} is damaged")
