"""What the manual points to exists, and what is public is in the manual."""

import re
from pathlib import PurePath

import pytest

from tests.docs.pages import PAGES, ROOT, anchors, links, quoted
from zyxc.compiler.ir.ops import OPS

FOLDERS = (".ci", "bench", "client", "compiler", "docs", "examples", "rules", "runtime", "server", "tests")
PUBLIC = (ROOT / "tests/compatibility/public.txt").read_text().splitlines()


def words(*pages):
    return {word for page in pages for text in quoted(ROOT / page) for word in re.findall(r"[\w-]+", text)}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_one_heading(page):
    assert [x for x in links(page) if not x.startswith("https:") and not leads_somewhere(page, x)] == []


def test_the_readme_lists_every_page():
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= set(links(PAGES[0]))


def test_each_source_file_that_the_manual_names_exists():
    files = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.*")]
    named = {word for page in PAGES for text in quoted(page) for word in text.split()}
    paths = {word for word in named if word.startswith(tuple(f"{folder}/" for folder in FOLDERS))}
    assert [path for path in paths if not (ROOT / path).exists()] == []
    sources = {word for word in named - paths if PurePath(word).suffix in (".py", ".egg")}
    assert [name for name in sources if not any(file.match(name) for file in files)] == []


def test_each_page_that_the_source_names_exists():
    texts = (file.read_text() for folder in FOLDERS for file in (ROOT / folder).rglob("*.py"))
    named = {path for text in texts for path in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_python_api_has_every_public_name():
    dotted = (line.removeprefix("class ") for line in PUBLIC if line.startswith(("zyxc.", "class ")))
    paths = [re.sub(r"\(.*?\)(?=\.)|\(.*|\[]", "", name).split(".") for name in dotted]
    # Operators are a class's own affair, and one row has the spatial layers of all three ranks.
    names = {re.sub("[23]d$", "1d", path[-1]) for path in paths if len(path) == 2 or path[-1][0] != "_"}
    # The page sends its reader to the graph format for the functions that are ops, and test_ops.py checks that list.
    ops = {path[1] for path in paths if len(path) == 2} & OPS.keys()
    members = {path[-1] for path in paths if len(path) > 2}
    assert sorted(names - (ops - members) - words("docs/reference/python-api.md")) == []


def test_the_manual_has_every_command_flag_and_setting():
    lines = [line for line in PUBLIC if line.startswith(("$ ", "ZYXC_"))]
    names = {word for line in lines for word in line.split() if re.fullmatch(r"[a-z-]+|ZYXC_\w+", word)}
    pages = (f"docs/reference/{name}.md" for name in ("cli", "server", "limits"))
    assert sorted(names - words(*pages)) == []
