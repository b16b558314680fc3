"""The two programs of the attention benchmark. One saves a plan, and the other calls it and watches its memory.

python -m bench.studies.long_attention PLAN forward|both LENGTH
python -m bench.studies.long_attention PLAN
"""

import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import zyxc
from bench.harness.checking import check
from bench.harness.machine import status_bytes
from bench.harness.timing import FEWEST_CALLS, time_calls

HEADS, HEAD_WIDTH = 8, 64
SECONDS = 0.3
CHECKED_ROWS = 16
TOLERANCE = 1e-5


def attention(q: Any, k: Any, v: Any) -> Any:
    return zyxc.softmax(q @ k.mT / HEAD_WIDTH**0.5) @ v


def with_gradients(q: Any, k: Any, v: Any, g: Any) -> Any:
    def loss(q: Any, k: Any, v: Any) -> Any:
        y = attention(q, k, v)
        return zyxc.sum(y * g), y

    (_, y), gradients = zyxc.value_and_grad(loss, argnums=(0, 1, 2), has_aux=True)(q, k, v)
    return y, *gradients


def _save(path: str, passes: str, length: str) -> None:
    function: Callable[..., Any] = attention if passes == "forward" else with_gradients
    count = len(inspect.signature(function).parameters)
    arrays = [zyxc.asarray(np.zeros((HEADS, int(length), HEAD_WIDTH), np.float32)) for _ in range(count)]
    zyxc.compile(zyxc.jit(function).trace(*arrays), target="cpu").save(path)


def _call(path: str) -> None:
    program, rng = zyxc.load(path).bind({}), np.random.default_rng(0)
    inputs = {x.name: rng.standard_normal([int(n) for n in x.shape], np.float32) for x in program.inputs}
    before = status_bytes("VmRSS")
    outputs = list(program(inputs).values())
    extra_bytes = status_bytes("VmHWM") - before - sum(x.nbytes for x in outputs)
    expected = _first_rows(**{name: x[-1].astype(np.float64) for name, x in inputs.items()})
    check([x[-1, :CHECKED_ROWS] for x in outputs[: len(expected)]], expected, TOLERANCE)
    del outputs
    print(json.dumps([time_calls(lambda: program(inputs).values(), SECONDS, FEWEST_CALLS), extra_bytes]))


def _first_rows(q: Any, k: Any, v: Any, g: Any = None) -> list[Any]:
    """Of one head's result, and of the gradient for its `q` if there is a `g`."""
    p = np.exp(q[:CHECKED_ROWS] @ k.T / HEAD_WIDTH**0.5)
    p /= p.sum(-1, keepdims=True)
    if g is None:
        return [p @ v]
    dp = g[:CHECKED_ROWS] @ v.T
    return [p @ v, p * (dp - (p * dp).sum(-1, keepdims=True)) @ k / HEAD_WIDTH**0.5]


if __name__ == "__main__":
    if sys.argv[2:]:
        _save(*sys.argv[1:])
    else:
        _call(sys.argv[1])
