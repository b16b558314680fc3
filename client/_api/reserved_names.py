"""The inputs and outputs that a Program handles by itself. Their names say so, in a graph.json and in a plan's file.

An output whose size depends on data leaves its plan at the start of an array that has room for any, and one more
output gives the length of each such axis.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from zyxc.compiler.ir.dtypes import Array

RANDOM_KEY = "zyxc.random_key"
"""An input of uint64[2]: bits that are new in each call, and the number of earlier calls, by which a seed advances."""


class FoundAxis(NamedTuple):
    output: str
    axis: int

    @property
    def length_name(self) -> str:
        return f"zyxc.length.{self.axis}.{self.output}"


def found_axes(output_names: Iterable[str]) -> list[FoundAxis]:
    matches = (re.fullmatch(r"zyxc\.length\.(\d+)\.(.*)", name, re.DOTALL) for name in output_names)
    return [FoundAxis(match[2], int(match[1])) for match in matches if match]


def trimmed(outputs: Mapping[str, Any], axes: Iterable[FoundAxis]) -> dict[str, Any]:
    """Without the lengths, and without what lies beyond them."""
    results = dict(outputs)
    for found in axes:
        length = int(results.pop(found.length_name))
        part = results[found.output][(*[slice(None)] * found.axis, slice(length))]
        results[found.output] = part.copy() if isinstance(part, np.ndarray) else part
    return results


def new_random_key(earlier_calls: int = 0) -> Array:
    return np.array([int.from_bytes(os.urandom(8), "little"), earlier_calls], np.uint64)
