"""The errors for a path that a user gives, and for a file that cannot be read or written."""

import os
from pathlib import Path

from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise BadTypeError(f"expected a path, not {type(path).__name__}") from None


def file_error(file: Path, error: Exception) -> Error:
    return BadValueError(f"{file}: {getattr(error, 'strerror', None) or error}")
