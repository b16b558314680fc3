"""Records one op as a node, and runs what cannot wait: eager mode's full kernel, or a view of data."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from zyxc._privacy.literals import running_literals
from zyxc._tensor.autodiff.ancestry import note_computed
from zyxc._tensor.node import LazyNode, Scope, this_thread
from zyxc._tensor.realize import realize, value_of
from zyxc._tensor.signature import NumberType, attribute_key, intern, known, learn, number_key
from zyxc._tensor.trace import numbers_of
from zyxc.compiler.ir.dtypes import Array, DType, Number
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import MOST_INLINE_ELEMENTS, TensorType
from zyxc.compiler.ir.sizes import fixed
from zyxc.compiler.target import Device

MAX_PENDING = 128
"""Ops in one of eager mode's kernels. It bounds both the time to compile one and the data that it holds."""

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(np.__file__).parent))
_VIEWS = frozenset({"getitem", "reshape", "asarray", "stop_gradient"})
_dtypes: dict[np.dtype[Any], DType] = {}


def runs_at_once() -> bool:
    return os.environ.get("ZYXC_EAGER", "0") not in ("", "0")


def dtype_of(dtype: np.dtype[Any]) -> DType:
    """`DType.of`, without the microseconds that NumPy takes to spell a name."""
    if (found := _dtypes.get(dtype)) is None:
        found = _dtypes[dtype] = DType.of(dtype)
    return found


def data_node(array: Any, device: Device | None = None) -> LazyNode:
    """A node that owns `array`, which lies on `device` and is C-contiguous, aligned and in native byte order."""
    node = LazyNode(TensorType(dtype_of(array.dtype), array.shape), None, (), (), None, device)
    node.data = array
    return node


def constant_node(array: Array) -> LazyNode:
    """As `data_node`, but while `jit` traces, a small array becomes part of the graph."""
    scope = this_thread.scope
    if scope is None or scope.on_read is None or array.size > MOST_INLINE_ELEMENTS:
        return data_node(array)
    type = TensorType(dtype_of(array.dtype), array.shape)
    node = LazyNode(type, intern("array", (), {"data": array.tobytes()}, type), scope=scope)
    elements, literals = array.ravel().tolist(), _literals(users_frame(), scope)
    if any(literals[start : start + len(elements)] == elements for start in range(len(literals))):
        node.origin = None
    return node


def record(op: str, operands: Sequence[LazyNode | Number | None], attrs: Mapping[str, Any]) -> LazyNode:
    scope = this_thread.scope
    if scope is not None and scope.sizes is not None:
        return scope.sizes.record(op, operands, attrs)
    return record_as_given(op, operands, attrs)


def record_as_given(
    op: str, operands: Sequence[LazyNode | Number | None], attrs: Mapping[str, Any]
) -> LazyNode:
    parts: list[object] = [op]
    args = []
    device = None
    for x in operands:
        if isinstance(x, LazyNode):
            args.append(x)
            if x.device is not device and x.device:
                device = _common_device(op, operands) if device else x.device
            parts.append(x.type)
        else:
            parts.append(x if x is None else number_key(op, x))
    if attrs:
        parts += attrs
        parts += map(attribute_key, attrs.values())
    key = tuple(parts)
    signature = known.get(key) or learn(
        key, op, [x.type if isinstance(x, LazyNode) else x for x in operands], attrs
    )
    numbers: Any = ()
    if signature.has_numbers:
        numbers = tuple(
            [x for x, at in zip(operands, signature.operands, strict=True) if type(at) is NumberType]
        )

    scope = this_thread.scope
    node = LazyNode(signature.type, signature, tuple(args), numbers, scope, device)
    if scope is None:
        _join_kernel(node, signature.heavy)
    elif scope.on_read is not None:
        frame = users_frame()
        node.place = line_of(frame)
        given = numbers_of(op, [x.type if isinstance(x, LazyNode) else x for x in operands], attrs)
        if given and all(map(_literals(frame, scope).__contains__, given)):
            node.origin = None
    elif not scope.is_body:
        for arg in args:
            if arg.scope is None and arg.data is None:
                value_of(arg)  # Or the first step's graph would differ from the others by eager mode's ops.
        if op == "getitem":
            _take_view(node)
        if scope.at_once:
            realize([node], scope)
    return node


def _common_device(op: str, operands: Sequence[LazyNode | Number | None]) -> Device:
    """As in PyTorch, a scalar on the CPU may join an op on the GPU."""
    nodes = [x for x in operands if isinstance(x, LazyNode)]
    if not any(x.device == "cuda" for x in nodes):
        return "cpu"
    if any(x.device == "cpu" and x.type.shape for x in nodes):
        shown = ", ".join(f"{x.type} on {x.device or 'cpu'}" for x in nodes)
        raise BadValueError(f"{op}({shown}): Tensors must be on one device: move one with .to(device)")
    return "cuda"


def record_move(source: LazyNode, device: Device) -> LazyNode:
    """The same value on another device. It moves at once, unless a tape or a trace has yet to compute it."""
    scope = this_thread.scope
    if scope is None and source.device:
        value_of(source)
    node = record("asarray", (source,), {})
    if node.data is None and (scope is None or scope.on_read is None):
        _take_view(node)
    node.settle(device)
    return node


def _join_kernel(node: LazyNode, heavy: bool) -> None:
    if _take_view(node):
        return
    waiting = [arg for arg in dict.fromkeys(node.args) if arg.data is None]
    full = sum(arg.pending for arg in waiting) >= MAX_PENDING
    node.pending, node.heavy = 1, heavy
    for arg in waiting:
        if full or arg.scope is not None or (arg.heavy and node.heavy):
            value_of(arg)
        else:
            node.pending += arg.pending
            node.heavy |= arg.heavy
    if runs_at_once():
        realize([node], None)


def _take_view(node: LazyNode) -> bool:
    """Slices data with NumPy, so that each minibatch `x[i : i + n]` is an input and not a new graph."""
    signature = node.signature
    assert signature is not None
    if (
        signature.op not in _VIEWS
        or len(node.args) != 1
        or signature.type.dtype is not node.args[0].type.dtype
    ):
        return False
    if (data := node.args[0].data) is None:
        return False
    if signature.op == "getitem":
        key = [
            slice(*x[1:]) if isinstance(x, tuple) else ... if x == "..." else x
            for x in signature.attrs["key"]
        ]
        if node.device != "cuda":
            data = np.asarray(data[tuple(key)], order="C")
        elif len(key) == 1 and type(key[0]) is int:
            data = data[key[0] :][:1]
        elif len(key) == 1 and isinstance(key[0], slice) and key[0].step in (None, 1):
            data = data[key[0]]
        else:
            return False
    source = node.args[0]
    node.step = source.step if source.history is node.history else 0
    note_computed([node])
    node.keep(data.reshape(tuple(map(fixed, signature.type.shape))))
    return True


def users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType | None) -> str | None:
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _literals(frame: FrameType | None, scope: Scope) -> list[float]:
    """The numbers in the expression that the traced code is evaluating."""
    return [] if frame is None or frame is scope.caller else running_literals(frame)


def identity(node: LazyNode, scope: Scope | None) -> LazyNode:
    """A new node with the same value, which a gradient can tell from the old."""
    return LazyNode(node.type, intern("watch", (node.type,), {}, node.type), (node,), (), scope, node.device)
