"""Catches what a replay could not repeat: random draws, and calls that reach outside the process."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from zyxc._jit.code import is_library_file, is_own_file
from zyxc._jit.refusal import Untraceable, refuse_here

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)

_IMPURE_MODULES = frozenset({"time", "io", "_io", "_socket", "_warnings"})
_IMPURE_FUNCTIONS = frozenset(
    {"print", "input", "breakpoint", "urandom", "getrandom", "datetime.now", "datetime.utcnow", "date.today"}
    # Another thread would compute with the traced call's values, and the trace take its results for constants.
    | {"start_new_thread", "start_joinable_thread", "SimpleQueue.put"}
)
_IMPURE_CLASSES = frozenset(
    {"TextIOWrapper", "BufferedReader", "BufferedWriter", "StringIO", "BytesIO", "socket"}
)


@contextmanager
def no_draws(generators: Iterable[Any]) -> Iterator[None]:
    """Refuses a trace that drew from these generators or the global ones, and takes its draws back."""
    watched = [np.random, random, *(each for each in generators if not isinstance(each, random.SystemRandom))]
    before = [_state(generator) for generator in watched]
    try:
        yield
    finally:
        drawn = [
            (generator, state)
            for generator, state in zip(watched, before, strict=True)
            if not _equal(_state(generator), state)
        ]
        for generator, state in drawn:
            _set_state(generator, state)
        if drawn:
            source = drawn[0][0]
            name = source.__name__ if isinstance(source, ModuleType) else f"a {type(source).__name__}"
            raise Untraceable(f"it draws random numbers from {name}; those of zyxc.random can be compiled")


@contextmanager
def no_impure_calls() -> Iterator[None]:
    """Refuses a call such as `print` or `time.time` in this thread, before it takes effect."""
    if sys.getprofile() is not None:  # A profiler that is written in C could not be put back.
        yield
        return
    sys.setprofile(_watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextmanager
def unwatched() -> Iterator[None]:
    """For zyxc's own work in the middle of a trace, which the watch would slow down."""
    was_watching = sys.getprofile() is _watch
    if was_watching:
        sys.setprofile(None)
    try:
        yield
    finally:
        if was_watching:
            sys.setprofile(_watch)


def _watch(frame: FrameType, event: str, function: Any) -> None:
    if event != "c_call":
        return
    name = function.__qualname__
    is_impure = (
        name in _IMPURE_FUNCTIONS
        or function.__module__ in _IMPURE_MODULES
        or name.partition(".")[0] in _IMPURE_CLASSES
    )
    if is_impure and _is_users_doing(frame):
        raise refuse_here(f"it calls {name}, which compiled code would not do again")


def _is_users_doing(frame: FrameType | None) -> bool:
    while frame is not None and is_library_file(file := frame.f_code.co_filename):
        if is_own_file(file) or file.startswith("<frozen importlib"):
            return False
        frame = frame.f_back
    return True


def _state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)
