"""Adds calls to a graph, and runs one on arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.library.lapack import LAPACK
from zyxc.compiler.ir.library.routines import ROUTINES
from zyxc.compiler.ir.primitives.attributes import FunctionCall, Result, Setting
from zyxc.compiler.ir.primitives.control import MatrixError, in_pairs
from zyxc.compiler.ir.sizes import fixed, product, typical
from zyxc.compiler.ir.typecheck.messages import counted, describe


def call(name: str, *args: Value, settings: tuple[Setting, ...] = ()) -> list[Value]:
    """The results of a function of the fixed list, or of LAPACK's."""
    types = tuple(x.type for x in args)
    results = (ROUTINES[name] if name in ROUTINES else LAPACK[name]).infer(*types, *settings)
    return add_call(args[0].builder, FunctionCall(name, settings, types, tuple(results)), args)[1]


def add_call(builder: Builder, attrs: FunctionCall, args: Sequence[Value]) -> tuple[Value, list[Value]]:
    """The node itself, and its results."""
    token = builder.apply(prims.CALL, args, attrs)
    types = map(in_pairs, attrs.results) if attrs.is_split else attrs.results
    return token, [token.apply(prims.RESULT, attrs=Result(*each)) for each in enumerate(types)]


def is_lapack(attrs: FunctionCall) -> bool:
    return attrs.foreign is None and attrs.name in LAPACK


def may_fail(attrs: FunctionCall) -> bool:
    return attrs.foreign is not None or (attrs.name in ROUTINES and ROUTINES[attrs.name].may_fail)


def library_function(name: str, settings: Sequence[Setting]) -> Callable[..., Any]:
    evaluate = ROUTINES[name].evaluate

    def function(*arrays: Array) -> Any:
        try:
            return evaluate(*arrays, *settings)
        except np.linalg.LinAlgError as error:
            raise MatrixError(str(error)) from None

    return function


def missing_function(name: str) -> BadValueError:
    return BadValueError(f"the graph calls {describe(name)}, which is its user's own: give it in `functions`")


def store_results(name: str, returned: Any, results: Sequence[Array], *, is_exact: bool) -> None:
    """`is_exact` refuses other dtypes too, which a function of the fixed list may give."""
    values = returned if isinstance(returned, tuple | list) else (returned,)
    if len(values) != len(results):
        raise BadTypeError(
            f"{name} gave {counted(len(values), 'result')}, and was said to give {len(results)}"
        )
    for value, result in zip(map(np.asarray, values), results, strict=True):
        if value.shape != result.shape or (is_exact and value.dtype != result.dtype):
            got, wanted = (f"{x.dtype}{list(x.shape)}" for x in (value, result))
            raise BadTypeError(f"{name} gave {got}, and was said to give {wanted}")
        result[...] = value


def evaluate_call(attrs: FunctionCall, args: Sequence[Array], types: Sequence[TensorType]) -> list[Array]:
    """`types` are those of its results, with numbers for sizes."""
    function = attrs.foreign.function if attrs.foreign else library_function(attrs.name, attrs.settings)
    if function is None:
        raise missing_function(attrs.name)
    results = [np.empty(list(map(fixed, shape)), dtype.numpy) for dtype, shape in types]
    store_results(attrs.name, function(*args), results, is_exact=attrs.foreign is not None)
    return results


def call_flops(call: FunctionCall) -> float:
    """Roughly, at typical sizes. Nothing is known of a user's own function."""
    if call.foreign:
        return 0
    first, scale = call.arguments[0], 4 if call.arguments[0].dtype.is_complex else 1
    points = typical(first.elements)
    if "fft" in call.name:
        return 5 * points * math.log2(points + 1)
    if not is_lapack(call):
        return scale * 20 * points * min(map(typical, first.shape[-2:]))
    one = LAPACK[call.name].flops(typical(first.shape[-1]), typical(call.arguments[-1].shape[-2]))
    return scale * one * typical(product(first.shape[:-2]))


def made_up(type: TensorType, seed: int = 0) -> Array:
    """One that most functions take: a vector is sorted and within (0, 1), and a square matrix positive definite."""
    shape = tuple(map(typical, type.shape))
    array = np.random.default_rng(seed).uniform(0.1, 0.9, shape)
    if not type.dtype.is_inexact:
        return np.asarray(array < 0.5 * bool(seed), type.dtype.numpy)
    if len(shape) >= 2 and shape[-1] == shape[-2]:
        array = array + np.swapaxes(array, -1, -2) + 2 * shape[-1] * np.eye(shape[-1])
    return np.asarray(np.sort(array) if len(shape) == 1 else array, type.dtype.numpy)
