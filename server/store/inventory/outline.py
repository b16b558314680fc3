"""What a plan computes, in a few words: the types of its inputs and outputs, and its main ops.

It comes from the canonical graph, so it holds none of the user's names.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.graph import Role, TensorType
from zyxc.compiler.ir.primitives import PRIMITIVES
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import Recipe, decode_saved
from zyxc.server.protocol import Json
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.sql import Execute

MOST_TYPES = 8
MOST_OPS = 12

_TELLING_ROLES = (
    Role.CONTROL,
    Role.ATTENTION,
    Role.CONTRACTION,
    Role.DECODE,
    Role.SORT,
    Role.SCAN,
    Role.SCATTER,
    Role.GATHER,
    Role.REDUCTION,
)
"""Those that say the most about a graph come first."""
_PLUMBING = ("result", "bind", "check")


@dataclass(frozen=True)
class Arrays:
    count: int = 0
    bytes: int = 0
    """At the typical sizes."""
    types: dict[str, int] = field(default_factory=dict)
    """How many have each of the first few types."""

    @classmethod
    def of(cls, types: Iterable[TensorType]) -> "Arrays":
        counts = Counter(types)
        size = sum(count * typical(type.nbytes) for type, count in counts.items())
        return cls(counts.total(), size, {str(type): counts[type] for type in list(counts)[:MOST_TYPES]})


@dataclass(frozen=True)
class PlanOutline:
    """It is empty for a plan that cannot be read."""

    inputs: Arrays = Arrays()
    """Those that each call passes."""
    frozen: Arrays = Arrays()
    outputs: Arrays = Arrays()
    ops: dict[str, int] = field(default_factory=dict)
    """How often the graph has each of its main ops."""

    @classmethod
    def of(cls, plan: Plan | Recipe) -> "PlanOutline":
        inputs, frozen = (
            Arrays.of(x.type for x in plan.inputs if x.frozen == is_frozen) for is_frozen in (False, True)
        )
        return cls(inputs, frozen, Arrays.of(plan.outputs), _main_ops(_document(plan)))

    @classmethod
    def from_text(cls, text: str | None) -> "PlanOutline":
        if text is None:
            return cls()
        given = json.loads(text)
        return cls(
            Arrays(**given["inputs"]), Arrays(**given["frozen"]), Arrays(**given["outputs"]), given["ops"]
        )

    def keywords(self, key: CacheKey) -> str:
        """What a search looks through, beside the label."""
        types = (*self.inputs.types, *self.frozen.types, *self.outputs.types)
        return " ".join((str(key.target), key.numerics, *types, *self.ops)).casefold()


def read_outline(data: object) -> PlanOutline:
    """Of a plan's file, whichever release made it."""
    with suppress(BadInputError):
        if isinstance(data, bytes):
            return PlanOutline.of(decode_saved(data)[0])
    return PlanOutline()


def write_outline(execute: Execute, key: CacheKey, outline: PlanOutline) -> None:
    execute(
        "UPDATE plans SET outline = ?, keywords = ? WHERE id = ?",
        (json.dumps(asdict(outline)), outline.keywords(key), key.id),
    )


def _document(plan: Plan | Recipe) -> Json:
    if isinstance(plan, Plan):
        return dict(json.loads(plan.graph))
    from zyxc.compiler.ir.graph_json import write_graph  # Here, since it loads all the ops.

    return write_graph(plan.graph)


def _main_ops(document: Json) -> dict[str, int]:
    """Views and constants count only in a graph that has nothing else."""
    counts = Counter(name for name in _op_names(document) if name not in _PLUMBING)
    roles = {name: PRIMITIVES[name].role if name in PRIMITIVES else Role.SOURCE for name in counts}
    working = [name for name in counts if roles[name] not in (Role.SOURCE, Role.VIEW)] or counts

    def rank(name: str) -> tuple[int, int, str]:
        return (*_TELLING_ROLES, roles[name]).index(roles[name]), -counts[name], name

    return {name: counts[name] for name in sorted(working, key=rank)[:MOST_OPS]}


def _op_names(document: Json) -> Iterator[str]:
    """Of the graph's nodes, and those of its loops and branches."""
    for node in document.get("nodes", ()):
        yield node["op"]
        for value in node.get("attrs", {}).values():
            if isinstance(value, dict):
                yield from _op_names(value)
