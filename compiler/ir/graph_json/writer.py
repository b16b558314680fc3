"""Writes a graph of primitives as a graph.json document, which reads back as the same primitives."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.canonical import named_sizes
from zyxc.compiler.ir.dtypes import from_bytes
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.ir.graph import Body, Graph, Input, Node, Role, TensorType, UserRule
from zyxc.compiler.ir.graph_json.reader import VERSION
from zyxc.compiler.ir.primitives.attributes import (
    Assertion,
    Axes,
    Axis,
    Binding,
    Blocks,
    Branches,
    Cast,
    Destination,
    Elements,
    Extent,
    FunctionCall,
    Looping,
    NewShape,
    Pad,
    Permutation,
    PrivateElements,
    Result,
    Slice,
    Windows,
)
from zyxc.compiler.ir.sizes import Atom, Monomial, Quotient, Shape, Size, Symbol, divisions, fixed, terms
from zyxc.compiler.ir.substitution import Substitution
from zyxc.compiler.ir.typecheck.extents import slice_bounds
from zyxc.compiler.ir.typecheck.literals import write_elements
from zyxc.compiler.ir.typecheck.messages import describe
from zyxc.compiler.ir.unmarking import without_dead_nodes, without_markers

Json: TypeAlias = dict[str, Any]

_PUBLIC_NAMES = {prims.IOTA: "arange", prims.FILL: "full", prims.PRIVATE: "constant"}
_SIZE_NAMES = {prims.IOTA: "stop", prims.SIZE: "value", prims.NONZERO: "num"}


@without_cycle_collection()
def write_graph(
    graph: Graph, input_names: Sequence[str] | None = None, output_names: Sequence[str] | None = None
) -> Json:
    """A document of public ops, in strict JSON. The names default to x0, x1, ... and y0, y1, ..."""
    rules, graph = [_rule(rule) for rule in graph.rules], without_markers(graph)
    if graph.has_control_flow:
        taken = {symbol.name for symbol in named_sizes(graph)}
        graph = Substitution({}, (name for n in itertools.count() if (name := f"l{n}") not in taken)).graph(
            graph
        )
    if input_names is None:
        input_names = [f"x{position}" for position in range(len(graph.inputs))]
    if output_names is None:
        output_names = [f"y{position}" for position in range(len(graph.outputs))]
    names = _node_names(graph, input_names, output_names)
    nodes = [
        _node(graph, node, names, id) for id, node in enumerate(graph.nodes) if node.op is not prims.INPUT
    ]
    for id, name in zip(graph.outputs, output_names, strict=True):
        if name in input_names and names[id] != name:
            raise BadValueError(f"output {describe(name)} has the name of an input, but is not that input")
        if names[id] != name:
            nodes.append({"name": name, "op": "asarray", "args": [names[id]]})
    sizes = {s.name: {"min": s.low, "max": s.high, "typical": s.typical} for s in named_sizes(graph)}
    return {
        "version": VERSION if graph.has_control_flow or graph.has_complex or rules else 1,
        **({"sizes": sizes} if sizes else {}),
        "inputs": [_input(*pair, output_names) for pair in zip(input_names, graph.inputs, strict=True)],
        "nodes": nodes,
        "outputs": list(output_names),
        **_present(rules=rules),
    }


def _rule(rule: UserRule) -> Json:
    left, right = (
        write_graph(without_dead_nodes(replace(rule.sides, outputs=(output,)), ())[0])
        for output in rule.sides.outputs
    )
    entry = {"name": rule.name, "left": left, "right": right, "widest": rule.widest}
    return entry | _present(timings=dict(rule.timings))


def _node_names(graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> list[str]:
    taken = {*input_names, *output_names}
    as_output = dict(zip(reversed(graph.outputs), reversed(output_names), strict=True))
    clashes = set(input_names)
    names = []
    for id, node in enumerate(graph.nodes):
        if node.op is prims.INPUT:
            name = input_names[node.position]
        elif id in as_output and as_output[id] not in clashes:
            name = as_output[id]
        else:
            name = f"{node.op}_{id}"
            while name in taken:
                name += "_"
        names.append(name)
    return names


def _input(name: str, spec: Input, output_names: Sequence[str]) -> Json:
    entry: Json = {"name": name, "dtype": spec.type.dtype.value, "shape": _shape(spec.type.shape)}
    donate = None if spec.donate is None else output_names[spec.donate]
    return entry | _present(frozen=spec.frozen, device=spec.device, donate=donate)


def _node(graph: Graph, node: Node, names: Sequence[str], id: int) -> Json:
    x = graph.nodes[node.args[0]].type if node.args else node.type
    attrs = _attributes(node, x) if node.attrs else None
    entry = {"name": names[id], "op": _PUBLIC_NAMES.get(node.op, node.op.name)}
    return entry | _present(args=[names[arg] for arg in node.args], attrs=attrs, device=node.device)


def _body(body: Body) -> Json:
    inputs = [f"x{position}" for position in range(len(body.inputs))]
    names = _node_names(body, inputs, [f"y{position}" for position in range(len(body.outputs))])
    nodes = [_node(body, node, names, id) for id, node in enumerate(body.nodes) if node.op is not prims.INPUT]
    return {"inputs": inputs, "nodes": nodes, "outputs": [names[id] for id in body.outputs[: body.results]]}


def _present(**members: object) -> Json:
    return {key: value for key, value in members.items() if value}


def _shape(shape: Shape) -> list[Any]:
    return [write_size(size) for size in shape]


def write_size(size: Size) -> Any:
    if isinstance(size, int):
        return size
    return reduce(lambda a, b: ["+", a, b], (_term(*term) for term in terms(size)))


def _term(monomial: Monomial, factor: int) -> Any:
    factors = [*([] if factor == 1 and monomial else [factor]), *map(_atom, monomial)]
    return reduce(lambda a, b: ["*", a, b], factors)


def _atom(atom: Atom) -> Any:
    if isinstance(atom, Symbol):
        return atom.name
    dividend, divisor = write_size(atom.dividend), write_size(atom.divisor)
    quotient = ["//", dividend, divisor]
    return quotient if isinstance(atom, Quotient) else ["-", dividend, ["*", divisor, quotient]]


def _elements(type: TensorType, data: bytes) -> Any:
    return write_elements(from_bytes(data, type.dtype).reshape(tuple(map(fixed, type.shape))))


def _slice(x: TensorType, axis: int, start: Size, step: int, length: Size) -> Json:
    """Python's bounds count from the end when negative, so not every spelling of a position will do."""
    extent = x.shape[axis]
    ends = [start + span if step > 0 else start - span for span in _spans(length, abs(step))]
    stops = (*ends, None, *(end - extent for end in ends))
    for first, stop in itertools.product((start, None, start - extent), stops):
        with suppress(BadValueError):
            if slice_bounds(extent, first, stop, step) == (start, step, length):
                bounds = {
                    key: write_size(n) for key, n in (("start", first), ("stop", stop)) if n is not None
                }
                return {"axis": axis, **bounds, "step": step}
    raise BadValueError(f"no bounds spell {length} elements of {x}, from {start} in steps of {step}")


def _spans(length: Size, stride: int) -> Iterator[Size]:
    """Distances from a slice's start to its stop that may hold `length` elements."""
    yield stride * (length - 1) + 1
    yield stride * length
    # A length over named sizes is a quotient, whose dividend tells the distance that it came from.
    for atom in divisions(length):
        rest = length - atom.dividend // atom.divisor
        yield stride * (rest - 1) + 1 + stride * atom.dividend // atom.divisor


def _attributes(node: Node, x: TensorType) -> Json:
    """Those of the public op. `x` is the type of the node's first argument, or else its own."""
    dtype = {"dtype": x.dtype.value}
    match node.attrs:
        case Elements(type, data) if node.op is prims.FILL:
            return {
                "shape": _shape(type.shape),
                "fill_value": _elements(TensorType(x.dtype, ()), data),
            } | dtype
        case Elements(type, data) | PrivateElements(type, data):
            return {"value": _elements(type, data)} | dtype | _present(private=node.op is prims.PRIVATE)
        case Extent(size):
            return {_SIZE_NAMES[node.op]: write_size(size)}
        case Cast(target):
            return {"dtype": target.value}
        case NewShape(shape):
            return {"shape": _shape(shape)}
        case Permutation(axes):
            return {"axes": list(axes)}
        case Slice(axis, start, step, length):
            return _slice(x, axis, start, step, length)
        case Pad(widths, fill):
            return {"pad_width": list(map(_shape, widths)), "value": _elements(TensorType(x.dtype, ()), fill)}
        case Windows() | Axis():
            return node.attrs._asdict() | (dtype if node.op.role is Role.SCAN else {})
        case Blocks(depth, columns, bits, block, rounds):
            return {"shape": [depth, columns], "bits": bits, "block": block} | _present(rounds=bool(rounds))
        case Axes(axes):
            reduced = {"axis": axes[0] if len(axes) == 1 else list(axes), "keepdims": True}
            return reduced | (dtype if node.op in (prims.SUM, prims.PROD) else {})
        case Looping(body, is_conditional) as loop:
            counter = {
                "index": loop.index.name,
                "trips": write_size(loop.index.extent),
                "carried": body.results,
            }
            return counter | _present(conditional=is_conditional) | {"body": _body(body)}
        case Branches(then, otherwise):
            return {"then": _body(then), "else": _body(otherwise)}
        case FunctionCall(name, settings, _, _, None):
            return {"function": name} | _present(
                settings=[[*x] if isinstance(x, tuple) else x for x in settings]
            )
        case FunctionCall(name, _, _, results, foreign) if foreign:
            types = [{"dtype": type.dtype.value, "shape": _shape(type.shape)} for type in results]
            known = _present(stateful=foreign.is_stateful, microseconds=foreign.microseconds)
            return {"function": name, "results": types} | known
        case Result(position):
            return {"index": position}
        case Binding(symbol, problem):
            return {"size": symbol.name, "max": write_size(symbol.high), "problem": problem.value}
        case Assertion(problem):
            return {"problem": problem.value}
        case Destination(starts, steps):
            return {"start": _shape(starts), "step": list(steps)}
    return {}
