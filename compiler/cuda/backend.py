"""The CUDA back end: a thread for each point of a kernel's outer loops, which runs the passes in order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from zyxc.compiler.backend import Roofline, Variant
from zyxc.compiler.cuda import expressions
from zyxc.compiler.cuda.prelude import prelude
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.primitives import reduction_identity
from zyxc.compiler.ir.sizes import Size, Symbol
from zyxc.compiler.kernel.description import (
    COMBINERS,
    Apply,
    Constant,
    Inside,
    Kernel,
    Kind,
    Load,
    Lookup,
    Pass,
    Position,
    Reduce,
    Store,
)
from zyxc.compiler.kernel.work import points, volume
from zyxc.compiler.plan import KernelCode

BLOCK_THREADS = 256
MAX_BLOCKS = 1 << 20


@dataclass(frozen=True)
class GridSchedule:
    blocks: int

    def __str__(self) -> str:
        return f"{self.blocks} x {BLOCK_THREADS} threads"


class CudaBackend:
    roofline = Roofline(
        launch_microseconds=3.0,
        bytes=5e6,
        far_bytes=3e6,
        cache_bytes=25 << 20,
        ops=3e7,
        flops=6e7,
        lanes=1,
        kinds=frozenset(Kind) - {Kind.ATTENTION},
        threads=BLOCK_THREADS,  # The least that it can be: one block.
    )
    """From the data sheet of an H100. Nothing here is measured."""

    def variants(self, kernel: Kernel) -> list[Variant]:
        """The threads stride over the points, so a grid for typical sizes is right for all."""
        blocks = -(-points(kernel.outer) // BLOCK_THREADS)
        return [Variant.of(kernel, GridSchedule(max(1, min(blocks, MAX_BLOCKS))))]

    def build(self, variant: Variant, name: str) -> KernelCode:
        assert isinstance(variant.schedule, GridSchedule)
        body = _Writer(variant.main.kernel).function(name)
        source = f"{prelude(body)}\n{body}".lstrip()
        return KernelCode(name, "cuda", source, b"", variant.schedule.blocks, block_threads=BLOCK_THREADS)


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._lines: list[str] = []
        self._depth = 0
        self._finished: set[int] = set()
        """The reductions whose passes have run."""

    def function(self, name: str) -> str:
        kernel = self._kernel
        parameters = [
            f"{prefix}{expressions.memory_type(operand.dtype)}* {side}{position}"
            for prefix, side, operands in (("const ", "in", kernel.inputs), ("", "out", kernel.outputs))
            for position, operand in enumerate(operands)
        ]
        parameters += [f"long long {size}" for size in kernel.sizes]
        first, step = "(long long)blockIdx.x * blockDim.x + threadIdx.x", "(long long)gridDim.x * blockDim.x"
        with (
            self._block(f'extern "C" __global__ void {name}({", ".join(parameters)})'),
            self._block(
                f"for (long long point = {first}; point < {self._index(volume(kernel.outer))}; point += {step})"
            ),
        ):
            for position, loop in enumerate(kernel.outer):
                inner = self._index(volume(kernel.outer[position + 1 :]))
                self._line(f"const long long {loop} = point / ({inner}) % ({self._index(loop.extent)});")
            for each in kernel.passes:
                (self._sort if kernel.kind is Kind.SORT else self._pass)(each)
        return "\n".join(self._lines) + "\n"

    def _pass(self, each: Pass) -> None:
        kernel = self._kernel
        reductions = {id: value for id in each.reductions if isinstance(value := kernel.values[id], Reduce)}
        for id, reduction in reductions.items():
            self._start(id, reduction)
        with ExitStack() as nest:
            for loop in each.loops:
                nest.enter_context(
                    self._block(f"for (long long {loop} = 0; {loop} < {self._index(loop.extent)}; ++{loop})")
                )
            if not each.loops:
                nest.enter_context(self._block(""))
            known = set(self._finished)
            self._define([reduction.arg for reduction in reductions.values()], known)
            for id, reduction in reductions.items():
                self._take(id, reduction)
                if reduction.running:
                    self._finish(id, reduction)
            known |= self._finished
            looked_up = kernel.looked_up(*(store.index for store in each.stores))
            self._define([*(store.value for store in each.stores), *looked_up], known)
            for store in each.stores:
                self._store(store)
        for id, reduction in reductions.items():
            if not reduction.running:
                self._finish(id, reduction)

    def _sort(self, each: Pass) -> None:
        """Sorts the positions where they are to be stored, and computes a key whenever it is compared."""
        [store], [loop] = each.stores, each.loops
        [key] = self._kernel.needs[store.value]
        with self._block(f"auto key = [&](long long {loop})", closing="};"):
            self._define([key], set())
            self._line(f"return v{key};")
        self._line(
            f"auto at = [&](long long {loop}) -> long long& {{ return out0[{self._index(store.index)}]; }};"
        )
        self._line(f"heap_argsort(key, at, {self._index(loop.extent)});")

    def _define(self, ids: list[int], known: set[int]) -> None:
        for id in self._kernel.cone(ids, known.__contains__):
            self._declare(id, self._value(id))
            known.add(id)

    def _declare(self, id: int, value: str) -> None:
        self._line(f"const {expressions.register_type(self._kernel.values[id].dtype)} v{id} = {value};")

    def _finish(self, id: int, reduction: Reduce) -> None:
        self._declare(id, f"best{id}" if reduction.op in COMBINERS else f"place{id}")
        self._finished.add(id)

    def _state_dtype(self, reduction: Reduce) -> DType:
        """A thread sums a whole row by itself, so it does that in float64."""
        dtype = self._kernel.values[reduction.arg].dtype
        return DType.FLOAT64 if reduction.op == "sum" and dtype.is_float else dtype

    def _start(self, id: int, reduction: Reduce) -> None:
        dtype = self._state_dtype(reduction)
        identity = np.array(reduction_identity(reduction.op, dtype), dtype.numpy).tobytes()
        self._line(f"{expressions.register_type(dtype)} best{id} = {expressions.constant(identity, dtype)};")
        if reduction.op not in COMBINERS:
            self._line(f"long long place{id} = 0;")

    def _take(self, id: int, reduction: Reduce) -> None:
        best, value, dtype = f"best{id}", f"v{reduction.arg}", self._state_dtype(reduction)
        if reduction.op in COMBINERS:
            self._line(f"{best} = {expressions.apply(COMBINERS[reduction.op], [best, value], dtype, dtype)};")
            return
        wins = f"{value} {'>' if reduction.op == 'argmax' else '<'} {best}"
        with self._block(
            f"if ({wins} || ({value} != {value} && {best} == {best}))" if dtype.is_float else f"if ({wins})"
        ):
            self._line(f"{best} = {value};")
            self._line(f"place{id} = {reduction.loops[0]};")

    def _store(self, store: Store) -> None:
        dtype = self._kernel.outputs[store.output].dtype
        place, value = f"out{store.output}[{self._index(store.index)}]", f"v{store.value}"
        if store.scatter == "scatter_add":
            value = expressions.apply("add", [place, value], dtype, dtype)
        self._line(f"{place} = {expressions.to_memory(value, dtype)};")

    def _value(self, id: int) -> str:
        match value := self._kernel.values[id]:
            case Constant():
                return expressions.constant(value.data, value.dtype)
            case Position():
                return self._index(value.index)
            case Inside():
                return self._inside(value.margins)
            case Load():
                element = expressions.from_memory(
                    f"in{value.operand}[{self._index(value.index)}]", value.dtype
                )
                return f"{self._inside(value.margins)} ? {element} : 0" if value.margins else element
            case Apply():
                source = self._kernel.values[value.args[-1]].dtype
                return expressions.apply(value.op, [f"v{arg}" for arg in value.args], source, value.dtype)
            case Lookup():
                return f"look_up(v{value.arg}, {self._index(value.symbol.extent)})"
        raise AssertionError("a reduction is used before its pass")

    def _inside(self, margins: tuple[Size, ...]) -> str:
        return " && ".join(f"{self._index(margin)} >= 0" for margin in margins)

    def _index(self, index: Size) -> str:
        return expressions.index(index, self._name)

    def _name(self, symbol: Symbol) -> str:
        return f"v{self._kernel.lookups[symbol]}" if symbol in self._kernel.lookups else symbol.name

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def _block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self._line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._line(closing)
