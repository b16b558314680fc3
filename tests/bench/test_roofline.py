"""A share of the roofline rests on the work that a plan must do, and on limits measured beside it."""

import numpy as np
import pytest
from compiling import compile_document, document

from bench.harness import table
from bench.harness.result import Result
from bench.harness.roofline import Roofline, Work, work_of


def work(shapes, nodes, frozen=(), **others):
    inputs = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} | others
    return work_of(compile_document(document(inputs, nodes, frozen=frozen))._plan)


def test_each_array_counts_once_and_intermediates_not_at_all():
    nodes = [("p", "matmul", ["x", "w"]), ("h", "relu", ["p"]), ("y", "matmul", ["h", "w"])]
    found = work({"x": (96, 128), "w": (128, 128)}, nodes)
    assert found.flops == 2 * (2 * 96 * 128 * 128) + 96 * 128
    assert found.bytes == found.footprint == 4 * (96 * 128 + 128 * 128 + 96 * 128)


def test_work_that_a_rewrite_moves_out_of_the_call_does_not_count():
    nodes = [("p", "matmul", ["x", "a"]), ("y", "matmul", ["p", "b"])]
    found = work({"x": (512, 64), "a": (64, 2048), "b": (2048, 64)}, nodes, frozen=["a", "b"])
    assert (found.flops, found.bytes) == (2 * 512 * 64 * 64, 4 * (512 * 64 + 64 * 64 + 512 * 64))


def test_only_the_rows_of_a_table_that_are_looked_up_count():
    found = work({"table": (5000, 64)}, [("y", "take", ["table", "i"], {"axis": 0})], i=np.arange(10))
    assert found.bytes == 8 * 10 + 2 * 4 * 10 * 64


def cells(text):
    row = [line for line in text.splitlines() if line.startswith("|")][-1]
    return [cell.strip() for cell in row.strip("|").split("|")]


@pytest.mark.parametrize(
    ("flops", "bound", "least", "share"),
    [(6e8, "arithmetic", "3.00", "75%"), (1e8, "bandwidth", "1.00", "25%")],
)
def test_the_tighter_limit_gives_the_share(flops, bound, least, share):
    races = {"w": {"zyxc": Result(rounds=[0.004], roofline=Roofline(Work(flops, 5e7, 5e7), 2e11, 5e10))}}
    assert cells(table.rooflines(races))[2:] == ["50.00", "200", "50", bound, least, share]
    assert cells(table.standings(races, ["zyxc"]))[-1] == share
    assert "†" not in table.rooflines(races)
    assert table.footnotes(races) == []


def test_a_share_past_the_roofline_is_shown_as_it_is_and_with_a_reason():
    races = {"w": {"zyxc": Result(rounds=[0.0008], roofline=Roofline(Work(0, 5e7, 5e7), 2e11, 5e10))}}
    assert cells(table.rooflines(races))[-1] == "125%†"
    [footnote] = table.footnotes(races)
    assert "† Past the bandwidth" in footnote
