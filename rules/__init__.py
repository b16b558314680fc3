"""The e-graph's language and rules, as egglog source."""

from importlib import resources

FILES = (
    "language.egg",
    "analysis.egg",
    "identities.egg",
    "views.egg",
    "matmul.egg",
    "fusion.egg",
    "attention.egg",
)
"""In the order they are loaded. The first two declare and derive what the others match on."""


def source(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")
