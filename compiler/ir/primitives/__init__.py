"""The primitives, which are all that the compiler knows: each one's type rule, reference and derivatives.

Primitives never promote or broadcast: the ops in `ops/` spell that out. Where a primitive has the name of a
public op, it means the same. Each family's file lists the arguments and attributes of its members.
"""

from zyxc.compiler.ir.primitives.attention import ATTENTION
from zyxc.compiler.ir.primitives.definition import Primitive, Role
from zyxc.compiler.ir.primitives.elementwise import ELEMENTWISE, NEGATIVE_POWER
from zyxc.compiler.ir.primitives.indexing import INDEXING, index_problem
from zyxc.compiler.ir.primitives.markers import MARKERS
from zyxc.compiler.ir.primitives.reductions import REDUCTIONS, reduction_identity
from zyxc.compiler.ir.primitives.sources import SOURCES
from zyxc.compiler.ir.primitives.views import VIEWS

__all__ = [
    "ATTENTION",
    "MARKERS",
    "NEGATIVE_POWER",
    "PRIMITIVES",
    "Primitive",
    "Role",
    "index_problem",
    "reduction_identity",
]

PRIMITIVES: dict[str, Primitive] = SOURCES | ELEMENTWISE | VIEWS | INDEXING | REDUCTIONS | ATTENTION | MARKERS
