"""procrastinate's side of a job, which is called its ticket here. Only this file uses procrastinate's queue.

Its own worker leaves when the database does, and settles a job apart from what the job made. So its `JobManager`
is driven directly, on the caller's connection and in the caller's transaction.
"""

import asyncio
from typing import Any

from procrastinate import SyncPsycopgConnector
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager, get_channel_for_queues
from psycopg.sql import SQL, Identifier

from zyxc.server.fleet.postgres_engine import Connection

TASK = "zyxc.compile"


class Tickets:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._manager = JobManager(_Connector(connection))

    def issue(self, queue: str, lock: str) -> int:
        """No two tickets with one `lock` are out at once."""
        job = Job(queue=queue, lock=lock, queueing_lock=None, task_name=TASK)
        ticket = self._manager.defer_job(job, self._connection).id
        assert ticket is not None
        return ticket

    def take(self, queue: str, taker: int) -> int | None:
        job = asyncio.run(self._manager.fetch_job([queue], taker))
        return job.id if job else None

    def destroy(self, ticket: int) -> None:
        asyncio.run(self._manager.finish_job_by_id_async(ticket, Status.SUCCEEDED, delete_job=True))

    def listen(self, queue: str) -> None:
        """The connection will be notified of each new ticket."""
        for channel in get_channel_for_queues([queue]):
            self._connection.execute(SQL("LISTEN {}").format(Identifier(channel)))

    def register(self) -> int:
        return asyncio.run(self._manager.register_worker())

    def beat(self, taker: int) -> None:
        asyncio.run(self._manager.update_heartbeat(taker))

    def unregister(self, taker: int) -> None:
        asyncio.run(self._manager.unregister_worker(taker))

    def stalled(self, seconds: float) -> list[int]:
        """Unregisters the takers that have been silent for so long, and gives the tickets that nobody holds."""
        asyncio.run(self._manager.prune_stalled_workers(seconds))
        jobs = asyncio.run(self._manager.get_stalled_jobs(task_name=TASK, seconds_since_heartbeat=seconds))
        return [job.id for job in jobs if job.id is not None]


class _Connector(SyncPsycopgConnector):
    """Most of a `JobManager` is asynchronous, and takes no connection."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    async def execute_query_all_async(self, query: str, **arguments: Any) -> list[dict[str, Any]]:
        return self.execute_query_all_with_connection(self._connection, query, **arguments)

    async def execute_query_one_async(self, query: str, **arguments: Any) -> dict[str, Any]:
        return self.execute_query_one_with_connection(self._connection, query, **arguments)

    async def execute_query_async(self, query: str, **arguments: Any) -> None:
        await self.execute_query_all_async(query, **arguments)
