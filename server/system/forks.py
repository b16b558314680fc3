"""Keeps a forked child from waiting for a thread that it does not have.

A fork waits only for work that is short and cannot be undone: an import, or a block under `no_fork`. Locks that
are held for long, as during a compile, are freed in the child.
"""

from __future__ import annotations

import functools
import logging  # noqa: F401  (Its hook must take its lock after this module's has waited, and so be older.)
import os
import sys
import threading
import time
from typing import Any
from weakref import WeakSet

IMPORT_SECONDS = 10.0
"""An import may itself be waiting for the thread that forks."""

no_fork = threading.RLock()
"""Held around what a child must not inherit half done: a file lock, a new socket, SQLite's or OpenSSL's own locks."""

_locks: WeakSet[Any] = WeakSet()
_machinery: Any = sys.modules["_frozen_importlib"]


def fork_safe_lock() -> threading.RLock:
    """A lock that a forked child finds free, if another thread held it. What it guards must bear that."""
    _locks.add(lock := threading.RLock())
    return lock


def _others_imports() -> list[str]:
    """Python leaves a module's lock held in the child, whose own import of it would then never return."""
    locks = {name: lock() for name, lock in _machinery._module_locks.copy().items()}
    return [name for name, lock in locks.items() if lock and lock.owner not in (None, threading.get_ident())]


def _before() -> None:
    deadline = time.monotonic() + IMPORT_SECONDS
    while _others_imports() and time.monotonic() < deadline:
        time.sleep(0.001)
    no_fork.acquire()


def _in_child() -> None:
    no_fork.release()
    for name in _others_imports():  # One that began at the last moment starts afresh.
        del _machinery._module_locks[name]
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]
    for lock in (*_locks, *_locks_of_cached_properties()):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


def _locks_of_cached_properties() -> list[Any]:
    """Before Python 3.12, each has one lock for all instances."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("zyxc.")]
    classes = {x for module in modules for x in vars(module).values() if issubclass(type(x), type)}
    properties = [x for each in classes for x in vars(each).values() if type(x) is functools.cached_property]
    return [x.lock for x in properties if hasattr(x, "lock")]


os.register_at_fork(before=_before, after_in_parent=no_fork.release, after_in_child=_in_child)
