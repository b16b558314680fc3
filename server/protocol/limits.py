"""How large a request to compile may be."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from zyxc.compiler.ir.errors import TooLargeError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.sizes import typical
from zyxc.server.protocol import MAX_BODY_BYTES, MAX_NESTING, CompileRequest, Json

SPARE_PRIMITIVES = 50_000
PRIMITIVES_EACH = 32


@dataclass(frozen=True)
class RequestLimits:
    body_bytes: int = MAX_BODY_BYTES
    nodes: int = 1_000_000
    """Inputs count too. It holds for the graph as it is written, and as primitives."""
    tensor_bytes: int = 256 << 30
    """Of an input or an output. What lies between them, as attention's scores do, may never be stored."""
    budget: float = 600

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            raise TooLargeError(f"the request's body is past the server's limit of {self.body_bytes:,} bytes")

    def check_request(self, request: CompileRequest) -> None:
        """Refuses what can be seen before the graph is built."""
        if request.options.budget > self.budget:
            raise TooLargeError(f"the budget is past the server's limit of {self.budget:g} seconds")
        lists = (request.graph.get(key) for key in ("inputs", "nodes"))
        self.check_nodes(sum(len(entries) for entries in lists if isinstance(entries, list)))
        _check_nesting(request.graph)

    def check_nodes(self, count: int) -> None:
        if count > self.nodes:
            raise TooLargeError(f"the graph is past the server's limit of {self.nodes:,} nodes")

    def check_primitives(self, written: int, count: int) -> None:
        """`written` counts nodes and their arguments. So a short body is never slow to refuse."""
        self.check_nodes(count)
        if count > SPARE_PRIMITIVES + PRIMITIVES_EACH * written:
            raise TooLargeError(
                f"the graph's ops expand past the server's limit of {SPARE_PRIMITIVES:,} nodes, and"
                f" {PRIMITIVES_EACH} more for each node and argument as written"
            )

    def check_tensors(self, graph: Graph) -> None:
        for type in (*(spec.type for spec in graph.inputs), *graph.output_types):
            if typical(type.nbytes) > self.tensor_bytes:
                raise TooLargeError(
                    f"{type} is past the server's limit of {self.tensor_bytes:,} bytes for a tensor"
                )


def _check_nesting(document: Json) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        members = (value.values() if isinstance(value, dict) else value for value in level)
        level = [member for member in chain.from_iterable(members) if isinstance(member, dict | list)]
        if not level:
            return
    raise TooLargeError(f"the graph is nested too deeply: the limit on nesting is {MAX_NESTING} levels")
