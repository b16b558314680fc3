"""Large weights wait in a file: that changes no result, and they take no memory."""

import gc
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from compiling import document

import zyxc

ROWS, COLUMNS = 1100, 4096
X, W, B = np.random.default_rng(0).standard_normal((3, ROWS, COLUMNS), np.float32)
"""Each is over the 16 MiB from which weights go to a file."""


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """x * (w * w) + b. Only the prepare stage reads w, and only calls read b."""
    nodes = [("s", "multiply", ["w", "w"]), ("p", "multiply", ["x", "s"]), ("y", "add", ["p", "b"])]
    graph = document({"x": X, "w": W, "b": B}, nodes, frozen=("w", "b"))
    path = tmp_path_factory.mktemp("plan") / "layer.zyxc"
    zyxc.compile(graph, target="cpu", numerics="strict", budget=0).save(path)
    return path


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def layer(plan, home):
    return zyxc.load(plan)


@pytest.fixture
def saved(layer, tmp_path):
    layer.bind({"w": W, "b": B}).save(tmp_path / "bound.zyxc", weights=True)
    return tmp_path / "bound.zyxc"


def computes(program, w, b, /, **inputs):
    return np.array_equal(program({"x": X, **inputs})["y"], X * (w * w) + b)


def resident_bytes(folder):
    """For each mapping of a file in the folder."""
    pattern = rf"{re.escape(str(folder))}/.*\n(?:.*\n)*?Rss: +(\d+) kB"
    return [1024 * int(size) for size in re.findall(pattern, Path("/proc/self/smaps").read_text())]


def test_weights_in_a_file_are_a_snapshot_that_serves_later_binds_and_calls(layer):
    w = W.copy()
    first = layer.bind({"w": w, "b": B})
    w[:] = 0
    assert computes(first.bind({"b": X}), W, X)
    assert computes(first, W, X, b=X)
    assert computes(first.bind({"w": X}), X, B)
    assert computes(first, W, B)


def test_a_loaded_program_outlives_its_file_and_can_be_saved_and_bound_again(saved):
    program, content = zyxc.load(saved), saved.read_bytes()
    saved.write_bytes(b"")
    assert computes(program, W, B)
    assert computes(program.bind({"b": X}), W, X)
    program.save(saved, weights=True)
    assert saved.read_bytes() == content


@pytest.mark.parametrize(("cut", "message"), [(0, "damaged"), (1, "cut short")])
def test_a_fault_among_the_weights_of_a_large_file_is_found(saved, cut, message):
    content = bytearray(saved.read_bytes())
    content[-1000] ^= 1
    saved.write_bytes(content[: len(content) - cut])
    with pytest.raises(zyxc.Error, match=message):
        zyxc.load(saved)


def test_with_no_room_for_a_file_the_weights_stay_in_memory(layer, saved, monkeypatch):
    def refuse(**options):
        raise OSError("no space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert computes(zyxc.load(saved), W, B)
    assert computes(layer.bind({"w": W}).bind({"b": B}), W, B)


if sys.platform == "linux":  # No other system has /proc.

    def test_a_weight_that_calls_do_not_read_takes_no_memory_and_leaves_no_file(layer, home):
        program = layer.bind({"w": W, "b": B})
        assert computes(program, W, B)
        assert (resident_bytes(home), list(home.iterdir())) == ([0], [])
        del program
        gc.collect()
        assert resident_bytes(home) == []

    def test_loading_brings_in_only_the_weights_that_calls_read(saved, home):
        gc.collect()
        program = zyxc.load(saved)
        assert sum(resident_bytes(home)) < W.nbytes / 4
        assert computes(program, W, B)
        assert B.nbytes <= sum(resident_bytes(home)) < B.nbytes + W.nbytes / 4
