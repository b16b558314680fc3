"""What a user may ask of a compile, beside the graph and the targets."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from zyxc.compiler.ir.errors import BadValueError

Numerics: TypeAlias = Literal["default", "strict"]


@dataclass(frozen=True)
class Options:
    numerics: Numerics = "default"
    budget: float = 3.0
    """Seconds to spend on timing kernels. With 0 the cost model decides alone."""

    def __post_init__(self) -> None:
        if self.numerics not in get_args(Numerics):
            raise BadValueError(f"numerics must be 'default' or 'strict', not {self.numerics!r}")
        is_number = isinstance(self.budget, int | float) and not isinstance(self.budget, bool)
        if not (is_number and 0 <= self.budget < math.inf):
            raise BadValueError(f"budget must be a number of seconds, 0 or more, not {self.budget!r}")
