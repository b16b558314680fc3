"""Reads the JSON that zyxc keeps in the metadata of a safetensors file."""

import json
from typing import Any

from zyxc.compiler.ir.errors import BadValueError


def parse_versioned(text: str, newest: int, subject: str) -> Any:
    """None if it is no JSON. `subject` begins the error for a version after `newest`, as in "its nesting is"."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    match document:
        case {"version": int(version)} if version > newest:
            raise BadValueError(f"{subject} of version {version}, which needs a newer zyxc")
    return document
