"""Describes a small graph, such as a kernel's, for people to read: its formula, types, precision and work."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import from_bytes
from zyxc.compiler.ir.graph import Graph, Node, Role, TensorType
from zyxc.compiler.ir.library.calls import call_flops, is_lapack
from zyxc.compiler.ir.local_sizes import LocalSize, is_unbounded
from zyxc.compiler.ir.primitives.attributes import Blocks, FunctionCall
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.ir.walk import postorder
from zyxc.compiler.report.traffic import traffic

_COMPARISON, _SUM, _PRODUCT, _UNARY, _ATOM = range(5)
_INFIX = {
    prims.LESS: ("<", _COMPARISON),
    prims.LESS_EQUAL: ("<=", _COMPARISON),
    prims.EQUAL: ("==", _COMPARISON),
    prims.ADD: ("+", _SUM),
    prims.SUBTRACT: ("-", _SUM),
    prims.MULTIPLY: ("*", _PRODUCT),
    prims.DIVIDE: ("/", _PRODUCT),
    prims.MATMUL: ("@", _PRODUCT),
}
IMPLICIT = (prims.RESHAPE, prims.BROADCAST_TO)
"""A formula leaves these out, as NumPy's broadcasting does."""


class Description(NamedTuple):
    """Shapes and figures hold at the typical sizes."""

    formula: str
    """A format string, with a field for each input."""
    ops: Sequence[str]
    """Those that are no views."""
    types: Sequence[str]
    """Of the results."""
    precision: str
    flops: int
    bytes: int

    @classmethod
    def read(cls, group: Mapping[str, Any]) -> "Description":
        """From a group of a report."""
        return cls(*(group[field] for field in cls._fields))


class _Expression(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


@lru_cache(maxsize=1024)
def describe_group(group: Graph) -> Description:
    ops = [node.op.name for node in group.nodes if not is_free(node)]
    return Description(formula(group), ops, _types(group.output_types), _precision(group), *traffic(group))


def describe_call(call: FunctionCall) -> Description:
    fields = ", ".join(f"{{{position}}}" for position in range(len(call.arguments)))
    arrays = (*call.arguments, *call.results)
    precision = str(max(arrays, key=lambda type: typical(type.nbytes)).dtype) if arrays else ""
    moved = sum(typical(type.nbytes) for type in arrays)
    return Description(
        f"{_escaped(call.name)}({fields})",
        [call.name],
        _types(call.results),
        precision,
        int(call_flops(call)),
        moved,
    )


def callee_owner(call: FunctionCall) -> str:
    return "its user's function" if call.foreign else "LAPACK" if is_lapack(call) else "a library's function"


def trip_count(index: LocalSize, *, is_conditional: bool) -> int | None:
    """The steps of a loop at the typical sizes, or None if its data decides."""
    return None if is_conditional or is_unbounded(index.high) else max(typical(index.high) + 1, 0)


def is_free(node: Node) -> bool:
    """Whether it is a source, or a view or a decoding of one array, which no kernel needs to store."""
    return node.op.role in (Role.SOURCE, Role.DECODE) or (node.op.role is Role.VIEW and len(node.args) == 1)


def masked_write(nodes: Sequence[Node], node: Node) -> tuple[int, int] | None:
    """If it is `x[box] = part` without control flow, which is a `where` of two pads: `x` and `part`."""
    if node.op is not prims.WHERE or any(nodes[arg].op is not prims.PAD for arg in node.args[:2]):
        return None
    mask, padded = (nodes[arg] for arg in node.args[:2])
    while mask.op in (prims.PAD, *IMPLICIT):
        mask = nodes[mask.args[0]]
    return (node.args[2], padded.args[0]) if _is_scalar(mask) else None


def _types(types: Sequence[TensorType]) -> list[str]:
    return [str(TensorType(dtype, tuple(map(typical, shape)))) for dtype, shape in types]


def formula(group: Graph) -> str:
    """A value that is used twice gets a name, so the text grows no faster than the graph."""
    nodes = group.nodes
    order = list(postorder(group.outputs, lambda id: nodes[id].args))
    uses = Counter(group.outputs)
    for id in reversed(order):
        for arg in nodes[id].args:
            uses[arg] += uses[id] if is_free(nodes[id]) else 1
    spelled: dict[int, _Expression] = {}
    bindings: list[str] = []
    for id in order:
        if write := masked_write(nodes, nodes[id]):
            spelled[id] = _Expression(f"update({', '.join(spelled[arg].text for arg in write)})")
        else:
            spelled[id] = _expression(nodes[id], [spelled[arg] for arg in nodes[id].args])
        if uses[id] > 1 and not is_free(nodes[id]):
            name = f"u{len(bindings) + 1}"
            bindings.append(f"{name} = {spelled[id].text}")
            spelled[id] = _Expression(name)
    results = ", ".join(spelled[id].text for id in group.outputs)
    return f"{results} where {'; '.join(bindings)}" if bindings else results


def _expression(node: Node, args: Sequence[_Expression]) -> _Expression:
    op, rank = node.op, len(node.type.shape)
    if op in (*IMPLICIT, prims.RESULT):
        return args[0]
    if op in _INFIX:
        symbol, level = _INFIX[op]
        # Products are always bracketed, since their order is what many rules change.
        left = level + (op is prims.MATMUL or (" @ " in args[0].text and level == _PRODUCT))
        return _Expression(f"{args[0].within(left)} {symbol} {args[1].within(level + 1)}", level)
    if op is prims.NEGATIVE:
        return _Expression(f"-{args[0].within(_ATOM)}", _UNARY)
    if op is prims.PERMUTE_DIMS and node.axes == (*range(rank - 2), rank - 1, rank - 2):
        return _Expression(f"{args[0].within(_ATOM)}.T")
    if op is prims.SLICE:
        return _Expression(f"{args[0].within(_ATOM).removesuffix('[…]')}[…]")
    if not args:
        return _Expression(_source(node))
    if isinstance(node.attrs, Blocks):  # A weight's codes stand for its scales and zero points too.
        args = args[:-2]
    name = node.type.dtype if op is prims.ASTYPE else "permute" if op is prims.PERMUTE_DIMS else op.name
    name = _escaped(node.attrs.name) if isinstance(node.attrs, FunctionCall) else name
    return _Expression(f"{name}({', '.join(arg.text for arg in args)})")


def _escaped(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")


def _is_scalar(node: Node) -> bool:
    return node.op is prims.FILL or (node.op is prims.CONSTANT and node.type.elements == 1)


def _source(node: Node) -> str:
    if node.op is prims.INPUT:
        return f"{{{node.position}}}"
    if _is_scalar(node):
        value: Any = from_bytes(node.data, node.type.dtype)[0]
        return f"{float(value):.4g}" if node.type.dtype.is_float else str(value)
    return node.op.name


def _precision(group: Graph) -> str:
    """For a product, the formats that its operands come in. Otherwise the dtype that most of the work is done in."""
    nodes = group.nodes
    products = [node for node in nodes if node.op.role is Role.CONTRACTION]
    if products:
        return ", ".join(dict.fromkeys(_product_precision(nodes, node) for node in products))
    work: Counter[str] = Counter()
    for node in (node for node in nodes if not is_free(node)):
        # A comparison works in its operands' dtype, and a selection or a gather in its result's.
        is_moving = node.op in (prims.WHERE, prims.ASTYPE) or node.op.takes_indices
        type = node.type if is_moving else nodes[node.args[0]].type
        work[str(type.dtype)] += typical(type.elements)
    return max(work, key=work.__getitem__, default=str(group.output_types[0].dtype))


def _product_precision(nodes: Sequence[Node], product: Node) -> str:
    def format_of(id: int) -> str:
        node = nodes[id]
        while node.args and (
            node.op.is_free_view or node.op is prims.PAD or _widens(node, nodes[node.args[0]])
        ):
            node = nodes[node.args[0]]
        return f"int{node.attrs.bits}" if isinstance(node.attrs, Blocks) else str(node.type.dtype)

    right = f"int{product.attrs.bits}" if isinstance(product.attrs, Blocks) else format_of(product.args[1])
    left = format_of(product.args[0])
    return left if left == right == str(product.type.dtype) else f"{left} x {right}"


def _widens(node: Node, operand: Node) -> bool:
    return node.op is prims.ASTYPE and node.type.dtype.itemsize > operand.type.dtype.itemsize
