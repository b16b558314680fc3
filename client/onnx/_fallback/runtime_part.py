"""A part that ONNX Runtime runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import TensorProto, helper

from zyxc.compiler.ir.errors import BadValueError, Error
from zyxc.onnx._fallback.partition import ModelPart
from zyxc.onnx._model_file import Model
from zyxc.onnx._structure import op_name, place_of
from zyxc.runtime.host.targets import host_threads
from zyxc.runtime.timeline.active import recordings

FATAL = 4
"""The level of ONNX Runtime's log at which it does not also print the errors that it raises."""


class RuntimePart:
    def __init__(self, part: ModelPart, model: Model, types: Mapping[str, onnx.TypeProto]) -> None:
        self.part, self._model = part, model
        self._types = {
            name: _without_shape(types[name]) for name in (*part.inputs, *part.outputs) if name in types
        }
        self._session: Any = None

    def check(self) -> None:
        """Raises now if ONNX Runtime refuses the part, as far as that shows without a call."""
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

        known = {(x.domain, x.name) for x in (*get_all_operator_schema(), *self._model.proto.functions)}
        for node in self.part.nodes:
            if ("" if node.domain == "ai.onnx" else node.domain, node.op_type) not in known:
                raise BadValueError(
                    f"ONNX Runtime lacks {op_name(node)} too, and zyxc loads no library of custom ops"
                )
        if self._types.keys() >= set(self.part.inputs):
            self._session = self._open(self._types)

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._session is None:
            found = {name: _type_of(x) for name, x in inputs.items() if name not in self._types}
            self._session = self._open(self._types | found)
        if recordings and (recording := recordings.get(get_ident())):
            ops, places = map(op_name, self.part.nodes), list(map(place_of, self.part.nodes))
            with recording.foreign("ONNX Runtime", ops, places):
                return self._run(inputs)
        return self._run(inputs)

    def _run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        with _reporting():
            return dict(zip(self.part.outputs, self._session.run(None, dict(inputs)), strict=True))

    def _open(self, types: Mapping[str, onnx.TypeProto]) -> Any:
        # Not by their usual names, which the user may have given to zyxc's classes.
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions

        proto = self.part.extract(
            self._model.proto, (helper.make_value_info(name, types[name]) for name in self.part.inputs)
        )
        for output in proto.graph.output:
            if output.name in types:
                output.type.CopyFrom(types[output.name])
        for tensor in _tensors(proto):  # It would look for external data in the working directory.
            self._model.inline(tensor)
        options = SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = host_threads(), FATAL
        # Its idle threads would hold the cores that the next part needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with _reporting():
            return InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Its errors have no other base in common.
        text = "".join(c if c.isprintable() else " " for c in str(error)).strip()
        raise BadValueError(f"ONNX Runtime says: {text}") from error


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Also those in attributes, subgraphs and functions."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors(inner)


def _without_shape(type: onnx.TypeProto) -> onnx.TypeProto:
    """ONNX Runtime would refuse a value for which inference, or the exporter, was wrong."""
    return (
        helper.make_tensor_type_proto(type.tensor_type.elem_type, None)
        if type.HasField("tensor_type")
        else type
    )


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list) and value:
        return helper.make_sequence_type_proto(_type_of(value[0]))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype), None)
