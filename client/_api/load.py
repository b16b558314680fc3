"""`zyxc.load`: reads a saved Program, and compiles it again if its kernels cannot run here."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from zyxc._api.paths import as_path, naming_errors, open_file
from zyxc._api.program import Program, program_of, require_mapping
from zyxc._api.targets import working_targets
from zyxc._api.weight_store import read_plan
from zyxc.compiler.ir.canonical import canonicalize, structural_hash
from zyxc.compiler.ir.errors import Error, MissingExtraError, ServiceError
from zyxc.compiler.ir.graph import NamedGraph
from zyxc.compiler.ir.library.calls import missing_function
from zyxc.compiler.ir.locations import relocated
from zyxc.compiler.ir.substitution import substitute_sizes
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import Attachment, NamedInput, Recipe
from zyxc.compiler.target import Target
from zyxc.runtime.host.targets import can_run, check_runnable, host_target
from zyxc.server.system.log import configure_log, warn_once


def load(path: str | os.PathLike[str], functions: Mapping[str, Callable[..., Any]] | None = None) -> Program:
    """Reads a Program that `save` or `zyxc compile -o` wrote, with its weights bound if they were saved.

    If its kernels are for another CPU, GPU or release of zyxc, it is compiled again from the graph in the file.

    The file holds machine code, so load only one that you trust. A plan straight from a cache or a server
    has no names: its inputs are `input0`, `input1` and so on, its outputs likewise, and its sizes
    `s0`, `s1` and so on.

    No file holds or imports a function of your own. If the plan calls any, give them by name in `functions`.
    """
    program = open_saved(as_path(path), None, to_run=True)
    given = require_mapping(functions or {}, "functions")
    if not (names := [callee.name for callee in program._plan.callees if callee.owner == "user"]):
        return program
    for name in names:
        if not callable(given.get(name)):
            raise missing_function(name).at(os.fspath(path))
    return program_of(program._plan, replace(program._attachment, functions=dict(given)))


def open_saved(file: Path, server: str | None, *, to_run: bool) -> Program:
    with open_file(file) as stream:
        return read_saved(stream, str(file), server, to_run=to_run)


def read_saved(stream: IO[bytes], file: str, server: str | None, *, to_run: bool) -> Program:
    """A plan for another machine stays as it is, unless it is `to_run` and this machine has such devices."""
    with naming_errors(file):
        plan, attachment = read_plan(stream)
    attachment = attachment or _numbered(plan)
    if isinstance(plan, Plan) and (not to_run or can_run(plan.target) or not _targets_like(plan.target)):
        return program_of(plan, attachment)
    made_for = plan.target if isinstance(plan, Plan) else "another release of zyxc"
    try:
        if isinstance(plan, Plan):
            plan = Recipe.of(plan)
        if not (targets := _targets_like(plan.target)):
            check_runnable(plan.target)  # It names what is missing.
        configure_log()
        warn_once(f"{file} was made for {made_for}, so zyxc compiles it again. Save it here to avoid that")
        return _compile_again(plan, attachment, targets, server)
    except Error as error:
        raise error.at(f"{file} was made for {made_for}, and cannot be compiled again") from None


def _targets_like(target: Target) -> tuple[Target, ...]:
    """This machine's devices of the kinds that `target` has, or none if one is missing."""
    present = working_targets() if "cuda" in target.devices else (host_target(),)
    here = tuple(each for each in present if each.device in target.devices)
    return here if len(here) == len(target.devices) else ()


def _compile_again(
    recipe: Recipe, old: Attachment, targets: tuple[Target, ...], server: str | None
) -> Program:
    program = _compile(_as_written(recipe, old), targets, recipe.options, server)
    new = program._attachment
    inputs = tuple(replace(x, position=program._positions.get(x.name)) for x in old.inputs)
    sizes = tuple(dict.fromkeys((*new.sizes, *old.sizes)))
    report = new.report | {key: old.report[key] for key in old.report.keys() & {"precision"}}
    attachment = replace(old, inputs=inputs, places=new.places, report=report, sizes=sizes)
    return program_of(program._plan, attachment)


def _compile(named: NamedGraph, targets: tuple[Target, ...], options: Options, server: str | None) -> Program:
    """A machine that only runs saved plans may lack what the compiler imports."""
    try:
        from zyxc._api.compiler import compile_named  # Here, so that a plan that runs waits for no compiler.
        from zyxc._plans.source import chosen_server

        try:
            return compile_named(named, targets, options, server)
        except ServiceError:
            if chosen_server(server) is None:  # The daemon knows only that its worker ended.
                import_module("zyxc.server.jobs.search")
            raise
    except ImportError as error:
        raise MissingExtraError(
            f"the compiler needs {error.name or error}, which is missing: install zyxc with its dependencies"
        ) from None


def _as_written(recipe: Recipe, attachment: Attachment) -> NamedGraph:
    """The recipe's graph under its user's names."""
    names = {x.position: x.name for x in attachment.inputs}
    sizes = {ours: theirs.expr for ours, theirs in zip(recipe.sizes, attachment.sizes, strict=False)}
    canonical = canonicalize(recipe.graph)
    # Places go by the numbers of nodes, which another release may give otherwise.
    is_same = structural_hash(canonical.graph) == recipe.hash
    graph, known = (canonical.graph, attachment.places) if is_same else (recipe.graph, {})
    return NamedGraph(
        substitute_sizes(relocated(graph, known.get), sizes),
        tuple(names[position] for position in range(len(recipe.inputs))),
        attachment.output_names,
        known,
    )


def _numbered(plan: Plan | Recipe) -> Attachment:
    inputs = tuple(NamedInput(f"input{n}", spec.type, spec.frozen, n) for n, spec in enumerate(plan.inputs))
    output_names = tuple(f"output{n}" for n in range(len(plan.outputs)))
    report = plan.report if isinstance(plan, Plan) else {}
    return Attachment(inputs, output_names, places={}, report=report, weights={}, sizes=plan.sizes)
