"""How `zyxc cache` names, lists and labels the plans of a user's cache."""

import json
import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from command_line import RefusedError, command
from service_harness import small_graph, wait_until

import zyxc
from zyxc.server.store.local import LocalStore
from zyxc.server.store.schema import INDEX_MIGRATIONS


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path / "home"))
    for name, shape in (("small", (3, 5)), ("large", (70, 90))):
        (tmp_path / f"{name}.json").write_text(json.dumps(small_graph(shape=shape)))
    return LocalStore(tmp_path / "home")


def compiled(file, *flags):
    """The id that the command prints."""
    return re.match(r"Plan +([0-9a-f]{12})\n", command("compile", file, "--budget", 0, *flags).stdout)[1]


def listed(*flags):
    return re.findall("^[0-9a-f]{12}", command("cache", "list", *flags).stdout, re.MULTILINE)


def test_a_plan_is_pinned_by_the_printed_id_or_by_the_file_of_its_graph_or_of_itself(store):
    usual, strict = (
        compiled("small.json"),
        compiled("small.json", "--numerics", "strict", "-o", "strict.zyxc"),
    )
    for argument, id in {usual: usual, "small.json": usual, "strict.zyxc": strict}.items():
        assert command("cache", "pin", argument).stdout == f"Plan {id} is pinned.\n"
        assert [each[:12] for each in store.cache.pinned()] == [id]
        command("cache", "unpin", argument)
    store.cache.path(store.ids_starting(strict)[0]).unlink()
    for argument, cause in {
        "strict.zyxc": "no plan for",
        "large.json": "no plan for",
        "x.json": "nor a file",
    }.items():
        with pytest.raises(RefusedError, match=cause):
            command("cache", "pin", argument)
    assert store.cache.pinned() == []


def test_the_list_says_what_each_plan_is_and_is_searched_and_sorted():
    small, large = compiled("small.json", "--label", "Alpha"), compiled("large.json", "--label", "beta [b]")
    row = rf"{large} .* beta \[b\] +float32\[70, 90\] x2 -> float32\[70, 90\] by multiply, subtract "
    assert re.search(row, command("cache", "list").stdout)
    assert (listed(), listed("--sort", "label")) == ([large, small], [small, large])
    assert [listed("--search", words) for words in ("alpha", "90] SUBTRACT", "matmul")] == [
        [small],
        [large],
        [],
    ]


def test_a_label_is_no_part_of_the_key_and_the_innermost_choice_holds(store, monkeypatch):
    def label():
        return [plan.label for plan in store.plans()]

    id = compiled("small.json")
    assert label() == [None]
    monkeypatch.setenv("ZYXC_LABEL", "from CI")
    assert (compiled("small.json"), label()) == (id, ["from CI"])
    with zyxc.labelled("outer"), zyxc.labelled("inner"):
        assert (zyxc.compile("small.json", budget=0).report["cache"], label()) == ("hit", ["inner"])
    assert (compiled("small.json", "--label", ""), label()) == (id, [None])
    for bad in ("two\nlines", "x" * 201):
        with pytest.raises(RefusedError, match="200 printable"):
            compiled("small.json", "--label", bad)


def test_a_label_follows_a_compile_that_is_not_waited_for(store):
    zyxc.jit(np.exp, budget=0)(np.ones(3))
    with zyxc.labelled("in the background"):
        (function := zyxc.jit(np.exp, budget=0, wait=False))(np.ones(3))
    assert wait_until(lambda: store.plans()[0].label) == "in the background"
    np.testing.assert_allclose(function(np.ones(3)), np.e)


def test_a_plan_in_an_earlier_releases_index_is_described_too(store):
    id = compiled("small.json")
    [plan] = store.plans()
    store.index.clear()
    with closing(sqlite3.connect(store.index.path)) as index, index:
        for statement in (*INDEX_MIGRATIONS[0], *INDEX_MIGRATIONS[1]):
            index.execute(statement)
        index.execute("CREATE TABLE schema_version AS SELECT 2 AS version")
        row = plan.file.id, *plan.key.parts.values()
        index.execute("INSERT INTO plans VALUES (?, ?, ?, ?, ?, 0, 0, 0, 0, 0, 1, 0, 0, 0)", row)
    assert listed("--search", "subtract") == [id]
