"""`zyxc explain`."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from zyxc._api.paths import naming_errors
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
from zyxc.server.explain.explanation import Explanation, make_explanation
from zyxc.server.explain.page import render_page
from zyxc.server.explain.text import COLUMNS, NUMERIC_COLUMNS, kernel_facts, kernel_row, plan_facts
from zyxc.server.system.atomic_file import write_atomically

MOST_KERNELS = 20
MOST_NODES = 8


def explain_command(
    source: SourceArgument,
    html: Annotated[
        Path | None,
        typer.Option("--html", metavar="FILE", help="Write a page with the graph and a roofline."),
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
    explanation = make_explanation(
        program.report, program._attachment.places, [x.name for x in program.outputs], program.sizes
    )
    if html is not None:
        page = render_page(explanation, "standard input" if source == "-" else Path(source).name)
        with naming_errors(html):
            write_atomically(html, page.encode())
    if as_json:
        print(json.dumps(asdict(explanation), indent=2))
    else:
        _show_explanation(explanation)


def _show_explanation(explanation: Explanation) -> None:
    _show_facts(plan_facts(explanation))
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


def _show_facts(facts: Iterable[tuple[str, str]], indent: str = "") -> None:
    last = None
    for label, text in facts:
        show(f"{indent}{label * (label != last):<11}{text}")
        last = label
