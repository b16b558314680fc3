"""Reads the inputs of `zyxc run` from .npy, .npz and .safetensors files, and writes its outputs."""

import math
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from zyxc._paths import refuse_lfs_pointer
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadValueError, Error
from zyxc.server.atomic_file import replacing


class Expected(NamedTuple):
    dtype: DType
    most_elements: float = math.inf


Wanted: TypeAlias = Mapping[str, Expected]

SPARE_BYTES = 1 << 20
"""An array that is too large by less is read all the same, for the Program to say what is wrong with it."""
WIDEST_ELEMENT = 16
ZIP_MAGIC = b"PK"
SAFETENSORS_HEADER_START = 8
SAFETENSORS_DTYPES = (
    "BOOL",
    "I8",
    "I16",
    "I32",
    "I64",
    "U8",
    "U16",
    "U32",
    "U64",
    "F16",
    "BF16",
    "F32",
    "F64",
)


def read_inputs(arguments: Iterable[str], wanted: Wanted) -> dict[str, Array]:
    """The arrays that `wanted` names. Others are not even decoded. Of two with one name, the later stands."""
    arrays: dict[str, Array] = {}
    for argument in arguments:
        name, path = _split(argument, wanted)
        try:
            arrays |= _read_file(path, name, wanted)
        except Error as error:
            raise error.at(str(path)) from None
        except Exception as error:
            # For a damaged file, the decoders raise errors of a dozen unrelated classes.
            cause = getattr(error, "strerror", None) or f"the file cannot be read: {error}"
            raise BadValueError(f"{path}: {cause}") from None
    return arrays


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz. `np.savez` would take some names, such as `file`, for its own parameters."""
    for name in arrays:
        if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in name):
            raise BadValueError(f"output {name!r} has a name that an .npz file cannot hold")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            # The format has no name for bfloat16, and float32 holds each of its values.
            plain = array.astype(np.float32) if array.dtype.name == DType.BFLOAT16 else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, plain, allow_pickle=False)


def _split(argument: str, wanted: Wanted) -> tuple[str | None, Path]:
    """Tells NAME=FILE from FILE, though both a name and a path may hold `=`."""
    if "=" not in argument or Path(argument).exists():
        return None, Path(argument)
    names = [name for name in wanted if argument.startswith(f"{name}=")]
    name = max(names, key=len, default=argument.partition("=")[0])
    return name, Path(os.path.expanduser(argument[len(name) + 1 :]))  # noqa: PTH111


def _read_file(path: Path, name: str | None, wanted: Wanted) -> dict[str, Array]:
    with path.open("rb") as file:
        start = file.read(64)
        file.seek(0)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            if name is None:
                raise BadValueError(f"an .npy file does not name its array; give it as NAME={path}")
            return {name: _read_npy(file, name, wanted[name])} if name in wanted else {}
        if name is not None:
            raise BadValueError(
                "NAME=FILE takes an .npy file; give an .npz or .safetensors file without a name"
            )
        # This test comes first, since the length at the start of such a file may happen to spell "PK".
        if start[SAFETENSORS_HEADER_START:].startswith(b"{"):
            return _read_safetensors(path, wanted)
        if start.startswith(ZIP_MAGIC):
            return _read_npz(file, wanted)
    refuse_lfs_pointer(start)
    raise BadValueError("this is not an .npy, .npz or .safetensors file" if start else "the file is empty")


def _read_npy(file: IO[bytes], name: str, expected: Expected) -> Array:
    try:
        _check_header(file, expected)
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        cause = "it holds Python objects, which are never unpickled" if "pickle" in str(error) else error
        raise BadValueError(f"array {name!r} cannot be read: {cause}") from None
    # NumPy saves bfloat16 as bare bytes.
    if expected.dtype is DType.BFLOAT16 and array.dtype == np.dtype("V2"):
        return array.view(expected.dtype.numpy)
    return array


def _check_header(file: IO[bytes], expected: Expected) -> None:
    """A compressed array may be a thousand times its file, so one that cannot be the input is not decoded."""
    is_first = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    file.seek(0)
    if math.prod(shape) * dtype.itemsize > SPARE_BYTES:
        if dtype.itemsize > WIDEST_ELEMENT:
            raise ValueError(f"expected dtype {expected.dtype}, not {dtype.name}")
        if math.prod(shape) > expected.most_elements:
            raise ValueError(
                f"its shape is {shape}, and the input has at most {expected.most_elements:,} elements"
            )


def _read_npz(file: IO[bytes], wanted: Wanted) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        members = set(archive.namelist())
        if any(member.endswith("data.pkl") for member in members):
            raise BadValueError("this is a PyTorch pickle, which is never loaded; save it as .safetensors")
        for name, expected in wanted.items():
            if f"{name}.npy" in members:
                with archive.open(f"{name}.npy") as entry:
                    arrays[name] = _read_npy(entry, name, expected)
    return arrays


def _read_safetensors(path: Path, wanted: Wanted) -> dict[str, Array]:
    from safetensors import safe_open

    arrays = {}
    with safe_open(path, framework="numpy") as file:
        for name in sorted(wanted.keys() & file.keys()):
            dtype = file.get_slice(name).get_dtype()
            if dtype not in SAFETENSORS_DTYPES:
                raise BadValueError(f"array {name!r} has the dtype {dtype}, which is not supported")
            if dtype == "BF16":
                import ml_dtypes  # noqa: F401  (It teaches NumPy the name that safetensors asks for.)
            arrays[name] = file.get_tensor(name)
    return arrays
