"""The convolution with a sum and an activation that ONNX Runtime's optimiser makes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.typecheck.messages import counted, describe
from zyxc.onnx._ops.context import NodeContext, add, op, unsupported
from zyxc.onnx._ops.microsoft.signatures import ContribOp
from zyxc.onnx._ops.windows import conv

_ACTIVATIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "Clip": (2, partial(op, "clip")),
    "HardSigmoid": (2, lambda x, alpha, beta: op("clip", x * alpha + beta, 0, 1)),
    "LeakyRelu": (1, lambda x, alpha: op("leaky_relu", x, negative_slope=alpha)),
    "Relu": (0, partial(op, "relu")),
    "Sigmoid": (0, partial(op, "sigmoid")),
    "Tanh": (0, partial(op, "tanh")),
}
"""Each with the number of its parameters."""


def fused_conv(
    site: NodeContext,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **settings: Any,
) -> Value:
    y = conv(site, x, weight, bias, **settings)
    if addend is not None:
        site.env.match(y.shape, addend.shape)
        y = add(y, addend)
    if not activation:
        return y
    if activation not in _ACTIVATIONS:
        raise unsupported(f"the activation {describe(activation)}")
    count, function = _ACTIVATIONS[activation]
    if len(activation_params) < count:
        raise BadValueError(f"{activation} needs {counted(count, 'number')} in 'activation_params'")
    return function(y, *activation_params[:count])


OPS = {
    "FusedConv": ContribOp(
        fused_conv,
        "X:F W:F B?:F Z?:F",
        "activation?:string activation_params?:floats auto_pad?:string dilations?:ints group?:int "
        "kernel_shape?:ints pads?:ints strides?:ints",
    )
}
