"""An optimizing tensor compiler that runs as a service."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__all__ = ["Error", "Program", "__version__", "compile", "load"]

_MODULES = {
    "Error": "zyxc.compiler.ir.errors",
    "Program": "zyxc._program",
    "__version__": "zyxc.server.version",
    "compile": "zyxc._compile",
    "load": "zyxc._program",
}

if TYPE_CHECKING:
    from zyxc._compile import compile
    from zyxc._program import Program, load
    from zyxc.compiler.ir.errors import Error
    from zyxc.server.version import __version__
else:
    # Names load on first use, so that a process pays only for the parts that it needs.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'zyxc' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_MODULES[name]), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)


del TYPE_CHECKING
