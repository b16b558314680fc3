"""Checks the inputs of a call as ONNX Runtime does, which converts a list but never an array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from zyxc._api.arrays import conform
from zyxc._api.program import require_mapping
from zyxc.compiler.ir.errors import BadInputError, BadTypeError, BadValueError
from zyxc.compiler.ir.typecheck.messages import describe, unknown
from zyxc.onnx._dimensions import check_shape
from zyxc.onnx._session.errors import as_kind
from zyxc.onnx._value_types import is_array
from zyxc.onnx._values import dtype_of


def unwrapped(value: Any) -> Any:
    return value.numpy() if type(value).__name__ == "OrtValue" else value


class FeedReader:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        initialised = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
        self.inputs = [x for x in graph.input if x.name not in initialised]
        self.overridable = [x for x in graph.input if x.name in initialised and model.ir_version >= 4]
        """Older models had to list every initialiser as an input."""
        self._declared = {x.name: x for x in (*self.inputs, *self.overridable)}
        self._required = [x.name for x in self.inputs if not x.type.HasField("optional_type")]
        self._dtypes = {
            x.name: dtype_of(x.type.tensor_type.elem_type).numpy for x in graph.input if is_array(x.type)
        }

    def read(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        require_mapping(feed, "input_feed")
        if missing := [name for name in self._required if name not in feed]:
            raise BadValueError(f"the inputs {missing} are missing from the feed, which has {list(feed)}")
        try:
            return {name: self._read(name, value) for name, value in feed.items()}
        except BadInputError as error:
            raise as_kind(error, "InvalidArgument") from None

    def _read(self, name: str, value: Any) -> Any:
        if (declared := self._declared.get(name)) is None:
            raise BadValueError(unknown("input", name, self._declared))
        if (dtype := self._dtypes.get(name)) is not None:
            value = unwrapped(value)
            if isinstance(value, np.ndarray) and value.dtype.newbyteorder("=") != dtype:
                raise BadTypeError(f"input {describe(name)}: expected dtype {dtype}, not {value.dtype}")
            value = conform(name, value, dtype, None)
            check_shape(declared, value.shape)
        elif declared.type.tensor_type.elem_type == TensorProto.STRING:
            value = value if isinstance(value, np.ndarray) else np.array(value, object)
            check_shape(declared, value.shape)
        return value
