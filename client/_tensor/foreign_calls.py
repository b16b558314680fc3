"""`custom_call`: a function that is not compiled, called between kernels."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from zyxc._tensor.bodies import apply_control
from zyxc._tensor.containers import flatten
from zyxc._tensor.conversion import to_dtype
from zyxc._tensor.node import this_thread
from zyxc._tensor.reading import read
from zyxc._tensor.tensor import Tensor, as_tensor
from zyxc._tensor.transforms.boundary import as_given, has_tensors, require_function
from zyxc._tensor.transforms.custom_vjp import with_derivative
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.control import Results
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadTypeError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.library.calls import add_call, made_up, store_results
from zyxc.compiler.ir.primitives.attributes import Foreign, FunctionCall
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.ir.typecheck.attributes import check_sizes, to_shape


def custom_call(
    function: Callable[..., Any],
    like: Any,
    *args: Any,
    derivative: Callable[..., Any] | None = None,
    name: str | None = None,
    microseconds: float | None = None,
) -> Any:
    """`function(*args)` on NumPy arrays, as one node of a graph. It runs in your process, also within a loop.

    Its results must depend on its arguments alone, since equal calls merge and one may be repeated.

    Args:
        function: Takes a copy of each argument, and returns an array or a tuple of arrays.
        like: An array with the result's shape and dtype, or a pair `(shape, dtype)`. A list gives several results.
        derivative: From the result's cotangent, the result and the arguments, to a tuple of the arguments' gradients.
            It is traced, and may use `custom_call` itself.
        name: All that a server or a file learns of the function, beside the types. By default its own.
        microseconds: What a call takes, for the plan's report. By default `jit` times one on made-up arguments.
    """
    require_function("custom_call", function)
    hooks = this_thread.scope and this_thread.scope.control
    name = name or (hooks.untraced(_name_of, function) if hooks else _name_of(function))
    types = [_type_of(name, each) for each in (like if isinstance(like, list) else [like])]

    def forward(*args: Any) -> Any:
        tensors = list(map(as_tensor, args))
        found = _call_now(name, function, tensors, types) if this_thread.scope is None else _record(tensors)
        results = as_given(found, has_tensors(args))
        return tuple(results) if isinstance(like, list) else results[0]

    def _record(tensors: list[Tensor]) -> list[Tensor]:
        scope, timing, callee = this_thread.scope, microseconds, function
        if scope and scope.control:
            callee, captured = scope.control.closed(name, function)
            tensors += captured
            if timing is None:
                with suppress(Exception):  # Made-up arguments may not suit it.
                    timing = scope.control.untraced(
                        time_call, callee, [made_up(x._node.type) for x in tensors]
                    )[0]
        return record_call(name, Foreign(callee, False, timing), tensors, types)

    if derivative is None or this_thread.scope is None:
        return forward(*args)

    def with_residuals(*args: Any) -> tuple[Any, Any]:
        return (result := forward(*args)), (result, args)

    return with_derivative(name, with_residuals, lambda saved, g: derivative(g, saved[0], *saved[1]), args)


def record_call(
    name: str, foreign: Foreign, args: Sequence[Tensor], types: Sequence[TensorType]
) -> list[Tensor]:
    op = _CallOp(FunctionCall(name, (), tuple(x._node.type for x in args), tuple(types), foreign))
    return apply_control(op, args, [], types, may_fail=True)


def time_call(function: Callable[..., Any], args: Sequence[Array]) -> tuple[float, Any]:
    """The microseconds, and the result."""
    with np.errstate(all="ignore"):
        start = time.perf_counter()
        result = function(*args)
        return round(1e6 * (time.perf_counter() - start), 1), result


@dataclass(frozen=True)
class _CallOp:
    call: FunctionCall

    def __call__(self, builder: Builder, args: Sequence[Value]) -> Results:
        return Results(*add_call(builder, self.call, args))


def _call_now(
    name: str, function: Callable[..., Any], args: Sequence[Tensor], types: Sequence[TensorType]
) -> list[Tensor]:
    results = [np.empty(list(map(typical, shape)), dtype.numpy) for dtype, shape in types]
    store_results(name, function(*(read(x).copy() for x in args)), results, is_exact=True)
    device = next((x.device for x in args if x.device == "cuda"), "cpu")
    return [as_tensor(result).to(device) for result in results]


def _name_of(function: object) -> str:
    return getattr(function, "__name__", None) or function.__class__.__name__


def _type_of(name: str, like: Any) -> TensorType:
    if hasattr(like, "dtype") and hasattr(like, "shape"):
        like = like.shape, like.dtype
    if not isinstance(like, tuple) or len(like) != 2:
        raise BadTypeError(
            f"{name}: `like` is an array, a pair (shape, dtype) or a list of those, not {type(like).__name__}"
        )
    if hasattr(like[1], "shape") and not isinstance(like[1], type | np.dtype):
        raise BadTypeError(f"{name}: `like` takes several results as a list, not as a tuple")
    shape = [getattr(size, "expr", None) or size.__index__() for size in flatten(like[0])[0]]
    return TensorType(to_dtype(like[1]), check_sizes(to_shape(shape, {})))
