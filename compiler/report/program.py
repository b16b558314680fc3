"""Records a plan's steps as JSON, from which the graph as chosen is shown.

A record has `groups`, each a kernel's name with a `Description`, and the steps of `prepare` and of a `call`. A step is
`[group, arguments, results]`, so a block that repeats adds only numbers. A loop or a branch is an object with bodies.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.report.formula import Description

Json: TypeAlias = dict[str, Any]
Array: TypeAlias = int | str
"""The written node whose value it holds, or a name."""


def input_array(position: int) -> str:
    return f"input{position}"


def output_array(position: int) -> str:
    return f"output{position}"


class ProgramRecord:
    def __init__(self, known: Callable[[Any], Array | None]) -> None:
        """An array that is not `known` is a temporary, and gets the next number."""
        self._known = known
        self._temporaries: dict[Hashable, str] = {}
        self._numbers: dict[Hashable, int] = {}
        self._groups: list[Json] = []

    def array(self, key: Hashable) -> Array:
        if (known := self._known(key)) is not None:
            return known
        return self._temporaries.setdefault(key, f"t{len(self._temporaries) + 1}")

    def step(
        self,
        kernel: str | None,
        description: Description,
        args: Iterable[Hashable],
        results: Iterable[Hashable],
        *,
        is_guard: bool = False,
    ) -> list[Any]:
        """`kernel` is None for work that is inlined into a driver."""
        group = {"kernel": kernel, "guard": is_guard, **description._asdict()}
        number = self._numbers.setdefault(repr(group), len(self._groups))
        if number == len(self._groups):
            self._groups.append(group)
        return [number, list(map(self.array, args)), list(map(self.array, results))]

    def finish(self, prepare: Sequence[Any], call: Sequence[Any]) -> Json:
        return {"groups": self._groups, "prepare": prepare, "call": call}


def in_written_terms(
    explanation: Json, written: Graph, origins: Sequence[int], rewrites: Mapping[str, int]
) -> Json:
    """The explanation of a lowered graph, for the written one. Its nodes come from `origins`, by those `rewrites`."""

    def launch(known: Json) -> Json:
        keys = sorted(known.keys() & {"nodes", "views", "serves", "inputs"})
        mapped = {key: sorted({origins[id] for id in known[key]}) for key in keys}
        # To take an input apart is no op of the user's.
        return known | {
            key: [id for id in ids if key == "inputs" or written.nodes[id].args]
            for key, ids in mapped.items()
        }

    def step(each: Any) -> Any:
        if isinstance(each, dict):  # With control flow, no array is known by its node.
            return each
        # A lowered node holds only a part of a written one, such as its real part.
        return [each[0], *([f"v{x}" if isinstance(x, int) else x for x in arrays] for arrays in each[1:])]

    program = explanation["program"]
    return explanation | {
        "is_lowered": True,
        "rewrites": dict(Counter(rewrites) + Counter(explanation["rewrites"])),
        **{stage: list(map(launch, explanation[stage])) for stage in ("launches", "prepare")},
        "program": program | {stage: list(map(step, program[stage])) for stage in ("prepare", "call")},
    }
