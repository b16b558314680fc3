"""Puts the initialisers that were added to a session's options in the place of the model's own."""

from typing import Any

import onnx

from zyxc._api.arrays import conform
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.typecheck.messages import unknown
from zyxc.onnx._session.feeds import unwrapped
from zyxc.onnx._session.options import SessionOptions
from zyxc.onnx._session.runtime_options import added_initialisers, is_onnx_runtimes
from zyxc.onnx._values import dtype_of


def replacements(options: Any, graph: onnx.GraphProto) -> dict[str, Array]:
    """By name, each with the type and the shape of the initialiser that it replaces."""
    tensors, added = {x.name: x for x in graph.initializer}, dict[str, Any]()
    if isinstance(options, SessionOptions):
        if absent := options._external.keys() - tensors.keys():
            raise BadValueError(unknown("initialiser", min(absent), tensors))
        added = options._external | options._shared
    elif is_onnx_runtimes(options):
        added = added_initialisers(options, graph)
    return {
        name: conform(name, unwrapped(added[name]), dtype_of(x.data_type).numpy, tuple(x.dims))
        for name, x in tensors.items()
        if name in added
    }
