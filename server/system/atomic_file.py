"""Writes a file so that its readers find the old content or the new, never a part, however many write at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PIECE_BYTES = 8 << 20
"""Ctrl-C is heard between two writes."""


def replaced_file(path: Path) -> Path | None:
    """The name that `replacing` renames to. None for what only a write reaches: a device, a pipe, a nameless file."""
    real = Path(os.path.realpath(path))
    return real if real.is_file() or not path.exists() else None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place and the permissions of `path` when the block ends, unless by an exception."""
    if (real := replaced_file(path)) is None:
        with path.open("wb") as file:
            yield file
        return
    temporary = real.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("wb") as file:
            with suppress(OSError):  # There may be no old file, and some file systems keep no permissions.
                os.fchmod(file.fileno(), real.stat().st_mode & 0o777)
            yield file
        temporary.replace(real)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, *parts: bytes | memoryview) -> None:
    with replacing(path) as file:
        for part in parts:
            for start in range(0, len(part), PIECE_BYTES):
                file.write(memoryview(part)[start : start + PIECE_BYTES])
