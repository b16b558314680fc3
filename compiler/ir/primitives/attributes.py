"""The attributes of the primitives. A record's fields, in their order, are part of a graph's hash."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Attrs, Body, TensorType
from zyxc.compiler.ir.local_sizes import LocalSize
from zyxc.compiler.ir.sizes import Shape, Size, typical


class NoAttrs(NamedTuple):
    pass


class Elements(NamedTuple):
    type: TensorType
    data: bytes


class PrivateElements(NamedTuple):
    type: TensorType
    data: bytes
    tag: Hashable
    """Keeps it apart from equal elements with other tags."""


class Extent(NamedTuple):
    size: Size


class Cast(NamedTuple):
    dtype: DType


class NewShape(NamedTuple):
    shape: Shape


class Permutation(NamedTuple):
    axes: tuple[int, ...]


class Slice(NamedTuple):
    axis: int
    start: Size
    step: int
    length: Size


class Pad(NamedTuple):
    widths: tuple[tuple[Size, Size], ...]
    fill: bytes


class Windows(NamedTuple):
    """y[..., o, ..., k] = x[..., o * step + k * dilation, ...], where o lies along `axis` and k < size."""

    axis: int
    size: int
    step: int
    dilation: int


class Axis(NamedTuple):
    axis: int


class Axes(NamedTuple):
    axes: tuple[int, ...]
    """They are sorted, and stay in the result with size 1."""


class Blocks(NamedTuple):
    """A matrix whose columns are quantised in blocks."""

    depth: int
    columns: int
    bits: int
    block: int
    rounds: int
    """1 if a product with it may round its other operand to 8 bits for each block, and otherwise 0."""


class Form(NamedTuple):
    form: int


class BundlePart(NamedTuple):
    """One array of a bundle, which is a flat array that holds three of these shapes, end to end."""

    position: int
    first: Shape
    second: Shape
    third: Shape


class Destination(NamedTuple):
    """Where a part lies in an array, along each axis."""

    starts: Shape
    steps: tuple[int, ...]


class Looping(NamedTuple):
    """The body's first inputs are the state, and its results are the next state. Its index counts the steps."""

    body: Body
    is_conditional: bool
    """Whether the loop also ends once its first state is false."""

    @property
    def index(self) -> LocalSize:  # type: ignore[override]
        assert self.body.index
        return self.body.index


class Branches(NamedTuple):
    then: Body
    otherwise: Body


Setting: TypeAlias = int | str | tuple[int, ...]


@dataclass(frozen=True)
class Foreign:
    """What is known of a function that is not on the fixed list."""

    function: Callable[..., Any] | None = None
    """It stays in its user's process."""
    is_stateful: bool = False
    """Whether a second call with the same arguments may give other results, as a random draw does."""
    microseconds: float | None = field(default=None, compare=False)
    """As its user's process has timed it."""

    def __str__(self) -> str:
        """All of it that is hashed."""
        return "stateful" if self.is_stateful else "pure"


class FunctionCall(NamedTuple):
    name: str
    settings: tuple[Setting, ...]
    arguments: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    foreign: Foreign | None = None
    is_split: bool = False
    """Whether the graph has the complex ones among these arrays as pairs of floats."""

    @property
    def signature(self) -> str:
        """What a timing is kept under."""
        types = ",".join(f"{dtype}{list(map(typical, shape))}" for dtype, shape in self.arguments)
        return f"call {self.name}{self.settings} {types}"


class Pullback(NamedTuple):
    """The node's arguments are a function's inputs, then its results, and then what else the body needs."""

    body: Body
    """From the results' cotangents, the results and the last arguments, to the inputs' gradients."""
    results: int


class BodyParameter(NamedTuple):
    tag: Hashable
    type: TensorType


class Result(NamedTuple):
    position: int
    type: TensorType


class Violation(StrEnum):
    """Why a call fails."""

    ACCURACY = "accuracy"
    """Regrouped arithmetic has gone wrong. That is no error: the call is run again as it was written."""
    ASSERTION = "assertion"
    SIZE = "size"
    INDEX = "index"
    EXPONENT = "exponent"
    EMPTY = "empty"
    COUNT = "count"
    """For a size that cannot be out of range, and so need not be bound unless it is used."""
    CAPACITY = "capacity"
    """For a size whose range is only a guess."""
    SINGULAR = "singular"
    INDEFINITE = "indefinite"
    RAISED = "raised"
    """A called function has raised."""


class Binding(NamedTuple):
    symbol: LocalSize
    problem: Violation


class Assertion(NamedTuple):
    problem: Violation


class Tag(NamedTuple):
    tag: Hashable


class GivenDerivatives(NamedTuple):
    derivatives: tuple[Callable[..., Any] | None, ...]
    attrs: Attrs
    """They follow the operands in the call of each derivative."""
