"""Spells a user's rule as one line, for reports."""

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import UserRule
from zyxc.compiler.report.formula import formula
from zyxc.compiler.user_rules.pattern import LEFT, RIGHT, side_of

_LETTERS = "abcdefghijklmnopqrst"


def identity(rule: UserRule) -> str:
    """A formula leaves reshapes out, which is said if one does more than add or drop axes of 1."""
    nodes, count = rule.sides.nodes, len(rule.sides.inputs)
    names = _LETTERS[:count] if count <= len(_LETTERS) else [f"x{number}" for number in range(count)]
    text = " = ".join(formula(side_of(rule.sides, side)).format(*names) for side in (LEFT, RIGHT))

    def axes(id: int) -> list[object]:
        return [size for size in nodes[id].type.shape if size != 1]

    is_reshaped = any(x.op is prims.RESHAPE and axes(id) != axes(x.args[0]) for id, x in enumerate(nodes))
    return f"{text}, reshapes aside" if is_reshaped else text
