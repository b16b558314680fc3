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


class Window:
    gain = 1

    def __init__(self):
        self.length, self.calls, self.shape, self.offsets = 1, 0, np.ones(3, np.float32), [0]

    @functools.cache  # noqa: B019
    def taps(self):
        return self.shape * self.length * self.gain + sum(self.offsets)

    @functools.cache  # noqa: B019
    def doubled(self):
        return 2 * self.taps()

    def sets(self, x):
        self.length = len(x)
        return x * self.taps()

    def shadows_the_class(self, x):
        self.gain = 2
        return x * self.taps()

    def writes(self, x):
        self.shape[:] = x
        return x * self.taps()

    def appends(self, x):
        self.offsets.append(2)
        return x * self.doubled()

    def sets_and_restores(self, x):
        self.length = 5
        try:
            return x * self.taps()
        finally:
            self.length = 1

    def changes_other_state(self, x):
        self.calls += 1
        self.latest = x
        x += 1
        return x * self.doubled()


@pytest.mark.parametrize(
    "method", [Window.sets, Window.shadows_the_class, Window.writes, Window.appends, Window.sets_and_restores]
)
def test_a_cached_function_sees_what_the_call_changed_before_it(method, lenient_jit, agrees, floats):
    jitted = lenient_jit(method)
    with pytest.warns(RuntimeWarning, match="changes what the cached function"):
        agrees(jitted, Window(), floats(3))
    agrees(jitted, Window(), floats(3))


def test_a_change_that_the_cached_function_cannot_read_still_compiles(jit, agrees, floats):
    agrees(jit(Window.changes_other_state), Window(), floats(3))


def test_a_change_to_one_cached_result_is_seen_by_another(lenient_jit, alike, floats):
    @functools.cache
    def total():
        return settings().weights[0].sum()

    def function(x):
        settings().weights[0] = x
        return x * total()

    x = floats(3)
    with pytest.warns(RuntimeWarning, match="changes what the cached function total"):
        alike(lenient_jit(function)(x), x * x.sum())


@pytest.mark.parametrize("unset", [lambda: None, lambda: np.zeros(3, np.float32)])
def test_state_that_a_cached_function_sets_is_read_after_it_has_run(unset, lenient_jit, alike, floats):
    class Lazy:
        def __init__(self, scale):
            self.scale, self.weights = np.full(3, scale, np.float32), unset()

        @functools.cache  # noqa: B019
        def set_up(self):
            self.weights = 2 * self.scale

        def apply(self, x):
            self.set_up()
            return x * self.weights

    jitted, x = lenient_jit(Lazy.apply), floats(3)
    for scale in range(1, 5):
        alike(jitted(Lazy(scale), x), 2 * scale * x)


def test_an_object_with_a_method_named_cache_clear_is_ordinary_state(jit, agrees, floats):
    class Model(types.SimpleNamespace):
        def cache_clear(self):
            pass

    jitted = jit(lambda model, x: x * getattr(model, "weights", 1))
    for _ in range(2):
        agrees(jitted, Model(weights=floats(3)), floats(3))
