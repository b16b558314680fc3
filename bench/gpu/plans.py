"""Finds saved plans, and has workers make them, so that the command's own process never loads the compiler."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from time import process_time
from typing import TypeVar

from bench.gpu.workers import CallError, Workers
from zyxc.runtime.host.limits import usable_cores

T = TypeVar("T")


def saved_plans(folder: Path, name: str) -> list[Path]:
    return sorted((folder / name).glob("*.zyxc"))


def make_plans(folder: Path, name: str, target: str) -> float:
    """For a worker to call. Gives the CPU seconds that it took."""
    began = process_time()
    from bench.gpu.saving import save

    save(folder, name, target)
    return process_time() - began


def build_candidates(name: str, target: str) -> None:
    """For a worker to call."""
    from bench.gpu import saving

    saving.build_candidates(name, target)


def save_all(folder: Path, names: Sequence[str], target: str) -> Iterator[tuple[str, float | CallError]]:
    """Each name as it is done, with its CPU seconds."""
    with Workers(usable_cores()) as workers:
        yield from concurrently(lambda name: workers.call(make_plans, folder, name, target), names)


def concurrently(work: Callable[[str], T], names: Sequence[str]) -> Iterator[tuple[str, T | CallError]]:
    """Each name as its work ends. Each has a thread, which mostly waits for workers."""

    def attempt(name: str) -> tuple[str, T | CallError]:
        try:
            return name, work(name)
        except CallError as error:
            return name, error

    threads = ThreadPoolExecutor(max(len(names), 1))
    futures = [threads.submit(attempt, name) for name in names]
    threads.shutdown(wait=False)
    return (future.result() for future in as_completed(futures))
