"""Takes nested containers apart and puts them together again."""

from collections.abc import Callable, Iterable
from typing import Any

from zyxc._tensor.node import Handle


def flatten(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves, and a function that puts others in their places."""
    if isinstance(tree, Handle):
        return [tree], lambda leaves: next(iter(leaves))
    if type(tree) in (list, tuple) and all(isinstance(item, Handle) for item in tree):
        return list(tree), type(tree)
    leaves, structure = flatten_with_structure(tree)
    return leaves, structure.unflatten


def flatten_with_structure(tree: Any) -> tuple[list[Any], Any]:
    import optree  # Here, since it is slow to load, and flat lists do without it.

    return optree.tree_flatten(tree)
