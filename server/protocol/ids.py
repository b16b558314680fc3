"""Ids and hashes as people give them: any prefix will do that fits only one."""

import re
from collections.abc import Iterable

from zyxc.server.protocol import AmbiguousIdError, NotFoundError

MOST_NAMED = 5
"""Of the ids that an ambiguous prefix fits, an error names this many."""


def is_id_prefix(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{1,64}", text) is not None


def only_match(ids: Iterable[str], text: str, noun: str, place: str = "the server") -> str:
    """The one of `ids`, which are all that `text` could name."""
    found = sorted(set(ids))
    if not found:
        raise NotFoundError(f"{place} has no {noun} {text!r}")
    if len(found) > 1:
        named = ", ".join(id[:12] for id in found[:MOST_NAMED]) + ", ..." * (len(found) > MOST_NAMED)
        raise AmbiguousIdError(f"{place} has {len(found)} {noun}s that {text!r} could name: {named}")
    return found[0]
