"""Sends this process a Ctrl-C while it is at work."""

import os
import signal
import threading
import time
from contextlib import contextmanager


@contextmanager
def sending(handler=signal.default_int_handler, after=0.15):
    """SIGINT comes from another thread, to the process as a whole. Yields a list that gets the time of it."""
    sent = []

    def send():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(after, send)
    previous = signal.signal(signal.SIGINT, handler)
    timer.start()
    try:
        yield sent
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, previous)


def assert_ended_cleanly(shell, result):
    assert result.returncode == 130, result.stderr
    assert [line for line in result.stderr.splitlines() if not line.startswith("[")] == []
    assert list(shell.folder.rglob("*.tmp")) == []
