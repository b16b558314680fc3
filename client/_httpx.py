"""httpx, without its own command line, whose imports take a quarter of the time of a new client's download.

httpx does without that part wherever it cannot be imported. Only `httpx.main` is lost.
"""

import sys

_COMMAND_LINE = "httpx._main"

sys.modules.setdefault(_COMMAND_LINE, None)  # type: ignore[arg-type]
try:
    import httpx
finally:
    if sys.modules[_COMMAND_LINE] is None:
        del sys.modules[_COMMAND_LINE]

__all__ = ["httpx"]
