"""One runner on one workload, in a process of its own that is frozen whenever it is not being timed.

Thread pools spin for a while after their work, and only stopping the process keeps them all off the cores.
The process reads a number of seconds and of a call from each line of its input, and answers with a line of JSON.
"""

import gc
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness import machine
from bench.harness.checking import RunnerError
from bench.harness.timing import time_calls, time_turn

SET_UP = "bench.workloads.catalogue:set_up"
SETTLING_CALLS = 10
"""Made before any turn. A heap grows for several calls, and each of those pays for fresh pages."""


class Contender:
    def __init__(
        self,
        workload: str,
        runner: str,
        folder: Path,
        environment: Mapping[str, str],
        set_up: str = SET_UP,
        is_long: bool = False,
    ) -> None:
        """`set_up` names a function from the workload and the runner to a call, or to a list of them.

        A call that `is_long` does its own warming up, so that a turn may be just one.
        """
        self._results = folder / f"{runner}.npz"
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, set_up, workload, runner, self._results, "long" * is_long],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
            # Signals to the group also reach the processes that a runner starts, such as Inductor's.
            process_group=0,
        )

    def first_results(self) -> list[NDArray[Any]]:
        self._await_reply()
        with np.load(self._results) as results:
            return list(results.values())

    def take_turn(self, seconds: float, case: int = 0) -> list[float]:
        """The seconds that each call took, in a turn of about that length. `case` is its place in the list."""
        os.killpg(self._process.pid, signal.SIGCONT)
        print(seconds, case, file=self._process.stdin, flush=True)
        return self._await_reply()

    def close(self) -> None:
        os.killpg(self._process.pid, signal.SIGCONT)
        os.killpg(self._process.pid, signal.SIGTERM)
        self._process.communicate()

    def _await_reply(self) -> list[float]:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise RunnerError("crashed")
        os.killpg(self._process.pid, signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        times: list[float] = json.loads(line)
        return times


class Arena(ExitStack):
    """Starts contenders in a fresh folder, where zyxc has no stored plans or timings, and ends them when it closes."""

    def __init__(self, set_up: str = SET_UP, *, is_long: bool = False) -> None:
        super().__init__()
        self._set_up, self._is_long = set_up, is_long
        self.folder = self.enter_context(machine.scratch_folder())

    def start(self, workload: str, runner: str) -> Contender:
        environment = machine.embedded(self.folder) | machine.KEEP_PAGES
        contender = Contender(workload, runner, self.folder, environment, self._set_up, self._is_long)
        return self.enter_context(closing(contender))


def _serve(set_up: str, workload: str, runner: str, results: str, is_long: str) -> None:
    # Whatever a library prints goes to standard error, and so stays out of the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    made = resolve_name(set_up)(workload, runner)
    calls = made if isinstance(made, list) else [made]
    np.savez(results, *(np.asarray(result) for call in calls for result in call()))
    for call in calls:
        time_calls(call, 0, 1 if is_long else SETTLING_CALLS)
    # A full collection would otherwise walk all that the library has imported, in the middle of a call.
    gc.freeze()
    print("[]", file=replies, flush=True)
    for length, case in map(str.split, sys.stdin):
        seconds, call = float(length), calls[int(case)]
        times = time_calls(call, seconds, fewest=1) if is_long else time_turn(call, seconds)
        print(json.dumps(times), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
