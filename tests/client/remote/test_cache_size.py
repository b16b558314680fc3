"""The cap on a user's cache, and its pins."""

import pytest
from command_line import RefusedError, command
from service_harness import small_graph

import zyxc


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    return tmp_path


def report(scale, budget=0):
    return zyxc.compile(small_graph(scale=scale), budget=budget).report


def files(home):
    return {path.stem: path.stat().st_size for path in (home / "plans").glob("*.zyxc")}


def cache(*args):
    return command("cache", *args).stdout


def test_the_least_recently_used_plan_goes_but_never_a_pinned_one(home, monkeypatch):
    pinned, used, unused = (report(scale)["plan"] for scale in (3, 5, 7))
    cache("pin", pinned[:12])
    assert report(5)["cache"] == "hit"
    monkeypatch.setenv("ZYXC_CACHE_SIZE", str(files(home)[unused] * 7 // 2))
    new = report(9)["plan"]
    assert set(files(home)) == {pinned, used, new}

    monkeypatch.setenv("ZYXC_CACHE_SIZE", "0")
    assert report(7)["miss_reason"] == "file"
    assert set(files(home)) == {pinned, unused}
    cache("unpin", pinned)
    report(9)
    assert set(files(home)) == {new}


def test_a_pinned_plan_is_listed_as_such_and_no_larger_budget_replaces_it():
    first = report(3)
    cache("pin", first["hash"][:8])
    [row] = [line for line in cache("list").splitlines() if line.startswith(first["plan"][:12])]
    assert " yes " in row
    assert report(3, budget=60)["budget"] == 0


def test_a_name_must_fit_one_plan_and_a_rollback_needs_a_server():
    graph = report(3)["hash"]
    zyxc.compile(small_graph(scale=3), numerics="strict", budget=0)
    for args, cause in [
        (("pin", graph), "2 plans"),
        (("pin", "../x"), "no plan"),
        (("unpin", ""), "no plan"),
        (("rollback", graph), "--server"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            cache(*args)


@pytest.mark.parametrize(("text", "size"), [("", "1 GiB"), ("500MB", "476.8 MiB"), ("1.5 gib", "1.5 GiB")])
def test_the_cap_is_a_size_with_a_unit(monkeypatch, text, size):
    monkeypatch.setenv("ZYXC_CACHE_SIZE", text)
    assert cache("list").endswith(f" of {size}\n")


@pytest.mark.parametrize("text", ["-1", "1,5GB", "much", "1e400", "5 iB"])
def test_a_cap_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("ZYXC_CACHE_SIZE", text)
    with pytest.raises(zyxc.Error, match="ZYXC_CACHE_SIZE"):
        report(3)
