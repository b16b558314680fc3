"""A graph inside egglog: loading it, running rules on it, and reading it back.

All calls to egglog are here. A graph goes in as tables that loader rules turn into terms, which takes linear
time, where a command for each node takes quadratic time.
"""

from __future__ import annotations

import re
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from egglog import bindings

from zyxc import rules
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.sizes import Shape, typical
from zyxc.compiler.search.egraph import Contents, Term
from zyxc.compiler.search.facts import TABLES, graph_facts
from zyxc.compiler.search.forms import other_forms
from zyxc.compiler.search.terms import CONSTRUCTORS, Field, SideTable, from_term, to_term

MAX_ANALYSIS_ROUNDS = 64
"""A fact moves one node in a round. Without a bound, a long chain of views would cost a round for each."""

_LOADER = """
(ruleset load-lists)
(ruleset load)
(constructor Node (i64) Term)
(function list (i64) Ints :merge old)
(set (list 0) (vec-empty))
(relation list-row (i64 i64 i64))
(relation size-row (i64 f64))
(relation type-row (i64 String i64))
(rule ((list-row id front last) (= v (list front))) ((set (list id) (vec-push v last))) :ruleset load-lists)
(rule ((size-row code value)) ((set (typical code) value)) :ruleset load)
(rule ((type-row id t s) (= v (list s)))
      ((set (dtype (Node id)) t) (set (shape (Node id)) v)) :ruleset load)
"""


_idle = threading.local()
"""Its `egraph` has its `sources` loaded, and no graph. Loading rules takes longer than saturating most graphs."""


@contextmanager
def load(graph: Graph, sources: Iterable[str]) -> Iterator[Engine]:
    """An engine that holds `graph` and the rules of `sources`, until the block ends."""
    sources = tuple(sources)
    idle = vars(_idle)
    if idle.pop("sources", None) != sources:
        idle["egraph"] = bindings.EGraph()
        loaders = (_LOADER, *map(_term_loader, CONSTRUCTORS), *map(_fact_loader, TABLES))
        for source in (*map(_recording, sources), *loaders):
            _execute(idle["egraph"], source)
    egraph = idle.pop("egraph")
    _execute(egraph, "(push)")
    yield Engine(egraph, graph)
    # After an error its state is unknown, so it is kept only on this path.
    _execute(egraph, "(pop)")
    idle.update(egraph=egraph, sources=sources)


class Engine:
    def __init__(self, egraph: bindings.EGraph, graph: Graph) -> None:
        self._egraph, self._graph = egraph, graph
        self._execute = partial(_execute, egraph)
        self._table = SideTable()
        with tempfile.TemporaryDirectory(prefix="zyxc-") as folder:
            for relation, rows in _Tables(graph, self._table).rows.items():
                path = Path(folder, f"{relation}.tsv")
                path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
                quoted = str(path).replace("\\", "\\\\").replace('"', '\\"')
                self._execute(f'(input {relation} "{quoted}")')
        self._execute("(run-schedule (saturate (run load-lists)) (run load))")

    def run(self, ruleset: str) -> tuple[bool, Counter[str]]:
        """Applies each rule of a set once, everywhere. Says whether anything changed, and what matched."""
        [output] = self._execute(f"(run-schedule (run {ruleset}))")
        return output.report.updated, +Counter(output.report.num_matches_per_rule)

    def analyse(self) -> None:
        self._execute(f"(run-schedule (repeat {MAX_ANALYSIS_ROUNDS} (run analysis)))")

    def term_count(self) -> int:
        [output] = self._execute("(print-size)")
        return sum(size for name, size in output.sizes if name in CONSTRUCTORS)

    def read(self) -> Contents:
        egraph, table = self._egraph, self._table
        tables = egraph.freeze().functions
        classes: dict[bindings.Value, int] = {}

        def number(value: bindings.Value) -> int:
            return classes.setdefault(value, len(classes))

        def size(value: bindings.Value) -> Any:
            return table.size(egraph.value_to_i64(value))

        readers: dict[Field, Callable[[bindings.Value], Any]] = {
            Field.TERM: number,
            Field.TEXT: cache(egraph.value_to_string),
            Field.INT: egraph.value_to_i64,
            Field.SIZE: size,
            Field.SIZES: cache(lambda value: tuple(map(size, egraph.value_to_vec(value)))),
            Field.OPAQUE: lambda value: table.values[egraph.value_to_i64(value)],
        }
        nodes = {egraph.value_to_i64(row.inputs[0]): row.output for row in tables["Node"].rows}
        node_classes = [number(nodes[id]) for id in range(len(self._graph.nodes))]
        terms = []
        for name, constructor in CONSTRUCTORS.items():
            fields = [readers[field] for field in constructor.fields]
            for row in tables[name].rows:
                values = [read(value) for read, value in zip(fields, row.inputs, strict=True)]
                terms.append((number(row.output), *from_term(name, values)))
        edges = (row.inputs for row in tables["fusible"].rows)
        fusible = {(classes[a], classes[b], readers[Field.TEXT](kind)) for a, b, kind in edges}
        records: defaultdict[tuple[int, int], set[str]] = defaultdict(set)
        for owner, rule, operand in (row.inputs for row in tables["rewrote"].rows):
            records[number(owner), number(operand)].add(readers[Field.TEXT](rule))
        resorts = {tuple(map(number, row.inputs)) for row in tables["last-resort"].rows}
        last_resorts = {
            place
            for place, (owner, op, args, _) in enumerate(terms)
            if op in ("slice", "take", "multiply", "divide") and any((owner, arg) in resorts for arg in args)
        }
        makers = self._makers(terms, node_classes, records)
        return Contents(terms, node_classes, fusible, makers, last_resorts)

    def _makers(
        self, terms: Sequence[Term], classes: Sequence[int], records: Mapping[tuple[int, int], set[str]]
    ) -> dict[int, tuple[str, ...]]:
        written = {(n.op, tuple(classes[arg] for arg in n.args), n.attrs) for n in self._graph.nodes}
        makers = {}
        for place, (owner, op, args, attrs) in enumerate(terms):
            names = records.get((owner, args[0] if args else owner)) or records.get((owner, owner))
            if names and (op, args, attrs) not in written:
                makers[place] = tuple(sorted(names))
        return makers


def _execute(egraph: bindings.EGraph, program: str) -> list[Any]:
    return egraph.run_program(*egraph.parse_program(program))


def _recording(source: str) -> str:
    """`source`, in which each named rule also notes what it adds to a class."""
    for rule in rules.named_rules(source):
        text = rule.text
        for union in reversed(list(re.finditer(r"\(union (\w+)\s+", text))):
            operand = _first_operand(text[union.end() :]) or union[1]
            text = (
                f'{text[: union.start()]}(rewrote {union[1]} "{rule.name}" {operand}) {text[union.start() :]}'
            )
        source = source.replace(rule.text, text)
    return source


def _first_operand(text: str) -> str | None:
    """That of the term with which `text` begins, unless it is a variable or a shorthand."""
    head = re.match(r"\((\w+)\s+", text)
    if not head or head[1] not in CONSTRUCTORS or Field.TERM not in CONSTRUCTORS[head[1]].fields:
        return None
    place = CONSTRUCTORS[head[1]].fields.index(Field.TERM)
    tokens: list[str] = []
    for token in re.findall(r"[()]|[^\s()]+", text[head.end() :])[place:]:
        tokens.append(token)
        if tokens.count("(") == tokens.count(")"):
            break
    return " ".join(tokens)


def _fact_loader(name: str) -> str:
    """A table with a row for each fact of one kind, and the rule that states them."""
    sorts = TABLES[name].replace("->", "").split()
    columns = [f"c{i}" for i in range(len(sorts))]
    values = [
        f"(Node {column})" if sort == "Term" else column for sort, column in zip(sorts, columns, strict=True)
    ]
    is_function = "->" in TABLES[name]
    fact = f"(set ({name} {values[0]}) {values[1]})" if is_function else f"({name} {' '.join(values)})"
    return f"""
        (relation {name}-row ({" ".join(sorts).replace("Term", "i64")}))
        (rule (({name}-row {" ".join(columns)})) ({fact}) :ruleset load)
    """


def _term_loader(name: str) -> str:
    """A table with a row for each term of one constructor, and the rule that makes the terms."""
    fields = CONSTRUCTORS[name].fields
    sorts = " ".join("String" if field is Field.TEXT else "i64" for field in fields)
    columns = " ".join(f"c{i}" for i in range(len(fields)))
    lists = " ".join(f"(= v{i} (list c{i}))" for i, field in enumerate(fields) if field is Field.SIZES)
    forms = {Field.TERM: "(Node c{})", Field.SIZES: "v{}"}
    args = " ".join(forms.get(field, "c{}").format(i) for i, field in enumerate(fields))
    return f"""
        (relation {name}-row (i64 {sorts}))
        (rule (({name}-row id {columns}) {lists}) ((union (Node id) ({name} {args}))) :ruleset load)
    """


class _Tables:
    """A graph as the rows that the loader rules read."""

    def __init__(self, graph: Graph, table: SideTable) -> None:
        self.rows: defaultdict[str, list[Sequence[object]]] = defaultdict(list)
        self._table = table
        self._lists: dict[Shape, int] = {(): 0}
        writers: dict[Field, Callable[[Any], object]] = {
            Field.SIZE: table.size_code,
            Field.SIZES: self._list,
            Field.OPAQUE: table.number,
        }
        forms = other_forms(graph)
        for id, node in enumerate(forms.graph.nodes):
            name, values = to_term(node)
            fields = zip(CONSTRUCTORS[name].fields, values, strict=True)
            self.rows[f"{name}-row"].append([id, *(writers.get(field, str)(v) for field, v in fields)])
            self.rows["type-row"].append((id, node.type.dtype, self._list(node.type.shape)))
        for name, row in graph_facts(graph, forms):
            self.rows[f"{name}-row"].append(row)
        sizes = {size for shape in self._lists for size in shape}
        self.rows["size-row"] += [(table.size_code(size), float(typical(size))) for size in sizes]

    def _list(self, sizes: Shape) -> int:
        if sizes not in self._lists:
            front = self._list(sizes[:-1])
            self._lists[sizes] = len(self._lists)
            self.rows["list-row"].append((self._lists[sizes], front, self._table.size_code(sizes[-1])))
        return self._lists[sizes]
