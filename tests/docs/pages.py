"""Reads the pages of the manual: their blocks of code, links and anchors.

A comment `<!-- example: NOTE -->` right above a block says how it is run:

    in another terminal       it is a server, which runs until the page ends
    needs a GPU               it runs only where there is one
    not run, since REASON     it is only checked for syntax
"""

import re
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


class Block(NamedTuple):
    language: str
    code: str
    line: int
    """That of its opening fence."""
    note: str


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    for before, token in pairwise(tokens(page)):
        if token.type == "fence":
            note = re.fullmatch(r"\s*<!-- example: (.+) -->\s*", before.content)
            yield Block(token.info, token.content, token.map[0] + 1, note[1] if note else "")


def spans(page):
    return [span for token in tokens(page) for span in token.children or ()]


def links(page):
    return [link for span in spans(page) if (link := span.attrs.get("href") or span.attrs.get("src"))]


def quoted(page):
    """All that stands between backticks."""
    return [span.content for span in spans(page) if span.type == "code_inline"]


def anchors(page):
    """As GitHub makes them from headings."""
    titles = (text.content for token, text in pairwise(tokens(page)) if token.type == "heading_open")
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
