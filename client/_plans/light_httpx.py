"""httpx, without its own command line, whose imports take a quarter of the time of a new client's download.

That part is optional: httpx catches its ImportError, as it must wherever `httpx[cli]` is not installed, and a None in
`sys.modules` raises one. Only `httpx.main` is lost, which the `httpx` command calls in a process of its own. If httpx
was imported before, or no longer has that module, nothing changes.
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
