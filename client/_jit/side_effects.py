"""Catches the calls that a replay could not repeat: those that read or change the world outside the process."""

import io
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from zyxc._jit.code import is_library_file, is_own_file
from zyxc._jit.refusal import refuse_here
from zyxc.compiler.ir.collector import without_cycle_collection

_IMPURE_MODULES = frozenset({"time", "io", "_io", "_warnings", os.name})
_IMPURE_FUNCTIONS = frozenset(
    {"print", "input", "breakpoint", "datetime.now", "datetime.utcnow", "date.today"}
    # Another thread would compute with the traced call's values, and the trace take its results for constants.
    | {"start_new_thread", "start_joinable_thread", "SimpleQueue.put"}
)
_STREAMS = (io.IOBase.__mro__[1], socket.socket)
"""Not `io.IOBase` itself, which is abstract and so slow to test for."""
_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__


@contextmanager
def no_impure_calls() -> Iterator[None]:
    """Refuses a call such as `print` or `time.time` in this thread, before it takes effect."""
    if sys.getprofile() is not None:  # A profiler that is written in C could not be put back.
        yield
        return
    # The collector runs other code's callbacks and finalizers at any point, and the function would be blamed for them.
    with without_cycle_collection():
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
    if event == "c_call":
        name = function.__qualname__
        is_impure = name in _IMPURE_FUNCTIONS or function.__module__ in _IMPURE_MODULES
        if (is_impure or issubclass(type(function.__self__), _STREAMS)) and _is_users_doing(frame):
            raise refuse_here(f"it calls {name}, which compiled code would not do again")
    elif frame.f_code is _READ_ENVIRONMENT and _is_users_doing(frame):
        raise refuse_here("it reads os.environ, which compiled code would not do again")


def _is_users_doing(frame: FrameType | None) -> bool:
    """Not if zyxc makes the call for its own ends, nor within an import, which happens only once anyway."""
    has_passed_user = False
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib"):
            return False
        if is_own_file(file):
            return has_passed_user
        has_passed_user |= not is_library_file(file)
        frame = frame.f_back
    return True
