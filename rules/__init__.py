"""The e-graph's language and rules, as egglog source."""

import re
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

FILES = (
    "language.egg",
    "shapes.egg",
    "analysis.egg",
    "shorthands.egg",
    "identities.egg",
    "views.egg",
    "matmul.egg",
    "scales.egg",
    "sums.egg",
    "parts.egg",
    "winograd.egg",
    "selections.egg",
    "sparse.egg",
    "quantization.egg",
    "fusion.egg",
    "attention.egg",
    "layout.egg",
)
"""In the order they are loaded. The first four declare and derive what the others match on."""
INVERSES = "inverses.egg"
"""It stands alone, with a language of its own."""

_RULE = re.compile(r"^(?P<comment>(?:;.*\n)*)(?P<text>\(rule\s.*(?:\n[ \t].*)*)", re.MULTILINE)


class NamedRule(NamedTuple):
    name: str
    tag: str
    """Its rule set: exact, reordering, regrouping, rounding or fusion."""
    identity: str
    """The comment above it."""
    text: str


def source(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def named_rules(text: str) -> list[NamedRule]:
    """The rules of a source that have names. The others only derive facts."""
    found = []
    for rule in _RULE.finditer(text):
        options = dict(re.findall(r':(ruleset|name) "?([\w-]+)', rule["text"]))
        if "name" in options:
            identity = " ".join(line.lstrip("; ") for line in rule["comment"].splitlines())
            found.append(NamedRule(options["name"], options["ruleset"], identity, rule["text"]))
    return found


def library(files: Sequence[str] = FILES) -> list[NamedRule]:
    return [rule for name in files for rule in named_rules(source(name))]
