"""Says whether a server can do its work, to a load balancer or anybody else who asks."""

import asyncio
from collections.abc import Callable

from starlette.concurrency import run_in_threadpool

from zyxc.server.protocol import UnavailableError
from zyxc.server.system.log import log

PATIENCE_SECONDS = 5


class Health:
    """All who ask at one time share one check, so that a database that hangs holds up one thread."""

    def __init__(self, check_store: Callable[[], None]) -> None:
        self._check_store = check_store
        self._checking: asyncio.Task[bool] | None = None

    async def check(self) -> None:
        """The caller may have no token, so only the log gets the cause, which names paths and hosts."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(run_in_threadpool(self._is_well))
        checking = self._checking
        await asyncio.wait([checking], timeout=PATIENCE_SECONDS)
        if not checking.done():
            raise UnavailableError(f"the server's store has not answered for {PATIENCE_SECONDS} s")
        if not checking.result():
            raise UnavailableError("the server cannot use its store; its log says why")

    def _is_well(self) -> bool:
        try:
            self._check_store()
        except UnavailableError as error:
            log.error("the health check failed: %s", error)
            return False
        return True
