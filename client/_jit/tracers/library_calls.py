"""Records a pure function of NumPy or SciPy that has no form, as a call between kernels.

Its results' types come from running it on made-up arguments, and each call checks them.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from zyxc._jit.fallback import fallback_here
from zyxc._jit.guards.error_modes import require_quiet
from zyxc._jit.guards.kinds import STATIC, is_supported
from zyxc._jit.recorder import Recorder
from zyxc._jit.tracers.number import Number, computed, is_computed
from zyxc._jit.tracers.tracer import Tracer, replace_within
from zyxc._numpy.table import has
from zyxc._numpy.traits import Trait
from zyxc._tensor.containers import flatten
from zyxc._tensor.foreign_calls import record_call, time_call
from zyxc._tensor.record import dtype_of
from zyxc._tensor.tensor import Tensor
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.library.calls import made_up
from zyxc.compiler.ir.local_sizes import locals_in
from zyxc.compiler.ir.primitives.attributes import Foreign

_TRIED_LENGTH = 11
_PURE_MODULES = (
    "numpy",
    "scipy.fft",
    "scipy.fftpack",
    "scipy.integrate",
    "scipy.linalg",
    "scipy.ndimage",
    "scipy.signal",
    "scipy.spatial.distance",
    "scipy.special",
    "scipy.stats",
)
_IMPURE = frozenset(
    """array2string array_repr array_str bootstrap clarkson_woodruff_transform fit goodness_of_fit may_share_memory
    monte_carlo_test permutation_test power rvs save savetxt savez savez_compressed shares_memory""".split()  # noqa: SIM905
)
"""By name: those that draw, write files or look at memory. One that writes an argument fails on the made-up ones."""


def is_pure(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(function, np.ufunc) or isinstance(owner, np.ufunc):
        return getattr(function, "__name__", "") != "at" and not (owner or function).__name__.endswith(
            "(vectorized)"
        )
    module = str(getattr(function, "__module__", None))
    is_listed = any(module == each or module.startswith(f"{each}.") for each in _PURE_MODULES)
    is_plain = owner is None or isinstance(owner, ModuleType) or _is_distribution(owner)
    is_function = hasattr(function, "__name__") and not isinstance(function, type | np.vectorize)
    return (
        is_listed
        and is_plain
        and is_function
        and function.__name__ not in _IMPURE
        and "interpolative" not in module
    )


def _is_distribution(owner: object) -> bool:
    """One of `scipy.stats` that has no parameters of its own, as `norm`."""
    return type(owner).__module__.startswith("scipy.stats") and type(owner).__name__.endswith("_gen")


class Arguments:
    """Those of one call. The traced ones are taken out, and the others stay in this process."""

    def __init__(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._name = name
        self.tensors: list[Tensor] = []
        self._template = replace_within((tuple(args), kwargs), self._taken_out)

    def filled(self, arrays: Sequence[Array]) -> tuple[Any, Any]:
        both: tuple[Any, Any] = replace_within(self._template, lambda x: x(arrays) if type(x) is _Hole else x)
        return both

    def samples(self) -> list[list[Array]]:
        """A few made-up sets of the traced arrays. In the last, floats sum to one and integers rise.

        A size that only a call can tell differs between them, so that it shows if a result has it.
        """

        def drawn(seed: int) -> list[Array]:
            return [made_up(_with_length(x._node.type, _TRIED_LENGTH + 2 * seed), seed) for x in self.tensors]

        last = [
            np.full(x.shape, 1 / max(x.size, 1) if x.dtype.kind in "fc" else n + 1, x.dtype)
            for n, x in enumerate(drawn(2))
        ]
        found = [*(drawn(seed) for seed in range(2 if self.tensors else 0)), last]
        for array in (array for arrays in found for array in arrays):
            array.flags.writeable = False
        return found

    def _taken_out(self, x: Any) -> Any:
        if type(x) is Number and not x.is_computed and not isinstance(x, float | complex):
            return x.read()  # It may be a size.
        if type(x) is Number or type(x) is Tensor or is_computed(x):
            self.tensors.append(tensor := x if type(x) is Tensor else x.as_tensor())
            for size, shown in zip(tensor._node.type.shape, tensor.shape, strict=True):
                if not locals_in(size):
                    int(shown)  # What it gives is known only at this size.
            return _Hole(len(self.tensors) - 1, x.__class__)
        if isinstance(x, Tracer):
            x = x.concrete()
        if type(x) is np.ndarray and x.dtype.kind != "O":
            (x := x.copy()).flags.writeable = False
        elif not isinstance(x, (*STATIC, type)):
            raise fallback_here(
                f"{self._name} is given a {type(x).__name__}, which cannot be followed: write zyxc.custom_call"
            )
        return x


class _Hole:
    def __init__(self, position: int, kind: type) -> None:
        self._position, self._kind = position, kind

    def __call__(self, arrays: Sequence[Array]) -> Any:
        array = arrays[self._position]
        return (
            array
            if self._kind in (np.ndarray, Tensor)
            else array[()]
            if issubclass(self._kind, np.generic)
            else array.item()
        )


class TrialResult:
    """What a function has given for made-up arguments."""

    def __init__(self, name: str, result: Any) -> None:
        self._leaves, self._rebuild = flatten(result)
        are_numbers = (isinstance(x, np.ndarray | np.generic | int | float | complex) for x in self._leaves)
        if not all(are_numbers) or not all(
            is_supported(np.asarray(x).dtype) and (type(x) is np.ndarray or not np.ndim(x))
            for x in self._leaves
        ):
            raise fallback_here(f"{name} gives more than arrays of numbers: call it outside the function")
        self.types = [TensorType(dtype_of(x.dtype), x.shape) for x in map(np.asarray, self._leaves)]

    def traced(self, recorder: Recorder, tensors: Sequence[Tensor]) -> Any:
        assert recorder.scope.as_array
        as_array = recorder.scope.as_array

        def like(tensor: Tensor, sample: Any) -> Any:
            if not isinstance(sample, np.ndarray | np.generic):
                return computed(recorder, tensor)
            array = as_array(tensor)
            array.is_scalar, array.is_dense = isinstance(sample, np.generic), tensor.ndim < 2
            return array

        return self._rebuild(map(like, tensors, self._leaves))


def try_out(
    recorder: Recorder, name: str, function: Callable[..., Any], arguments: Arguments
) -> tuple[TrialResult, float]:
    """Also the microseconds that it has taken."""
    outcomes, errors = [], []
    for sample in arguments.samples():
        try:
            microseconds, result = recorder.untraced(time_call, function, sample)
        except Exception as error:
            errors.append(error)
            continue
        arrays = [x for x in flatten(result)[0] if type(x) is np.ndarray]
        if any(np.may_share_memory(x, given) for x in arrays for given in sample):
            raise fallback_here(
                f"{name} may give a view, through which no write could be followed: write a slice"
            )
        outcomes.append((TrialResult(name, result), microseconds))
        if len(outcomes) == 2:
            break
    if not outcomes:
        raise fallback_here(
            f"{name} fails on made-up arguments ({errors[0]}), so its types are unknown: write zyxc.custom_call"
        )
    is_ragged = any(locals_in(size) for x in arguments.tensors for size in x._node.type.shape)
    if outcomes[0][0].types != outcomes[-1][0].types or (is_ragged and len(outcomes) < 2):
        raise fallback_here(_sized_by_data(name))
    return outcomes[-1]


def call_library(recorder: Recorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = name_of(function)
    if has(function, Trait.SIZED_BY_DATA) and function is not np.histogram:
        raise fallback_here(_sized_by_data(name))
    require_quiet()
    arguments = Arguments(name, args, kwargs)

    def whole(*arrays: Array) -> Any:
        args, kwargs = arguments.filled(arrays)
        return function(*args, **kwargs)

    outcome, microseconds = try_out(recorder, name, whole, arguments)
    foreign = Foreign(lambda *arrays: flatten(whole(*arrays))[0], False, microseconds)
    return outcome.traced(recorder, record_call(name, foreign, arguments.tensors, outcome.types))


def name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    prefix = (
        getattr(owner, "__name__", None)
        or getattr(owner, "name", None)
        or getattr(function, "__module__", None)
    )
    return ".".join(
        part for part in (*str(prefix or "").split("."), function.__name__) if part and part[0] != "_"
    )


def _with_length(type: TensorType, length: int) -> TensorType:
    return type._replace(shape=tuple(length if locals_in(size) else size for size in type.shape))


def _sized_by_data(name: str) -> str:
    return f"the shape or the dtype of this call of {name} depends on data: write it with a mask, or call it outside"
