"""A plan: the kernels of a graph, the order in which they run, and the memory they use.

Like a canonical graph, a plan knows its inputs and outputs by position alone.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Input, TensorType
from zyxc.compiler.ir.library.lapack import LAPACK
from zyxc.compiler.ir.primitives.attributes import FunctionCall, Violation
from zyxc.compiler.ir.sizes import Size, Symbol, fixed, typical, value_of
from zyxc.compiler.options import Options
from zyxc.compiler.target import Device, Target

CONVENTION = 1
"""Counts the changes to what a plan and the runtime expect of each other, which this file describes.

Raise it whenever a saved plan would no longer be read or run rightly. Such plans are then compiled again.
The fields of these classes are the keys of a plan file, so to rename one, or add one that
older files cannot do without, is such a change.
"""

ALIGNMENT = 64
"""Bytes. Scratch memory, and every space but inputs and outputs, starts on a multiple of this."""

DRIVER_PREFIX = "loops_"
"""Of the name of a driver, and of no other kernel."""


class Space(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    CONSTANT = "constant"
    """`Plan.constants`."""
    PREPARED = "prepared"
    """Written by the prepare stage, and only read after it."""
    ARENA = "arena"
    """Intermediates. Nothing in it lasts from one stage or call to the next."""
    SIZE = "size"
    """No memory: the kernel gets the address's `offset` itself, as a 64-bit integer."""
    KERNEL = "kernel"
    """The code of the plan's kernel at `position`, which a driver calls. See `DebugInfo` for its `offset`."""
    CALLEE = "callee"
    """What a driver gives the runtime to call the plan's callee at `position`. Likewise."""
    RUNTIME = "runtime"
    """What a driver spreads tasks over the threads with."""


class Address(NamedTuple):
    space: Space
    position: int
    """Which input or output; 0 in the other spaces."""
    offset: Size
    """In bytes."""
    device: Device = "cpu"
    """Whose memory it is. Each device has an arena, a prepared space and a copy of the constants of its own."""


class Gemm(NamedTuple):
    """A batch of products that cuBLAS computes, from a step's first two addresses into its third.

    The result is row-major and contiguous. An operand is row-major too, or else stored as its transpose.
    """

    dtype: DType
    batch: Size
    rows: Size
    columns: Size
    depth: Size
    transposed: tuple[bool, bool]
    leading: tuple[Size, Size]
    """For each operand, the elements from one stored row to the next."""
    strides: tuple[Size, Size]
    """And from one matrix of the batch to the next."""

    @property
    def extents(self) -> tuple[Size, ...]:
        return self.batch, self.rows, self.columns, self.depth, *self.leading, *self.strides

    def with_extents(self, extents: Sequence[Size]) -> "Gemm":
        batch, rows, columns, depth, *pairs = extents
        return Gemm(
            self.dtype,
            batch,
            rows,
            columns,
            depth,
            self.transposed,
            (pairs[0], pairs[1]),
            (pairs[2], pairs[3]),
        )


@dataclass(frozen=True)
class KernelCode:
    """A kernel as a back end built it.

    On a CPU, `binary` is an object file with `void name(ptr args, i64 task, ptr scratch)`. `args` points to
    the step's addresses, and `scratch` to bytes that no other running task has. Tasks, numbered from 0, may
    run in any order and at the same time, and are sized so that each is worth handing to a thread.

    For CUDA, `binary` is a cubin, and `name` takes the step's addresses as its parameters. It is launched as
    `tasks` blocks of `block_threads` threads, each in one dimension, and its shared memory is static. Its addresses
    may be aligned to no more than their elements. It may have a workspace in its module, so two
    launches of it must not overlap. A driver, whose step has a `RUNTIME` address, is Python there.
    """

    name: str
    device: Device
    source: str
    binary: bytes
    tasks: Size
    scratch_bytes: Size = 0
    block_threads: int = 0
    most_tasks: int = 0
    """If `tasks` holds a named size, the number launched is its value, but at least 1 and at most this."""
    ptx: str = ""
    """For a GPU that is newer than the cubin. Both are empty if NVRTC was not at hand."""
    gemm: Gemm | None = None
    """If set, the launch is this call of cuBLAS, and there is no other code."""

    def at(self, values: Mapping[Symbol, int]) -> Self:
        """The same code, with the numbers of tasks and of scratch bytes that it has at these named sizes."""
        tasks = self.tasks
        if not isinstance(tasks, int):
            tasks = max(1, min(value_of(tasks, values), self.most_tasks))
        return replace(self, tasks=tasks, scratch_bytes=value_of(self.scratch_bytes, values))


class Step(NamedTuple):
    kernel: int
    """A position in `Plan.kernels`."""
    args: tuple[Address, ...]


class Transfer(NamedTuple):
    """A copy from one device's memory to the other's."""

    source: Address
    target: Address
    nbytes: Size

    @property
    def args(self) -> tuple[Address, ...]:
        return self.source, self.target


@dataclass(frozen=True)
class Stage:
    steps: tuple[Step | Transfer, ...] = ()
    arena_bytes: Size = 0
    gpu_arena_bytes: Size = 0


@dataclass(frozen=True)
class Check:
    """A condition on the data, which a call tests from a uint64 scalar that the plan computes for it.

    For `index`, the scalar is the largest `2 * i` or `-2 * i - 1` over the indices `i`, whichever is not
    negative, and must be below `2 * length`. For `exponent`, it is 1 if an integer's exponent is negative.

    For `accuracy`, which is the last check if there is one, it is 1 if regrouped arithmetic has overflowed,
    underflowed or cancelled. That is no error: the call is run again as its graph was written.

    A plan with control flow stops where it fails, and has the three scalars of `FAULT` instead of the first two kinds.
    """

    kind: Literal["index", "exponent", "accuracy", "fault"]
    node: int
    """The node of the canonical graph that needs it."""
    length: Size = 0
    count: Size = 1
    """How many indices or exponents there are. In a call that has none, the scalar means nothing."""


ACCURACY_GUARD = Check("accuracy", node=0, length=1)
FAULT = (Check("fault", node=-1, length=1),) * 3
"""The `fault_code` or else 0, the value that was out of range, and the length of that range."""
FAULTS = tuple(Violation)


def fault_code(problem: Violation) -> int:
    return 1 + FAULTS.index(problem)


class Callee(NamedTuple):
    """A function that a driver calls, with the address and then the sizes of each array. LAPACK's take its own list."""

    name: str
    owner: Literal["lapack", "library", "user"]
    settings: str
    """As JSON."""
    arguments: tuple[tuple[DType, int], ...]
    results: tuple[tuple[DType, int], ...]
    """The dtype and the rank of each."""
    is_stateful: bool

    @classmethod
    def of(cls, call: FunctionCall) -> "Callee":
        owner: Any = "user" if call.foreign else "lapack" if call.name in LAPACK else "library"
        arguments, results = (
            tuple((x.dtype, len(x.shape)) for x in types) for types in (call.arguments, call.results)
        )
        is_stateful = call.foreign is not None and call.foreign.is_stateful
        return cls(call.name, owner, json.dumps(call.settings), arguments, results, is_stateful)


class Nonempty(NamedTuple):
    """An axis of named size under a reduction that has no identity. A call in which it is empty fails."""

    node: int
    op: str
    length: Size


class Provenance(NamedTuple):
    """What a launch stands for."""

    ops: tuple[str, ...] = ()
    nodes: tuple[int, ...] = ()
    """Of the canonical graph, as `ir/locations.py` numbers them."""
    shares: tuple[float, ...] = ()
    """For each of those, an estimate of its part of the work."""
    is_guard: bool = False


@dataclass(frozen=True)
class DebugInfo:
    """Only profiles read it. It is empty in a plan from before it existed."""

    steps: tuple[Provenance, ...] = ()
    """For each step of a call."""
    driven: tuple[Provenance, ...] = ()
    """For each statement of a driver that calls a kernel or a callee, by the offset of that address."""


@dataclass(frozen=True)
class Plan:
    hash: str
    """The structural hash of the graph."""
    graph: str
    """The canonical graph, as graph.json."""
    target: Target
    options: Options
    inputs: tuple[Input, ...]
    outputs: tuple[TensorType, ...]
    checks: tuple[Check, ...]
    """Their scalars are further outputs in the CPU's memory, numbered on from those of `outputs`."""
    constants: bytes
    kernels: tuple[KernelCode, ...]
    prepare: Stage
    """Runs when frozen inputs are bound, and reads no other input."""
    prepared_bytes: Size
    call: Stage
    """Is right also if a donated input and its output are the same memory."""
    report: dict[str, Any]
    """How the plan came to be, as JSON."""
    sizes: tuple[Symbol, ...] = ()
    """The named sizes s0, s1, ... No type, address or kernel of the prepare stage holds one."""
    nonempty: tuple[Nonempty, ...] = ()
    gpu_prepared_bytes: Size = 0
    gpu_inputs: frozenset[int] = frozenset()
    """The positions of the inputs that it expects in the GPU's memory."""
    gpu_outputs: frozenset[int] = frozenset()
    callees: tuple[Callee, ...] = ()
    debug: DebugInfo = DebugInfo()

    @property
    def is_guarded(self) -> bool:
        return self.checks[-1:] == (ACCURACY_GUARD,)

    @property
    def is_stateful(self) -> bool:
        """Whether to run it twice would not be as to run it once."""
        return any(callee.is_stateful for callee in self.callees)

    @property
    def calls_its_user(self) -> bool:
        return any(callee.owner == "user" for callee in self.callees)

    @property
    def stops_at_a_fault(self) -> bool:
        return self.checks[: len(FAULT)] == FAULT


@dataclass(frozen=True)
class SizeRange:
    """The values that a named size may take, both ends included, and the one that its plan was tuned for."""

    min: int
    max: int
    typical: int


def size_ranges(symbols: Sequence[Symbol]) -> dict[str, SizeRange]:
    return {s.name: SizeRange(s.low, fixed(s.high), typical(s.expr)) for s in sorted(symbols, key=str)}
