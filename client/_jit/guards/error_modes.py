"""Follows `np.errstate`. Kernels signal no floating-point error, so NumPy's ops compile only while none must act."""

import contextvars
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy._core.umath import _extobj_contextvar

from zyxc._jit.fallback import Untraceable, fallback_here

T = TypeVar("T")
MOST_SETTINGS = 64

current_settings: Callable[[], object] = _extobj_contextvar.get
"""NumPy makes a new object for each change. To look it up takes a thirtieth of the time of `np.geterr`."""
known_modes: dict[object, str] = {}
QUIET = "none"


def acting_modes() -> str:
    """The kinds of error that NumPy would now raise, print, log or call a function for."""
    if (modes := known_modes.get(settings := current_settings())) is None:
        if len(known_modes) >= MOST_SETTINGS:
            known_modes.clear()
        acting = [f"{kind}={mode!r}" for kind, mode in np.geterr().items() if mode not in ("ignore", "warn")]
        modes = known_modes[settings] = ", ".join(acting) or QUIET
    return modes


def require_quiet() -> None:
    if (modes := acting_modes()) is not QUIET:
        raise fallback_here(f"np.errstate has {modes}, and compiled code signals no floating-point errors")


def keeping_settings(call: Callable[[], T]) -> T:
    """The result of a call that changes none of NumPy's settings for good. A change is undone, and ends the trace."""
    context = contextvars.copy_context()
    result = context.run(call)
    if any(context.run(get) != get() for get in (np.geterr, np.geterrcall, np.get_printoptions)):
        raise Untraceable("it changes NumPy's settings, which compiled code would not do again")
    return result
