"""The arguments that `compile`, `run` and `explain` share."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Annotated, cast

import typer

from zyxc._api.compile import (
    Sizes,
    compile_onnx,
    is_onnx,
    parse_graph_at,
    read_source,
)
from zyxc._api.compiler import Compiler
from zyxc._api.graph import UserGraph
from zyxc._api.load import read_saved
from zyxc._api.paths import MAX_GRAPH_BYTES, naming_errors, open_file
from zyxc._api.program import Program
from zyxc._api.rules import Rules, collect_rules
from zyxc._api.targets import resolve_targets, target_names
from zyxc._plans.progress import showing_progress
from zyxc._precision.tolerance import ErrorBudget
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.options import Numerics, Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import MAGIC
from zyxc.server.system.atomic_file import replaced_file
from zyxc.server.system.limited_file import read_limited

DEFAULTS = Options()
FORMAT_SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "zyxc json onnx html htm npy npz safetensors",
        "csv tsv txt md xlsx parquet h5 hdf5 mat pt pth pkl pickle gz yaml yml xml pdf png svg",
        "py ll cu c ptx cubin o so",
    )
    for suffix in suffixes.split()
)
"""A file with one of these is taken for that format. Any other name, such as `out.tmp`, promises nothing."""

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
        help="auto, cpu, cpu:aarch64, cuda, cuda:sm_90 and so on. May repeat.  [default: ZYXC_TARGET, or auto]",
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
RulesFlag = Annotated[
    list[Path] | None,
    typer.Option(
        "--rules",
        metavar="FILE",
        help="Rules of your own: a saved zyxc.Rule, or a Python file that makes some. May repeat.",
    ),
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


def read_graph_argument(argument: str, sizes: Sizes) -> UserGraph:
    if is_onnx(argument):
        return read_source(argument, sizes)
    with _open_argument(argument) as (place, stream):
        return _read_graph(place, stream, sizes)


@contextmanager
def _open_argument(argument: str) -> Iterator[tuple[str, BufferedReader]]:
    """What to call a file in messages, and the file. `-` is standard input."""
    if argument == "-":
        yield "standard input", cast(BufferedReader, sys.stdin.buffer)
    else:
        with open_file(Path(argument)) as stream:
            yield argument, stream


def _read_graph(place: str, stream: BufferedReader, sizes: Sizes) -> UserGraph:
    with naming_errors(place):
        data = read_limited(stream, MAX_GRAPH_BYTES)
    return read_source(parse_graph_at(place, data), sizes)


def compile_with_flags(
    graph: UserGraph | tuple[Path, Sizes],
    target: list[str] | None,
    server: str | None,
    numerics: str,
    budget: float,
    error_budget: ErrorBudget | None = None,
    *,
    one_plan: bool = True,
    rules: Rules = (),
) -> Program:
    """`graph` may be the path of an ONNX model, with its sizes."""
    options = Options(cast(Numerics, numerics), budget)
    compiler = Compiler(target_names(target), options, server, collect_rules(rules, options.numerics))
    with showing_progress(is_command=True):
        if isinstance(graph, UserGraph):
            return compiler(graph, error_budget)
        return compile_onnx(*graph, compiler, error_budget, one_plan)


def is_saved_plan(argument: str) -> bool:
    """By its name. A plan of any other name is known once it is opened."""
    return argument.endswith(".zyxc")


def load_or_compile(
    source: str,
    sizes: Sizes,
    target: list[str] | None,
    server: str | None,
    numerics: str,
    budget: float,
    *,
    to_run: bool = False,
    rules: Rules = (),
) -> Program:
    if is_onnx(source):
        return compile_with_flags((Path(source), sizes), target, server, numerics, budget, rules=rules)
    with _open_argument(source) as (place, stream):
        # A pipe can be opened only once, and may have yielded only one byte. No JSON starts with this one.
        if not (is_saved_plan(source) or stream.peek(1).startswith(MAGIC[:1])):
            return compile_with_flags(
                _read_graph(place, stream, sizes), target, server, numerics, budget, rules=rules
            )
        if rules:
            raise BadValueError("a saved plan keeps its rules: for other --rules, compile its graph again")
        if sizes:
            raise BadValueError(
                "a saved plan keeps the ranges that it was compiled for: --size cannot set them"
            )
        options = Options(cast(Numerics, numerics), budget)
        program = read_saved(stream, place, server, to_run=to_run)
    _check_saved(program._plan, target, options)
    return program


def _check_saved(plan: Plan, target: list[str] | None, asked: Options) -> None:
    """Flags do not change a saved plan, so one that it does not live up to is an error."""
    if asked.numerics == "strict" != plan.options.numerics:
        raise BadValueError("the saved plan has default numerics: for strict ones, compile its graph again")
    if target and not {each.device for each in resolve_targets(target)}.issuperset(plan.target.devices):
        raise BadValueError(
            f"the saved plan is for {plan.target}: for another --target, compile its graph again"
        )


def check_writable(path: Path | None, suffixes: Collection[str] = (), source: str | None = None) -> None:
    """Refuses a file that cannot be written, before any time is spent on its content.

    `suffixes` are those of the content, which must not go by the name of another format, nor replace its `source`.
    """
    if path is None:
        return
    if suffixes and path.suffix.lower() in FORMAT_SUFFIXES.difference(suffixes):
        raise BadValueError(
            f"cannot write {path}: this command writes {' or '.join(suffixes)}, not {path.suffix}"
        )
    if source and path.is_file() and Path(source).is_file() and path.samefile(source):
        raise BadValueError(f"cannot write {path}: it is the file that is being read")
    if problem := _why_unwritable(path):
        raise BadValueError(f"cannot write {path}: {problem}")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadValueError(f"cannot make the folder {path}: {error.strerror}") from None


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
