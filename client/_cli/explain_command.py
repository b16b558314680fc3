"""`zyxc explain`."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from zyxc._api.paths import naming_errors
from zyxc._api.program import Program
from zyxc._cli.arguments import (
    DEFAULTS,
    BudgetFlag,
    NumericsFlag,
    RulesFlag,
    ServerFlag,
    SizeFlag,
    SourceArgument,
    TargetFlag,
    check_writable,
    load_or_compile,
    read_sizes,
)
from zyxc._cli.summary import show_precisions
from zyxc._cli.terminal import show, show_table
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.plan.file import NamedInput
from zyxc.compiler.plan.written import graph_of
from zyxc.server.explain import verdict
from zyxc.server.explain.explanation import Explanation, KernelExplanation, make_explanation
from zyxc.server.explain.formatting import abridged
from zyxc.server.explain.line_text import figures, heading, statement
from zyxc.server.explain.listing import Line
from zyxc.server.explain.page import render_page
from zyxc.server.explain.text import COLUMNS, NUMERIC_COLUMNS, kernel_facts, kernel_row, plan_facts
from zyxc.server.system.atomic_file import write_atomically
from zyxc.server.system.home import find_home

MOST_KERNELS = 20
MOST_NODES = 8
MOST_LINES = 80


def explain_command(
    source: SourceArgument,
    html: Annotated[
        Path | None,
        typer.Option("--html", metavar="FILE", help="Write a page with both graphs and a roofline."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the explanation as JSON.")] = False,
    size: SizeFlag = None,
    target: TargetFlag = None,
    server: ServerFlag = None,
    numerics: NumericsFlag = DEFAULTS.numerics,
    budget: BudgetFlag = DEFAULTS.budget,
    rules: RulesFlag = None,
) -> None:
    """Say why the plan of a graph, or a saved plan, is what it is."""
    check_writable(html, [".html", ".htm"], source)
    program = load_or_compile(source, read_sizes(size), target, server, numerics, budget, rules=rules or ())
    explanation = explain_program(program, budget)
    if html is not None:
        page = render_page(explanation, "standard input" if source == "-" else Path(source).name)
        with naming_errors(html):
            write_atomically(html, page.encode())
    if as_json:
        print(json.dumps(asdict(explanation), indent=2))
    else:
        _show_explanation(explanation)


def explain_program(program: Program, budget: float = 0) -> Explanation:
    """With a `budget`, the plan is timed against its graph as written, if this machine can do that."""
    plan, attachment, timings = program._plan, program._attachment, None
    names = {x.position: _input_name(x, attachment.weights) for x in attachment.inputs}
    inputs = tuple(names[position] for position in range(len(plan.inputs)))
    named = NamedGraph(graph_of(plan), inputs, attachment.output_names, attachment.places)
    if budget and "explanation" in program.report:
        # Here, so that the other commands start without the compiler.
        from zyxc.server.explain.baselines import time_baselines
        from zyxc.server.store.built_kernels import BuiltKernels

        timings = time_baselines(named.graph, plan, budget, BuiltKernels(find_home()))
    return make_explanation(plan, program.report, named, program.sizes, timings)


def _input_name(input: NamedInput, weights: Mapping[str, Array]) -> str:
    """A private number goes by its value, as it was written."""
    is_number = input.private and input.name in weights and input.type.elements == 1
    return f"{weights[input.name].item():.4g}" if is_number else input.name


def _show_explanation(explanation: Explanation) -> None:
    _show_facts(_verdict_facts(explanation))
    _show_facts(plan_facts(explanation))
    by_name = {kernel.name: kernel for kernel in reversed(explanation.kernels)}
    for title, lines in (("As written", explanation.written), ("As chosen", explanation.chosen)):
        show()
        show(title)
        for text in abridged(list(_listing(lines, by_name, explanation.link is not None)), MOST_LINES):
            show(f"  {text}")
    show_precisions(explanation.precision)
    if kernels := explanation.kernels[:MOST_KERNELS]:
        show()
        show_table(COLUMNS, [kernel_row(kernel, explanation) for kernel in kernels], NUMERIC_COLUMNS)
    if len(explanation.kernels) > MOST_KERNELS:
        show(f"and {len(explanation.kernels) - MOST_KERNELS:,} more; --json lists every one")
    for kernel in kernels:
        show()
        show(kernel.name + ", at bind" * (kernel.stage == "prepare"))
        _show_facts(kernel_facts(kernel, MOST_NODES), "  ")


def _verdict_facts(explanation: Explanation) -> list[tuple[str, str]]:
    facts = [("Speed", ", ".join(verdict.headline(explanation)))]
    facts += [("Speed", f"{label}: {text}") for label, _, text in verdict.timed_plans(explanation)]
    for label, before, after, factor in verdict.changes(explanation):
        facts.append(
            (label.split()[0], f"{before} as written, {after} as chosen{f': {factor}' * bool(factor)}")
        )
    facts += [("Steps", text) for text in [verdict.caveat(explanation)] if text]
    facts += [("Why", text) for text in [verdict.main_cause(explanation)] if text]
    rules = [f"{x.name} x{x.count} ({verdict.rule_kind(x)}): {x.identity}" for x in explanation.rules]
    return [*facts, *(("Rules", text) for text in rules or ["none"]), *verdict.other_causes(explanation)]


def _listing(
    lines: Sequence[Line], kernels: Mapping[str, KernelExplanation], has_devices: bool
) -> Iterator[str]:
    for line in lines:
        if line.formula:
            facts = figures(line, kernels.get(line.kernel or ""), with_device=has_devices).values()
            yield f"{statement(line)}  # {', '.join(filter(None, (*facts, line.kernel)))}".removesuffix(
                "  # "
            )
        else:
            yield heading(line)
            if not line.is_aside:
                yield from (f"  {text}" for text in _listing(line.body, kernels, has_devices))


def _show_facts(facts: Iterable[tuple[str, str]], indent: str = "") -> None:
    last = None
    for label, text in facts:
        show(f"{indent}{label * (label != last):<11}{text}")
        last = label
