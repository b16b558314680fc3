"""The fleet's queues, one for each kind of hardware and version of the compiler, and which of them gets a job."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from zyxc.compiler.target import Target
from zyxc.server.jobs.hardware import measures
from zyxc.server.store.cache_key import CacheKey


class HardwareQueue(NamedTuple):
    """The queue that the consumers with one compiler and one kind of machine share."""

    compiler: str
    machine: Target | None
    """None for the servers, which time nothing."""

    @property
    def name(self) -> str:
        """Mostly a digest, since procrastinate makes a channel's name of it, which PostgreSQL keeps short."""
        digest = hashlib.sha256(repr(tuple(self)).encode()).hexdigest()
        return f"{self.machine.model if self.machine else 'servers':.15}-{digest:.24}"


def choose_queue(key: CacheKey, loads: Mapping[HardwareQueue, float]) -> HardwareQueue | None:
    """Workers that can time the target, or else any workers, or else the servers; and then the least busy.

    Never those of another compiler, whose plan would not belong under `key`.
    """

    def rank(queue: HardwareQueue) -> tuple[bool, bool, float]:
        machine = queue.machine
        return machine is None, not (machine and measures(machine, key.target)), loads[queue]

    return min((queue for queue in loads if queue.compiler == key.compiler), key=rank, default=None)
