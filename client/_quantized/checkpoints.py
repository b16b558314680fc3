"""Stores quantised arrays among the plain arrays of a safetensors file. docs/quantization.md gives the format."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from zyxc._api.versioned_json import parse_versioned
from zyxc._quantized.array import QuantizedArray, from_rows
from zyxc._quantized.panels import BITS, BlockLayout
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError

METADATA_KEY = "zyxc.quantized"
VERSION = 1


def split_quantized(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str] | None]:
    """The state with codes and scales in the place of each quantised array, and the metadata that says so."""
    arrays = {name: x for name, x in state.items() if not isinstance(x, QuantizedArray)}
    entries = {}
    for name in (name for name in state if name not in arrays):
        array, layout = state[name], state[name]._layout
        words, scales = array._by_rows()
        parts = np.ascontiguousarray(words, "<u4").view(np.uint8), scales
        for key, part, shape in zip(_keys(name), parts, _shapes(layout), strict=True):
            if key in state:
                raise BadValueError(f"the quantised {name!r} needs the name {key!r}, which another array has")
            arrays[key] = part.reshape(shape)
        entries[name] = {
            "scheme": array.scheme,
            "block": array.block,
            "shape": layout.shape,
            "axes": layout.axes,
        }
    return arrays, {METADATA_KEY: json.dumps({"version": VERSION, "arrays": entries})} if entries else None


def join_quantized(arrays: dict[str, Any], metadata: Mapping[str, str] | None) -> None:
    """Undoes `split_quantized` in place, so that only one array at a time is in memory twice."""
    for name, entry in _entries((metadata or {}).get(METADATA_KEY)).items():
        try:
            if name in arrays:
                raise BadValueError("a plain array has the same name")
            arrays[name] = _joined(entry, *(_taken(arrays, key) for key in _keys(name)))
        except BadValueError as error:
            raise error.at(f"the quantised {name!r}") from None


def require_finite(scales: Array) -> None:
    """Of scales whose axes are those of their array."""
    if not np.isfinite(scales).all():
        place = np.argwhere(~np.isfinite(scales))[0].tolist()
        value = scales[tuple(place)]
        raise BadValueError(f"the scale of its block {place} is {'NaN' if np.isnan(value) else value}")


def _keys(name: str) -> tuple[str, str]:
    """Neither is the name itself, or another program could take the codes for the weight."""
    return f"{name}.codes", f"{name}.scales"


def _shapes(layout: BlockLayout) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (*layout.shape[:-1], 4 * layout.words), (*layout.shape[:-1], layout.blocks)


def _entries(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    match parse_versioned(text, VERSION, "its quantised arrays are"):
        case {"version": 1, "arrays": dict(entries)}:
            return entries
    raise BadValueError(f"its metadata {METADATA_KEY!r} is damaged")


def _taken(arrays: dict[str, Any], key: str) -> Array:
    if not isinstance(array := arrays.pop(key, None), np.ndarray):
        raise BadValueError(f"{key!r} is missing")
    return array


def _joined(entry: object, codes: Array, scales: Array) -> QuantizedArray:
    match entry:
        case {"scheme": str(scheme), "block": int(block), "shape": list(shape), "axes": list(axes)} if (
            scheme in BITS
            and all(type(number) is int and number >= 0 for number in (block - 1, *shape, *axes))
            and sorted(axes) == list(range(len(shape) or 1))
            and shape
        ):
            layout = BlockLayout.of(BITS[scheme], block, shape, scales.dtype)
        case _:
            raise BadValueError("its metadata is damaged")
    has_dtypes = codes.dtype == np.uint8 and scales.dtype in (np.float16, np.float32)
    if not has_dtypes or (codes.shape, scales.shape) != _shapes(layout):
        found = " and ".join(f"{x.dtype}{list(x.shape)}" for x in (codes, scales))
        raise BadValueError(f"its codes and scales, {found}, do not fit {scheme}{shape} in blocks of {block}")
    require_finite(scales)
    words = codes.reshape(layout.rows, 4 * layout.words).view("<u4")
    return from_rows(words, scales.reshape(layout.rows, layout.blocks), layout.bits, block, shape, axes)
