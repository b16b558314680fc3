"""Walks a graph depth first, with a loop, since a graph may be 100,000 nodes deep."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def postorder(roots: Sequence[T], children: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """All that can be reached, once each and after its children, except where a child closes a cycle."""
    entered: set[T] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        item, is_leaving = stack.pop()
        if is_leaving:
            yield item
        elif item not in entered:
            entered.add(item)
            stack.append((item, True))
            stack += ((child, False) for child in reversed(children(item)))
