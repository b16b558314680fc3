"""Writes a file so that its readers find the old content or the new, never a part, however many write at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

PIECE_BYTES = 8 << 20
"""Ctrl-C is heard between two writes."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` when the block ends, unless that is by an exception."""
    if path.exists() and not path.is_file():
        with path.open("wb") as file:  # A rename would replace a device or a pipe, and not write to it.
            yield file
        return
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, *parts: bytes | memoryview) -> None:
    with replacing(path) as file:
        for part in parts:
            for start in range(0, len(part), PIECE_BYTES):
                file.write(memoryview(part)[start : start + PIECE_BYTES])
