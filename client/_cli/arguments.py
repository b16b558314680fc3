"""The arguments that `compile`, `run` and `explain` share."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, cast

import typer

from zyxc._cli.terminal import progress_display
from zyxc._compile import compile_named, parse_graph_at, read_file, resolve_targets
from zyxc._program import Program, load
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.options import Numerics, Options
from zyxc.compiler.plan_file import MAGIC

DEFAULTS = Options()

SourceArgument = Annotated[
    str, typer.Argument(metavar="GRAPH_OR_PLAN", help="A graph.json, - for standard input, or a saved plan.")
]
TargetFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        metavar="TARGET",
        help="cpu, cpu:x86-64-v3, cpu:aarch64, cuda:sm_90 and so on. May repeat.  [default: this machine]",
    ),
]
ServerFlag = Annotated[
    str | None,
    typer.Option(
        "--server",
        metavar="URL",
        help="A server, or 'embedded' for none.  [default: ZYXC_SERVER, or else the local daemon]",
    ),
]
NumericsFlag = Annotated[
    str, typer.Option("--numerics", metavar="default|strict", help="strict allows only bit-exact rewrites.")
]
BudgetFlag = Annotated[
    float,
    typer.Option("--budget", metavar="SECONDS", help="Time for measuring kernels; 0 is the model alone."),
]


def read_argument(argument: str) -> tuple[str, bytes]:
    """What to call a file in messages, and its content. `-` is standard input."""
    if argument == "-":
        return "standard input", sys.stdin.buffer.read()
    return argument, read_file(Path(argument))


def compile_with_flags(
    graph: NamedGraph, target: list[str] | None, server: str | None, numerics: str, budget: float
) -> Program:
    options = Options(cast(Numerics, numerics), budget)
    with progress_display() as progress:
        return compile_named(graph, resolve_targets(target), options, server, progress)


def load_or_compile(
    source: str, target: list[str] | None, server: str | None, numerics: str, budget: float
) -> Program:
    if _is_plan(Path(source)):
        return load(source)
    return compile_with_flags(parse_graph_at(*read_argument(source)), target, server, numerics, budget)


def _is_plan(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():  # Reading from a pipe would use up its start.
            with path.open("rb") as file:
                return path.suffix == ".zyxc" or file.read(len(MAGIC)) == MAGIC
    return False


def check_writable(path: Path | None) -> None:
    """Refuses a file that cannot be written, before any time is spent on its content."""
    if path is None:
        return
    if not path.parent.is_dir():
        raise BadValueError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise BadValueError(f"cannot write {path}: it is a folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadValueError(f"cannot write {path}: permission denied")
