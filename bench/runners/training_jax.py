"""Trains in JAX: the whole step under one `jax.jit`, with the weights and Adam's state donated."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from bench.workloads import training_tasks as tasks
from bench.workloads.training_tasks import Task
from bench.workloads.workload import Call

Weights: TypeAlias = Mapping[str, Array]


class State(NamedTuple):
    weights: Weights
    means: Weights
    squares: Weights
    steps: Array


def jitted(task: Task) -> Call:
    # JAX's libraries keep a linear layer's matrix as (inputs, outputs).
    tables = ("tokens.weight", "positions")
    weights = {name: jnp.array(x if name in tables else x.T) for name, x in task.weights.items()}
    means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    state = State(weights, means, squares, jnp.zeros(()))
    train, batches = jax.jit(partial(_train, task), donate_argnums=0), task.batches(jnp.array)

    def step() -> list[Array]:
        nonlocal state
        state, loss = train(state, *next(batches))
        return [loss.block_until_ready()]

    return step


def _train(task: Task, state: State, x: Array, labels: Array) -> tuple[State, Array]:
    network = _mlp if task.network == "mlp" else _transformer

    def loss_of(weights: Weights) -> Array:
        log_probs = jax.nn.log_softmax(network(weights, task.layers, x))
        return -jnp.take_along_axis(log_probs, labels[:, None], axis=1).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.weights)
    return _adam(state, gradients), loss


def _adam(state: State, gradients: Weights) -> State:
    (beta1, beta2), steps = tasks.BETAS, state.steps + 1
    step_size, correction = tasks.LEARNING_RATE / (1 - beta1**steps), jax.lax.rsqrt(1 - beta2**steps)
    means = {name: state.means[name] * beta1 + g * (1 - beta1) for name, g in gradients.items()}
    squares = {name: state.squares[name] * beta2 + g * g * (1 - beta2) for name, g in gradients.items()}
    weights = {
        name: weight - means[name] * step_size / (jnp.sqrt(squares[name]) * correction + tasks.EPSILON)
        for name, weight in state.weights.items()
    }
    return State(weights, means, squares, steps)


def _mlp(weights: Weights, layers: int, x: Array) -> Array:
    for n in range(layers):
        x = jax.nn.relu(_linear(weights, f"layers.{n}.", x))
    return _linear(weights, f"layers.{layers}.", x)


def _transformer(weights: Weights, layers: int, tokens: Array) -> Array:
    x = (weights["tokens.weight"][tokens] + weights["positions"]).reshape(-1, tasks.WIDTH)
    for prefix in (f"layers.{n}." for n in range(layers)):
        projected = _linear(weights, f"{prefix}self_attn.in_proj_", _norm(weights, f"{prefix}norm1.", x))
        q, k, v = (part.reshape(*tokens.shape, tasks.HEADS, -1) for part in jnp.split(projected, 3, -1))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += _linear(weights, f"{prefix}self_attn.out_proj.", mixed.reshape(x.shape))
        hidden = _linear(weights, f"{prefix}linear1.", _norm(weights, f"{prefix}norm2.", x))
        x += _linear(weights, f"{prefix}linear2.", jax.nn.gelu(hidden, approximate=False))
    return _linear(weights, "head.", _norm(weights, "norm.", x))


def _linear(weights: Weights, prefix: str, x: Array) -> Array:
    return x @ weights[f"{prefix}weight"] + weights[f"{prefix}bias"]


def _norm(weights: Weights, prefix: str, x: Array) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{prefix}weight"] + weights[f"{prefix}bias"]
