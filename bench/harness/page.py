"""Rewrites the measured parts of a Markdown page, and leaves its prose.

Such a part lies between the comments `<!-- bench: NAME -->` and `<!-- end -->`.
"""

import re
from pathlib import Path
from urllib.parse import quote

_END = "<!-- end -->"


def write(page: Path, name: str, text: str, chart: str | None = None) -> None:
    """A part that the page lacks goes at its end. A chart goes in a file beside the page."""
    if chart:
        image = page.with_name(f"{page.stem}-{name}.svg")
        image.write_text(chart, encoding="utf-8")
        text += f"\n\n![The figures above as a chart]({quote(image.name)})"
    start = f"<!-- bench: {name} -->"
    part = f"{start}\n\n{text}\n\n{_END}"
    old = page.read_text(encoding="utf-8")
    # A part whose end is lost must not take in the next part, or the prose before it.
    pattern = f"{re.escape(start)}(?:(?:(?!<!-- bench:).)*?{_END})?"
    new, count = re.subn(pattern, lambda match: part, old, flags=re.DOTALL)
    if not count:
        new = f"{old.rstrip()}\n\n## {name.replace('_', ' ').capitalize()}\n\n{part}\n"
    page.write_text(new, encoding="utf-8")
