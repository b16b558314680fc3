"""What the lowering of one ONNX node works with.

A lowering is a function of a `NodeContext`, the node's inputs by position, and its attributes by keyword. One that
was an attribute in older opsets and is an input now is a single parameter. It returns its outputs, or None to
have the body of the op's schema expanded instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx

from zyxc._shapes.env import ShapeEnv
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.ops import apply_op
from zyxc.compiler.ir.sizes import Expr, Size, with_axis
from zyxc.compiler.ir.typecheck.attributes import to_word
from zyxc.onnx._expansion import Expansion
from zyxc.onnx._folding import Folder, varying
from zyxc.onnx._found_sizes import FoundSizes
from zyxc.onnx._unsupported import UnsupportedNodeError

Setting: TypeAlias = Value | Sequence[float] | float
"""Numbers that shape the graph, from an input or an attribute."""
Lowering: TypeAlias = Callable[..., Value | Sequence[Value] | None]


@dataclass(frozen=True)
class NodeContext:
    builder: Builder
    folder: Folder
    env: ShapeEnv[str]
    softmaxes: dict[int, Value]
    """By the id of each softmax so far, its form that rounds only once, and that attention takes in."""
    version: int
    """The opset in which the op took its present form."""
    outputs: int
    """How many outputs the node asks for."""
    run: Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]
    """Translates a subgraph in the node's scope."""
    expansion: Expansion
    found: FoundSizes
    new_key: Callable[[float | None], Value]
    """Gives a random key that differs from every other, and from call to call. A seed makes the sequence repeat."""

    def make(self, name: str, **attrs: object) -> Value:
        """Applies a public op that takes no arrays."""
        return _single(apply_op(self.builder, name, (), attrs))

    def sizes(self, setting: Setting) -> list[Any]:
        """The elements of a setting, among which may be named sizes, and those that depend on data."""
        if isinstance(setting, Value):
            self.found.name_within(setting)
        return self._elements(setting)

    def _elements(self, setting: Setting) -> list[Any]:
        array = self.folder.need(setting) if isinstance(setting, Value) else np.asarray(setting)
        elements: list[Any] = array.reshape(-1).tolist()
        return elements

    def numbers(self, setting: Setting) -> list[Any]:
        return [x if isinstance(x, float) else known(x) for x in self._elements(setting)]

    def number(self, setting: Setting) -> Any:
        return only(self.numbers(setting))

    def vector(self, sizes: Sequence[Size]) -> Value:
        if not any(isinstance(size, Expr) for size in sizes):
            return self.builder.constant(np.array(sizes, np.int64))
        return op("stack", *(self.make("size", value=size) for size in sizes))


def op(name: str, *args: Value | float | None, **attrs: object) -> Value:
    """Applies a public op to arguments of which one at least is an array."""
    builder = next(arg.builder for arg in args if isinstance(arg, Value))
    return _single(apply_op(builder, name, args, attrs))


add, subtract, multiply, divide, where = (
    partial(op, name) for name in ("add", "subtract", "multiply", "divide", "where")
)


def direct(name: str) -> Lowering:
    """The lowering of an op that means just what one of zyxc's does."""
    return lambda site, *inputs: op(name, *inputs)


def widened(x: Value) -> Value:
    return x.astype(x.dtype.widened)


def reshaped(x: Value, *shape: Size) -> Value:
    return op("reshape", x, shape=shape)


def along(vector: Value, axis: int, rank: int) -> Value:
    """`vector`, lying along one of `rank` axes."""
    return reshaped(vector, *with_axis((1,) * rank, axis, vector.type.elements))


def positions(x: Value, axis: int) -> Value:
    return along(x.iota(x.shape[axis]), axis, x.ndim)


def never_from_the_end(indices: Value) -> Value:
    """With each negative one out of range, so that a look-up fails the call."""
    return where(indices < 0, indices.dtype.highest, indices)


def scalar(x: Value) -> Value:
    """The one element of `x`, whatever its rank."""
    return reshaped(x)


def known(size: Size) -> int:
    if isinstance(size, Expr):
        raise varying(size)
    return size


def only(elements: Sequence[Any]) -> Any:
    if len(elements) != 1:
        raise BadValueError(f"expected one number, not {len(elements)}")
    return elements[0]


def one_of(attribute: str, word: str, *words: str) -> str:
    return to_word(attribute, word, words)


def unsupported(what: str) -> BadValueError:
    return UnsupportedNodeError(f"{what} is not supported")


def _single(result: Value | tuple[Value, ...]) -> Value:
    assert isinstance(result, Value)
    return result
