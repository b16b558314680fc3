"""Runs the real `zyxc` command in a home of its own, and makes the small graphs that service tests use."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import httpx

from zyxc.server.daemon.launcher import live_sockets

PATIENCE_SECONDS = 120
COMMAND = [sys.executable, "-P", "-m", "zyxc"]


def small_graph(dtype="float32", shape=(3, 5), scale=2):
    """`(a - b) * scale`, in which swapping the inputs shows."""
    return {
        "version": 1,
        "inputs": [{"name": name, "dtype": dtype, "shape": list(shape)} for name in ("a", "b")],
        "nodes": [
            {"name": "difference", "op": "subtract", "args": ["a", "b"]},
            {"name": "y", "op": "multiply", "args": ["difference", scale]},
        ],
        "outputs": ["y"],
    }


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def has_ended(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def assert_refused(result, *words, status=2):
    """The command failed with one line, which holds `words`."""
    assert result.returncode == status, result.stderr
    [message] = [line for line in result.stderr.splitlines() if not line.startswith("[")]
    assert message.startswith("error: ")
    assert "a fault in zyxc" not in message
    for word in words:
        assert word in message
    assert result.stdout == ""


def copy_of_zyxc(folder):
    """Installs another copy of this build in `folder`, and gives the entry for PYTHONPATH."""
    for package in ("zyxc", "zyxc.compiler", "zyxc.rules", "zyxc.runtime", "zyxc.server"):
        place = folder.joinpath("site", *package.split("."))
        shutil.copytree(Path(find_spec(package).origin).parent, place, dirs_exist_ok=True)
    return folder / "site"


def change_rules(site):
    """Makes another build of a copy."""
    with min((site / "zyxc" / "rules").glob("*.egg")).open("a") as rules:
        rules.write("\n; A change.\n")


class Shell:
    """A user with a working directory and a home, who leaves ZYXC_SERVER unset."""

    def __init__(self, folder, home=None):
        self.folder = folder
        self.home = home or folder / "home"
        self.environment = {**os.environ, "ZYXC_HOME": str(self.home)}
        self.environment.pop("ZYXC_SERVER", None)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.sockets():
            self.ok("daemon", "stop", ZYXC_HOME=str(self.home))

    def start(self, *args, command=COMMAND, **environment):
        return subprocess.Popen(
            [*command, *map(str, args)],
            cwd=self.folder,
            env=self.environment | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            # A test run in the background ignores Ctrl-C, and a child would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def run(self, *args, stdin="", **environment):
        return self.finish(self.start(*args, **environment), stdin)

    def finish(self, process, stdin=""):
        try:
            output, errors = process.communicate(stdin, timeout=PATIENCE_SECONDS)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def ok(self, *args, **keywords):
        result = self.run(*args, **keywords)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def write(self, graph, name="graph.json"):
        (self.folder / name).write_text(graph if isinstance(graph, str) else json.dumps(graph))
        return name

    def compile(self, graph, *flags, **environment):
        return json.loads(
            self.ok("compile", self.write(graph), "--json", "--budget", 0, *flags, **environment)
        )

    def sockets(self):
        return live_sockets(self.home)

    def stats(self):
        [address] = self.sockets()
        with httpx.Client(
            transport=httpx.HTTPTransport(uds=str(address)), timeout=PATIENCE_SECONDS
        ) as client:
            return client.get("http://localhost/v1/stats").json()
