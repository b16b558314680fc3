"""Generates the driver of a graph with control flow, for a GPU: Python that queues its launches from the host.

`drive(host, args)` takes what `runtime/cuda/driver.py` offers, and the values of its step's arguments. It waits for
the GPU only where it needs a condition or a size. Its source holds nothing but numbers and names of its own.
"""

import hashlib
from collections.abc import Iterator, Sequence

from zyxc.compiler.assemble.buffer_assignment import aligned
from zyxc.compiler.ir.primitives.attributes import Violation
from zyxc.compiler.ir.sizes import Size, Symbol, size_source
from zyxc.compiler.ir.typecheck.extents import upper_bound
from zyxc.compiler.loops.statements import (
    Bind,
    Buffer,
    CallOut,
    Choose,
    LaunchKernel,
    Pointer,
    Repeat,
    Require,
    RequireAccuracy,
    Suite,
    SwapBuffers,
)
from zyxc.compiler.plan import DRIVER_PREFIX, Address, KernelCode, Space, fault_code


def build_host_driver(
    program: Suite, sizes: Sequence[Symbol], fault: Address | None, arena: Size
) -> tuple[KernelCode, tuple[Address, ...], Size]:
    """The driver, its arguments, and the end of the GPU's arena, in which its buffers follow `arena` bytes."""
    writer = _HostWriter(sizes)
    for buffer in (buffer for block in program.blocks() for buffer in block.buffers):
        writer.homes[buffer] = Address(Space.ARENA, 0, arena)
        arena += aligned(upper_bound(buffer.nbytes))
    lines = [f"    {line}\n" for line in writer.block(program)]
    source = "".join(["def drive(host, args):\n", *lines])
    name = f"{DRIVER_PREFIX}{hashlib.sha256(source.encode()).hexdigest()[:10]}"
    args = (*writer.addresses, Address(Space.RUNTIME, 0, 0, "cuda"), *filter(None, [fault]))
    return KernelCode(name, "cuda", source, b"", 1), args, arena


class _HostWriter:
    def __init__(self, sizes: Sequence[Symbol]) -> None:
        self.homes: dict[Buffer, Address] = {}
        self.addresses: list[Address] = []
        self._positions: dict[object, int] = {}
        self._names = {
            symbol: self._argument(symbol, Address(Space.SIZE, 0, symbol.expr)) for symbol in sizes
        }

    def block(self, block: Suite) -> Iterator[str]:
        yield "pass"
        for statement in block.statements:
            match statement:
                case LaunchKernel(kernel, args, _, tasks, most, extents, site):
                    code = self._argument(site, Address(Space.KERNEL, kernel, site))
                    grid = list(map(self._size, extents)) or [f"max(1, min({self._size(tasks)}, {most}))"]
                    values = (self._pointer(x) if isinstance(x, Pointer) else self._size(x) for x in args)
                    yield f"host.launch({code}, [{', '.join(grid)}], [{', '.join(values)}])"
                case CallOut(call, inputs, outputs, _, callee, site):
                    pointers = (*map(self._pointer, inputs), *map(self._memory, outputs))
                    shapes = (map(self._size, type.shape) for type in (*call.arguments, *call.results))
                    words = (word for x, shape in zip(pointers, shapes, strict=True) for word in (x, *shape))
                    function = self._argument(site, Address(Space.CALLEE, callee, site))
                    yield f"host.call({function}, [{', '.join(words)}])"
                case SwapBuffers(source, target):
                    a, b = self._memory(source), self._memory(target)
                    yield f"{a}, {b} = {b}, {a}"
                case Bind(symbol, value, problem):
                    length, name = self._size(symbol.extent), self._new_name(symbol)
                    least = f"-({length})" if problem is Violation.INDEX else "0"
                    yield f"{name} = host.integer({self._memory(value)})"
                    yield f"if not {least} <= {name} < {length}: return {fault_code(problem)}, {name}, {length}"
                    yield f"{name} %= {length}"
                case Require(condition, problem):
                    yield f"if not host.truth({self._memory(condition)}): return {fault_code(problem)}, 0, 0"
                case RequireAccuracy(word):
                    yield f"if host.integer({self._pointer(word)}): return {fault_code(Violation.ACCURACY)}, 0, 0"
                case Repeat(index, condition, body):
                    yield f"for {self._new_name(index)} in range({self._size(index.extent)}):"
                    if condition:
                        yield f"    if not host.truth({self._memory(condition)}): break"
                    yield from self._nested(body)
                case Choose(condition, then, otherwise):
                    yield f"if host.truth({self._memory(condition)}):"
                    yield from (*self._nested(then), "else:", *self._nested(otherwise))

    def _nested(self, block: Suite) -> list[str]:
        return [f"    {line}" for line in self.block(block)]

    def _argument(self, key: object, address: Address) -> str:
        if key not in self._positions:
            self._positions[key] = len(self.addresses)
            self.addresses.append(address._replace(device="cuda"))
        return f"args[{self._positions[key]}]"

    def _memory(self, buffer: Buffer) -> str:
        return self._argument(buffer, buffer.home or self.homes[buffer])

    def _pointer(self, pointer: Pointer) -> str:
        return f"{self._memory(pointer.buffer)} + {self._size(pointer.offset)}"

    def _new_name(self, symbol: Symbol) -> str:
        return self._names.setdefault(symbol, f"n{len(self._names)}")

    def _size(self, size: Size) -> str:
        return size_source(size, self._names)
