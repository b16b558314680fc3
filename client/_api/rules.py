"""Reads the keyword `rules`, whose items are `zyxc.Rule`s and the paths of files that hold some."""

import os
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from zyxc._api.paths import MAX_GRAPH_BYTES, naming_errors, read_file
from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error
from zyxc.compiler.ir.graph import UserRule
from zyxc.compiler.options import Numerics


class StatedRule:
    """What a `zyxc.Rule` is to those who take one, and need not load the tracer."""

    _rule: UserRule


Rules: TypeAlias = Iterable[StatedRule | str | os.PathLike[str]]


def collect_rules(given: Rules, numerics: Numerics) -> tuple[UserRule, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise BadTypeError(
            f"rules must be a list of zyxc.Rule objects or of paths, not {type(given).__name__}"
        )
    rules = tuple(dict.fromkeys(rule for item in given for rule in _rules_of(item)))
    if rules:
        from zyxc.compiler.user_rules.validation import check_rules  # Here, since it loads the passes.

        check_rules(rules, numerics)
    return rules


def _rules_of(item: object) -> list[UserRule]:
    if isinstance(item, StatedRule):
        return [item._rule]
    if not isinstance(item, str | os.PathLike):
        raise BadTypeError(f"rules must be zyxc.Rule objects or paths, not {type(item).__name__}")
    path = Path(item)
    rules = _run(path) if path.suffix.lower() == ".py" else _parse(path)
    if not rules:
        raise BadValueError(f"{path} holds no rule")
    return rules


def _run(path: Path) -> list[UserRule]:
    """Those that are the values of its global variables, or are in a list that is."""
    with naming_errors(path):
        values = runpy.run_path(os.fspath(path)).values()
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item._rule for item in items if isinstance(item, StatedRule)]


def _parse(path: Path) -> list[UserRule]:
    from zyxc.compiler.ir.graph_json.reader import read_rule_file  # Here, since a warm start needs no ops.
    from zyxc.compiler.ir.graph_json.text import decode_json

    data = read_file(path, MAX_GRAPH_BYTES)
    try:
        return list(read_rule_file(decode_json(data)))
    except Error as error:
        raise error.at(os.fspath(path)) from None
