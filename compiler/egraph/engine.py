"""A graph inside egglog: loading it, running rules on it, and reading it back. All calls to egglog are here."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import zyxc.rules as rules
from zyxc.compiler.egraph.attribution import find_eliminations, find_makers, made_terms, recording
from zyxc.compiler.egraph.egglog_import import bindings
from zyxc.compiler.egraph.egraph import Contents, Term
from zyxc.compiler.egraph.loading import Equality, Tables, loader_rules
from zyxc.compiler.egraph.terms import CONSTRUCTORS, Field, SideTable, datatype, from_term
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Graph

MAX_ANALYSIS_ROUNDS = 64
"""A fact moves one node in a round. Without a bound, a long chain of views would cost a round for each."""
_MFD_CLOEXEC = 1

_idle = threading.local()
"""Its `egraph` has its `sources` loaded, and no graph. Loading rules takes longer than saturating most graphs."""


def _never_free_idle() -> None:
    """To free an e-graph is to wait for egglog's threads, which a forked child does not have."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(vars(_idle).get("egraph")))


os.register_at_fork(after_in_child=_never_free_idle)


@contextmanager
def load(graph: Graph, sources: Iterable[str]) -> Iterator[EgglogEngine]:
    """An engine that holds `graph` and the rules of `sources`, until the block ends."""
    sources = tuple(sources)
    idle = vars(_idle)  # The sources and the e-graph are taken out while the engine is in use.
    if idle.pop("sources", None) != sources:
        idle["egraph"] = bindings.EGraph()
        idle["library"] = [rule for source in sources for rule in rules.named_rules(source)]
        for source in (datatype(), *map(_separated, map(recording, sources)), *loader_rules()):
            _execute(idle["egraph"], source)
    egraph = idle.pop("egraph")
    _execute(egraph, "(push)")
    yield EgglogEngine(egraph, graph, idle["library"])
    # After an error its state is unknown, so it is kept only on this path.
    _execute(egraph, "(pop)")
    idle.update(egraph=egraph, sources=sources)


def _separated(source: str) -> str:
    """`source`, in which each named rule has a rule set of its own, so that it can be left out of a run."""
    for rule in rules.named_rules(source):
        alone = re.sub(r":ruleset [\w-]+", f":ruleset rule-{rule.name}", rule.text)
        source = source.replace(rule.text, f"(ruleset rule-{rule.name})\n{alone}")
    return source


@contextmanager
def _as_file(text: str) -> Iterator[str]:
    """The path of a file that holds `text`. On Linux it is in memory, so that a search needs no room on any disk."""
    if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
        # A Python that was built for old systems, as conda-forge's is, has no `os.memfd_create`.
        if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"zyxc", _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            print(text, end="", file=file, flush=True)
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="zyxc-") as named:
            print(text, end="", file=named, flush=True)
            yield named.name


class EgglogEngine:
    def __init__(self, egraph: bindings.EGraph, graph: Graph, library: Sequence[rules.NamedRule]) -> None:
        self._egraph, self._graph, self._library = egraph, graph, library
        self._rulesets: dict[tuple[str, ...], str] = {}
        self._execute = partial(_execute, egraph)
        self._table = SideTable()
        self._is_marked = False
        self._tables, self._equalities = Tables(graph, self._table), list[Equality]()
        self.builder = self._tables.builder
        """It has every node that was loaded. `equate` loads those that were added to it since."""
        self._load()

    def equate(self, equalities: Sequence[Equality]) -> None:
        self._equalities += equalities
        self._tables.equate(equalities)
        self._load()

    def _load(self) -> None:
        for relation, rows in self._tables.take_rows().items():
            with _as_file("".join("\t".join(map(str, row)) + "\n" for row in rows)) as path:
                quoted = path.replace("\\", "\\\\").replace('"', '\\"')
                self._execute(f'(input {relation} "{quoted}")')
        self._execute("(run-schedule (saturate (run load-lists)) (run load))")

    def run(self, tag: str, without: Container[str] = ()) -> tuple[bool, Counter[str]]:
        """Applies each rule with a tag once, everywhere. Says whether anything changed, and what matched anew."""
        names = (rule.name for rule in self._library if rule.tag == tag and rule.name not in without)
        parts = (tag, *(f"rule-{name}" for name in names))
        if parts not in self._rulesets:
            self._rulesets[parts] = f"rules-{len(self._rulesets)}"
            self._execute(f"(unstable-combined-ruleset {self._rulesets[parts]} {' '.join(parts)})")
        [output] = self._execute(f"(run-schedule (run {self._rulesets[parts]}))")
        return output.report.updated, +Counter(output.report.num_matches_per_rule)

    def analyse(self) -> None:
        # egglog's `repeat` goes on when nothing changes any more, and an idle round still visits every rule.
        for _ in range(MAX_ANALYSIS_ROUNDS):
            [output] = self._execute("(run-schedule (run analysis))")
            if not output.report.updated:
                break

    def term_count(self) -> int:
        return self._rows_in(CONSTRUCTORS)

    def mark(self) -> int:
        """Terms that are added from now on are read back as regrouped. Gives the number of classes so far."""
        self._execute("(run-schedule (run mark))")
        self._is_marked = True
        return self.marked_classes()

    def marked_classes(self) -> int:
        """Fewer than were marked, if rules have since merged some."""
        return self._rows_in({"marked"})

    def _rows_in(self, tables: Container[str]) -> int:
        [output] = self._execute("(print-size)")
        return sum(size for name, size in output.sizes if name in tables)

    def read(self, with_added_nodes: bool = False) -> Contents:
        egraph, table = self._egraph, self._table
        tables = egraph.freeze().functions
        classes: dict[bindings.Value, int] = {}

        def number(value: bindings.Value) -> int:
            return classes.setdefault(value, len(classes))

        def size(value: bindings.Value) -> Any:
            return table.size(egraph.value_to_i64(value))

        readers: dict[Field, Callable[[bindings.Value], Any]] = {
            Field.TERM: number,
            Field.OP: cache(lambda value: prims.PRIMITIVES[egraph.value_to_string(value)]),
            Field.DTYPE: cache(lambda value: DType(egraph.value_to_string(value))),
            Field.TEXT: cache(egraph.value_to_string),
            Field.INT: egraph.value_to_i64,
            Field.SIZE: size,
            Field.SIZES: cache(lambda value: tuple(map(size, egraph.value_to_vec(value)))),
            Field.OPAQUE: lambda value: table.values[egraph.value_to_i64(value)],
        }
        nodes = {egraph.value_to_i64(row.inputs[0]): row.output for row in tables["Node"].rows}
        node_classes = [number(nodes[id]) for id in range(len(self.builder.nodes))]
        terms: list[Term] = []
        regrouped = set()
        for name, constructor in CONSTRUCTORS.items():
            fields = [readers[field] for field in constructor.fields]
            marked = {tuple(row.inputs) for row in tables[f"{name}-marked"].rows}
            for row in tables[name].rows:
                if self._is_marked and tuple(row.inputs) not in marked:
                    regrouped.add(len(terms))
                values = [read(value) for read, value in zip(fields, row.inputs, strict=True)]
                terms.append((number(row.output), *from_term(name, values)))
        edges = (row.inputs for row in tables["fusible"].rows)
        fusible = {(classes[a], classes[b], readers[Field.TEXT](kind)) for a, b, kind in edges}
        records: defaultdict[tuple[int, int], set[str]] = defaultdict(set)
        for owner, rule, operand in (row.inputs for row in tables["rewrote"].rows):
            records[number(owner), number(operand)].add(readers[Field.TEXT](rule))
        resorts = {(number(row.inputs[0]), number(row.inputs[1])) for row in tables["last-resort"].rows}
        for equality in self._equalities:
            for key in made_terms(self.builder.value(equality.right), equality.args, node_classes):
                records[key].add(equality.rule)
        makers = find_makers(self._graph, terms, node_classes, records)
        node_classes = node_classes if with_added_nodes else node_classes[: len(self._graph.nodes)]
        eliminations = find_eliminations(node_classes[: len(self._graph.nodes)], records)
        return Contents(
            terms, node_classes, fusible, makers, _last_resorts(terms, resorts), regrouped, eliminations
        )


def _last_resorts(terms: Sequence[Term], rows: set[tuple[int, int]]) -> set[int]:
    """The places of the terms that the `rows` of `last-resort` stand for. Each names a class and an operand."""
    return {
        place
        for place, (owner, op, args, _) in enumerate(terms)
        if op in (prims.SLICE, prims.TAKE, prims.MATMUL, prims.SUM)
        and any((owner, arg) in rows for arg in args)
    }


def _execute(egraph: bindings.EGraph, program: str) -> list[Any]:
    return egraph.run_program(*egraph.parse_program(program))
