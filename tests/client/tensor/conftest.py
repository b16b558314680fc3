"""Counts what Tensors compile and run."""

from collections import Counter

import pytest

from zyxc._tensor import executables


@pytest.fixture
def work(monkeypatch):
    """Starts from an empty table of executables, and counts `searched`, `greedy` and `runs`."""
    counts = Counter()
    counts.graphs = []

    class Counting(executables.CompiledGraph):
        def __init__(self, graph, search, homes):
            counts["greedy" if search is None else "searched"] += 1
            counts.graphs.append(graph)
            super().__init__(graph, search, homes)

        def __call__(self, *args):
            counts["runs"] += 1
            return super().__call__(*args)

    monkeypatch.setattr(executables, "CompiledGraph", Counting)
    monkeypatch.setattr(executables, "_table", executables._Table(list))
    monkeypatch.setattr(executables, "_families", executables._Table(executables._Family))
    return counts
