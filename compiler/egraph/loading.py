"""Spells a graph as tables, and writes the egglog rules that turn their rows into terms and facts.

That takes linear time, where a command for each node takes quadratic time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from zyxc.compiler.egraph.facts import TABLES, Fact, graph_facts
from zyxc.compiler.egraph.forms import other_forms
from zyxc.compiler.egraph.terms import CONSTRUCTORS, Field, SideTable, to_term
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.sizes import Shape, Size, bounds, typical

_LOADER = """
(ruleset load-lists)
(ruleset load)
(ruleset mark)
(relation marked (Term))
(constructor Node (i64) Term)
(function list (i64) Ints :merge old)
(set (list 0) (vec-empty))
(relation list-row (i64 i64 i64))
(relation size-row (i64 f64))
(relation never-zero-row (i64))
(relation type-row (i64 String i64))
(relation equal-row (i64 i64))
(rule ((equal-row a b)) ((union (Node a) (Node b))) :ruleset load)
(rule ((list-row id front last) (= v (list front))) ((set (list id) (vec-push v last))) :ruleset load-lists)
(rule ((size-row code value)) ((set (typical code) value)) :ruleset load)
(rule ((never-zero-row code)) ((never-zero code)) :ruleset load)
(rule ((type-row id t s) (= v (list s)))
      ((set (dtype (Node id)) t) (set (shape (Node id)) v)) :ruleset load)
"""


class Equality(NamedTuple):
    """An instance of a user's rule, by the numbers of nodes."""

    rule: str
    left: int
    right: int
    args: tuple[int, ...]


def loader_rules() -> list[str]:
    """Sources that fill the e-graph from `Tables`: first run the rule set `load-lists` to its end, and then `load`.

    The rule set `mark` notes the terms and the classes that there are when it runs.
    """
    return [_LOADER, *map(_term_loader, CONSTRUCTORS), *map(_fact_loader, TABLES)]


def _fact_loader(name: str) -> str:
    """A table with a row for each fact of one kind, and the rule that states them."""
    sorts = TABLES[name].replace("->", "").split()
    columns = [f"c{i}" for i in range(len(sorts))]
    lists = " ".join(f"(= v{i} (list c{i}))" for i, sort in enumerate(sorts) if sort == "Ints")
    values = [
        {"Term": "(Node c{})", "Ints": "v{}"}.get(sort, "c{}").format(i) for i, sort in enumerate(sorts)
    ]
    is_function = "->" in TABLES[name]
    fact = f"(set ({name} {values[0]}) {values[1]})" if is_function else f"({name} {' '.join(values)})"
    return f"""
        (relation {name}-row ({" ".join(sort if sort in ("String", "f64") else "i64" for sort in sorts)}))
        (rule (({name}-row {" ".join(columns)}) {lists}) ({fact}) :ruleset load)
    """


def _term_loader(name: str) -> str:
    """A table with a row for each term of one constructor, the rule that makes the terms, and one that marks them."""
    fields, sorts = CONSTRUCTORS[name].fields, CONSTRUCTORS[name].sorts
    columns = " ".join(f"c{i}" for i in range(len(fields)))
    lists = " ".join(f"(= v{i} (list c{i}))" for i, field in enumerate(fields) if field is Field.SIZES)
    forms = {Field.TERM: "(Node c{})", Field.SIZES: "v{}"}
    args = " ".join(forms.get(field, "c{}").format(i) for i, field in enumerate(fields))
    return f"""
        (relation {name}-marked ({" ".join(sorts)}))
        (rule ((= e ({name} {columns}))) (({name}-marked {columns}) (marked e)) :ruleset mark)
        (relation {name}-row (i64 {" ".join(sort if sort == "String" else "i64" for sort in sorts)}))
        (rule (({name}-row id {columns}) {lists}) ((union (Node id) ({name} {args}))) :ruleset load)
    """


class Tables:
    """A graph as the rows that the loader rules read. Its `builder` takes further nodes."""

    def __init__(self, graph: Graph, table: SideTable) -> None:
        self._rows: defaultdict[str, list[Sequence[object]]] = defaultdict(list)
        self._table = table
        self._lists: dict[Shape, int] = {(): 0}
        self._sizes: set[Size] = set()
        forms = other_forms(graph)
        self.builder, self._spelled = Builder(graph.inputs, forms.graph.nodes), 0
        self._spell_nodes()
        self._state(graph_facts(graph, forms))

    def equate(self, equalities: Sequence[Equality]) -> None:
        added = range(self._spelled, len(self.builder.nodes))
        frozen = self.builder.finish([]).frozen_nodes
        self._spell_nodes()
        self._state(("changes", (id, float(id not in frozen))) for id in added)
        self._rows["equal-row"] += [(each.left, each.right) for each in equalities]

    def take_rows(self) -> dict[str, list[Sequence[object]]]:
        """By relation, those that were not taken before."""
        table, rows, sizes = self._table, self._rows, self._sizes
        rows["size-row"] += [(table.size_code(size), float(typical(size))) for size in sizes]
        rows["never-zero-row"] += [(table.size_code(size),) for size in sizes if bounds(size)[0] > 0]
        self._rows, self._sizes = defaultdict(list), set()
        return rows

    def _spell_nodes(self) -> None:
        writers: dict[Field, Callable[[Any], object]] = {
            Field.SIZE: self._table.size_code,
            Field.SIZES: self._list,
            Field.OPAQUE: self._table.number,
        }
        for id, node in enumerate(self.builder.nodes[self._spelled :], self._spelled):
            name, values = to_term(node)
            fields = zip(CONSTRUCTORS[name].fields, values, strict=True)
            self._rows[f"{name}-row"].append([id, *(writers.get(field, str)(v) for field, v in fields)])
            self._rows["type-row"].append((id, node.type.dtype, self._list(node.type.shape)))
        self._spelled = len(self.builder.nodes)

    def _state(self, facts: Iterable[Fact]) -> None:
        coders: dict[str, Callable[[Any], object]] = {"Size": self._size, "Ints": self._list}
        for name, row in facts:
            columns = zip(TABLES[name].replace("->", "").split(), row, strict=True)
            self._rows[f"{name}-row"].append([coders.get(sort, str)(value) for sort, value in columns])

    def _size(self, size: Size) -> int:
        self._sizes.add(size)
        return self._table.size_code(size)

    def _list(self, sizes: Shape) -> int:
        if sizes not in self._lists:
            front = self._list(sizes[:-1])
            self._lists[sizes] = len(self._lists)
            self._rows["list-row"].append((self._lists[sizes], front, self._size(sizes[-1])))
        return self._lists[sizes]
