"""zyxc's log, and the ZYXC_LOG setting that sends it to standard error."""

import logging
import os
from functools import cache

from zyxc.compiler.ir.errors import BadValueError

LEVELS = ("debug", "info", "warning", "error")

log = logging.getLogger("zyxc")


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def configure_log(default: str | None = None) -> None:
    """With neither ZYXC_LOG nor a `default`, logging stays as the application has set it up."""
    level = os.environ.get("ZYXC_LOG") or default
    if level is None or log.handlers:
        return
    if level.lower() not in LEVELS:
        raise BadValueError(f"ZYXC_LOG must be one of {', '.join(LEVELS)}, not {level!r}")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s zyxc[%(process)d] %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(level.upper())
    log.propagate = False
