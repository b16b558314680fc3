"""The networks that the benchmark trains, as initial weights and batches that every library starts from."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from bench.workloads.graph import Arrays

T = TypeVar("T")

LEARNING_RATE = 1e-3
BETAS = (0.9, 0.999)
EPSILON = 1e-8

PIXELS, HIDDEN, DIGITS, MLP_BATCH = 784, 512, 10, 128
WIDTH, HEADS, FEED_FORWARD, VOCABULARY, SEQUENCES, LENGTH = 256, 4, 1024, 1024, 8, 128

INPUT_BATCHES = 8
LABEL_BATCHES = 512
LABEL_NOISE = 0.2
"""The share of labels drawn anew for each step. Without it the loss would vanish, and gradients underflow."""


@dataclass(frozen=True)
class Task:
    network: Literal["mlp", "transformer"]
    layers: int
    """Hidden layers, or transformer layers."""
    weights: Arrays
    """Under the names, and in the layouts, of PyTorch's layers."""
    inputs: NDArray[Any]
    labels: NDArray[Any]

    def batches(self, convert: Callable[[NDArray[Any]], T]) -> Iterator[tuple[T, T]]:
        """Inputs and labels without end, all put in a library's own array type beforehand."""
        inputs, labels = list(map(convert, self.inputs)), list(map(convert, self.labels))
        return zip(itertools.cycle(inputs), itertools.cycle(labels))


def mlp(layers: int = 2) -> Task:
    rng = np.random.default_rng(0)
    sizes = [PIXELS, *[HIDDEN] * layers, DIGITS]
    linears = {f"layers.{n}.": shape for n, shape in enumerate(zip(sizes[1:], sizes, strict=False))}
    inputs = rng.standard_normal((INPUT_BATCHES, MLP_BATCH, PIXELS), np.float32)
    return Task("mlp", layers, _linear_weights(rng, linears), inputs, _labels(rng, MLP_BATCH, DIGITS))


def transformer(layers: int = 2) -> Task:
    """Causal pre-norm layers with GELU, between learned embeddings and a final norm and head."""
    rng = np.random.default_rng(0)
    linears, norms = {"head.": (VOCABULARY, WIDTH)}, ["norm."]
    for prefix in (f"layers.{n}." for n in range(layers)):
        linears[f"{prefix}self_attn.in_proj_"] = (3 * WIDTH, WIDTH)
        linears[f"{prefix}self_attn.out_proj."] = (WIDTH, WIDTH)
        linears[f"{prefix}linear1."] = (FEED_FORWARD, WIDTH)
        linears[f"{prefix}linear2."] = (WIDTH, FEED_FORWARD)
        norms += [f"{prefix}norm1.", f"{prefix}norm2."]
    weights = {
        "tokens.weight": rng.standard_normal((VOCABULARY, WIDTH), np.float32),
        "positions": rng.standard_normal((LENGTH, WIDTH), np.float32),
        **_linear_weights(rng, linears),
        **{f"{prefix}weight": np.ones(WIDTH, np.float32) for prefix in norms},
        **{f"{prefix}bias": np.zeros(WIDTH, np.float32) for prefix in norms},
    }
    inputs = rng.integers(VOCABULARY, size=(INPUT_BATCHES, SEQUENCES, LENGTH))
    return Task("transformer", layers, weights, inputs, _labels(rng, SEQUENCES * LENGTH, VOCABULARY))


def _linear_weights(rng: np.random.Generator, shapes: Mapping[str, tuple[int, int]]) -> Arrays:
    return {
        prefix + kind: (rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)
        for prefix, (outputs, inputs) in shapes.items()
        for kind, shape in (("weight", (outputs, inputs)), ("bias", (outputs,)))
    }


def _labels(rng: np.random.Generator, count: int, classes: int) -> NDArray[Any]:
    truth = np.resize(rng.integers(classes, size=(INPUT_BATCHES, count)), (LABEL_BATCHES, count))
    return np.where(rng.random(truth.shape) < LABEL_NOISE, rng.integers(classes, size=truth.shape), truth)
