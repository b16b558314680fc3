"""Turns a graph with control flow into statements on buffers, and writes in place wherever that is safe.

Before an array is overwritten, whatever still needs its old elements is run, or else the part that it needs is saved.
Only an array that is needed whole is copied.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Body, Graph, Input, InputRef, Node, Role, TensorType, dependencies
from zyxc.compiler.ir.library.calls import is_lapack
from zyxc.compiler.ir.primitives.attributes import Assertion, Binding, Branches, FunctionCall, Looping
from zyxc.compiler.ir.sizes import Size, flatten, typical
from zyxc.compiler.ir.walk import postorder
from zyxc.compiler.loops import fusion
from zyxc.compiler.loops.places import AxisRange, Box, are_disjoint, read_box, whole, written_box
from zyxc.compiler.loops.regions import Region, outline
from zyxc.compiler.loops.statements import (
    Bind,
    Buffer,
    BufferBox,
    CallOut,
    CallRegion,
    Choose,
    Compute,
    Pointer,
    Repeat,
    Require,
    Suite,
    SwapBuffers,
)
from zyxc.compiler.plan import ALIGNMENT, Address, Space

LEAST_REPLACED_SHARE = 0.7
"""A stencil that writes this much of its own array writes to other memory, and the rest follows it there."""


class Constants:
    def __init__(self) -> None:
        self.data = bytearray()
        self.false = self.add(b"\0")

    def add(self, data: bytes) -> Buffer:
        buffer = Buffer(len(data), Address(Space.CONSTANT, 0, len(self.data)))
        self.data += data + bytes(-len(data) % ALIGNMENT)
        return buffer


def bufferize(graph: Graph, homes: Sequence[Buffer], constants: Constants) -> Suite:
    """The first outputs end up in `homes`. An intermediate buffer that holds one may be given its home."""
    inputs = [Buffer(x.type.nbytes, Address(Space.INPUT, n, 0), x.frozen) for n, x in enumerate(graph.inputs)]
    planner = _Planner(graph, inputs, [], constants, len(homes), is_in_loop=False)
    for id, home in zip(planner.run(), homes, strict=True):
        buffer = planner.stored[id]
        if buffer in planner.block.buffers and not (buffer.is_swapped or buffer.is_small):
            buffer.home = home.home
            planner.block.buffers.remove(buffer)
        else:
            planner.copy(id, home)
    return planner.block


def copy_statement(type: TensorType, source: Buffer, target: Buffer) -> Compute:
    group = Graph((Input(type),), (Node(prims.INPUT, (), InputRef(0, type), type),), (0,))
    box = whole(type.shape)
    return Compute(
        group, (source,), BufferBox(target, type.shape, box), (BufferBox(source, type.shape, box),)
    )


class _Planner:
    """Plans one block. Its results go to `targets`, which it may write, and which may be among its `inputs`."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Buffer],
        targets: Sequence[Buffer],
        constants: Constants,
        results: int,
        *,
        is_in_loop: bool,
    ) -> None:
        graph = outline(graph, [n for n, x in enumerate(inputs) if x.is_frozen], is_in_loop=is_in_loop)
        graph = fusion.reading_back(graph)
        self.nodes, self.block = list(graph.nodes), Suite()
        self._targets, self._constants, self._is_in_loop = targets, constants, is_in_loop
        self._results = [self._unreshaped(id) for id in graph.outputs[:results]]
        self._statements = fusion.stored_nodes(graph) | set(self._results)
        self._needs = dependencies(self.nodes, range(len(self.nodes)))
        self._users: list[list[int]] = [[] for _ in self.nodes]
        self._ancestors: list[int] = []
        """For each node, a bit for it and for each that must come before it."""
        for id, node in enumerate(self.nodes):
            self._ancestors.append(1 << id)
            for arg in dict.fromkeys(self._needs(id)):
                self._ancestors[id] |= self._ancestors[arg]
            for arg in dict.fromkeys(node.args):
                self._users[arg].append(id)
        self.stored = {id: inputs[x.position] for id, x in enumerate(self.nodes) if x.op is prims.INPUT}
        """The buffer of each node that has been computed. A later node may have taken it since."""
        self._contents = {buffer: id for id, buffer in self.stored.items()}
        self._done, self._writers = set(self.stored), list[int]()

    def run(self) -> list[int]:
        """The nodes that are its results."""
        for id in sorted(self._statements):
            self._ensure(id)
        return self._results

    def copy(self, id: int, target: Buffer) -> None:
        statement = copy_statement(self.nodes[id].type, self.stored[id], target)
        self.block.statements.append(statement._replace(location=self.nodes[id].location))

    def _finished(self) -> Suite:
        """With each result in its target. Swaps come first, so that no copy overwrites what another move needs."""
        places, settled = {id: self.stored[id] for id in self.run()}, dict[Buffer, int]()
        for id, target in zip(self._results, self._targets, strict=True):
            if places[id] is target:
                settled[target] = id
        for id, target in zip(self._results, self._targets, strict=True):
            if self._is_writable(source := places[id]) and source not in settled:
                displaced = [other for other, buffer in places.items() if buffer is target]
                self.block.statements.append(SwapBuffers(source, target, is_mutual=bool(displaced)))
                source.is_swapped = target.is_swapped = True
                places |= {id: target} | dict.fromkeys(displaced, source)
                settled[target] = id
        self.stored |= places
        for id, target in zip(self._results, self._targets, strict=True):
            if target not in settled:
                self.copy(id, target)
        return self.block

    def _ensure(self, id: int) -> None:
        if id in self._done:
            return
        node = self.nodes[id]
        self._writers.append(id)
        self._ensure_operands(id)
        if node.op is prims.CONSTANT:
            self._keep(id, self._constants.add(node.data))
        elif node.op is prims.UPDATE:
            self._update(id, node)
        elif node.op.role is Role.SCATTER:
            self._scatter(id, node)
        elif node.op.role is Role.CONTROL:
            self._control(id, node)
        else:
            self._store(id)
        self._done.add(self._writers.pop())

    def _ensure_operands(self, id: int) -> None:
        waiting, seen = list(self._needs(id)), set[int]()
        while waiting:
            if (arg := waiting.pop()) in self._statements:
                self._ensure(arg)
            elif arg not in seen:
                seen.add(arg)
                waiting += self._needs(arg)

    def _store(self, id: int) -> None:
        """A result goes straight to its target, if nothing else needs what that holds."""
        type = self.nodes[id].type
        targets = (x for result, x in zip(self._results, self._targets, strict=False) if result == id)
        target, box = next(targets, None), whole(type.shape)
        if target is None or self._is_needed(target, besides=id) or self._overlaps(id, target, box):
            target = self._allocate(type)
        self._compute(id, BufferBox(target, type.shape, box))
        self._keep(id, target)

    def _compute(self, id: int, target: BufferBox) -> None:
        group, leaves = fusion.group(self.nodes, id, self.stored)
        reads = (
            BufferBox(self.stored[read.id], self.nodes[read.id].type.shape, read.box)
            for read in fusion.reads(self.nodes, id, self.stored)
        )
        location = self.nodes[self._writers[-1]].location
        self.block.statements.append(
            Compute(group, tuple(self.stored[x] for x in leaves), target, tuple(reads), location)
        )

    def _update(self, id: int, node: Node) -> None:
        (x, part), box, shape = node.args, written_box(self.nodes, node), node.type.shape
        old = self.stored.get(self._unreshaped(x))
        overlaps = old is not None and self._overlaps(part, old, box, shape)
        is_most = typical(self.nodes[part].type.elements) >= LEAST_REPLACED_SHARE * typical(
            node.type.elements
        )
        if is_most and all(cut.step == 1 for cut in box) and old and (overlaps or not self._is_writable(old)):
            target = self._allocate(node.type)
            for border in _borders(whole(shape), box):
                self._compute(fusion.append_slices(self.nodes, x, border), BufferBox(target, shape, border))
        else:
            if overlaps and self._unreshaped(part) not in self.stored:
                self._save(self._unreshaped(part))
            target = self._take(x, id, must_copy=self._unreshaped(part) == self._unreshaped(x))
        self._compute(part, BufferBox(target, shape, box))
        self._keep(id, target)

    def _scatter(self, id: int, node: Node) -> None:
        (x, *others), shape = node.args, node.type.shape
        root, *operands = map(self._unreshaped, node.args)
        for operand in operands:
            if any(read.id == root for read in fusion.reads(self.nodes, operand, self.stored)):
                self._save(operand)
        target = self._take(x, id, must_copy=root in operands)
        # The kernel finds its operand in the output's memory, and so skips its copy.
        self.nodes.append(self.nodes[x])
        self.stored[len(self.nodes) - 1] = target
        self.nodes.append(node._replace(args=(len(self.nodes) - 1, *others)))
        self._compute(len(self.nodes) - 1, BufferBox(target, shape, whole(shape)))
        self._keep(id, target)

    def _control(self, id: int, node: Node) -> None:
        outputs: Sequence[Buffer] = []
        emit = self.block.statements.append
        match node.attrs:
            case Binding(symbol, problem):
                emit(Bind(symbol, self._buffer(node.args[0]), problem))
            case Assertion(problem):
                emit(Require(self._buffer(node.args[0]), problem))
            case Region(graph):
                inputs = tuple(map(self._pointer, node.args[: len(graph.inputs)]))
                outputs = self._allocate_all(id, graph.output_types)
                emit(CallRegion(graph, inputs, tuple(outputs)))
            case FunctionCall() as attrs if is_lapack(attrs):
                buffers = self._operands(id, node.args, [len(node.args) - 1])
                outputs = [buffers[-1], *self._allocate_all(id, attrs.results[1:])]
                emit(CallOut(attrs, tuple(map(Pointer, buffers)), tuple(outputs), node.location))
            case FunctionCall() as attrs:
                inputs = tuple(map(self._pointer, node.args))
                outputs = self._allocate_all(id, attrs.results)
                emit(CallOut(attrs, inputs, tuple(outputs), node.location))
            case Looping(body, is_conditional) as attrs:
                buffers = self._operands(id, node.args, range(body.results))
                outputs = buffers[: body.results]
                block = self._block(body, buffers, outputs, is_in_loop=True)
                emit(Repeat(attrs.index, outputs[0] if is_conditional else None, block, node.location))
            case Branches() as bodies:
                origins = _origins(bodies)
                condition, *buffers = self._operands(id, node.args, [1 + n for n in origins.values()])
                fresh = iter(
                    self._allocate_all(
                        id, [x for n, x in enumerate(bodies.then.result_types) if n not in origins]
                    )
                )
                outputs = [
                    buffers[origins[n]] if n in origins else next(fresh) for n in range(bodies.then.results)
                ]
                emit(Choose(condition, *(self._block(x, buffers, outputs, self._is_in_loop) for x in bodies)))
            case _:  # A result, which has been stored with its node.
                return
        for buffer in outputs:
            self._contents.pop(buffer, None)
        for user in self._users[id]:
            if self.nodes[user].op is prims.RESULT:
                self._keep(user, outputs[self.nodes[user].position])
        self.stored[id] = self._constants.false

    def _block(
        self, body: Body, inputs: Sequence[Buffer], targets: Sequence[Buffer], is_in_loop: bool
    ) -> Suite:
        return _Planner(
            body, inputs, targets, self._constants, body.results, is_in_loop=is_in_loop
        )._finished()

    def _operands(self, id: int, args: Sequence[int], written: Container[int]) -> list[Buffer]:
        """A buffer for each argument of a node that holds bodies. Those at `written` are its own."""
        for position, arg in enumerate(args):
            if position not in written:
                self._save(self._unreshaped(arg))
        roots, taken = list(map(self._unreshaped, args)), {}
        for position, root in enumerate(roots):
            if position in written:
                is_shared = any(x == root and (n > position or n not in written) for n, x in enumerate(roots))
                taken[position] = self._take(root, id, must_copy=is_shared)
        return [taken.get(position) or self.stored[root] for position, root in enumerate(roots)]

    def _take(self, x: int, writer: int, *, must_copy: bool = False) -> Buffer:
        """A buffer with the elements of `x`, which `writer` may overwrite."""
        root, type = self._unreshaped(x), self.nodes[x].type
        old = None if must_copy else self.stored.get(root)
        if old and self._is_writable(old) and self._release(root, writer):
            self._contents[old] = writer
            return old
        self._contents[target := self._allocate(type)] = writer
        self._compute(x, BufferBox(target, type.shape, whole(type.shape)))
        return target

    def _release(self, id: int, writer: int) -> bool:
        """Sees to it that nothing but `writer` will need the node's elements, and says whether it could."""
        busy, is_free = sum(1 << each for each in self._writers), id not in self._results
        for user in self._users[id]:
            if not self._is_pending(user, writer):
                continue
            node = self.nodes[user]
            if self._ancestors[user] & busy:
                is_free = False
            elif user in self._statements:
                self._ensure(user)
            elif not self._release(user, writer):
                if fusion.is_stretching(node) or node.op in (prims.RESHAPE, prims.PERMUTE_DIMS):
                    is_free = False
                else:
                    self._save(user)
        return is_free

    def _save(self, id: int) -> None:
        """Gives a node a buffer, unless it has one."""
        self._statements.add(id)
        self._ensure(id)

    def _overlaps(self, id: int, buffer: Buffer, box: Box, shape: tuple[Size, ...] | None = None) -> bool:
        """Whether to write a node into a box could change an element before it is read."""
        shape = self.nodes[id].type.shape if shape is None else shape
        if all(cut.length == 1 for cut in box):
            return False
        return any(
            self.nodes[read.id].type.shape != shape
            or not ((read.is_aligned and read.box == box) or are_disjoint(read.box, box))
            for read in fusion.reads(self.nodes, id, self.stored)
            if self.stored[read.id] is buffer
        )

    def _is_pending(self, id: int, besides: int | None = None) -> bool:
        """Whether a statement that has yet to run will compute the node."""

        def users(id: int) -> Sequence[int]:
            return () if id in self._statements else self._users[id]

        reached = (each for each in postorder([id], users) if each in self._statements)
        return any(each != besides and each not in self._done for each in reached)

    def _is_needed(self, buffer: Buffer, besides: int | None = None) -> bool:
        if (id := self._contents.get(buffer)) is None:
            return False
        is_open = id in self._results or id not in self._done
        return is_open or any(self._is_pending(user, besides) for user in self._users[id])

    def _is_writable(self, buffer: Buffer) -> bool:
        return buffer in self._targets or buffer in self.block.buffers

    def _allocate(self, type: TensorType) -> Buffer:
        """Small buffers cost nothing, and are better left apart."""
        free = (
            x
            for x in self.block.buffers
            if x.nbytes == type.nbytes and not (x.is_small or self._is_needed(x))
        )
        if (buffer := next(free, None)) is None:
            self.block.buffers.append(buffer := Buffer(type.nbytes))
        return buffer

    def _allocate_all(self, id: int, types: Sequence[TensorType]) -> list[Buffer]:
        buffers = []
        for type in types:
            buffers.append(self._allocate(type))
            self._contents[buffers[-1]] = id
        return buffers

    def _keep(self, id: int, buffer: Buffer) -> None:
        self.stored[id], self._contents[buffer] = buffer, id
        self._done.add(id)

    def _buffer(self, id: int) -> Buffer:
        self._save(root := self._unreshaped(id))
        return self.stored[root]

    def _pointer(self, id: int) -> Pointer:
        """A slice whose elements lie side by side needs no copy."""
        root, box = read_box(self.nodes, self._unreshaped(id), self.stored)
        shape, dtype = self.nodes[root].type.shape, self.nodes[root].type.dtype
        first = next((axis for axis, cut in enumerate(box) if cut.length != 1), len(box))
        if box[first + 1 :] != whole(shape[first + 1 :]) or any(cut.step != 1 for cut in box):
            return Pointer(self._buffer(id))
        return Pointer(self._buffer(root), flatten(tuple(cut.start for cut in box), shape) * dtype.itemsize)

    def _unreshaped(self, id: int) -> int:
        while self.nodes[id].op is prims.RESHAPE:
            [id] = self.nodes[id].args
        return id


def _borders(outer: Box, inner: Box) -> list[Box]:
    """Boxes that cover the rest of an array."""
    found = []
    for axis, (cut, extent) in enumerate(zip(inner, (cut.length for cut in outer), strict=True)):
        end = cut.start + cut.length
        sides = (
            side for side in (AxisRange(0, 1, cut.start), AxisRange(end, 1, extent - end)) if side.length != 0
        )
        found += [(*inner[:axis], side, *outer[axis + 1 :]) for side in sides]
    return found


def _origins(bodies: Branches) -> dict[int, int]:
    """For the results that are an input after some writes or none, in either branch: that input."""
    origins: dict[int, int] = {}
    for body in bodies:
        for position in range(body.results):
            origin = _origin(body, position)
            if origin is not None and position not in origins and origin not in origins.values():
                origins[position] = origin
    return origins


def _origin(body: Body, position: int) -> int | None:
    node = body.nodes[body.outputs[position]]
    while node.op is not prims.INPUT:
        if node.op is prims.RESULT:
            holder = body.nodes[node.args[0]]
            if isinstance(holder.attrs, Looping):
                node = body.nodes[holder.args[node.position]]
            elif (
                isinstance(holder.attrs, Branches)
                and (inner := _origins(holder.attrs).get(node.position)) is not None
            ):
                node = body.nodes[holder.args[1 + inner]]
            else:
                return None
        elif node.op is prims.RESHAPE or node.op.role in (Role.UPDATE, Role.SCATTER):
            node = body.nodes[node.args[0]]
        else:
            return None
    return node.position
