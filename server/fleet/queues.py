"""The fleet's queues, one for each kind of hardware and version of the compiler, and which of them gets a job."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from zyxc.compiler.target import Target
from zyxc.server.jobs.hardware import measures
from zyxc.server.store.cache_key import CacheKey


class Station(NamedTuple):
    """Those who take jobs from one queue."""

    compiler: str
    machine: Target | None
    """None for the servers, which time nothing."""

    @property
    def queue(self) -> str:
        """Mostly a digest, since procrastinate makes a channel's name of it, which PostgreSQL keeps short."""
        digest = hashlib.sha256(repr(tuple(self)).encode()).hexdigest()
        return f"{self.machine.model if self.machine else 'servers':.15}-{digest:.24}"


def choose_station(key: CacheKey, loads: Mapping[Station, float]) -> Station | None:
    """Workers that can time the target, or else any workers, or else the servers; and then the least busy.

    Never those of another compiler, whose plan would not belong under `key`.
    """

    def rank(station: Station) -> tuple[bool, bool, float]:
        machine = station.machine
        return machine is None, not (machine and measures(machine, key.target)), loads[station]

    return min((station for station in loads if station.compiler == key.compiler), key=rank, default=None)
