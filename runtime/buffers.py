"""Numbers the buffers of a run: the constants, the prepared memory, the inputs, the outputs, and the checks."""

from zyxc.compiler.ir.sizes import Size, fixed
from zyxc.compiler.plan import Address, Plan, Space
from zyxc.runtime.native.steps import ARENA, NUMBER

_CONSTANTS, _PREPARED, _FIRST_INPUT = range(3)
_CHECK_BYTES = 8
"""The last buffer has a scalar of this size for each check."""


def lengths(plan: Plan) -> list[Size]:
    """In bytes."""
    return [*lengths_read(plan), *(type.nbytes for type in plan.outputs), _CHECK_BYTES * len(plan.checks)]


def lengths_read(plan: Plan) -> list[Size]:
    """The lengths of the buffers as far as the last input."""
    return [len(plan.constants), fixed(plan.prepared_bytes), *(spec.type.nbytes for spec in plan.inputs)]


def in_place(plan: Plan) -> set[int]:
    """The buffers of the outputs that may take an input's memory."""
    return {_FIRST_INPUT + len(plan.inputs) + x.donate for x in plan.inputs if x.donate is not None}


def accuracy_guard(plan: Plan) -> tuple[int, Size] | None:
    """Where the scalar of the plan's accuracy guard lies, if it has one."""
    last = Address(Space.OUTPUT, len(plan.outputs) + len(plan.checks) - 1, 0)
    return locate(plan, last) if plan.is_guarded else None


def locate(plan: Plan, address: Address) -> tuple[int, Size]:
    """The buffer that `address` lies in, and the offset into it."""
    position, offset = address.position, address.offset
    match address.space:
        case Space.ARENA:
            return ARENA, offset
        case Space.SIZE:
            return NUMBER, offset
        case Space.CONSTANT:
            return _CONSTANTS, offset
        case Space.PREPARED:
            return _PREPARED, offset
        case Space.INPUT:
            return _FIRST_INPUT + position, offset
        case Space.OUTPUT if position < len(plan.outputs):
            return _FIRST_INPUT + len(plan.inputs) + position, offset
        case Space.OUTPUT:
            scalars = _FIRST_INPUT + len(plan.inputs) + len(plan.outputs)
            return scalars, _CHECK_BYTES * (position - len(plan.outputs)) + offset
