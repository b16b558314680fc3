"""How a `Program` whose plan is for a GPU takes its inputs and gives its outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from zyxc._api.arrays import ON_THE_WRONG_DEVICE, conform
from zyxc._api.gpu_exchange import Exchange, borrow
from zyxc._array_api.creation import from_dlpack
from zyxc.compiler.ir.dtypes import lies_on_gpu
from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error
from zyxc.runtime.cuda.array import GpuArray


def call(
    run: Callable[[dict[str, Any]], dict[str, Any]], inputs: Mapping[str, Any], on_cpu: set[str]
) -> dict[str, Any]:
    """`on_cpu` are the inputs that change and that the plan reads on the CPU: moving those would hide a cost."""
    with Exchange(from_dlpack) as exchange:
        arrays = {}
        for name, value in inputs.items():
            try:
                if name in on_cpu and lies_on_gpu(value):
                    raise BadValueError(ON_THE_WRONG_DEVICE)
                arrays[name] = exchange.take(value)
            except Error as error:
                raise error.at(f"input {name!r}") from None
        results = run(arrays).items()
        return {name: exchange.give(x, "caller") if type(x) is GpuArray else x for name, x in results}


def conform_anywhere(name: str, value: object, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> Any:
    """As `conform`. An array on the GPU is never converted, which would take a kernel of its own."""
    if not isinstance(value, GpuArray):
        return conform(name, value, dtype, shape)
    if shape is not None and value.shape != shape:
        raise BadValueError(f"input {name!r}: expected shape {shape}, not {value.shape}")
    if value.dtype != dtype:
        raise BadTypeError(f"input {name!r}: expected dtype {dtype.name}, not {value.dtype.name}")
    return value


def weight_on_cpu(name: str, value: object) -> object:
    """A Program's own snapshot of a weight is in the CPU's memory, for `save` and for a later `bind`."""
    try:
        return borrow(value).download() if lies_on_gpu(value) else value
    except Error as error:
        raise error.at(f"input {name!r}") from None


def can_give(position: int, arrays: Sequence[GpuArray]) -> bool:
    array = arrays[position]
    others = (x for n, x in enumerate(arrays) if n != position and isinstance(x, GpuArray))
    return array.is_writable and not any(map(array.overlaps, others))
