"""Runs the races within a time: compiles on all cores first, and then gives the GPU to one workload at a time."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from unittest.mock import patch

from bench.gpu.plans import build_candidates, concurrently, saved_plans
from bench.gpu.race import WORKLOADS, Standing, compile_peer, race
from bench.gpu.workers import CallError, Workers
from zyxc.compiler.target import Target
from zyxc.runtime.host.limits import usable_cores

COMPILING_SHARE = 0.3
"""Of the time. What is not compiled by then is compiled in its race."""
PATIENCE_SHARE = 0.4
"""A race that takes longer has hung."""
BYTES_FOR_A_PEER = 4 << 30
"""Of the GPU's memory, for each process in which `torch.compile` compiles."""


def run_races(
    names: Sequence[str], saved: Path | None, gpu: Target, seconds: float, rounds: int, peers: Sequence[str]
) -> Iterator[tuple[str, Standing | CallError]]:
    """Each workload as it is done. The largest graph is last, so that it cannot use up the time of the others."""
    began, names = monotonic(), sorted(names, key=lambda name: WORKLOADS[name].stat().st_size)
    with (
        TemporaryDirectory(prefix="zyxc-bench-", ignore_cleanup_errors=True) as cache,
        # Each compiling process would otherwise start one more for every core.
        patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1"),
        Workers(1, began + seconds, PATIENCE_SHARE * seconds) as racer,
    ):
        ours = [] if saved else names[::-1]
        theirs = names[::-1] if rounds and "torch.compile" in peers else []
        _compile_ahead(ours, theirs, gpu, began + COMPILING_SHARE * seconds)
        for choice in Path(cache).rglob("*.best_config"):
            choice.unlink()  # Inductor timed these on a shared GPU, and must choose again.
        for name in names:
            try:
                yield name, racer.call(race, name, saved and saved_plans(saved, name)[0], rounds, peers)
            except CallError as error:
                yield name, error


def _compile_ahead(ours: Sequence[str], theirs: Sequence[str], gpu: Target, deadline: float) -> None:
    """Only fills caches. A failure will happen again in the race, which reports it."""
    cores = max(usable_cores() // 2, 1) if ours and theirs else usable_cores()
    with (
        Workers(cores, deadline) as builders,
        Workers(max(min(cores, gpu.gpu_bytes // BYTES_FOR_A_PEER), 1), deadline) as inductors,
    ):
        target = f"cuda:{gpu.architecture}"
        built = concurrently(lambda name: builders.call(build_candidates, name, target), ours)
        compiled = concurrently(lambda name: inductors.call(compile_peer, name), theirs)
        for _ in (*built, *compiled):
            pass
