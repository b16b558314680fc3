"""Writes a command's files into a folder that may already hold the user's own."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from zyxc._api.paths import naming_errors
from zyxc._cli.arguments import check_writable, make_folder
from zyxc.compiler.ir.errors import BadValueError
from zyxc.server.system.atomic_file import write_atomically

_SIGNATURE_BYTES = 16
"""All the files of one kind that zyxc writes begin with the same so many bytes."""


def write_folder(
    folder: Path, files: Mapping[str, Sequence[bytes | memoryview]], common_names: Iterable[str]
) -> None:
    """Writes nothing if that would replace a file of another kind, as one of the `common_names` may well be."""
    make_folder(folder)
    for name in common_names:
        check_writable(path := folder / name)
        if (start := file_start(path, _SIGNATURE_BYTES)) and start != files[name][0][:_SIGNATURE_BYTES]:
            raise BadValueError(f"zyxc did not write {path}, and will not replace it: choose another folder")
    for name, parts in files.items():
        with naming_errors(folder / name):
            write_atomically(folder / name, *parts)


def file_start(path: Path, count: int) -> bytes:
    """No bytes if there is no such file."""
    with naming_errors(path):
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(count)
