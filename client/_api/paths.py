"""Reads the files that a user names, and words the errors of those that cannot be read or written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error
from zyxc.server.system.limited_file import read_limited

MAX_GRAPH_BYTES = 512 << 20
MAX_ONNX_BYTES = 2 << 30
"""Protobuf reads no more. A larger model has its weights in other files."""


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise BadTypeError(f"expected a path, not {type(path).__name__}") from None


def open_file(path: Path) -> BufferedReader:
    with naming_errors(path):
        return path.open("rb")


def read_file(path: Path, limit: int) -> bytes:
    with open_file(path) as file, naming_errors(path):
        return read_limited(file, limit)


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise BadValueError("this is a Git LFS pointer, not the file itself; `git lfs pull` fetches that")


@contextmanager
def naming_errors(file: Path | str) -> Iterator[None]:
    """Around a read or a write. A path with a null character gives a ValueError."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise file_error(file, error) from None


def file_error(file: Path | str, error: Exception) -> Error:
    return BadValueError(f"{file}: {getattr(error, 'strerror', None) or error}")
