"""Measures a team's server: its look-ups, a new client's wait for a colleague's plan, and its memory."""

import json
import re
import secrets
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, sleep
from typing import NamedTuple

import httpx
import numpy as np
import psutil

from bench.harness import machine, table
from bench.harness.load import PATIENCE_SECONDS, get_repeatedly
from bench.studies.startup import ZYXC

CLIENTS = 16
BATCHES = 20
LOOK_UPS = 1000
"""In each batch."""
COMPILES = 10
"""In each batch."""

GET_PLAN = """
import sys, time, numpy, zyxc

start = time.perf_counter()
program = zyxc.compile(sys.argv[1])
print(program.report["cache"], time.perf_counter() - start, flush=True)
"""


class Memory(NamedTuple):
    """Resident bytes, after so much work."""

    look_ups: int
    compiles: int
    server: int
    children: int
    """The worker, and those that read graphs."""


@dataclass(frozen=True)
class Figures:
    look_ups_a_second: float
    median_seconds: float
    p99_seconds: float
    generator_share: float
    """Of one core."""
    compile_seconds: float
    """`zyxc.compile` in a new process with an empty cache, with all that it imports but NumPy."""
    process_seconds: float
    """The same from Python's start."""
    memory: list[Memory]


def measure(graph: Path, batches: int, newcomers: int) -> Figures:
    with machine.scratch_folder() as folder, _serving(folder) as (server, settings):
        colleague = machine.environment(folder / "colleague") | settings
        report = json.loads(subprocess.check_output([*ZYXC, "compile", graph, "--json"], env=colleague))
        headers = {"Authorization": f"Bearer {settings['ZYXC_TOKEN']}"}
        url = settings["ZYXC_SERVER"]
        with httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False) as http:
            # Otherwise the idle worker would search on for the plan, and its timing would share the cores.
            http.put(f"/v1/plans/{report['plan']}/pin").raise_for_status()
            homes = (folder / f"newcomer{number}" for number in range(newcomers))
            waits = [_get_plan(graph, machine.environment(home) | settings) for home in homes]
            loads, memory = [], []
            for batch in range(1, batches + 1):
                loads.append(
                    get_repeatedly(f"{url}/v1/plans?hash={report['hash']}", headers, LOOK_UPS, CLIENTS)
                )
                for number in range(COMPILES):
                    _compile_new_graph(http, batch * COMPILES + number)
                children = sum(child.memory_info().rss for child in server.children(recursive=True))
                memory.append(Memory(batch * LOOK_UPS, batch * COMPILES, server.memory_info().rss, children))
    latencies = [latency for load in loads for latency in load.latencies]
    seconds = sum(load.seconds for load in loads)
    return Figures(
        look_ups_a_second=len(latencies) / seconds,
        median_seconds=statistics.median(latencies),
        p99_seconds=float(np.percentile(latencies, 99)),
        generator_share=sum(load.own_seconds for load in loads) / seconds,
        compile_seconds=statistics.median(call for call, _ in waits),
        process_seconds=statistics.median(process for _, process in waits),
        memory=memory,
    )


def markdown(name: str, figures: Figures) -> str:
    speeds = [
        [f"look-ups a second, from {CLIENTS} clients", f"{figures.look_ups_a_second:,.0f}"],
        ["a look-up's median", f"{figures.median_seconds * 1e3:.1f} ms"],
        ["its p99", f"{figures.p99_seconds * 1e3:.1f} ms"],
        ["the load generator's share of a core", f"{figures.generator_share:.0%}"],
        ["a new client's `zyxc.compile`", f"{figures.compile_seconds:.2f} s"],
        ["the same from Python's start", f"{figures.process_seconds:.2f} s"],
    ]
    memory = [
        [
            f"MB of the server, and of its children, after {m.look_ups:,} look-ups",
            f"{m.server / 1e6:.0f}, {m.children / 1e6:.0f}",
        ]
        for m in (figures.memory[0], figures.memory[-1])
    ]
    return table.markdown([name, "measured"], speeds + memory)


@contextmanager
def _serving(folder: Path) -> Iterator[tuple[psutil.Process, dict[str, str]]]:
    """A server that asks for a token, and the environment variables of its clients."""
    token, tokens, log = secrets.token_urlsafe(), folder / "tokens", folder / "log"
    tokens.touch(0o600)
    tokens.write_text(token)
    command = [*ZYXC, "serve", "--port", "0", "--token-file", str(tokens)]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=machine.environment(folder / "server"), stderr=errors) as server,
    ):
        try:
            while not (url := re.search(r"http://[\d.]+:\d+", log.read_text())):
                if server.poll() is not None:
                    raise RuntimeError(f"the server did not start: {log.read_text()}")
                sleep(0.05)
            yield psutil.Process(server.pid), {"ZYXC_SERVER": url[0], "ZYXC_TOKEN": token}
        finally:
            server.terminate()


def _get_plan(graph: Path, environment: Mapping[str, str]) -> tuple[float, float]:
    """A new client's seconds in `zyxc.compile`, and those from its start."""
    start = perf_counter()
    command = [sys.executable, "-c", GET_PLAN, str(graph)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout
        cache, _, call_seconds = client.stdout.readline().partition(" ")
        seconds = perf_counter() - start
    if cache != "hit":
        raise RuntimeError("a new client did not get its colleague's plan")
    return float(call_seconds), seconds


def _compile_new_graph(http: httpx.Client, length: int) -> None:
    graph = {
        "version": 1,
        "inputs": [{"name": "x", "dtype": "float32", "shape": [4, length]}],
        "nodes": [{"name": "y", "op": "relu", "args": ["x"]}],
        "outputs": ["y"],
    }
    answer = http.post("/v1/compile", json={"graph": graph, "options": {"budget": 0}})
    while answer.status_code == httpx.codes.ACCEPTED:
        answer = http.get(f"/v1/jobs/{answer.json()['job']}", params={"wait": 20})
    http.get(f"/v1/plans/{answer.raise_for_status().json()['plan']}").raise_for_status()
