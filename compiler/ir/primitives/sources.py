"""The primitives without arguments.

input     (position, type)
constant  (type, bytes)
private   (type, bytes, tag)           a constant from a user's data, apart from those with other tags
fill      (type, bytes of one value)   how simplification spells a constant that repeats one value
iota      (length,)                    0, 1, 2, ... as int64
size      (size,)                      as an int64 scalar
"""

import numpy as np

from zyxc.compiler.ir.dtypes import DType, from_bytes
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.primitives.definition import Primitive, Role

SOURCES: dict[str, Primitive] = {
    "input": Primitive(Role.SOURCE, lambda position, type: type, NotImplemented, ()),
    "constant": Primitive(
        Role.SOURCE,
        lambda type, data: type,
        lambda type, data: from_bytes(data, type.dtype).reshape(type.shape),
        (),
    ),
    "private": Primitive(
        Role.SOURCE,
        lambda type, data, tag: type,
        lambda type, data, tag: from_bytes(data, type.dtype).reshape(type.shape),
        (),
    ),
    "fill": Primitive(
        Role.SOURCE,
        lambda type, data: type,
        lambda type, data: np.broadcast_to(from_bytes(data, type.dtype)[0], type.shape),
        (),
    ),
    "iota": Primitive(Role.SOURCE, lambda length: TensorType(DType.INT64, (length,)), np.arange, ()),
    "size": Primitive(Role.SOURCE, lambda size: TensorType(DType.INT64, ()), np.int64, ()),
}
