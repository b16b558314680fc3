"""Guards the settings that trusted libraries keep, where the walk does not go: NumPy's, a logger's and PyTorch's.

Only a function that may read a setting pays for its guard.
"""

import logging
import sys
from collections.abc import Callable, Collection
from contextvars import copy_context
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from zyxc._jit.guards.code import package_of
from zyxc._jit.guards.state_walk import StateWalk

_NUMPY_GETTERS: dict[str, Callable[[], object]] = {
    "numpy._core._ufunc_config.geterr": np.geterr,
    "numpy._core._ufunc_config.geterrcall": np.geterrcall,
    "numpy._core._ufunc_config.getbufsize": np.getbufsize,
    "numpy._core.arrayprint": np.get_printoptions,
}
"""By the function that reads the setting, or by the module if all its functions do."""
_LOGGER_QUERIES = frozenset({"disable", "getEffectiveLevel", "hasHandlers"})
_LOGGER_FINDERS = (logging.getLogger.__code__, logging.Logger.getChild.__code__)


class LibrarySettings:
    """Adds a check to the prologue for each setting that a trace may have read."""

    def __init__(self, state: StateWalk, prologue: list[Any]) -> None:
        self._attributes, self._prologue = state.code.attributes, prologue
        self._outside = copy_context()  # Within the call, a `with` block may hide the caller's settings.
        self._guarded: set[str] = set()
        torch = sys.modules.get("torch")
        for value in state.values:
            if value is logging or issubclass(type(value), logging.Logger):
                self._guard_logger(logging.root if value is logging else value)
            elif torch and value is torch.finfo:  # Without an argument it describes the default dtype.
                self._guard("PyTorch's default dtype", torch.get_default_dtype)

    def notice_call(self, frame: FrameType, module: str) -> None:
        getter = _NUMPY_GETTERS.get(module) or _NUMPY_GETTERS.get(f"{module}.{frame.f_code.co_qualname}")
        if getter and frame.f_back and package_of(frame.f_back.f_globals.get("__name__")) != "zyxc":
            self._guard(f"the result of np.{getter.__name__}", getter)

    def notice_return(self, frame: FrameType, result: Any) -> None:
        if frame.f_code in _LOGGER_FINDERS and result is not None:
            self._guard_logger(result)

    def _guard_logger(self, logger: logging.Logger) -> None:
        if names := self._attributes & (vars(logger).keys() - {"name"} | _LOGGER_QUERIES):
            self._guard(f"a setting of the logger {logger.name}", partial(_logger_settings, logger, names))

    def _guard(self, part: str, read: Callable[[], object]) -> None:
        if part not in self._guarded:
            self._guarded.add(part)
            expected = self._outside.run(read)
            self._prologue.append(lambda _: None if read() == expected else part)


def _logger_settings(logger: logging.Logger | None, names: Collection[str]) -> list[object]:
    """With those of its ancestors, from which it inherits."""
    settings: list[object] = [logging.root.manager.disable]
    while logger is not None:
        named = map(vars(logger).get, names)
        settings += (logger.level, logger.propagate, [(x, x.level) for x in logger.handlers])
        settings += (x if isinstance(x, int | float | str) else id(x) for x in named)
        logger = logger.parent
    return settings
