"""`zyxc.compile`: from a graph as its user has it to a Program."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

from zyxc._api.compiler import Compiler
from zyxc._api.graph import UserGraph
from zyxc._api.paths import MAX_GRAPH_BYTES, read_file
from zyxc._api.program import Program, require_mapping
from zyxc._api.rules import Rules, collect_rules
from zyxc._api.targets import resolve_targets, target_names
from zyxc._plans.progress import showing_progress
from zyxc._plans.source import start_daemon
from zyxc._precision.tolerance import ErrorBudget, read_error_budget
from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.options import Numerics, Options

GraphSource: TypeAlias = str | os.PathLike[str] | dict[str, Any] | UserGraph | NamedGraph
Sizes: TypeAlias = Mapping[str, int | Sequence[int]]

LONG_READ_BYTES = 2 << 20
"""Of a graph.json that takes as long to read as the daemon takes to start."""


def compile(
    graph: GraphSource | bytes,
    *,
    target: str | Iterable[str] | None = None,
    server: str | None = None,
    numerics: Numerics = "default",
    budget: float = 3.0,
    sizes: Sizes | None = None,
    tolerance: float | None = None,
    samples: Iterable[Mapping[str, Any]] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    fallback: bool = True,
    rules: Rules = (),
) -> Program:
    """Compiles a graph, or finds its plan in the cache.

    Args:
        graph: The path of a graph.json, its content as a dict, the `trace` of a jitted function, or the
            path or the bytes of an .onnx file, whose weights come bound. If no one plan serves that model, as
            when an input gives a shape, each new kind of call compiles its own.
        target: One or more of `cpu`, `cpu:x86-64-v3`, `cuda:sm_90` and so on, or `auto` for every device that
            works. By default `ZYXC_TARGET`, and without that `auto`.
        server: A server's URL, or `embedded` to compile in this process. By default `ZYXC_SERVER`, and
            without that the local daemon, which starts on demand.
        numerics: `strict` allows only rewrites that are exact bit for bit.
        budget: Seconds to spend on timing kernels. With 0 the cost model decides alone.
        sizes: For an ONNX model's symbolic dimensions, a value or `(min, typical, max)` by name.
        tolerance: The relative error, in the 2-norm, that each float output may have on the samples. Products with
            a frozen operand then run in whichever precisions are fastest within it.
        samples: The inputs of at least two typical calls. They never leave this process.
        functions: By name, your own functions that a graph.json calls.
        fallback: Whether the nodes of an ONNX model that zyxc lacks run in ONNX Runtime, with a warning. Otherwise
            they are an error.
        rules: Identities of your own for the search, each a `zyxc.Rule` or the path of a file with some.
    """
    compiler = Compiler(
        target_names(target), Options(numerics, budget), server, collect_rules(rules, numerics)
    )
    resolve_targets(compiler.targets)  # An ONNX model may compile only when it is called.
    error_budget = read_error_budget(tolerance, samples, numerics)
    with showing_progress():
        if isinstance(graph, bytes) or is_onnx(graph):
            model = graph if isinstance(graph, bytes) else Path(graph)
            return compile_onnx(
                model, {} if sizes is None else sizes, compiler, error_budget, fallback=fallback
            )
        expect_compile(graph, server)
        source = copy(read_source(graph, sizes))
        source._functions = require_mapping(functions or {}, "functions")
        return compiler(source, error_budget)


def compile_onnx(
    source: Path | bytes,
    sizes: Sizes,
    compiler: Compiler,
    error_budget: ErrorBudget | None,
    one_plan: bool = False,
    fallback: bool = False,
) -> Program:
    from zyxc.onnx._compile_file import compile_file  # Here, because onnx is an extra.

    return compile_file(source, sizes, compiler, error_budget, one_plan, fallback)


def expect_compile(source: object, server: str | None) -> None:
    """Lets the daemon start while a large file is read."""
    with suppress(OSError, ValueError):
        if isinstance(source, str | os.PathLike) and Path(source).stat().st_size >= LONG_READ_BYTES:
            start_daemon(server)


def parse_graph_at(place: str, data: bytes) -> NamedGraph:
    from zyxc.compiler.ir.graph_json import (
        parse_graph,  # Here, since an ONNX model's warm start needs no ops.
    )

    try:
        return parse_graph(data, place)
    except Error as error:
        raise error.at(place) from None


def is_onnx(graph: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(graph, str | os.PathLike) and Path(graph).suffix.lower() == ".onnx"


def read_source(graph: GraphSource, sizes: Sizes | None = None) -> UserGraph:
    if is_onnx(graph):
        from zyxc.onnx._translate import read_model  # Here, because onnx is an extra.

        return read_model(Path(graph), {} if sizes is None else sizes)
    if sizes:
        raise BadValueError("sizes are given to ONNX models only: a graph declares its own")
    return graph if isinstance(graph, UserGraph) else UserGraph(_read(graph), {})


def _read(graph: GraphSource) -> NamedGraph:
    if isinstance(graph, NamedGraph):
        return graph
    if isinstance(graph, dict):
        from zyxc.compiler.ir.graph_json import read_graph

        return read_graph(graph)
    if isinstance(graph, str | os.PathLike):
        return parse_graph_at(os.fspath(graph), read_file(Path(graph), MAX_GRAPH_BYTES))
    raise BadTypeError(f"a graph must be a path or a dict, not {type(graph).__name__}")
