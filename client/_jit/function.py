"""`jit`, the decorator, and the functions that it makes."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, cast, overload

from zyxc._api.graph import UserGraph
from zyxc._api.program import Program
from zyxc._api.rules import Rules, collect_rules
from zyxc._api.targets import resolve_targets
from zyxc._jit.declared import Declarations, Sizes
from zyxc._jit.dispatcher import Dispatcher
from zyxc._jit.guards.kinds import Unwalked
from zyxc._jit.naming import Namer
from zyxc._jit.specialise import Specialiser, parameter_names, positional_parameters
from zyxc._plans.background import read_wait
from zyxc._precision.tolerance import read_error_budget
from zyxc._tensor.node import SearchSettings, this_thread
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.options import Numerics, Options

if TYPE_CHECKING:
    from zyxc._profile.profile import Profile

P = ParamSpec("P")
R = TypeVar("R")


@overload
def jit(function: Callable[P, R], /, **options: Any) -> Jitted[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    fallback: bool = True,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    sizes: Sizes = True,
    target: str | Iterable[str] | None = None,
    server: str | None = None,
    numerics: Numerics = "default",
    budget: float = 3.0,
    wait: bool = True,
    tolerance: float | None = None,
    samples: Iterable[Any] | None = None,
    rules: Rules = (),
) -> Any:
    """Compiles a function of NumPy arrays or Tensors. It is a decorator, bare or with keywords.

    The result returns what the function returns, and does what it does to its arguments and to the state that it
    captures. `target`, `server`, `numerics`, `budget` and `rules` are those of `zyxc.compile`, but by default the
    function runs on the device of its arrays.

    Args:
        function: Any callable.
        fallback: Whether what cannot be compiled runs as it is, with a warning. If not, it raises.
        static_argnums: The positions of numbers that stay constants of the graph, however often they change.
        static_argnames: The names of such numbers.
        donate_argnums: The positions of arguments that the caller gives up, so that results may take their memory.
        sizes: For arguments, by name or in order, a name, a `Size` or None for each axis. Other sizes are named
            once they change. With False, every shape gets a specialisation of its own.
        wait: With False, a call that has no plan yet runs as the function does, while the plan is compiled.
        tolerance: As for `zyxc.compile`. The weights are the arrays that all samples share, such as captured ones.
        samples: Typical calls, each as a tuple of arguments, a dict of keywords, or the one argument.
    """
    target = tuple(target) if isinstance(target, Iterable) and not isinstance(target, str) else target
    rules = list(rules) if isinstance(rules, Iterator) else rules
    search = SearchSettings(
        () if target is None else resolve_targets(target),
        Options(numerics, budget),
        server,
        read_wait(wait),
        collect_rules(rules, numerics),
    )
    static = _listed("static_argnums", static_argnums, int)
    donated = _listed("donate_argnums", donate_argnums, int)
    names = _listed("static_argnames", static_argnames, str)
    keywords = _Keywords(
        fallback=fallback, static_argnums=static, static_argnames=names, donate_argnums=donated, sizes=sizes
    )
    keywords.update(target=target, server=server, numerics=numerics, budget=budget, wait=wait, rules=rules)
    if error_budget := read_error_budget(tolerance, samples, numerics):
        keywords.update(tolerance=tolerance, samples=list(error_budget.samples.values()))

    def decorate(function: Callable[..., Any]) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise BadTypeError(f"jit takes a function, not {type(function).__name__}")
        namer = Namer(Declarations.read(sizes, positional_parameters(function), parameter_names(function)))
        calibrator = None
        if error_budget:
            from zyxc._jit.precision import Calibrator  # Here, since it loads much of the compiler.

            calibrator = Calibrator.of(error_budget, function, parameter_names(function))
        constant, given_up = {*names, *_with_names(function, static)}, _with_names(function, donated)
        specialiser = Specialiser(function, search, constant, given_up, namer, calibrator)
        return Jitted(function, Dispatcher(specialiser, fallback), keywords)

    return decorate if function is None else decorate(function)


class _Keywords(dict[str, Any], Unwalked):
    """What `jit` was given, from which a copy is made."""


class Jitted(Generic[P, R]):
    """What `jit` makes of a function. Any number of threads may call it at once."""

    def __init__(self, function: Callable[P, R], dispatcher: Dispatcher, keywords: _Keywords) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._dispatcher = dispatcher
        self._keywords = keywords

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # A tape, a grad or another trace must see the ops themselves.
        result: R = (
            self.__wrapped__(*args, **kwargs) if this_thread.scope else self._dispatcher.call(args, kwargs)
        )
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _BoundJitted(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a decorator's result it has taken its function's name, and is found by that. Else it is made anew."""
        place = self.__module__, self._dispatcher.name
        with suppress(AttributeError):
            if place[0] in sys.modules and _defined_at(*place) is self:
                return _defined_at, place
        return functools.partial(jit, **self._keywords), (self.__wrapped__,)

    def __copy__(self) -> Jitted[P, R]:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A function is its own copy, but a method's belongs to the copy of its object."""
        function = copy.deepcopy(self.__wrapped__, memo)
        if id(self) in memo:  # The object holds this very function.
            return memo[id(self)]
        return self if function is self.__wrapped__ else jit(function, **self._keywords)

    @property
    def programs(self) -> list[Program]:
        """One for each compiled specialisation so far, oldest first."""
        return self._dispatcher.programs

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> UserGraph:
        """The graph of this call. Nothing is compiled for it, and nothing is changed."""
        return self._dispatcher.graph(args, kwargs)

    def profile(self, *args: P.args, **kwargs: P.kwargs) -> Profile:
        """Makes this call, with its effects, and times each kernel within it. It waits for any compile first."""
        if this_thread.scope:
            raise BadValueError(
                "profile: within a tape, a grad or a trace, a jitted function runs no program"
            )
        return self._dispatcher.profile(args, kwargs)

    def __repr__(self) -> str:
        return f"<zyxc.jit of {self._dispatcher.name}>"


class _BoundJitted(functools.partial[Any]):
    """A jitted method of one instance. All instances share the specialisations."""

    @property
    def programs(self) -> list[Program]:
        return cast("Jitted[..., Any]", self.func).programs

    def trace(self, *args: Any, **kwargs: Any) -> UserGraph:
        return cast("Jitted[..., Any]", self.func).trace(*self.args, *args, **kwargs)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        return cast("Jitted[..., Any]", self.func).profile(*self.args, *args, **kwargs)


def _defined_at(module: str, qualified_name: str) -> object:
    found: object = import_module(module)
    for name in qualified_name.split("."):
        found = inspect.getattr_static(found, name)
    return found.__func__ if isinstance(found, staticmethod | classmethod) else found


def _listed(keyword: str, value: Any, kind: type) -> list[Any]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(type(item) is kind for item in items):
        raise BadTypeError(f"jit: {keyword} must be one {kind.__name__} or several, not {value!r}")
    if kind is int and any(item < 0 for item in items):
        raise BadValueError(f"jit: {keyword} cannot be negative, as in {value!r}")
    return items


def _with_names(function: Callable[..., Any], positions: list[int]) -> set[object]:
    """The positions, and the names by which the same arguments may be given."""
    names = positional_parameters(function)
    return {*positions, *(names[n] if n < len(names) else f"args[{n}]" for n in positions)}
