"""The primitives that only steer differentiation. Each is its first argument, and the compiler sees none.

stop_gradient     x
watch             x (tag,)                      a node apart from x and from other tags
with_derivatives  y a [b] (derivatives, attrs)  y, as a function of a and b with these derivatives
"""

from typing import Any

from zyxc.compiler.ir.primitives.definition import Derivative, Primitive, Role
from zyxc.compiler.ir.symbolic import Symbolic


def _marker(*derivatives: Derivative | None) -> Primitive:
    return Primitive(Role.MARKER, lambda x, *rest: x, lambda x, *rest: x, derivatives)


def _given(position: int) -> Derivative:
    # It gets the marker as the result, so that higher derivatives go by the same rules.
    def derivative(g: Symbolic, y: Symbolic, unmarked: Symbolic, *rest: Any) -> Symbolic:
        *operands, derivatives, attrs = rest
        given: Derivative = derivatives[position]
        return given(g, y, *operands, *attrs)

    return derivative


MARKERS: dict[str, Primitive] = {
    "stop_gradient": _marker(None),
    "watch": _marker(lambda g, y, x, tag: g),
    "with_derivatives": _marker(None, _given(0), _given(1)),
}
