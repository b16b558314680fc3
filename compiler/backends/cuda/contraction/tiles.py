"""Multiplies matrices in shared memory into sums that a block's threads keep in registers.

Each thread has the sums where some rows of a tile cross some columns. A block may hold several such tiles, its
`splits`, each of which sums a share of the depth.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from zyxc.compiler.backends.cuda.contraction.tensor_cores import TILE_HELPERS
from zyxc.compiler.backends.cuda.emit.access import PACK_BYTES
from zyxc.compiler.backends.cuda.emit.expressions import memory_type, pack_type
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import ceil_div, round_up

FRAGMENT = 16
"""The side of the squares that tensor cores multiply."""
THREAD = "(int)threadIdx.x"
_UNROLLED_SUMS = 32
"""So many in an iteration hide the loop's own cost. More code would only take registers, and time to build."""


@dataclass(frozen=True)
class Matrix:
    """In shared memory. An operand's `lines` are rows or columns of the product, and its `steps` the depth."""

    dtype: DType
    lines: int
    steps: int
    is_transposed: bool = False
    """Whether neighbours in memory are neighbouring lines, and not steps."""
    pointer: str = ""

    @property
    def pitch(self) -> int:
        """An odd number of packs, so that eight threads which go down a column meet in no bank."""
        width, pack = self.lines if self.is_transposed else self.steps, PACK_BYTES // self.dtype.itemsize
        return width if width < pack else (ceil_div(width, pack) | 1) * pack

    @property
    def nbytes(self) -> int:
        used = self.pitch * (self.steps if self.is_transposed else self.lines) * self.dtype.itemsize
        return round_up(used, PACK_BYTES)

    def placed(self, memory: str, offset: str | int = 0) -> Matrix:
        return replace(self, pointer=f"({memory_type(self.dtype)}*)({memory} + {offset})")

    def address(self, line: str, step: str) -> str:
        slow, fast = (step, line) if self.is_transposed else (line, step)
        return f"{self.pointer} + ({slow}) * {self.pitch} + {fast}"

    def pack(self, line: str, step: str, lanes: int) -> str:
        """An element and its neighbours in memory."""
        return f"*({pack_type(self.dtype, lanes)}*)({self.address(line, step)})"


def sum_dtype(operand: DType) -> DType:
    """Integers are summed unsigned, where C++ lets them wrap, and cut to their size at the end."""
    return operand.widened if operand.is_float else DType.UINT64 if operand.bits == 64 else DType.UINT32


def unrolled(w: Writer, stop: int, step: int = 1) -> AbstractContextManager[str]:
    """A loop whose counter may index registers."""
    return w.loop(stop, step=step, unroll=stop // step)


@dataclass(frozen=True)
class Tile(ABC):
    rows: int
    columns: int
    down: int
    across: int
    """How many threads, or for tensor cores warps, share the rows and the columns."""
    splits: int

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def share(self) -> tuple[int, int]:
        """How many rows and columns a thread has."""

    @property
    @abstractmethod
    def lanes_in_row(self) -> int:
        """How many neighbouring threads have the same rows."""

    @property
    def split(self) -> str:
        return f"{THREAD} / {self.threads // self.splits}" if self.splits > 1 else "0"

    @abstractmethod
    def row(self, i: str) -> str:
        """A thread's i-th row."""

    @abstractmethod
    def column(self, j: str) -> str: ...

    @abstractmethod
    def corner(self, lane: int) -> tuple[int, int]:
        """The first row and column of a thread of the first warp."""

    @abstractmethod
    def steps_at_once(self, dtype: DType) -> int:
        """A split takes this many steps in each iteration."""

    @abstractmethod
    def multiply(self, w: Writer, sums: str, left: Matrix, right: Matrix) -> None:
        """Adds the products of all the matrices' steps to the sums."""

    def zeros(self, w: Writer, dtype: DType) -> str:
        w.wants_registers = True
        w.line(f"{memory_type(dtype)} {(sums := w.fresh('sums'))}[{self.share[0]}][{self.share[1]}] = {{}};")
        return sums

    @contextmanager
    def each_sum(self, w: Writer) -> Iterator[tuple[str, str]]:
        with unrolled(w, self.share[0]) as i, unrolled(w, self.share[1]) as j:
            yield i, j

    @contextmanager
    def _each_iteration(self, w: Writer, operand: Matrix, unroll: int | None = None) -> Iterator[str]:
        at_once = self.steps_at_once(operand.dtype)
        stride = self.splits * at_once
        with w.loop(operand.steps, step=stride, unroll=unroll or operand.steps // stride) as first:
            yield w.let("int", f"{first} + {self.split} * {at_once}", "step")


@dataclass(frozen=True)
class ScalarTile(Tile):
    runs: tuple[int, int] = (1, 1)
    """A thread's rows, and its columns, come in runs this long. One access reads a run of a transposed matrix."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} tiles"

    @property
    def threads(self) -> int:
        return self.splits * self.down * self.across

    @property
    def share(self) -> tuple[int, int]:
        return self.rows // self.down, self.columns // self.across

    @property
    def lanes_in_row(self) -> int:
        return self.across

    def row(self, i: str) -> str:
        return _dealt(i, f"{THREAD} / {self.across} % {self.down}", self.down, self.runs[0])

    def column(self, j: str) -> str:
        return _dealt(j, f"{THREAD} % {self.across}", self.across, self.runs[1])

    def corner(self, lane: int) -> tuple[int, int]:
        return lane // self.across % self.down * self.runs[0], lane % self.across * self.runs[1]

    def steps_at_once(self, dtype: DType) -> int:
        return PACK_BYTES // dtype.itemsize

    def multiply(self, w: Writer, sums: str, left: Matrix, right: Matrix) -> None:
        self._accumulate(w, sums, left, right, "fma" if left.dtype.is_float else None)

    def _accumulate(self, w: Writer, sums: str, left: Matrix, right: Matrix, function: str | None) -> None:
        """`function` takes two factors and a sum. Without one they are plainly multiplied and added."""
        unroll = max(1, _UNROLLED_SUMS // (self.share[0] * self.share[1]))
        with self._each_iteration(w, left, unroll) as first:
            a, b = self._read(w, left, 0, first), self._read(w, right, 1, first)
            with unrolled(w, self.steps_at_once(left.dtype)) as step, self.each_sum(w) as (i, j):
                x, y, total = a.format(line=i, step=step), b.format(line=j, step=step), f"{sums}[{i}][{j}]"
                w.line(f"{total} = {function}({x}, {y}, {total});" if function else f"{total} += {x} * {y};")

    def _read(self, w: Writer, matrix: Matrix, side: int, first: str) -> str:
        """Reads an iteration's steps of this thread's lines. The result names one, given its `line` and `step`."""
        count, run, place = self.share[side], self.runs[side], (self.row, self.column)[side]
        name, type, steps = w.fresh("ab"[side]), memory_type(matrix.dtype), self.steps_at_once(matrix.dtype)
        if not matrix.is_transposed:
            w.line(f"Pack<{type}, {steps}> {name}[{count}];")
            with unrolled(w, count) as line:
                w.line(f"{name}[{line}] = {matrix.pack(place(line), first, steps)};")
            return f"{name}[{{line}}].at[{{step}}]"
        w.line(f"Pack<{type}, {run}> {name}[{steps}][{count // run}];")
        with unrolled(w, steps) as step, unrolled(w, count, run) as line:
            w.line(f"{name}[{step}][{line} / {run}] = {matrix.pack(place(line), f'{first} + {step}', run)};")
        return f"{name}[{{step}}][{{line}} / {run}].at[{{line}} % {run}]"


@dataclass(frozen=True)
class TensorTile(Tile):
    """For half-precision operands and float32 sums. `tensor_cores.py` says which of them a lane has."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} tensor-core tiles"

    @property
    def threads(self) -> int:
        return self.splits * self.down * self.across * WARP

    @property
    def share(self) -> tuple[int, int]:
        return self.rows // self.down // 8, self.columns // self.across // 4

    @property
    def lanes_in_row(self) -> int:
        return 4

    def row(self, i: str) -> str:
        return f"{self._top} + {i} * 8 + {THREAD} % {WARP} / 4"

    def column(self, j: str) -> str:
        return f"{self._first} + {_dealt(j, f'{THREAD} % 4', 4, 2)}"

    def corner(self, lane: int) -> tuple[int, int]:
        return lane // 4, lane % 4 * 2

    def steps_at_once(self, dtype: DType) -> int:
        return FRAGMENT

    def multiply(self, w: Writer, sums: str, left: Matrix, right: Matrix) -> None:
        with self._each_iteration(w, left) as step:
            a = _fragments(w, left, self._top, self.rows // self.down, step)
            b = _fragments(w, right, self._first, self.columns // self.across, step)
            self._add_products(w, sums, a, b, right.dtype)

    def multiply_weights(self, w: Writer, sums: str, weights: str, right: Matrix) -> None:
        """The left operand is a warp's own sums, none above 1, and is used up.

        A float32 weight is cut into as many half-precision terms as hold all of it, each multiplied in turn. Only
        the first meets an infinity, which a later term that is zero or negative would turn into NaN.
        """
        count, half = self.share[0] // 2, right.dtype
        with self._each_iteration(w, right) as step:
            b = _fragments(w, right, self._first, self.columns, step)
            with unrolled(w, 2 if half is DType.FLOAT16 else 3) as term:
                with (
                    w.scope(f"if ({term} == 1)"),
                    unrolled(w, self.columns // FRAGMENT) as j,
                    unrolled(w, 4) as part,
                ):
                    w.line(f"{b}[{j}][{part}] = finite_{half}_pair({b}[{j}][{part}]);")
                w.line(f"unsigned {(a := w.fresh('a'))}[{count}][4];")
                with unrolled(w, count) as i, unrolled(w, 4) as part:
                    pair = f"&{weights}[2 * {i} + {part} % 2][{step} / 4 + {part} / 2 * 2]"
                    w.line(f"{a}[{i}][{part}] = take_{half}_terms({pair});")
                self._add_products(w, sums, a, b, half)

    @property
    def _top(self) -> str:
        return f"{THREAD} / {WARP * self.across} % {self.down} * {self.rows // self.down}"

    @property
    def _first(self) -> str:
        return f"{THREAD} / {WARP} % {self.across} * {self.columns // self.across}"

    def _add_products(self, w: Writer, sums: str, a: str, b: str, half: DType) -> None:
        w.helpers.update(TILE_HELPERS)
        with unrolled(w, self.share[0] // 2) as i, unrolled(w, self.share[1] // 2) as j:
            targets = f"&{sums}[2 * {i}][2 * {j}], &{sums}[2 * {i} + 1][2 * {j}]"
            w.line(f"mma_{half}({targets}, {a}[{i}], {b}[{j} / 2][{j} % 2], {b}[{j} / 2][{j} % 2 + 2]);")


def _dealt(index: str, thread: str, threads: int, run: int) -> str:
    """Where a thread's element is, if runs are dealt to the threads in turn."""
    if run == 1:
        return f"{index} * {threads} + {thread}"
    return f"{index} / {run} * {threads * run} + {thread} * {run} + {index} % {run}"


def _fragments(w: Writer, matrix: Matrix, first: str, lines: int, step: str) -> str:
    """Reads squares of 16 lines. A square's quarters come in the order of `mma`'s left operand: lines, then steps."""
    name, lane = w.fresh("fragments"), f"{THREAD} % {WARP}"
    w.line(f"unsigned {name}[{lines // FRAGMENT}][4];")
    with unrolled(w, lines // FRAGMENT) as square:
        line, step = f"{first} + {square} * {FRAGMENT} + {lane} / 8 % 2 * 8", f"{step} + {lane} / 16 * 8"
        if matrix.is_transposed:
            load, row = "load_transposed_fragments", matrix.address(line, f"{step} + {lane} % 8")
        else:
            load, row = "load_fragments", matrix.address(f"{line} + {lane} % 8", step)
        w.line(f"{load}({name}[{square}], {row});")
    return name
