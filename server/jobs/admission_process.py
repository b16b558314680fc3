"""The program of a process that admits requests for a team's server, and the server's hold on one.

Building a graph holds Python's lock for seconds, so in the server's own process it would hold up every hit.
The server sends a request's body. The process answers with an error, or with the key and then the request.
"""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection, Pipe

from zyxc.compiler.ir.errors import Error, ServiceError, TooLargeError
from zyxc.server.jobs.admission import Admitted, admit
from zyxc.server.jobs.worker_process import python_command
from zyxc.server.protocol import UnavailableError, read_error, read_target, write_error
from zyxc.server.protocol.limits import RequestLimits
from zyxc.server.store.cache_key import CacheKey

MAX_MEMORY_BYTES = 8 << 30


class TooSlowError(TooLargeError):
    """A reader ran out of time."""


class Reader:
    """Reads one request at a time, for at most `seconds` of CPU time. Its process starts when it is needed."""

    def __init__(self, limits: RequestLimits, seconds: float) -> None:
        self._limits, self._seconds = limits, seconds
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._pipe, theirs = Pipe()
            with theirs:
                limits = json.dumps(asdict(self._limits))
                self._process = subprocess.Popen(
                    python_command(
                        "zyxc.server.jobs.admission_process", theirs.fileno(), limits, self._seconds
                    ),
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,
                )
        return self._process

    def admit(self, body: bytes) -> Admitted:
        process = self.start()
        try:
            self._pipe.send_bytes(body)
            answer = json.loads(self._pipe.recv_bytes())
            if "error" in answer:
                raise read_error(answer)
            key = CacheKey(answer["graph"], read_target(answer["target"]), answer["numerics"])
            return Admitted(key, answer["budget"], self._pipe.recv_bytes())
        except (EOFError, OSError):
            self.stop()
        if process.returncode == -signal.SIGPROF:
            raise TooSlowError(f"reading the graph passed the server's limit of {self._seconds:g} seconds")
        raise UnavailableError("the process that was reading the graph has ended")

    def stop(self) -> None:
        """Any thread may call this. An `admit` in progress raises."""
        if process := self._process:
            process.kill()
            process.wait()


def _answer(body: bytes, limits: RequestLimits) -> list[bytes]:
    try:
        key, budget, request = admit(body, limits)
        return [json.dumps({**asdict(key), "budget": budget}).encode(), request]
    except Error as error:
        answer = write_error(error)
    except MemoryError:
        limit = f"{MAX_MEMORY_BYTES >> 30} GiB of memory"
        answer = write_error(TooLargeError(f"reading the graph passed the server's limit of {limit}"))
    except Exception as error:
        answer = write_error(ServiceError(f"the graph could not be read: {type(error).__name__}: {error}"))
    return [json.dumps(answer).encode()]


def main() -> None:
    descriptor, limits, seconds = sys.argv[1:]
    with suppress(ValueError):  # A lower limit is in force already.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with suppress(EOFError, ConnectionError), Connection(int(descriptor)) as pipe:
        while True:
            body = pipe.recv_bytes()
            signal.setitimer(signal.ITIMER_PROF, float(seconds))  # Its signal ends the process.
            for message in _answer(body, RequestLimits(**json.loads(limits))):
                signal.setitimer(signal.ITIMER_PROF, 0)
                pipe.send_bytes(message)


if __name__ == "__main__":
    main()
