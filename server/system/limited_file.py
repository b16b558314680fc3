"""Reads a file that a user names, up to a limit, so that an endless or huge one is refused before it fills memory."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from zyxc.compiler.ir.errors import TooLargeError

MAX_STREAM_BYTES = 256 << 20
"""A pipe or a device does not tell its length, so to refuse it takes this much memory."""
MAX_CREDENTIAL_BYTES = 4 << 20
"""For a file of tokens, certificates or keys."""


def read_limited(file: IO[bytes], limit: float) -> bytes:
    length = _check_length(os.fstat(file.fileno()), limit)
    most = int(min(limit, max(length, MAX_STREAM_BYTES)))
    if len(data := file.read(most + 1)) > most:
        raise TooLargeError(f"it is past the limit of {most >> 20:,} MiB for a pipe or a device")
    return data


@contextmanager
def as_regular_file(path: Path, limit: float) -> Iterator[Path]:
    """For a library that opens, seeks or maps a file by itself. A stream is copied to a file without a name."""
    if path.is_file():
        _check_length(path.stat(), limit)
        yield path
        return
    with path.open("rb") as stream, tempfile.TemporaryFile() as copy:
        copy.write(read_limited(stream, limit))
        copy.seek(0)
        yield Path(f"/dev/fd/{copy.fileno()}")


def _check_length(status: os.stat_result, limit: float) -> int:
    if status.st_size > limit:
        raise TooLargeError(f"its {status.st_size:,} bytes are past the limit of {int(limit) >> 20:,} MiB")
    return status.st_size
