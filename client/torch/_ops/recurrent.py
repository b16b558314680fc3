"""The op that one layer of an LSTM becomes on the CPU, and its gradient, unrolled as PyTorch's other RNNs are."""

from typing import Any

from zyxc.compiler.ir.builder import Value
from zyxc.torch._ops.context import Call, Table, UnsupportedOpError, require

_LSTM = 2
"""The op's `mode`."""


def _unrolled(c: Call, operands: list[Value], reverse: bool, mode: int, has_biases: bool) -> Value:
    """The hidden state at each step, then the last hidden state, then the last cell, along the first axis."""
    x, from_input, from_hidden, input_bias, hidden_bias, hidden, cell = (
        operand.astype(operand.dtype.widened) for operand in operands
    )
    length, batch, _ = x.shape
    require(mode == _LSTM, "a cell other than an LSTM's")
    if not isinstance(length, int):
        raise UnsupportedOpError("a named number of steps")
    width = from_hidden.shape[1]
    hidden, cell = (state.reshape((1, batch, width)) for state in (hidden, cell))
    driven = c("matmul", x, from_input.permute((1, 0)))
    driven = c("add", driven, input_bias + hidden_bias) if has_biases else driven
    states = {}
    for step in sorted(range(length), reverse=reverse):
        gates = driven.slice(0, step, 1) + c("matmul", hidden, from_hidden.permute((1, 0)))
        admit, keep, candidate, emit = (gates.slice(2, n * width, width) for n in range(4))
        cell = c("sigmoid", keep) * cell + c("sigmoid", admit) * c("tanh", candidate)
        hidden = states[step] = c("sigmoid", emit) * c("tanh", cell)
    return c("concat", *(states[step] for step in range(length)), hidden, cell, axis=0)


def _layer(c: Call, *arguments: Any) -> list[Value]:
    """The last result is a workspace, of which the gradient here has no need."""
    *operands, reverse, batch_sizes, mode, _, _, has_biases, _, batch_first, _ = arguments
    require(not batch_sizes and not batch_first, "packed or batch-first sequences")
    states, length = _unrolled(c, operands, reverse, mode, has_biases), c.shape[0]
    last = (states.slice(0, length + n, 1).reshape(x.shape) for n, x in enumerate(operands[-2:]))
    return [states.slice(0, 0, length), *last, c("zeros", shape=0, dtype="uint8")]


def _layer_backward(c: Call, *arguments: Any) -> list[Value]:
    operands, results, given = arguments[:7], arguments[7:10], arguments[10:13]
    reverse, mode, _, _, has_biases, *_ = arguments[13:]
    parts = [g or y.like(0) for g, y in zip(given, results, strict=True)]
    g = c("concat", parts[0], *(x.reshape((1, *parts[0].shape[1:])) for x in parts[1:]), axis=0)
    return c.pull_back(lambda c, *xs: _unrolled(c, list(xs), reverse, mode, has_biases), g, *operands)


RECURRENT: Table = {"aten.mkldnn_rnn_layer": _layer, "aten.mkldnn_rnn_layer_backward": _layer_backward}
