"""Spells a user's rule as one line, for reports."""

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import from_bytes
from zyxc.compiler.ir.graph import Node, UserRule
from zyxc.compiler.ir.primitives.attributes import Elements, Extent, FunctionCall

LONGEST_TERM = 200
"""A value that is used twice is spelled twice, so without a limit the text could grow exponentially."""

_OPERATORS = {prims.ADD: "+", prims.SUBTRACT: "-", prims.MULTIPLY: "*", prims.DIVIDE: "/", prims.MATMUL: "@"}


def identity(rule: UserRule) -> str:
    """Broadcasts and the axes of reductions are left out."""
    nodes, texts = rule.sides.nodes, list[str]()
    for node in nodes:
        if node.op is prims.BROADCAST_TO and (operand := nodes[node.args[0]]).op is prims.RESHAPE:
            text = texts[operand.args[0]]
        else:
            text = _spell(node, [texts[arg] for arg in node.args])
        texts.append(text if len(text) <= LONGEST_TERM else "...")
    return " = ".join(_bare(texts[output]) for output in rule.sides.outputs)


def _spell(node: Node, args: list[str]) -> str:
    match node.attrs:
        case Elements(type, data):
            return str(from_bytes(data, type.dtype).squeeze())
        case Extent(size):
            return f"arange({size})" if node.op is prims.IOTA else f"({size})"
    if node.op is prims.INPUT:
        return f"x{node.position}"
    if node.op in (prims.BROADCAST_TO, prims.RESULT):
        return args[0]
    if node.op in _OPERATORS:
        return f"({args[0]} {_OPERATORS[node.op]} {args[1]})"
    name = node.attrs.name if isinstance(node.attrs, FunctionCall) else node.op.name
    return f"{name}({', '.join(map(_bare, args))})"


def _bare(text: str) -> str:
    return text[1:-1] if text.startswith("(") else text
