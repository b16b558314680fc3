"""Reads a model and its tensors, which may lie in other files of the model's folder and nowhere else."""

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from zyxc._api.paths import refuse_lfs_pointer
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error
from zyxc.compiler.ir.typecheck.messages import describe

DTYPES: dict[int, DType] = {
    TensorProto.BOOL: DType.BOOL,
    TensorProto.INT8: DType.INT8,
    TensorProto.INT16: DType.INT16,
    TensorProto.INT32: DType.INT32,
    TensorProto.INT64: DType.INT64,
    TensorProto.UINT8: DType.UINT8,
    TensorProto.UINT16: DType.UINT16,
    TensorProto.UINT32: DType.UINT32,
    TensorProto.UINT64: DType.UINT64,
    TensorProto.FLOAT16: DType.FLOAT16,
    TensorProto.BFLOAT16: DType.BFLOAT16,
    TensorProto.FLOAT: DType.FLOAT32,
    TensorProto.DOUBLE: DType.FLOAT64,
}
ELEMENT_TYPES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise BadTypeError(f"the element type {name} is not supported")
    return DTYPES[code]


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    path: Path | None = None
    """Where it was read from. Without one, it can have no external data."""

    @classmethod
    def parse(cls, data: bytes, path: Path) -> "Model":
        refuse_lfs_pointer(data)
        try:
            proto = onnx.load_model_from_string(data)
        except (DecodeError, UnicodeDecodeError):
            raise BadValueError("this is not an ONNX model, or it is damaged or cut short") from None
        # Data may be read at a later call, from another working directory.
        return cls(proto, path.absolute())

    def with_initialisers(self, arrays: Mapping[str, Array]) -> "Model":
        proto = copy.deepcopy(self.proto)
        present = {tensor.name: tensor for tensor in proto.graph.initializer}
        for name, array in arrays.items():
            tensor = present[name] if name in present else proto.graph.initializer.add()
            tensor.CopyFrom(numpy_helper.from_array(array, name))
        return Model(proto, self.path)

    def read(self, tensor: TensorProto) -> Array:
        try:
            dtype = dtype_of(tensor.data_type)
            if min(tensor.dims, default=0) < 0:
                raise BadValueError(f"its shape {list(tensor.dims)} has a negative size")
            is_external = tensor.data_location == TensorProto.EXTERNAL
            array = self._read_external(tensor, dtype) if is_external else numpy_helper.to_array(tensor)
        except Error as error:
            raise error.at(f"tensor {describe(tensor.name)}") from None
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", None) or error
            raise BadValueError(
                f"tensor {describe(tensor.name)}: its data cannot be read: {problem}"
            ) from None
        # Kernels count on a boolean's byte being 0 or 1.
        return array.view(np.uint8).astype(bool) if dtype is DType.BOOL else array

    def _read_external(self, tensor: TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file, count = self._locate(str(entries.get("location", ""))), math.prod(tensor.dims)
        offset, length = int(entries.get("offset", 0)), count * dtype.itemsize
        if int(entries.get("length", length)) != length:
            raise BadValueError(f"its shape needs {length} bytes, not {describe(entries['length'])}")
        if not 0 <= offset <= file.stat().st_size - length:
            raise BadValueError(f"{describe(entries['location'])} has no {length} bytes at offset {offset}")
        return np.fromfile(file, dtype.numpy, count, offset=offset).reshape(tensor.dims)

    def _locate(self, location: str) -> Path:
        if self.path is None:
            raise BadValueError("its data is external, so give the model's path, or load the data first")
        file, folder, model = (
            Path(os.path.realpath(path))
            for path in (self.path.parent / location, self.path.parent, self.path)
        )
        # In a download cache, the model and its data are both links into one other folder.
        is_inside = file.is_relative_to(folder) or file.parent == model.parent
        if Path(location).anchor or ".." in Path(location).parts or not is_inside:
            raise BadValueError(f"its external data {describe(location)} lies outside the model's folder")
        if not file.is_file():
            raise BadValueError(f"its external data {describe(location)} is missing, or is not a file")
        return file
