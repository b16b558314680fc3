"""Collects the text of one CUDA kernel: its lines, scopes, shared memory and grid."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count
from typing import Protocol

from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.prelude import HELPERS, prelude
from zyxc.compiler.ir.sizes import (
    Expr,
    Size,
    Symbol,
    bounds,
    divisions,
    round_up,
    terms,
)
from zyxc.compiler.kernel.description import Kernel, Kind, Lookup
from zyxc.compiler.kernel.work import volume

WARP = 32
MOST_BLOCKS = 1 << 20
MOST_SHARED_BYTES = 48 << 10
_NARROW = 1 << 30
"""Half of what an `int` holds, which leaves room for a block that hangs over the end of a loop."""
_IN_PLACE = (Kind.MAP, Kind.CONTRACTION, Kind.SCATTER)
"""The kinds in which a donated input may be the same memory as an output."""


class Schedule(Hashable, Protocol):
    """One way to spread a kernel over a GPU. It is a frozen data class, and its `str` goes into reports."""

    @property
    def threads(self) -> int:
        """In a block."""

    def generate(self, w: Writer) -> None:
        """Writes the kernel's body, inside `w.blocks`."""


class Writer:
    """The kernel's parameters are `in0`, `in1`, ..., `out0`, ... and its named sizes."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.is_wide = any(_reach(size) >= _NARROW for size in _sizes(kernel))
        self.index_type = "long long" if self.is_wide else "int"
        self.grid: Size = 1
        self.shared_bytes = 0
        self.wants_registers = False
        """If set, the compiler will not spill a few registers so that one more block fits a multiprocessor."""
        self.helpers = dict(HELPERS)
        """C++ by name. The source starts with those that the body mentions, and those that they mention."""
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._depth = 0
        self._names: ChainMap[tuple[str, str], str] = ChainMap()
        self._numbers = count()
        self._alignments: dict[str, None] = {}

    def fresh(self, prefix: str) -> str:
        return f"{prefix}_{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def let(self, type: str, value: str, prefix: str = "v") -> str:
        """A name for `value`. In a scope the same text gets the same name, so nothing in it may change there."""
        if (type, value) not in self._names:
            name = self._names[type, value] = self.fresh(prefix)
            self.line(f"const {type} {name} = {value};")
        return self._names[type, value]

    def integer(self, value: str, prefix: str = "i") -> str:
        """As `let`, for an index."""
        return self.let(self.index_type, value, prefix)

    def type_of(self, id: int) -> str:
        """Of the variable that holds one of the kernel's values."""
        value = self.kernel.values[id]
        return self.index_type if isinstance(value, Lookup) else expressions.register_type(value.dtype)

    def variable(self, type: str, value: str, prefix: str = "x") -> str:
        self.line(f"{type} {(name := self.fresh(prefix))} = {value};")
        return name

    def shared(self, type: str, itemsize: int, elements: int, prefix: str = "shared") -> str:
        """A flat array in shared memory, aligned to 16 bytes."""
        name = self.fresh(prefix)
        self._declarations.append(f"__shared__ __attribute__((aligned(16))) {type} {name}[{elements}];")
        self.shared_bytes += round_up(itemsize * elements, 16)
        return name

    def workspace(self, type: str, elements: int, prefix: str) -> str:
        """A flat array in global memory, which starts as zeros and lasts from one launch to the next."""
        assert elements > 0, "NVRTC refuses an empty array"
        name = self.fresh(f"workspace_{prefix}")
        self._declarations.append(f"__device__ __attribute__((aligned(128))) {type} {name}[{elements}];")
        return name

    def barrier(self) -> None:
        self.line("__syncthreads();")

    def barrier_between_shares(self) -> None:
        """Before shared memory is first written, which the block may still be reading for its last share."""
        if self._repeats:
            self.barrier()

    @property
    def _repeats(self) -> bool:
        return not (isinstance(self.grid, int) and 0 < self.grid <= MOST_BLOCKS)

    def size(self, size: Size, name: Callable[[Symbol], str] | None = None) -> str:
        """An expression in parentheses, unless it needs none. `name` is for symbols other than named sizes."""

        def any_name(symbol: Symbol) -> str:
            if symbol.typical is not None:
                return symbol.name if self.is_wide else f"(int){symbol.name}"
            assert name, f"{symbol} has no value"
            return name(symbol)

        text = expressions.index(size, any_name, wide=self.is_wide)
        return f"({text})" if " " in text else text

    @contextmanager
    def scope(self, opening: str = "", closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self._depth -= 1
        self.line(closing)

    def only_if(self, *conditions: str | None) -> AbstractContextManager[None]:
        """A scope for where all the conditions that are given hold."""
        condition = " && ".join(filter(None, conditions))
        return self.scope(f"if ({condition})") if condition else nullcontext()

    @contextmanager
    def loop(
        self, stop: str | int, start: str | int = 0, step: str | int = 1, *, unroll: int | None = None
    ) -> Iterator[str]:
        """Gives the counter. With `unroll` left out, the choice is the C++ compiler's."""
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        name = self.fresh("k")
        with self.scope(f"for ({self.index_type} {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield name

    @contextmanager
    def blocks(self, wanted: Size) -> Iterator[str]:
        """Gives the number of a block's share of the work. A block may do several shares, one after another."""
        self.grid = wanted
        if self._repeats:
            with self.loop(self.size(wanted), "blockIdx.x", "gridDim.x", unroll=1) as block:
                yield block
        else:
            yield self.integer("blockIdx.x", "block")

    def require(self, condition: str) -> None:
        """Adds a condition on the parameters to the C++ constant `aligned`. The body is built for both its values."""
        self._alignments[condition] = None

    def source(self, name: str, threads: int) -> str:
        parameters = ", ".join(self.parameters)
        limits = f"{threads}, 1" if self.wants_registers else threads
        head = f'extern "C" __global__ void __launch_bounds__({limits}) {name}({parameters})'
        functions = {head: self._lines}
        if self._alignments:
            arguments = ", ".join(parameter.split()[-1] for parameter in self.parameters)
            functions = {
                f"template <bool aligned> __device__ __forceinline__ void run({parameters})": self._lines,
                head: [
                    f"if ({' && '.join(self._alignments)}) run<true>({arguments});",
                    f"else run<false>({arguments});",
                ],
            }
        parts = ["".join(f"{line}\n" for line in self._declarations)]
        parts += ["\n  ".join([f"{opening} {{", *lines]) + "\n}\n" for opening, lines in functions.items()]
        body = "\n".join(filter(None, parts))
        return f"{prelude(body, self.helpers)}\n{body}".lstrip()

    @property
    def parameters(self) -> list[str]:
        kernel = self.kernel
        apart = "" if kernel.kind in _IN_PLACE else " __restrict__"
        pointers = [
            f"{prefix}{expressions.memory_type(operand.dtype)}*{apart} {side}{position}"
            for prefix, side, operands in (("const ", "in", kernel.inputs), ("", "out", kernel.outputs))
            for position, operand in enumerate(operands)
        ]
        return [*pointers, *(f"long long {size}" for size in kernel.sizes)]


def _sizes(kernel: Kernel) -> Iterator[Size]:
    """All the integers that a kernel's loops and indices come to."""
    yield volume(kernel.outer)
    yield from (symbol.expr for symbol in (*kernel.sizes, *kernel.lookups))
    yield from kernel.expressions
    yield from (volume(each.loops) for each in kernel.passes)


def _reach(size: Size) -> int:
    """No step of computing `size` gives a number further from zero than this."""
    total = sum(
        max(abs(factor), *map(abs, bounds(Expr(((monomial, factor),)) if monomial else factor)))
        for monomial, factor in terms(size)
    )
    return max([total, *(_reach(part) for atom in divisions(size) for part in (atom.dividend, atom.divisor))])
