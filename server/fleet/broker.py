"""The message broker, procrastinate, which has a message for each attempt at a job. Only this file uses its queue.

Its own worker leaves when the database does, and completes a job apart from what the job made. So its `JobManager`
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


class Broker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._manager = JobManager(_Connector(connection))

    def publish(self, queue: str, lock: str) -> int:
        """No two messages with one `lock` are fetched at once."""
        job = Job(queue=queue, lock=lock, queueing_lock=None, task_name=TASK)
        message = self._manager.defer_job(job, self._connection).id
        assert message is not None
        return message

    def fetch(self, queue: str, consumer: int) -> int | None:
        job = asyncio.run(self._manager.fetch_job([queue], consumer))
        return job.id if job else None

    def delete(self, message: int) -> None:
        asyncio.run(self._manager.finish_job_by_id_async(message, Status.SUCCEEDED, delete_job=True))

    def listen(self, queue: str) -> None:
        """The connection will be notified of each new message."""
        for channel in get_channel_for_queues([queue]):
            self._connection.execute(SQL("LISTEN {}").format(Identifier(channel)))

    def register(self) -> int:
        return asyncio.run(self._manager.register_worker())

    def heartbeat(self, consumer: int) -> None:
        asyncio.run(self._manager.update_heartbeat(consumer))

    def unregister(self, consumer: int) -> None:
        asyncio.run(self._manager.unregister_worker(consumer))

    def stalled(self, seconds: float) -> list[int]:
        """Unregisters the consumers that have been silent for so long, and gives the messages that nobody holds."""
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
