"""`zyxc compile`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from zyxc._cli.arguments import (
    DEFAULTS,
    BudgetFlag,
    NumericsFlag,
    ServerFlag,
    TargetFlag,
    check_writable,
    compile_with_flags,
    read_argument,
)
from zyxc._cli.summary import show_summary
from zyxc._compile import parse_graph_at
from zyxc.compiler.ir.errors import BadValueError

SOURCE_SUFFIXES = {"cpu": ".ll", "cuda": ".cu"}


def compile_command(
    graph: Annotated[str, typer.Argument(metavar="GRAPH", help="A graph.json, or - for standard input.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="PLAN", help="Save the plan.")
    ] = None,
    emit: Annotated[
        Path | None, typer.Option("--emit", metavar="DIR", help="Write each kernel's source, as .ll or .cu.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    target: TargetFlag = None,
    server: ServerFlag = None,
    numerics: NumericsFlag = DEFAULTS.numerics,
    budget: BudgetFlag = DEFAULTS.budget,
) -> None:
    """Compile a graph, and print a summary of its plan."""
    named = parse_graph_at(*read_argument(graph))
    if emit is not None:
        _make_folder(emit)
    check_writable(output)
    program = compile_with_flags(named, target, server, numerics, budget)
    if output is not None:
        program.save(output)
    if emit is not None:
        for kernel in program._plan.kernels:
            (emit / (Path(kernel.name).name + SOURCE_SUFFIXES[kernel.device])).write_text(
                kernel.source, "utf-8"
            )
    if as_json:
        print(json.dumps(program.report, indent=2))
    else:
        show_summary(program.report, program.sizes)


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadValueError(f"cannot make the folder {path}: {error.strerror}") from None
