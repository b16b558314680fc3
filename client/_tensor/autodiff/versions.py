"""Relates the Tensors that have been one parameter in turn, so that an old one can name its successor.

No version refers to another, so a list of parameters that is kept through training holds only its own values.
"""

from collections.abc import Iterable, Sequence

from zyxc._tensor.node import LazyNode, Parameter, Version


def parameter_of(node: LazyNode) -> Parameter | None:
    return None if node.version is None else node.version.parameter


def is_replaced(node: LazyNode) -> bool:
    return node.version is not None and node.version.is_replaced


def is_stepped(node: LazyNode) -> bool:
    return node.version is not None and node.version.is_stepped


def is_built_on_old_version(new: LazyNode, old: LazyNode) -> bool:
    """Whether `new` looks like `p - lr * g`, where `g` is the gradient of `old` and `p` an earlier version of it."""
    near = [*new.args, *(x for arg in new.args if arg.version is None for x in arg.args)]
    stale = (x for x in near if x is not old and x.version is not None and x.version.has_named_successor)
    return old not in near and any(parameter_of(x) is parameter_of(old) for x in stale)


def mark_current(nodes: Iterable[LazyNode]) -> None:
    for node in nodes:
        if node.version is None:
            node.version = Version(Parameter(node.serial))
        node.version.is_replaced = node.version.has_named_successor = False


def mark_replaced(pairs: Sequence[tuple[LazyNode, LazyNode]], by_step: bool = False) -> None:
    """In each pair, the second takes the place of the first."""
    for old, new in pairs:
        if old.version is None:
            old.version = Version(Parameter(old.serial))
        old.version.is_replaced = True
        parameter = old.version.parameter
        if (other := parameter_of(new)) is None:
            new.version = Version(parameter, by_step)
        elif other is not parameter:
            other.united_with = parameter
    mark_current(new for _, new in pairs)
