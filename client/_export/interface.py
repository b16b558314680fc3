"""What a C program sees of a plan: its sizes, and the arrays that it passes."""

from dataclasses import dataclass
from typing import NamedTuple

from zyxc._api.reserved_names import RANDOM_KEY, FoundAxis, found_axes
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import Symbol
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import Attachment

_KEY_TYPE, _LENGTH_TYPE = TensorType(DType.UINT64, (2,)), TensorType(DType.INT64, ())


class PassedArray(NamedTuple):
    name: str
    type: TensorType
    """Along an axis whose length depends on data, it has the room that the plan needs."""


@dataclass(frozen=True)
class CallInterface:
    """All is under the user's names. The bound inputs, the random key and the lengths are not among its arrays."""

    sizes: tuple[Symbol, ...]
    """By name, as a Program lists them."""
    inputs: tuple[PassedArray, ...]
    outputs: tuple[PassedArray, ...]
    found: tuple[FoundAxis, ...]
    """The axes of outputs whose lengths depend on data."""
    draws: bool
    """Whether each call needs a new random key."""

    @classmethod
    def of(cls, plan: Plan, attachment: Attachment) -> "CallInterface":
        names = {ours: theirs.expr for ours, theirs in zip(plan.sizes, attachment.sizes, strict=False)}
        inputs = {x.name: x.type for x in attachment.inputs if not x.frozen}
        types = (type.substitute(names) for type in plan.outputs)
        outputs = dict(zip(attachment.output_names, types, strict=True))
        found, draws = found_axes(outputs), RANDOM_KEY in inputs
        if inputs.pop(RANDOM_KEY, _KEY_TYPE) != _KEY_TYPE:
            raise BadValueError(f"input {RANDOM_KEY!r} must be {_KEY_TYPE}")
        lengths = [outputs.pop(x.length_name, None) for x in found]
        for x, type in zip(found, lengths, strict=True):
            if type != _LENGTH_TYPE or x.output not in outputs or x.axis >= len(outputs[x.output].shape):
                raise BadValueError(f"output {x.length_name!r} must be the int64 length of an output's axis")
        return cls(
            tuple(sorted(attachment.sizes, key=str)),
            tuple(map(PassedArray._make, inputs.items())),
            tuple(map(PassedArray._make, outputs.items())),
            tuple(found),
            draws,
        )

    @property
    def arrays(self) -> tuple[PassedArray, ...]:
        return self.inputs + self.outputs

    @property
    def output_numbers(self) -> dict[str, int]:
        """The place of each among `arrays`."""
        return {x.name: number for number, x in enumerate(self.outputs, len(self.inputs))}

    @property
    def max_rank(self) -> int:
        """At least 1, since C has no empty arrays."""
        return max([1, *(len(x.type.shape) for x in self.arrays)])
