"""jit follows all state that Python code can read, and refuses native code that it does not know."""

import builtins
import contextvars
import cProfile
import dataclasses
import decimal
import enum
import functools
import gc
import hashlib
import importlib
import itertools
import logging
import math
import operator
import os
import profile
import random
import sys
import tempfile
import textwrap
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

X = np.arange(3, dtype=np.float32)

PACKAGE = """
    import functools, sys

    GAIN, calls, weights = 2.0, 0, [1.0]

    class Layer:
        gain = 2.0

        def __call__(self, x):
            return x * GAIN

    def _inner(x):
        return x * GAIN

    def scale(x):
        if "no_such_framework" in sys.modules:
            raise NotImplementedError
        return _inner(x)

    def with_a_backend(x, is_used):
        if not is_used:
            return x + 1
        import shipped_backend

        return x * shipped_backend.GAIN

    def counted(x):
        global calls
        calls += 1
        return x * calls

    @functools.lru_cache
    def cached():
        return GAIN

    def __getattr__(name):
        if name != "lazy":
            raise AttributeError(name)
        return GAIN
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "shipped.py").write_text(textwrap.dedent(PACKAGE))
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("shipped")
    del sys.modules["shipped"]


def imported_inside(x):
    from shipped import scale

    return scale(x)


def uses_of(module):
    scale, layer, kind, word = module.scale, module.Layer(), module.Layer, "ship"
    return {
        "function": lambda x: scale(x),
        "module's function": lambda x: module.scale(x),
        "import": imported_inside,
        "instance": lambda x: layer(x),
        "class": lambda x: kind()(x),
        "class attribute": lambda x: x * kind.gain,
        "cached": lambda x: x * module.cached(),
        "module's __getattr__": lambda x: x * module.lazy,
        "getattr": lambda x: x * getattr(module, "gain".upper()),
        "sys.modules": lambda x: x * sys.modules["shipped"].GAIN,
        "computed module": lambda x: x * sys.modules[word + "ped"].GAIN,
        "computed module's function": lambda x: sys.modules[word + "ped"].scale(x),
        "importlib": lambda x: x * importlib.import_module("shipped").GAIN,
    }


@pytest.mark.parametrize("use", uses_of(types.SimpleNamespace(scale=None, Layer=object)))
def test_the_state_of_an_installed_package_is_followed(use, installed, jit, alike):
    jitted = jit(uses_of(installed)[use])
    for gain in (2.0, 3.0, 4.0):
        installed.GAIN = installed.Layer.gain = gain
        installed.cached.cache_clear()
        alike(jitted(X), X * gain)


def test_an_installed_function_changes_its_state_once_in_each_call(installed, jit, alike):
    jitted = jit(lambda x: installed.counted(x))
    alike([jitted(X) for _ in range(4)], [X * n for n in range(1, 5)])
    assert installed.calls == 4


def test_a_module_that_a_call_is_first_to_import_is_followed(installed, jit, alike):
    del sys.modules["shipped"]
    word = "ship"
    jitted = jit(lambda x: x * importlib.import_module(word + "ped").GAIN)
    alike(jitted(X), X * 2)
    for gain in (3.0, 4.0):
        sys.modules["shipped"].GAIN = gain
        alike(jitted(X), X * gain)


def test_what_an_installed_function_may_import_is_loaded_only_if_it_does(installed, jit, alike, tmp_path):
    (tmp_path / "site-packages" / "shipped_backend.py").write_text("GAIN = 2.0")
    importlib.invalidate_caches()
    jitted = jit(lambda x, is_used: installed.with_a_backend(x, is_used))
    alike(jitted(X, False), X + 1)
    assert "shipped_backend" not in sys.modules
    alike(jitted(X, True), X * 2)
    for gain in (3.0, 4.0):
        sys.modules["shipped_backend"].GAIN = gain
        alike(jitted(X, True), X * gain)
    del sys.modules["shipped_backend"]


GAIN = 2.0


class Dynamic:
    def __getattr__(self, name):
        return GAIN


class Meta(type):
    gain = property(lambda kind: GAIN)


class WithMeta(metaclass=Meta):
    pass


class Mode(enum.Enum):
    LOUD = 1

    def gain(self):
        return GAIN


class Tagged(float):
    pass


def ways_to_a_gain():
    local, space, tagged, dynamic = threading.local(), types.SimpleNamespace(), Tagged(1), Dynamic()
    getter, read, mode = operator.attrgetter("level"), getattr, Mode.LOUD
    name, template, hidden = "level", "{0.level}", np.frompyfunc(lambda _: GAIN, 1, 1)
    functions = {
        "threading.local": lambda x: x * local.level,
        "attrgetter": lambda x: x * getter(space),
        "attrgetter of a name": lambda x: x * operator.attrgetter(name)(space),
        "another name for getattr": lambda x: x * read(space, name),
        "a template": lambda x: x * float(template.format(space)),
        "__getattr__": lambda x: x * dynamic.anything,
        "a metaclass": lambda x: x * WithMeta.gain,
        "an enum's method": lambda x: x * mode.gain(),
        "a float's attribute": lambda x: x * tagged.level,
        "a ufunc of Python code": lambda x: x * hidden(0),
        "sys": lambda x: x * sys.level,
        "builtins": lambda x: x * level,  # noqa: F821
    }
    return functions, (local, space, tagged, sys, builtins)


@pytest.mark.parametrize("way", ways_to_a_gain()[0])
def test_state_is_followed_however_it_is_reached(way, jit, alike, monkeypatch):
    functions, owners = ways_to_a_gain()
    jitted = jit(functions[way])
    for gain in (2.0, 3.0, 4.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        for owner in owners:
            monkeypatch.setattr(owner, "level", gain, raising=False)
        alike(jitted(X), X * gain)


def test_each_thread_has_its_own_local_state(jit, alike):
    local = threading.local()
    jitted = jit(lambda x: x * local.gain)

    def call(gain):
        local.gain = gain
        return jitted(X)

    alike(call(2.0), X * 2)
    with ThreadPoolExecutor(1) as pool:
        alike(pool.submit(call, 3.0).result(), X * 3)
    alike(jitted(X), X * 2)


@dataclasses.dataclass(frozen=True)
class Key:
    value: object


KEYED = {
    "dict": (lambda key: {key: "a"}, lambda keys: next(iter(keys))),
    "set": (lambda key: {key}, max),
    "frozenset": (lambda key: frozenset({key}), max),
    "tuple": (lambda key: {(key, "b"): "a"}, lambda keys: max(keys)[0]),
    "dataclass": (lambda key: {Key(key): "a"}, lambda keys: next(iter(keys)).value),
}


@pytest.mark.parametrize("kind", KEYED)
def test_equal_keys_of_other_types_or_signs_are_told_apart(kind, jit):
    make, first = KEYED[kind]
    jitted, x = jit(lambda x, keys: x * first(keys)), np.array([True])
    for key in (1, 1.0, True, 0.0, -0.0):
        actual, expected = jitted(x, make(key)), x * key
        assert (actual.dtype, actual.tobytes()) == (expected.dtype, expected.tobytes())


def test_equal_static_values_that_can_be_told_apart_are(jit):
    jitted = jit(lambda value: str(value))
    for value in (decimal.Decimal("1.0"), decimal.Decimal("1.00"), range(0), range(2, 2)):
        assert jitted(value) == str(value)


def changing_sources():
    import torch

    rand, draw, clock = torch.rand, functools.partial(torch.rand, 3), functools.partial(time.perf_counter_ns)
    return {
        "torch": lambda x: x + torch.rand(3).numpy(),
        "imported": lambda x: x + rand(3).numpy(),
        "partial": lambda x: x + np.asarray(draw()),
        "map": lambda x: x + np.asarray(next(map(rand, [3]))),
        "torch's Python": lambda x: x + torch.nn.init.uniform_(torch.empty(3)).numpy(),
        "a partial of a clock": lambda x: x + clock() % 999_983,
        "a Random without a seed": lambda x: x + random.Random().random(),
    }


@pytest.mark.parametrize(
    "name",
    [
        "torch",
        "imported",
        "partial",
        "map",
        "torch's Python",
        "a partial of a clock",
        "a Random without a seed",
    ],
)
def test_native_code_that_may_keep_state_runs_in_each_call(name, lenient_jit):
    jitted = lenient_jit(changing_sources()[name])
    with pytest.warns(RuntimeWarning, match="runs uncompiled"):
        assert len({jitted(X).tobytes() for _ in range(3)}) == 3


def test_a_library_that_is_only_mentioned_stops_nothing(jit, alike):
    import torch

    jitted = jit(
        lambda x: torch.relu(x) if isinstance(x, torch.Tensor | torch.Generator) else np.maximum(x, 1)
    )
    alike(jitted(X), np.maximum(X, 1))


def with_its_own_sys(x):
    import sys

    return x * sys.modules[__name__].GAIN


VARIABLE = contextvars.ContextVar("variable", default=2.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * __import__("math").pi,
        lambda x: x * globals()["GAIN"],
        lambda x: x * bool(list(sys.modules)),
        with_its_own_sys,
        lambda x: x * VARIABLE.get(),
        lambda x: x * len(contextvars.copy_context()),
        lambda x: x * len(threading.current_thread().name),
        lambda x: x * (threading.get_ident() % 7),
        lambda x: x * len(tempfile.gettempdir()),
        lambda x: x * sys.getrecursionlimit(),
        lambda x: x * decimal.getcontext().prec,
        lambda x: x * (np.datetime64("today") > np.datetime64("2000")),
    ],
)
def test_the_interpreters_own_state_is_not_compiled_in(function, lenient_jit, agrees):
    with pytest.warns(RuntimeWarning, match="runs uncompiled"):
        agrees(lenient_jit(function), X)


def test_a_hash_that_outlasts_the_call_is_updated_by_each(lenient_jit):
    digest = hashlib.sha256()
    jitted = lenient_jit(lambda x: digest.update(b"a") or x + 1)
    with pytest.warns(RuntimeWarning, match="digest"):
        jitted(X), jitted(X)
    assert digest.digest() == hashlib.sha256(b"aa").digest()


def test_a_cached_function_of_a_library_is_followed(jit, alike, monkeypatch):
    setting, ones = functools.cache(os.getenv), functools.lru_cache(np.ones)
    jitted = jit(lambda x: x * int(setting("A_GAIN")) * ones(3))
    for gain in (2, 3):
        monkeypatch.setenv("A_GAIN", str(gain))
        setting.cache_clear()
        ones(3)[:] = gain
        alike(jitted(X), X * gain * ones(3))


@pytest.mark.parametrize("profiler", [cProfile.Profile, profile.Profile])
def test_side_effects_are_seen_while_a_profiler_runs(profiler, lenient_jit, capsys, request):
    noisy, quiet = lenient_jit(lambda x: print("called") or x), lenient_jit(lambda x: x + 1)

    def work():
        before = sys.getprofile()
        noisy(X), noisy(X), quiet(X)
        return sys.getprofile() == before

    gc.disable()  # `profile` loses track of the stack when a collector's callback, such as JAX's, interrupts a call.
    request.addfinalizer(gc.enable)
    with pytest.warns(RuntimeWarning, match="print"):
        assert profiler().runcall(work)
    assert capsys.readouterr().out == "called\n" * 2 and len(quiet.programs) == 1


def test_a_logger_that_is_turned_on_later_logs(lenient_jit, caplog):
    logger = logging.getLogger("a model")
    jitted = lenient_jit(lambda x: logger.debug("called") or x + 1)
    jitted(X)
    with caplog.at_level(logging.DEBUG, "a model"), pytest.warns(RuntimeWarning, match="uncompiled"):
        jitted(X)
    assert caplog.messages == ["called"] and len(jitted.programs) == 1


class Pair(NamedTuple):
    low: float
    high: float


def ordinary(x):
    @dataclasses.dataclass
    class Local:
        gain: float

    import scipy.special

    pair = Pair(*sorted([math.tau, random.Random(1).random()]))._replace(low=0.5)
    total = functools.reduce(
        operator.add, itertools.starmap(operator.mul, [(x, pair.low), (x, Local(2).gain)])
    )
    return total * dataclasses.replace(Key(1), value=3).value + scipy.special.comb(4, 2) + len(f"{Key(1)}")


def test_ordinary_pure_code_compiles(jit, agrees):
    agrees(jit(ordinary), X)
