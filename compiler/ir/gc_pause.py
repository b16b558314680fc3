"""Pauses Python's cycle collector around work on a whole graph."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing_threads: set[int] = set()


@contextmanager
def without_cycle_collection() -> Iterator[None]:
    """Such work makes millions of objects that live to its end. Scanning them would take a third of its time."""
    if not gc.isenabled():
        yield
        return
    _pausing_threads.add(thread := threading.get_ident())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pausing_threads.discard(thread)


def _resume_in_child() -> None:
    """Another thread's pause would never end there."""
    if _pausing_threads - {threading.get_ident()}:
        _pausing_threads.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
