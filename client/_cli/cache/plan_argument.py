"""Finds the plan that an argument of `zyxc cache` names: by the start of an id or a hash, or by a file."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from zyxc.compiler.ir.errors import BadValueError


class StoredChoice(NamedTuple):
    """A plan in the cache or on a server, which an argument may name."""

    id: str
    names: tuple[str, ...]
    """Its ids, and its graph's hash."""
    target: str = ""
    numerics: str = ""
    is_current: bool = True
    """Whether a compile would find it, as far as its maker goes."""


class _Wanted(NamedTuple):
    hash: str
    target: str
    numerics: str
    id: str | None = None
    is_saved: bool = False


def find_plan_id(argument: str, choices: Callable[[str], Sequence[StoredChoice]], place: str) -> str:
    """`choices` gives at least those of the `place`'s plans that have a name with the given start."""
    from zyxc.server.protocol import NotFoundError
    from zyxc.server.protocol.ids import is_id_prefix, only_match

    if is_id_prefix(argument) and not Path(argument).is_file():
        found = [plan for plan in choices(argument) if any(x.startswith(argument) for x in plan.names)]
        lack = f"whose id or graph hash starts with {argument!r}"
    elif argument == "-" or (argument and Path(argument).exists()):
        wanted = _read_wanted(argument)
        found = _narrow([plan for plan in choices(wanted.hash) if wanted.hash in plan.names], wanted)
        lack = f"for {argument}: give the id that `zyxc compile` prints for it"
    else:
        found, lack = [], f"{argument!r}, which is neither the start of an id nor a file"
    with suppress(NotFoundError):
        return only_match((plan.id for plan in found), argument, "plan", place)
    raise BadValueError(f"{place} has no plan {lack}")


def _narrow(plans: list[StoredChoice], wanted: _Wanted) -> list[StoredChoice]:
    """Of a graph's plans: the one that was saved, or else the one that `zyxc compile` would find, or else all."""
    alike = [plan for plan in plans if (plan.target, plan.numerics) == (wanted.target, wanted.numerics)]
    same = [plan for plan in alike if wanted.id in plan.names]
    current = [plan for plan in alike if plan.is_current]
    return same or current or alike or ([] if wanted.is_saved else plans)


def _read_wanted(argument: str) -> _Wanted:
    """Compiles nothing. The imports are here, so that a command that is given an id does not wait for them."""
    from zyxc._api.compiler import request_key
    from zyxc._api.graph import UserGraph
    from zyxc._api.targets import resolve_targets, target_names
    from zyxc._cli.arguments import DEFAULTS, read_graph_or_plan

    content = read_graph_or_plan(argument)
    if isinstance(content, UserGraph):
        key = request_key(content._named, resolve_targets(target_names(None)), DEFAULTS)
        return _Wanted(key.graph, str(key.target), key.numerics)
    plan, attachment = content
    id = attachment.report.get("plan") if attachment else None
    return _Wanted(plan.hash, str(plan.target), plan.options.numerics, id, is_saved=True)
