"""`--write` replaces the measured parts of a page and nothing else, and the chart shows the table's figures."""

import re
import sys
from xml.etree import ElementTree

import pytest

from bench import __main__ as command
from bench.harness import machine, page
from bench.harness.chart import race_chart
from bench.harness.result import Result
from bench.harness.roofline import Roofline, Work

PAGE = (
    "# Title\n\n<!-- bench: a -->\nold a\n<!-- end -->\n\nProse.\n\n<!-- bench: b -->\nold b\n<!-- end -->\n"
)
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "page.md").write_text(PAGE)
    return tmp_path / "page.md"


def test_only_the_named_part_changes_however_often_it_is_written(path):
    for text in ("first", r"new \1"):
        page.write(path, "a", text)
    assert path.read_text() == PAGE.replace("old a", "\nnew \\1\n")


def test_a_part_that_has_lost_its_end_takes_no_prose_with_it(path):
    path.write_text(PAGE.replace("<!-- end -->", "", 1))
    page.write(path, "a", "new")
    assert path.read_text().endswith(PAGE[PAGE.index("Prose") :])


def test_a_study_that_the_page_lacks_is_added_with_its_command_and_chart(path, monkeypatch):
    monkeypatch.setitem(
        command.STUDIES, "novel", lambda options: command.Section("| t |", {}, chart="<svg/>")
    )
    monkeypatch.setattr(sys, "argv", ["bench", "novel", "--rounds", "3", "--write", str(path)])
    assert not command.main()
    text = path.read_text()
    assert text.startswith(PAGE)
    for part in ("make bench ARGS='novel --rounds 3'", "| t |", "(page-novel.svg)", str(machine.describe())):
        assert text.count(part) == 1
    assert path.with_name("page-novel.svg").read_text() == "<svg/>"


def test_details_are_printed_and_stay_off_the_page(path, monkeypatch, capsys):
    monkeypatch.setitem(
        command.STUDIES, "a", lambda options: command.Section("claim", {}, details="workings")
    )
    monkeypatch.setattr(sys, "argv", ["bench", "a", "--write", str(path)])
    assert not command.main()
    assert "claim\n\nworkings" in capsys.readouterr().out
    assert "claim" in path.read_text()
    assert "workings" not in path.read_text()


@pytest.mark.parametrize(
    ("name", "rounds", "cause"), [("none.md", "1", "no page"), ("page.md", "0", "one round")]
)
def test_a_run_that_could_not_be_written_is_refused_at_once(path, monkeypatch, capsys, name, rounds, cause):
    monkeypatch.setattr(
        sys, "argv", ["bench", "mlp", "--rounds", rounds, "--write", str(path.with_name(name))]
    )
    with pytest.raises(SystemExit):
        command.main()
    assert cause in capsys.readouterr().err


def test_each_measured_part_of_the_performance_page_can_be_rewritten():
    text = (machine.ROOT / "docs" / "performance.md").read_text()
    names = re.findall(r"^<!-- bench: (\w+) -->$", text, re.MULTILINE)
    assert {"machine", "workloads"} <= set(names) <= {"machine", *command.STUDIES}
    assert len(set(names)) == len(names) == text.count("<!-- end -->")


def test_gains_and_losses_leave_the_charts_baseline_in_opposite_directions():
    roofline = Roofline(Work(1, 0, 0), 2.0, 1.0)
    races = {
        "<gain>.json": {"zyxc": Result(rounds=[1.0], roofline=roofline), "jax": Result(rounds=[4.0])},
        "loss": {"zyxc": Result(rounds=[2.0]), "jax": Result(rounds=[1.0])},
        "broken": {"zyxc": Result(failure="crashed"), "jax": Result(rounds=[1.0])},
    }
    chart = ElementTree.fromstring(race_chart(races))
    assert {*races, "4.00x", "0.50x", "50%"} <= {text.text for text in chart.iter(f"{SVG}text")}
    gain, loss, _ = ((float(bar.get("x")), float(bar.get("width"))) for bar in chart.iter(f"{SVG}rect"))
    assert sum(loss) == pytest.approx(gain[0], abs=0.2)
    assert gain[1] == pytest.approx(2 * loss[1], abs=0.2)
