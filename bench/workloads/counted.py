"""The graphs whose CUDA kernels are counted. Counts follow from shapes and indices, so no weights are downloaded."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import zyxc
from bench.workloads.catalogue import GRAPH_SOURCES, GRAPHS
from bench.workloads.graph import Arrays

Source: TypeAlias = Callable[[], tuple[Any, Arrays]]
"""Makes what `zyxc.compile` takes, and the inputs whose values matter. Each other input is zeros."""

_SMOLLM2 = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "num_hidden_layers": 2,  # Of 30. The rest have the same kernels.
}
_RESNET50_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))
"""The width, the number of bottlenecks and the stride of each."""


class _Document:
    """Collects a graph.json whose last node is its output."""

    def __init__(self) -> None:
        self._inputs: list[dict[str, Any]] = []
        self._nodes: list[dict[str, Any]] = []

    def input(self, *shape: int, dtype: str = "float32", frozen: bool = False) -> str:
        name = f"input_{len(self._inputs)}"
        self._inputs.append({"name": name, "dtype": dtype, "shape": list(shape), "frozen": frozen})
        return name

    def node(self, op: str, *args: str, **attrs: Any) -> str:
        name = f"{op}_{len(self._nodes)}"
        self._nodes.append({"name": name, "op": op, "args": list(args), "attrs": attrs})
        return name

    def content(self) -> dict[str, Any]:
        return {
            "version": 1,
            "inputs": self._inputs,
            "nodes": self._nodes,
            "outputs": [self._nodes[-1]["name"]],
        }


def _resnet50() -> tuple[Any, Arrays]:
    """On one image, with each batch norm folded into its convolution, as an exported file has it."""
    graph = _Document()

    def convolve(x: str, channels: int, filters: int, side: int, stride: int = 1) -> str:
        weight, bias = (
            graph.input(filters, channels, side, side, frozen=True),
            graph.input(filters, frozen=True),
        )
        return graph.node("conv2d", x, weight, bias, stride=stride, padding=side // 2)

    x, channels = graph.node("relu", convolve(graph.input(1, 3, 224, 224), 3, 64, 7, 2)), 64
    x = graph.node("max_pool2d", x, kernel_size=3, stride=2, padding=1)
    for width, count, first_stride in _RESNET50_STAGES:
        for stride in (first_stride, *[1] * (count - 1)):
            y = graph.node("relu", convolve(x, channels, width, 1))
            y = graph.node("relu", convolve(y, width, width, 3, stride))
            skip = x if channels == 4 * width else convolve(x, channels, 4 * width, 1, stride)
            x, channels = (
                graph.node("relu", graph.node("add", convolve(y, width, 4 * width, 1), skip)),
                4 * width,
            )
    logits = graph.node(
        "matmul", graph.node("mean", x, axis=[2, 3]), graph.input(channels, 1000, frozen=True)
    )
    graph.node("add", logits, graph.input(1000, frozen=True))
    return graph.content(), {}


def _decoding_step(cached: int) -> tuple[Any, Arrays]:
    """Of SmolLM2-135M in int4. The length of the cache is a named size, as it is in `examples/generate.py`."""
    from examples import llama

    settings: dict[str, Any] = _SMOLLM2
    width, inner = settings["hidden_size"], settings["intermediate_size"]
    shared = width // settings["num_attention_heads"] * settings["num_key_value_heads"]
    layer = {
        **{f"self_attn.{x}_proj": (width if x in "qo" else shared, width) for x in "qkvo"},
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {"embed_tokens": (settings["vocab_size"], width), "norm": (width,)}
    shapes |= {f"layers.{n}.{x}": layer[x] for n in range(settings["num_hidden_layers"]) for x in layer}
    state = {f"model.{name}.weight": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    model = llama.from_checkpoint(settings, state, settings["max_position_embeddings"], "int4")

    @zyxc.jit(sizes={"start": zyxc.Size("start", min=1, max=model.context - 1, typical=cached)})
    def next_token(tokens: Any, start: int) -> Any:
        return np.argmax(model(tokens, start), keepdims=True)

    return next_token.trace(np.zeros(1, np.int64), cached), {}


def _deep_product() -> tuple[Any, Arrays]:
    graph = _Document()
    graph.node("matmul", graph.input(16, 65536), graph.input(65536, 16))
    return graph.content(), {}


def _histogram(items: int = 1 << 22, bins: int = 256) -> tuple[Any, Arrays]:
    graph = _Document()
    indices = graph.input(items, dtype="int64")
    graph.node("scatter_add", graph.input(bins), indices, graph.input(items))
    return graph.content(), {indices: np.random.default_rng(0).integers(bins, size=items)}


def of_file(path: Path) -> Source:
    return lambda: (path, {})


SOURCES: dict[str, Source] = {
    **{path.stem: GRAPH_SOURCES[path.stem] for path in sorted(GRAPHS.glob("*.json"))},
    **{path.stem: of_file(path) for path in sorted(GRAPHS.parent.glob("gpu/graphs/*.json"))},
    "resnet50": _resnet50,
    **{name: GRAPH_SOURCES[name] for name in ("mlp_step", "transformer_step")},
    "decoding_128": partial(_decoding_step, 127),
    "decoding_8192": partial(_decoding_step, 8191),
    "deep_product": _deep_product,
    "histogram": _histogram,
}
