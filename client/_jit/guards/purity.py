"""The code that is known to be pure: its results depend on its arguments alone, and it changes nothing else.

Other Python code is walked or causes a fallback. Other native code always causes one.
"""

import builtins
import io
import os
import socket
from functools import cache
from types import BuiltinFunctionType, ModuleType
from typing import Any

from zyxc._jit.guards.code import PURE_PACKAGES, is_library_module, package_of

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
STREAMS = (io.IOBase.__mro__[1], socket.socket)
"""Not `io.IOBase` itself, which is abstract and so slow to test for."""

_PURE_MODULES = frozenset(
    """abc annotationlib array ast base64 binascii bisect blake2 builtins cmath codecs collections collections_abc
    colorsys configparser contextlib copy copyreg dataclasses datetime decimal dis encodings enum fnmatch fractions
    functools genericpath graphlib hashlib heapq inspect itertools json keyword linecache math md5 numbers opcode
    operator pathlib pickle posixpath pprint random re reprlib sha1 sha2 sha256 sha3 sha512 sre statistics string struct
    textwrap token tokenize types typing unicodedata weakref weakrefset zlib""".split()  # noqa: SIM905
)
"""Of the standard library, each with its native part, whose name starts with an underscore."""
_WITH_STATEFUL_OBJECTS = ("blake2", "decimal", "hashlib", "md5", "pickle", "sha1", "sha2", "sha3", "zlib")
"""A hash, a context or a compressor that outlasts the call has state that the walk cannot see."""
_WATCHED_MODULES = frozenset(
    {"concurrent", "importlib", "logging", "queue", "threading", "warnings", "_py_warnings"}
)
"""Their Python code affects a call only through functions that cause a fallback, or that guards follow."""

_PURE_FUNCTIONS = frozenset({"sys.exc_info", "sys.getsizeof", "sys.intern", "_thread.allocate_lock"})
_PURE_TYPES = frozenset(
    {"_thread.lock", "_thread.RLock", "_thread._local", "torch.dtype", "torch.finfo", "torch.iinfo"}
    | {"jaxlib._jax.pytree.PyTreeDef", "jaxlib._jax.pytree.PyTreeRegistry"}
)
_IMPURE_MODULES = frozenset({"time", "io", "_io", "_warnings", os.name})
_IMPURE_NATIVE = frozenset(
    {"print", "input", "breakpoint", "datetime.now", "datetime.utcnow", "date.today", "datetime.today"}
    | {"fromfile", "ndarray.tofile"}
    # Another thread would compute with the traced call's values, and the trace take its results for constants.
    | {"start_new_thread", "start_joinable_thread", "SimpleQueue.put"}
)
_HIDING_NATIVE = frozenset(
    {"eval", "exec", "globals", "__import__", "__subclasses__", "getcontext", "setcontext"}
)
"""Libraries use these soundly, as in making a named tuple."""
IMPURE_PYTHON = {
    "importlib": {"reload"},
    "inspect": {"currentframe", "stack"},
    "logging": {"disable", "Logger.addHandler", "Logger.removeHandler", "Logger.setLevel"},
    "threading": {"active_count", "current_thread", "enumerate"},
    "zyxc.nn._state": {"load_state", "save_state"},
}
"""The exceptions among the functions of modules that are otherwise trusted."""
PURE_PYTHON = {"argparse": {"Namespace.__contains__", "Namespace.__init__"}}
"""The exceptions in the rest of the standard library."""


@cache
def is_pure_module(name: object) -> bool:
    package = package_of(name)
    return package in PURE_PACKAGES or (package.lstrip("_") in _PURE_MODULES and is_library_module(name))


def is_watched_module(name: object) -> bool:
    return package_of(name) in _WATCHED_MODULES


def native_base(kind: type) -> Any:
    """The nearest base that is not written in Python."""
    return next(filter(_is_native, kind.__mro__))


def _is_native(kind: type) -> bool:
    if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return True
    # Tools that bind native code make types like Python's own, but their constructors give them away.
    new, init = vars(kind).get("__new__"), vars(kind).get("__init__")
    is_own_new = type(new) is BuiltinFunctionType and new.__self__ is kind
    return is_own_new or getattr(init, "__objclass__", None) is kind


def is_pure_type(kind: type) -> bool:
    """Whether all that is native about its instances is known."""
    base = native_base(kind)
    # An extension's type also says "builtins" if it was given no module.
    if base.__module__ == "builtins":
        return not base.__flags__ & _HEAP_TYPE or issubclass(base, BaseException)
    return is_pure_module(base.__module__) or is_listed_type(base)


def is_listed_type(kind: type) -> bool:
    """Whether it is a pure native type of a package that is not trusted as a whole."""
    return f"{kind.__module__}.{kind.__name__}" in _PURE_TYPES


def is_impure_function(function: Any) -> bool:
    """Whether a native function is known to read or change the world, whoever calls it."""
    is_listed = function.__qualname__ in _IMPURE_NATIVE or function.__module__ in _IMPURE_MODULES
    return is_listed or issubclass(type(function.__self__), STREAMS)


def is_pure_function(function: Any) -> bool:
    """Whether a native function or method is known to be pure."""
    name, module, owner = function.__qualname__, function.__module__, function.__self__
    if is_impure_function(function) or function.__name__ in _HIDING_NATIVE:
        return False
    if module is not None:
        return is_pure_module(module) or f"{module}.{name}" in _PURE_FUNCTIONS
    if owner is None:  # A static method, such as `str.maketrans`.
        return "." in name and name.partition(".")[0] in vars(builtins)
    if type(owner) is ModuleType:
        return is_pure_module(owner.__name__)
    classes = (*(owner.__mro__ if issubclass(type(owner), type) else ()), *type(owner).__mro__)
    makers = (x for x in classes if _is_native(x) and function.__name__ in vars(x))
    return is_pure_type(next(makers, type(owner)))


def is_unknown_native(value: Any) -> bool:
    """Whether it is a function, a type or an object of native code that may keep state of its own."""
    kind = type(value)
    if issubclass(kind, BuiltinFunctionType):
        return not is_pure_function(value)
    if issubclass(kind, type):
        return native_base(value) is value and not (
            is_pure_type(value) or issubclass(value, (BaseException, *STREAMS))
        )
    if package_of(kind.__module__).lstrip("_") in _WITH_STATEFUL_OBJECTS and native_base(kind) is kind:
        return True
    if is_pure_type(kind) or issubclass(kind, STREAMS):  # Each use of a stream is caught as it happens.
        return False
    is_cython = kind.__name__.endswith(("cython_function_or_method", "cython_function"))
    return not (is_cython and is_pure_module(value.__module__))
