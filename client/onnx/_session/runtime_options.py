"""Finds what ONNX Runtime's own options hold. They have no getters, so it runs models without nodes under them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx
from onnx import TensorProto, helper

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError
from zyxc.onnx._session.options import CPU
from zyxc.server.system.forks import fork_safe_lock

_GIVEN_TYPES = frozenset(range(TensorProto.FLOAT, TensorProto.COMPLEX64))
"""Those that ONNX Runtime gives as NumPy's arrays."""
_QUIET = {
    "optimized_model_filepath": "",
    "enable_profiling": False,
    "log_severity_level": 4,
}
"""Under these settings a session writes no file and prints nothing."""
_lock = fork_safe_lock()
"""The user's options have those settings for a moment."""


def is_onnx_runtimes(options: object) -> bool:
    return any(kind.__module__.startswith("onnxruntime.") for kind in type(options).__mro__)


def added_initialisers(options: Any, graph: onnx.GraphProto) -> dict[str, Array]:
    """What `add_initializer` has put in the place of the graph's own."""
    types = {x.name: x.data_type for x in graph.initializer if x.data_type in _GIVEN_TYPES}
    empty = [TensorProto(name=name, data_type=type, dims=[0]) for name, type in types.items()]
    try:
        with _lock, _quiet(options):
            session = _session_giving(empty, options)
        values = session.run_with_ort_values(None, {})
    except Exception as error:  # Its errors have no other base in common.
        raise BadValueError(
            "zyxc cannot read all that was added to these options of ONNX Runtime's, such as external "
            "initialisers: give them to a zyxc.onnx.SessionOptions instead"
        ) from error
    return {x.name: value.numpy() for x, value in zip(empty, values, strict=False) if value.shape() != [0]}


def check_run_options(options: Any) -> None:
    """Raises if they end the call, or if they have an active adapter, whose weights zyxc cannot read."""
    if options.terminate:
        raise BadValueError("the call was ended, because run_options.terminate is set")
    try:
        empty_session().run(None, {}, options)
    except Exception:  # It knows none of the adapter's inputs.
        raise BadValueError(
            "zyxc cannot read the adapters in run_options: put their parameters in the feed instead"
        ) from None


@cache
def empty_session() -> Any:
    """One of ONNX Runtime's, with no inputs."""
    from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = 1
    return _session_giving([], options)


def _session_giving(tensors: Iterable[TensorProto], options: Any) -> Any:
    # Not by its usual name, which the user may have given to zyxc's class.
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    tensors = [*tensors, TensorProto(name="zyxc.empty", data_type=TensorProto.FLOAT, dims=[0])]
    outputs = [helper.make_tensor_value_info(x.name, x.data_type, None) for x in tensors]
    graph = helper.make_graph([], "probe", [], outputs, tensors)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return InferenceSession(model.SerializeToString(), options, [CPU], enable_fallback=False)


@contextmanager
def _quiet(options: Any) -> Iterator[None]:
    before = {name: getattr(options, name) for name in _QUIET}
    try:
        for name, value in _QUIET.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)
