"""The errors for a path that a user gives, and for a file that cannot be read or written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise BadTypeError(f"expected a path, not {type(path).__name__}") from None


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise BadValueError("this is a Git LFS pointer, not the file itself; `git lfs pull` fetches that")


@contextmanager
def naming_errors(file: Path) -> Iterator[None]:
    """Around a read or a write. A path with a null character gives a ValueError."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise file_error(file, error) from None


def file_error(file: Path, error: Exception) -> Error:
    return BadValueError(f"{file}: {getattr(error, 'strerror', None) or error}")
