"""Finds out which rules made which terms, so that a plan can say which rewrites it uses."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence

import zyxc.rules as rules
from zyxc.compiler.egraph.egraph import Term
from zyxc.compiler.egraph.terms import CONSTRUCTORS, Field
from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.graph import Graph


def recording(source: str) -> str:
    """`source`, in which each named rule also notes what it adds to a class, as a row of `rewrote`."""
    for rule in rules.named_rules(source):
        if "(rewrote " in rule.text:
            continue
        text = rule.text
        for union in reversed(list(re.finditer(r"\(union (\w+)\s+", text))):
            before, owner, after = text[: union.start()], union[1], text[union.start() :]
            operand = _first_operand(text[union.end() :]) or owner
            text = f'{before}(rewrote {owner} "{rule.name}" {operand}) {after}'
        source = source.replace(rule.text, text)
    return source


def find_makers(
    graph: Graph, terms: Sequence[Term], classes: Sequence[int], records: Mapping[tuple[int, int], set[str]]
) -> dict[int, tuple[str, ...]]:
    """As `Contents.makers`. `classes` are those of the graph's nodes, and `records` the rows of `rewrote`."""
    written = {(node.op, tuple(classes[arg] for arg in node.args), node.attrs) for node in graph.nodes}
    makers = {}
    for place, (owner, op, args, attrs) in enumerate(terms):
        names = records.get((owner, args[0] if args else owner)) or records.get((owner, owner))
        if names and (op, args, attrs) not in written:
            makers[place] = tuple(sorted(names))
    return makers


def find_eliminations(
    classes: Sequence[int], records: Mapping[tuple[int, int], set[str]]
) -> dict[int, tuple[str, ...]]:
    """As `EGraph.eliminations`, from the same arguments."""
    merged = (owner for owner, count in Counter(classes).items() if count > 1)
    return {owner: tuple(sorted(records[owner, owner])) for owner in merged if (owner, owner) in records}


def made_terms(result: Value, args: Container[int], classes: Sequence[int]) -> list[tuple[int, int]]:
    """As keys of `records`, the term that stands for a user's rule. Other rules may bypass views at the top of it."""
    while result.node.op.is_free_view and result.node.args[0] not in args:
        [result] = result.args
    owner, operands = classes[result.id], result.node.args
    return [] if result.id in args else [(owner, classes[operands[0]] if operands else owner)]


def _first_operand(text: str) -> str | None:
    """That of the term with which `text` begins, unless it is a variable or a shorthand."""
    head = re.match(r"\((\w+)\s+", text)
    if not head or head[1] not in CONSTRUCTORS or Field.TERM not in CONSTRUCTORS[head[1]].fields:
        return None
    return expression_at(text[head.end() :], CONSTRUCTORS[head[1]].fields.index(Field.TERM))


def expression_at(text: str, place: int = 0) -> str:
    """The s-expression that begins at that token."""
    tokens: list[str] = []
    for token in re.findall(r"[()]|[^\s()]+", text)[place:]:
        tokens.append(token)
        if tokens.count("(") == tokens.count(")"):
            break
    return " ".join(tokens)
