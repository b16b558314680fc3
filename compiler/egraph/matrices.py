"""Saturates the products with inverses of one graph, in an e-graph whose terms are whole matrices."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import zyxc.rules as rules
from zyxc.compiler.egraph.attribution import expression_at
from zyxc.compiler.egraph.egglog_import import bindings

MOST_ROUNDS = 12
MOST_TERMS = 400

_OPERANDS = {
    "Given": 0,
    "Transposed": 1,
    "Scaled": 1,
    "Product": 2,
    "Inverse": 1,
    "Solve": 2,
    "SolveRight": 2,
}


class MatrixTerm(NamedTuple):
    constructor: str
    operands: tuple[int, ...]
    node: int | None = None
    """Of the graph, for a `Given` or a `Scaled`."""


class MatrixEGraph(NamedTuple):
    classes: list[list[MatrixTerm]]
    written: list[int]
    """The class of each term that it started with."""
    matches: Counter[str]
    makers: Mapping[tuple[int, MatrixTerm], Sequence[str]]
    """For a class and one of its terms that it did not start with, the rules that put it there."""


def saturate_matrices(written: Sequence[MatrixTerm]) -> MatrixEGraph:
    """The operands of the `written` terms are the positions of earlier ones."""
    egraph, matches = bindings.EGraph(), Counter[str]()

    def execute(program: str) -> list[Any]:
        return egraph.run_program(*egraph.parse_program(program))

    source = rules.source(rules.INVERSES)
    execute(_recording(source))
    for number, (constructor, operands, node) in enumerate(written):
        fields = [*(f"$m{operand}" for operand in operands), *([] if node is None else [str(node)])]
        execute(f"(let $m{number} ({constructor} {' '.join(fields)})) (set (Node {number}) $m{number})")
    for _ in range(MOST_ROUNDS):
        run, sizes = execute("(run-schedule (run regrouping)) (print-size)")
        matches.update(run.report.num_matches_per_rule)
        if not run.report.updated or sum(n for name, n in sizes.sizes if name in _OPERANDS) > MOST_TERMS:
            break

    tables, numbers = egraph.freeze().functions, dict[bindings.Value, int]()

    def class_of(value: bindings.Value) -> int:
        return numbers.setdefault(value, len(numbers))

    found = []
    for constructor, count in _OPERANDS.items():
        for row in tables[constructor].rows:
            operands, rest = (
                tuple(map(class_of, row.inputs[:count])),
                map(egraph.value_to_i64, row.inputs[count:]),
            )
            found.append((class_of(row.output), MatrixTerm(constructor, operands, *rest)))
    classes: list[list[MatrixTerm]] = [[] for _ in numbers]
    for owner, term in found:
        classes[owner].append(term)
    starts = {egraph.value_to_i64(row.inputs[0]): class_of(row.output) for row in tables["Node"].rows}
    named = Counter({rule.name: matches[rule.name] for rule in rules.named_rules(source)})
    own = [starts[number] for number in range(len(written))]
    given = {term._replace(operands=tuple(own[x] for x in term.operands)) for term in written}
    records: dict[tuple[int, str, int], list[str]] = {}
    for made, rule, head, operand in (row.inputs for row in tables["rewrote"].rows):
        key = class_of(made), egraph.value_to_string(head), class_of(operand)
        records.setdefault(key, []).append(egraph.value_to_string(rule))
    makers = {
        (owner, term): records.get((owner, term.constructor, term.operands[0]), [])
        for owner, term in found
        if term.operands and term not in given
    }
    return MatrixEGraph(classes, own, +named, makers)


def _recording(source: str) -> str:
    """`source`, in which each named rule also notes the term that it adds, as a row of `rewrote`."""
    for rule in rules.named_rules(source):
        if union := re.search(r"\(union (\w+) \((\w+) ", rule.text):
            operand = expression_at(rule.text[union.end() :])
            note = f'(rewrote {union[1]} "{rule.name}" "{union[2]}" {operand}) '
            source = source.replace(rule.text, rule.text.replace(union[0], note + union[0]))
    return source
