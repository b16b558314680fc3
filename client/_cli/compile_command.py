"""`zyxc compile`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, cast

import typer

from zyxc._api.compile import expect_compile, is_onnx
from zyxc._api.graph import UserGraph
from zyxc._cli.arguments import (
    DEFAULTS,
    BudgetFlag,
    NumericsFlag,
    RulesFlag,
    ServerFlag,
    SizeFlag,
    TargetFlag,
    check_writable,
    compile_with_flags,
    is_saved_plan,
    load_or_compile,
    make_folder,
    read_graph_argument,
    read_sizes,
)
from zyxc._cli.output_folder import write_folder
from zyxc._cli.sample_files import read_samples
from zyxc._cli.summary import show_summary
from zyxc._precision.tolerance import ErrorBudget, read_error_budget
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.options import Numerics


def compile_command(
    graph: Annotated[
        str,
        typer.Argument(
            metavar="GRAPH", help="A graph.json, - for standard input, an .onnx file, or a saved plan."
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="PLAN", help="Save the plan.")
    ] = None,
    emit: Annotated[
        Path | None,
        typer.Option(
            "--emit", metavar="DIR", help="Write each kernel's source, as .ll or .cu, and a manifest.json."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    size: SizeFlag = None,
    target: TargetFlag = None,
    server: ServerFlag = None,
    numerics: NumericsFlag = DEFAULTS.numerics,
    budget: BudgetFlag = DEFAULTS.budget,
    rules: RulesFlag = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            "--tolerance", metavar="ERROR", help="Use the fastest precisions within this relative error."
        ),
    ] = None,
    samples: Annotated[
        list[str] | None,
        typer.Option(
            "--samples",
            metavar="FILE",
            help="Typical inputs, along a first axis, and any weights. May repeat.",
        ),
    ] = None,
) -> None:
    """Compile a graph, and print a summary of its plan."""
    sizes = read_sizes(size)
    if emit is not None:
        make_folder(emit)
    check_writable(output, [".zyxc"], graph)
    if tolerance is None and samples is None:
        if not (is_onnx(graph) or is_saved_plan(graph)):
            expect_compile(graph, server)
        program = load_or_compile(graph, sizes, target, server, numerics, budget, rules=rules or ())
    elif is_saved_plan(graph):
        raise BadValueError("a saved plan keeps its precisions: for a --tolerance, compile its graph again")
    else:
        expect_compile(graph, server)
        source = read_graph_argument(graph, sizes)
        error_budget = _read_error_budget(tolerance, samples, source, numerics)
        program = compile_with_flags(
            source, target, server, numerics, budget, error_budget, rules=rules or ()
        )
    if output is not None:
        program.save(output, weights=True)
    if emit is not None:
        from zyxc._export.manifest import MANIFEST, WEIGHTS, emitted_files  # Here, since it loads LLVM.

        write_folder(emit, emitted_files(program._plan, program._attachment), [MANIFEST, WEIGHTS])
    if as_json:
        print(json.dumps(program.report, indent=2))
    elif "saturation" in program.report:  # A plan of eager mode has no search to summarise.
        show_summary(program.report, program.sizes)


def _read_error_budget(
    tolerance: float | None, files: list[str] | None, graph: UserGraph, numerics: str
) -> ErrorBudget | None:
    if (tolerance is None) != (files is None):
        raise BadValueError("--tolerance and --samples go together: the error is measured on the samples")
    if files is None:
        return None
    samples = read_samples(files, graph)
    error_budget = read_error_budget(tolerance, list(samples.values()), cast(Numerics, numerics))
    return error_budget and replace(error_budget, samples=samples)
