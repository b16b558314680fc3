"""Calls functions in other processes until a deadline, so that a fault or a hang costs only its own call."""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from math import inf
from multiprocessing.connection import Connection
from queue import LifoQueue
from time import monotonic
from typing import Any, Self, TypeVar

LEAVING_SECONDS = 2.0
"""How long a process gets to end after the deadline."""
_SLOW_LEAVING_SECONDS = 30.0
"""And before it, since a sanitizer must finish its report."""
_WAKING_SECONDS = 0.05

T = TypeVar("T")


class CallError(Exception):
    """A call raised an error, hung or lost its process."""


class NotReachedError(CallError):
    """The deadline came before a call's end."""

    def __init__(self) -> None:
        super().__init__("not reached")


class Workers:
    """Any number of threads may share them. A process serves until a call fails, which may have ended CUDA in it."""

    def __init__(self, count: int, deadline: float = inf, patience: float = inf) -> None:
        """`deadline` is by `time.monotonic`. A call that takes more seconds than `patience` has hung."""
        self._count, self._deadline, self._patience = count, deadline, patience
        self._idle: LifoQueue[_Worker | None] = LifoQueue()
        for _ in range(count):
            self._idle.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        spare = 0 if error else min(self._deadline - monotonic(), _SLOW_LEAVING_SECONDS)
        self._deadline = -inf
        workers = [worker for _ in range(self._count) if (worker := self._idle.get())]
        for worker in workers:
            worker.pipe.close()
        end = monotonic() + max(spare, LEAVING_SECONDS)
        for worker in workers:
            worker.end(end - monotonic())
        for _ in range(self._count):
            self._idle.put(None)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        worker = self._idle.get()
        try:
            if monotonic() >= self._deadline:
                raise NotReachedError
            worker = worker or _Worker()
            try:
                result: T = self._ask(worker, function, args)
            except CallError:
                worker.end(0)
                worker = None
                raise
            return result
        finally:
            self._idle.put(worker)

    def _ask(self, worker: "_Worker", function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        hung_at = monotonic() + self._patience
        try:
            worker.pipe.send((function, args))
            while not worker.pipe.poll(_WAKING_SECONDS):
                if monotonic() >= self._deadline:
                    raise NotReachedError
                if monotonic() >= hung_at:
                    raise CallError(f"HUNG for {self._patience:.0f} s")
            result, failure = worker.pipe.recv()
        except (EOFError, OSError):
            raise CallError(f"CRASHED with exit status {worker.end(LEAVING_SECONDS)}") from None
        if failure:
            raise CallError(failure)
        return result


def describe_failure(error: Exception) -> str:
    return f"FAILED with {type(error).__name__}: {' '.join(str(error).split())}"


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # Neither CUDA nor egglog survives a fork.
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        with theirs:
            self._process.start()

    def end(self, seconds: float) -> int | None:
        """Kills the process if it outlasts `seconds`. Gives its exit status, unless the driver holds on to it."""
        self.pipe.close()
        self._process.join(max(seconds, 0))
        self._process.kill()
        self._process.join(LEAVING_SECONDS)
        return self._process.exitcode


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, args = pipe.recv()
            try:
                answer: tuple[Any, str | None] = function(*args), None
            except Exception as error:
                answer = None, describe_failure(error)
            pipe.send(answer)
