"""The `zyxc` command: runs the app, and turns what goes wrong into one message and an exit status."""

import sys

from zyxc._cli.interrupt import STATUS, Interrupt
from zyxc._cli.terminal import tell
from zyxc._machine import check_machine
from zyxc.compiler.ir.errors import BadInputError, Error
from zyxc.server.system.log import configure_log, log


def main() -> None:
    interrupt = None
    try:
        check_machine()
        interrupt = Interrupt()
        configure_log()
        from zyxc._cli.app import app  # Here, so that Ctrl-C during its imports is caught too.

        app(prog_name="zyxc")
    except BaseException as error:
        # An import or a native library may have turned the KeyboardInterrupt into any other error.
        if isinstance(error, KeyboardInterrupt) or (interrupt and interrupt.has_come):
            sys.exit(STATUS)
        if not isinstance(error, Exception):
            raise
        log.debug("the command failed", exc_info=True)
        tell(f"error: {_describe(error)}")
        sys.exit(2 if isinstance(error, BadInputError) else 1)


def _describe(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"there is not enough memory. {error}".strip()
    return f"a fault in zyxc: {type(error).__name__}: {error} (ZYXC_LOG=debug shows where)"
