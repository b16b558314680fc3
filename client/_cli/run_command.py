"""`zyxc run`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import numpy as np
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
from zyxc._cli.array_files import read_inputs, write_outputs
from zyxc._cli.random_inputs import make_up_inputs
from zyxc._cli.terminal import show_table
from zyxc._compile import parse_graph_at
from zyxc._program import load
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.plan_file import MAGIC

VALUES_SHOWN = 4


def run_command(
    source: Annotated[
        str,
        typer.Argument(metavar="GRAPH_OR_PLAN", help="A graph.json, - for standard input, or a saved plan."),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--inputs", metavar="FILE", help="An .npz, a .safetensors, or NAME=FILE.npy. May repeat."
        ),
    ] = None,
    random: Annotated[bool, typer.Option("--random", help="Make up the inputs that are not given.")] = False,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    target: TargetFlag = None,
    server: ServerFlag = None,
    numerics: NumericsFlag = DEFAULTS.numerics,
    budget: BudgetFlag = DEFAULTS.budget,
) -> None:
    """Run a graph or a saved plan, and save or describe its outputs."""
    check_writable(output)
    if _is_plan(Path(source)):
        program = load(source)
    else:
        program = compile_with_flags(parse_graph_at(*read_argument(source)), target, server, numerics, budget)
    arrays = read_inputs(inputs or [], {spec.name: DType.of(spec.dtype) for spec in program.inputs})
    if random:
        arrays |= make_up_inputs(program, arrays.keys())
    results = program(arrays)
    if output is None:
        _describe(results)
    else:
        write_outputs(output, results)


def _is_plan(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():  # Reading from a pipe would use up its start.
            with path.open("rb") as file:
                return path.suffix == ".zyxc" or file.read(len(MAGIC)) == MAGIC
    return False


def _describe(results: Mapping[str, Array]) -> None:
    rows = []
    for name, array in results.items():
        dtype = DType.of(array.dtype)
        first = [_spell(value) for value in array.flat[:VALUES_SHOWN].tolist()]
        values = ", ".join(first + ["..."] * (array.size > VALUES_SHOWN))
        rows.append((name, str(TensorType(dtype, array.shape)), *_statistics(array), values))
    show_table(("Output", "Type", "Min", "Mean", "Max", "Values"), rows, numeric=("Min", "Mean", "Max"))


def _statistics(array: Array) -> list[str]:
    if array.size == 0:
        return [""] * 3
    with np.errstate(all="ignore"):
        return [_spell(value.item()) for value in (array.min(), array.mean(dtype=np.float64), array.max())]


def _spell(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
