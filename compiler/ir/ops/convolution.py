"""Convolutions, with PyTorch's layouts and attributes, each as one matrix product over windows."""

from collections.abc import Callable

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.ops.attributes import Integers, Padding
from zyxc.compiler.ir.ops.elementwise import multiply, widen
from zyxc.compiler.ir.ops.extents import always_at_least, mismatch
from zyxc.compiler.ir.ops.promotion import require, result_type
from zyxc.compiler.ir.ops.shapes import matrix_transpose
from zyxc.compiler.ir.ops.windowing import for_each_axis, patches, require_channels, span
from zyxc.compiler.ir.primitives.views import add_windows
from zyxc.compiler.ir.sizes import Shape, Size, fixed, product


def convolution(rank: int) -> Callable[..., Value]:
    def op(
        x: Value,
        weight: Value,
        bias: Value | None = None,
        /,
        *,
        stride: Integers = (1,),
        padding: Padding = (0,),
        dilation: Integers = (1,),
        groups: int = 1,
    ) -> Value:
        kernel = _kernel(x, weight, rank, groups)
        if x.shape[-rank - 1] != weight.shape[1] * groups:
            raise mismatch(f"the channels do not match with 'groups' {groups}", x, weight)
        stride, dilation = for_each_axis("stride", stride, rank), for_each_axis("dilation", dilation, rank)
        widths = _widths(padding, kernel, stride, dilation)
        dtype = require(result_type(x, weight, *filter(None, [bias])), "iuf")
        windows = patches(widen(x, dtype), kernel, stride, dilation, widths)
        contract = _depthwise if groups > 1 and weight.shape[1] == 1 else _dense
        y = contract(windows, widen(weight, dtype), x.shape[: -rank - 1], groups)
        return _with_bias(y, bias, rank).astype(dtype)

    return op


def _kernel(x: Value, weight: Value, rank: int, groups: int) -> Integers:
    require_channels(x, rank)
    if weight.ndim != rank + 2 or not all(isinstance(size, int) and size > 0 for size in weight.shape[2:]):
        raise mismatch(f"the weight needs 2 axes of channels, and then {rank} of fixed sizes above 0", weight)
    if groups < 1 or weight.shape[0] % groups != 0:
        raise mismatch(f"the weight's first axis does not split into {groups} groups", weight)
    return tuple(map(fixed, weight.shape[2:]))


def _widths(
    padding: Padding, kernel: Integers, stride: Integers, dilation: Integers
) -> list[tuple[int, int]]:
    if padding == "valid":
        return [(0, 0)] * len(kernel)
    if padding == "same":
        if max(stride) > 1:
            raise BadValueError("padding 'same' needs a stride of 1")
        return [((reach - 1) // 2, reach // 2) for reach in map(span, kernel, dilation)]
    return [(width, width) for width in for_each_axis("padding", padding, len(kernel), least=0)]


def _stack_of(batch: Shape, groups: int) -> Shape:
    """The batch axes of a convolution's matrix product."""
    return tuple(size for size in (*batch, groups) if size != 1)


def _dense(windows: Value, weight: Value, batch: Shape, groups: int) -> Value:
    rank, first = weight.ndim - 2, len(batch) + 1
    positions, depth = windows.shape[first : first + rank], product(weight.shape[1:])
    columns = windows.permute(
        (*range(first), *range(first + rank, windows.ndim), *range(first, first + rank))
    )
    columns = columns.reshape((*_stack_of(batch, groups), depth, product(positions)))
    y = _product(weight.reshape((*_stack_of((), groups), weight.shape[0] // groups, depth)), columns)
    return y.reshape((*batch, weight.shape[0], *positions))


def _product(matrices: Value, columns: Value) -> Value:
    return matrices.broadcast_to((*columns.shape[:-2], *matrices.shape[-2:])).apply("matmul", columns)


def _depthwise(windows: Value, weight: Value, batch: Shape, groups: int) -> Value:
    rank, kernel = weight.ndim - 2, weight.shape[2:]
    positions = windows.shape[-2 * rank : -rank]
    terms = multiply(
        windows.reshape((*batch, groups, 1, *positions, *kernel)),
        weight.reshape((groups, weight.shape[0] // groups, *(1,) * rank, *kernel)),
    )
    y = terms.sum(tuple(range(terms.ndim - rank, terms.ndim)))
    return y.reshape((*batch, weight.shape[0], *positions))


def _with_bias(y: Value, bias: Value | None, rank: int) -> Value:
    if bias is None:
        return y
    if bias.shape != (channels := y.shape[-rank - 1],):
        raise mismatch(f"the bias needs one element for each of {channels} channels", bias)
    return y + bias.astype(y.dtype).reshape((channels, *(1,) * rank)).broadcast_to(y.shape)


def transposed_convolution(rank: int) -> Callable[..., Value]:
    def op(
        x: Value,
        weight: Value,
        bias: Value | None = None,
        /,
        *,
        stride: Integers = (1,),
        padding: Integers = (0,),
        output_padding: Integers = (0,),
        dilation: Integers = (1,),
        groups: int = 1,
    ) -> Value:
        kernel = _kernel(x, weight, rank, groups)
        if x.shape[-rank - 1] != weight.shape[0]:
            raise mismatch("the channels do not match", x, weight)
        settings = zip(
            for_each_axis("stride", stride, rank),
            for_each_axis("dilation", dilation, rank),
            for_each_axis("padding", padding, rank, least=0),
            for_each_axis("output_padding", output_padding, rank, least=0),
            strict=True,
        )
        dtype = require(result_type(x, weight, *filter(None, [bias])), "iuf")
        y = _stamps(widen(x, dtype), widen(weight, dtype), kernel, groups)
        for axis, setting in reversed(list(enumerate(settings, x.ndim - rank))):
            y = _overlap(y, axis, *setting)
        return _with_bias(y, bias, rank).astype(dtype)

    return op


def _stamps(x: Value, weight: Value, kernel: Integers, groups: int) -> Value:
    """What each position of `x` adds to the output, laid out as `patches` lays out windows."""
    rank, first = len(kernel), x.ndim - len(kernel)
    batch, positions, depth = x.shape[: first - 1], x.shape[first:], weight.shape[0] // groups
    matrices = matrix_transpose(weight.reshape((*_stack_of((), groups), depth, product(weight.shape[1:]))))
    y = _product(matrices, x.reshape((*_stack_of(batch, groups), depth, product(positions))))
    y = y.reshape((*batch, weight.shape[1] * groups, *kernel, *positions))
    return y.permute((*range(first), *range(first + rank, y.ndim), *range(first, first + rank)))


def _overlap(stamps: Value, axis: int, step: int, dilation: int, padding: int, extra: int) -> Value:
    if extra >= max(step, dilation):
        raise BadValueError(f"'output_padding' must be below the stride or the dilation, not {extra}")
    extent: Size = (stamps.shape[axis] - 1) * step + span(fixed(stamps.shape[-1]), dilation) + extra
    if not always_at_least(stamps.shape[axis], 1) or not always_at_least(extent, 2 * padding + 1):
        raise BadValueError(f"an axis of size {stamps.shape[axis]} leaves no output with 'padding' {padding}")
    return add_windows(stamps, axis, step, dilation, extent).slice(axis, padding, extent - 2 * padding)
