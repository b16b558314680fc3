"""The log of a team's server: a line of JSON for each event, on standard error."""

import json
import logging
import os
import threading
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

from zyxc.server.system.log import configure_log, log

FLUSH_SECONDS = 0.05
MAX_WAITING_LINES = 4096

_USUAL = {*vars(logging.makeLogRecord({})), "message", "color_message"}


def log_as_json() -> None:
    """What a call passes as `extra` becomes fields. The warnings of libraries take the same form."""
    configure_log("info")
    log.handlers.clear()
    handler = _BackgroundHandler()
    log.addHandler(handler)
    logging.getLogger().addHandler(handler)


class _BackgroundHandler(logging.Handler):
    """If whatever reads the log stalls, the oldest lines are lost, and the server goes on."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque(maxlen=MAX_WAITING_LINES)
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.append(self.format(record))
        except Exception:
            self.handleError(record)

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        entry |= {name: value for name, value in vars(record).items() if name not in _USUAL}
        if record.exc_info:
            entry["traceback"] = logging.Formatter().formatException(record.exc_info)
        return json.dumps(entry, default=str) + "\n"

    def close(self) -> None:
        self._closing.set()
        self._writer.join(timeout=1)
        super().close()

    def _write(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(FLUSH_SECONDS)
            data = "".join(self._lines.popleft() for _ in range(len(self._lines))).encode()
            with suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]
