"""Compiles for `wait=False`, in one thread, while callers go on without the result."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import ref

from zyxc._plans.label import chosen_label, labelled
from zyxc.compiler.ir.errors import BadTypeError, ServiceError
from zyxc.server.system.forks import fork_safe_lock

T = TypeVar("T")


class BackgroundCompile(Generic[T]):
    """One that is dropped before its turn never runs, and none keeps the process from ending."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._label = chosen_label()
        self._result: T | None = None
        self._error: Exception | None = None
        self._submit()

    def _submit(self) -> None:
        self._pid, self._has_ended = os.getpid(), threading.Event()
        _CompileThread.submit(self)

    def poll(self) -> T | None:
        """None until the work is done. Raises the error of work that failed."""
        self._follow_fork()
        if self._error is not None:
            raise self._error.with_traceback(None)
        return self._result

    def wait(self) -> None:
        """Until the work is done or has failed."""
        self._follow_fork()
        if self._work is not None:
            self._has_ended.wait()

    def _follow_fork(self) -> None:
        if self._work is not None and self._pid != os.getpid():  # A fork has none of its parent's threads.
            self._submit()

    def _run(self) -> None:
        try:
            with labelled(self._label):
                self._result = self._work() if self._work else self._result
        except BaseException as error:  # A panic in native code is no Exception, and must not end the thread.
            self._error = error if isinstance(error, Exception) else ServiceError(repr(error))
        self._work = None
        self._has_ended.set()


class _CompileThread(threading.Thread):
    """More threads would only take the interpreter from the callers, since a worker does one job at a time.

    It ends when it has no work, because a process with a second thread cannot reuse the memory of Tensors.
    """

    current: _CompileThread | None = None
    _lock = fork_safe_lock()

    def __init__(self) -> None:
        super().__init__(name="zyxc compiler", daemon=True)
        self._waiting: deque[ref[BackgroundCompile[Any]]] = deque()

    @classmethod
    def submit(cls, compile: BackgroundCompile[Any]) -> None:
        with cls._lock:
            thread = cls.current or cls()
            thread._waiting.append(ref(compile))
            if cls.current is None:
                with suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
                    thread.start()
                    cls.current = thread

    def run(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    _CompileThread.current = None
                    return
            if compile := self._waiting.popleft()():
                compile._run()


os.register_at_fork(after_in_child=lambda: setattr(_CompileThread, "current", None))


def is_in_background() -> bool:
    return isinstance(threading.current_thread(), _CompileThread)


def read_wait(wait: object) -> bool:
    if not isinstance(wait, bool):
        raise BadTypeError(f"wait must be True or False, not {wait!r}")
    return wait
