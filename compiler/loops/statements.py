"""A graph with control flow as statements on mutable buffers, which is what its driver is generated from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from zyxc.compiler.ir.graph import Graph, Location
from zyxc.compiler.ir.local_sizes import LocalSize
from zyxc.compiler.ir.primitives.attributes import FunctionCall, Violation
from zyxc.compiler.ir.sizes import Shape, Size
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.loops.places import Box
from zyxc.compiler.plan import Address

MOST_REGISTER_BYTES = 128


@dataclass(eq=False)
class Buffer:
    nbytes: Size
    home: Address | None = None
    """None for an intermediate one."""
    is_frozen: bool = False
    is_swapped: bool = False

    @property
    def is_small(self) -> bool:
        """A CPU keeps it in registers, or on the stack."""
        return isinstance(self.nbytes, int) and self.nbytes <= MOST_REGISTER_BYTES


class Pointer(NamedTuple):
    buffer: Buffer
    offset: Size = 0
    """In bytes."""

    @property
    def address(self) -> Address:
        assert self.buffer.home
        return self.buffer.home._replace(offset=self.buffer.home.offset + self.offset)


class BufferBox(NamedTuple):
    """A box of a buffer that is taken as an array of `shape`."""

    buffer: Buffer
    shape: Shape
    box: Box


class Compute(NamedTuple):
    """One kernel's work: the output of a fused group goes into `target`."""

    group: Graph
    inputs: tuple[Buffer, ...]
    target: BufferBox
    reads: tuple[BufferBox, ...]
    location: Location | None = None
    """That of the node for whose sake it runs."""


class CallRegion(NamedTuple):
    """A graph without control flow, which is searched as any other."""

    graph: Graph
    inputs: tuple[Pointer, ...]
    outputs: tuple[Buffer, ...]


class CallOut(NamedTuple):
    """A call of a function that is not compiled. One of LAPACK's finds its last argument in its first output."""

    call: FunctionCall
    inputs: tuple[Pointer, ...]
    outputs: tuple[Buffer, ...]
    location: Location | None = None
    callee: int = -1
    """Its position among the plan's, once it is linked."""
    site: int = -1
    """And its position in `DebugInfo.driven`."""


class SwapBuffers(NamedTuple):
    """`target` gets the elements of `source`. On a CPU the two just exchange their memory."""

    source: Buffer
    target: Buffer
    is_mutual: bool
    """Whether `source` must get those of `target`."""


class Bind(NamedTuple):
    symbol: LocalSize
    value: Buffer
    problem: Violation


class Require(NamedTuple):
    """The call ends unless a boolean is true."""

    condition: Buffer
    problem: Violation


class Repeat(NamedTuple):
    index: LocalSize  # type: ignore[assignment]
    condition: Buffer | None
    body: Suite
    location: Location | None = None
    task_steps: int = 0
    """If not 0, the steps are independent, and this many are worth a task."""


class Choose(NamedTuple):
    condition: Buffer
    then: Suite
    otherwise: Suite


class Inline(NamedTuple):
    """A kernel whose code becomes part of the driver's. Its outputs are its last pointers, and its sizes follow."""

    kernel: Kernel
    args: tuple[Pointer | Size, ...]
    written: tuple[Buffer, ...]


class LaunchKernel(NamedTuple):
    """A call of one of the plan's kernels."""

    kernel: int
    args: tuple[Pointer | Size, ...]
    written: tuple[Buffer, ...]
    tasks: Size
    most_tasks: int
    extents: tuple[Size, ...]
    """Of a call of cuBLAS."""
    site: int
    """Its position in `DebugInfo.driven`."""


class RequireAccuracy(NamedTuple):
    """The call ends, and is run again as written, unless a 64-bit word is zero."""

    word: Pointer


Statement: TypeAlias = (
    Compute
    | CallRegion
    | CallOut
    | SwapBuffers
    | Bind
    | Require
    | Repeat
    | Choose
    | Inline
    | LaunchKernel
    | RequireAccuracy
)
"""Linking turns each `Compute` and `CallRegion` into the last three."""


@dataclass
class Suite:
    statements: list[Statement] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    """Those that only it and the blocks within it use."""

    def blocks(self) -> Iterator[Suite]:
        """It, and all within it."""
        yield self
        for statement in self.statements:
            for inner in (part for part in statement if isinstance(part, Suite)):
                yield from inner.blocks()

    def walk(self) -> Iterator[Statement]:
        return (statement for block in self.blocks() for statement in block.statements)
