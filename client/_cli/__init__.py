"""The `zyxc` command: runs the app, and turns what goes wrong into one message and an exit status."""

import signal
import sys

from zyxc._cli.terminal import tell
from zyxc.compiler.ir.errors import BadInputError, Error
from zyxc.server.log import configure_log, log


def main() -> None:
    try:
        configure_log()
        from zyxc._cli.app import app  # Here, so that Ctrl-C during its imports is caught too.

        app(prog_name="zyxc")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        log.debug("the command failed", exc_info=True)
        tell(f"error: {_describe(error)}")
        sys.exit(2 if isinstance(error, BadInputError) else 1)


def _describe(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"there is not enough memory. {error}".strip()
    return f"a fault in zyxc: {type(error).__name__}: {error} (ZYXC_LOG=debug shows where)"
