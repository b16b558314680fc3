"""Builds HTML and SVG so that text is escaped unless it is already markup."""

from collections.abc import Iterable
from html import escape

from zyxc.server.explain.formatting import printable


class Markup(str):
    """Text that needs no escaping."""


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """In an attribute's name, `_` stands for `-`, and one at the end is dropped."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(round(value, 1) if isinstance(value, float) else value)}"'
        for key, value in attributes.items()
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    content = "".join(part if isinstance(part, Markup) else _text(part) for part in parts)
    return Markup(f"<{name}{spelled}>{content}</{name}>")


def _text(value: object) -> str:
    return escape(printable(str(value)))
