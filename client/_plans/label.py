"""The label that a user chooses to send with requests for plans. Without that choice, none is sent."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_label: ContextVar[str | None] = ContextVar("label", default=None)


@contextmanager
def labelled(label: str | None) -> Iterator[None]:
    """Labels the plans that are compiled or found within it, on the dashboard and in `zyxc cache list`.

    The label is no part of the cache key. A server shows it to everybody who has a token. A plan keeps the
    latest label that it was given, and an empty one removes it. With None, an outer label or `ZYXC_LABEL` holds.
    """
    token = _label.set(_label.get() if label is None else _checked(label))
    try:
        yield
    finally:
        _label.reset(token)


def chosen_label() -> str | None:
    if (label := _label.get()) is None and (setting := os.environ.get("ZYXC_LABEL")):
        return _checked(setting)
    return label


def _checked(label: str) -> str:
    from zyxc.server.protocol import check_label  # Here, since a warm start needs no protocol.

    check_label(label)
    return label
