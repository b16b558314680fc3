"""What a cached helper returns is state like any other."""

import functools
import itertools
import types

import numpy as np
import pytest

BASE = np.arange(3, dtype=np.float32)


@functools.lru_cache(maxsize=8)
def table(scale, *, offset=0):
    return BASE * scale + np.full(3, offset, np.float32)


@functools.cache
def settings():
    return types.SimpleNamespace(weights=[np.ones(3, np.float32)], calls=np.zeros((), np.int64))


@pytest.fixture(autouse=True)
def empty_caches():
    table.cache_clear()
    settings.cache_clear()


def test_a_cached_array_is_read_afresh_after_a_write_or_a_new_entry(jit, agrees, floats, monkeypatch):
    jitted, x = jit(lambda x: (x + BASE) * table(2) + table(3, offset=1)), floats(3)
    agrees(jitted, x)
    assert type(table(2)) is np.ndarray
    table(2)[0] = 9
    agrees(jitted, x)
    monkeypatch.setitem(globals(), "BASE", floats(3))
    table.cache_clear()
    agrees(jitted, x)
    assert len(jitted.programs) == 1


def test_an_argument_that_changes_picks_its_own_entry(jit, agrees, floats):
    jitted = jit(lambda x, scale: x * table(scale).sum() + table(len(x)).sum())
    for length, scale in [(3, 1), (4, 2), (5, 2.0), (3, 1)]:
        agrees(jitted, floats(length), scale)


def test_a_cached_object_is_followed_and_written(jit, alike, floats):
    @jit
    def step(x):
        settings().calls += 1
        return x * settings().weights[0]

    x = floats(3)
    for _ in range(3):
        settings().weights[0] = floats(3)
        alike(step(x), x * settings().weights[0])
    assert settings().calls == 3


def test_each_instance_has_its_own_cached_results(jit, alike, floats):
    class Filter:
        def __init__(self, width):
            self.width = width

        @functools.cache  # noqa: B019
        def taps(self, power):
            return (BASE / self.width) ** power

        @property
        @functools.cache  # noqa: B019
        def floor(self):
            return BASE - self.width

        def apply(self, x):
            return x * self.taps(2) + self.floor

    jitted, x = jit(Filter.apply), floats(3)
    for each in [Filter(1), Filter(2), Filter(3)] * 2:
        alike(jitted(each, x), each.apply(x))
    assert len(jitted.programs) == 1


@functools.cache
def counter():
    return itertools.count()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * table(x[0]), "an argument that may change"),
        (lambda x: x + sum(table(n) for n in range(65)), "more than 64"),
        (lambda x: x * bool(counter()), "an iterator"),
    ],
)
def test_a_cached_call_that_cannot_be_followed_runs_uncompiled(function, reason, lenient_jit, agrees, floats):
    jitted = lenient_jit(function, sizes=(("n",),))
    with pytest.warns(RuntimeWarning, match=reason):
        agrees(jitted, floats(3))
    agrees(jitted, floats(3))
