"""The arguments that `compile`, `run` and `explain` share."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, cast

import typer

from zyxc._cli.terminal import progress_display
from zyxc._compile import (
    Sizes,
    bind_constants,
    compile_named,
    is_onnx,
    parse_graph_at,
    read_file,
    read_source,
    resolve_targets,
)
from zyxc._graph import Graph
from zyxc._load import open_saved
from zyxc._program import Program
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.options import Numerics, Options
from zyxc.compiler.plan_file import MAGIC
from zyxc.server.atomic_file import replaced_file

DEFAULTS = Options()

SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="GRAPH_OR_PLAN", help="A graph.json, - for standard input, an .onnx file, or a saved plan."
    ),
]
TargetFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        metavar="TARGET",
        help="cpu, cpu:x86-64-v3, cpu:aarch64, cuda, cuda:sm_90 and so on. May repeat.  [default: every device]",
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
SizeFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="NAME=N|MIN:TYPICAL:MAX",
        help="The value of a named size, or the range of an ONNX model's. May repeat.",
    ),
]


def read_sizes(flags: Iterable[str] | None) -> Sizes:
    sizes: dict[str, int | tuple[int, ...]] = {}
    for flag in flags or ():
        if not (parts := re.fullmatch(r"(.+)=(-?[0-9]{1,20}|[0-9]{1,20}(?::[0-9]{1,20}){2})", flag)):
            raise BadValueError(f"--size takes NAME=N or NAME=MIN:TYPICAL:MAX, with integers, not {flag!r}")
        size = tuple(map(int, parts[2].split(":"))) if ":" in parts[2] else int(parts[2])
        if sizes.setdefault(parts[1], size) != size:
            raise BadValueError(f"--size gives {parts[1]!r} two values: {sizes[parts[1]]} and {size}")
    return sizes


def read_graph_argument(argument: str, sizes: Sizes) -> Graph:
    return read_source(argument if is_onnx(argument) else parse_graph_at(*read_argument(argument)), sizes)


def read_argument(argument: str) -> tuple[str, bytes]:
    """What to call a file in messages, and its content. `-` is standard input."""
    if argument == "-":
        return "standard input", sys.stdin.buffer.read()
    return argument, read_file(Path(argument))


def compile_with_flags(
    graph: Graph, target: list[str] | None, server: str | None, numerics: str, budget: float
) -> Program:
    options = Options(cast(Numerics, numerics), budget)
    with progress_display() as progress:
        program = compile_named(graph._named, resolve_targets(target), options, server, progress)
    return bind_constants(program, graph)


def load_or_compile(
    source: str,
    sizes: Sizes,
    target: list[str] | None,
    server: str | None,
    numerics: str,
    budget: float,
    *,
    to_run: bool = False,
) -> Program:
    if _is_plan(Path(source)):
        if sizes:
            raise BadValueError(
                "a saved plan keeps the ranges that it was compiled for: --size cannot set them"
            )
        return open_saved(Path(source), server, to_run=to_run)
    return compile_with_flags(read_graph_argument(source, sizes), target, server, numerics, budget)


def _is_plan(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():  # Reading from a pipe would use up its start.
            with path.open("rb") as file:
                return path.suffix == ".zyxc" or file.read(len(MAGIC)) == MAGIC
    return False


def check_writable(path: Path | None) -> None:
    """Refuses a file that cannot be written, before any time is spent on its content."""
    if path is not None and (problem := _why_unwritable(path)):
        raise BadValueError(f"cannot write {path}: {problem}")


def _why_unwritable(path: Path) -> str | None:
    if not path.parent.is_dir():
        return f"there is no folder {path.parent}"
    if path.is_dir():
        return "it is a folder"
    if path.exists() and not os.access(path, os.W_OK):
        return "permission denied"
    if (real := replaced_file(path)) and not os.access(real.parent, os.W_OK):
        return f"permission denied for a new file in {real.parent}"
    return None
