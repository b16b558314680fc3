"""Generates text with GPT-2, from a key-value cache that is updated in place.

pip install huggingface_hub tokenizers
python examples/generate.py "The history of the city of Paris begins"
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import zyxc
from zyxc import Tensor, nn

MODEL = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Config:
    """Under the names of a checkpoint's config.json."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int


class Attention(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, config: Config) -> None:
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)
        # The cache has room for the longest text, so its shape never changes.
        shape = (config.n_head, config.n_positions, config.n_embd // config.n_head)
        self.register_buffer("keys", np.zeros(shape, np.float32), persistent=False)
        self.register_buffer("values", np.zeros(shape, np.float32), persistent=False)

    def forward(self, x: Tensor, start: int) -> Any:
        (length, width), heads = x.shape, self.keys.shape[0]
        q, k, v = zyxc.permute_dims(zyxc.reshape(self.c_attn(x), (length, 3, heads, -1)), (1, 2, 0, 3))
        end = start + length
        # A Tensor never changes, but nothing else refers to the old cache, so jit gives its memory to the new.
        self.keys = self.keys.at[:, start:end].set(k)
        self.values = self.values.at[:, start:end].set(v)
        is_earlier = zyxc.arange(end) <= zyxc.arange(start, end)[:, None]
        y = zyxc.scaled_dot_product_attention(q, self.keys[:, :end], self.values[:, :end], is_earlier)
        return self.c_proj(zyxc.reshape(zyxc.permute_dims(y, (1, 0, 2)), (length, width)))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        self.c_fc = nn.Linear(width, 4 * width)
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Any:
        return self.c_proj(zyxc.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        self.ln_1, self.attn = nn.LayerNorm(config.n_embd), Attention(config)
        self.ln_2, self.mlp = nn.LayerNorm(config.n_embd), FeedForward(config.n_embd)

    def forward(self, x: Tensor, start: int) -> Any:
        x = x + self.attn(self.ln_1(x), start)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    """Its attributes have the names that checkpoints use."""

    def __init__(self, config: Config) -> None:
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd)

    def forward(self, tokens: Tensor, start: int) -> Any:
        """The logits for what follows `tokens`, which themselves follow the `start` tokens in the cache."""
        x = self.wte(tokens) + self.wpe.weight[start : start + tokens.shape[0]]
        for block in self.h:
            x = block(x, start)
        return self.ln_f(x[-1]) @ self.wte.weight.mT


def from_checkpoint(settings: Mapping[str, Any], state: Mapping[str, Any]) -> GPT2:
    model = GPT2(Config(*(settings[field.name] for field in fields(Config))))
    state = {name.removeprefix("transformer."): x for name, x in state.items()}
    # GPT-2 stores its linear layers' weights transposed.
    model.load_state_dict(
        {name: state[name].T if ".c_" in name else state[name] for name in model.state_dict()}
    )
    return model


def download(name: str) -> tuple[GPT2, Tokenizer]:
    settings = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    model = from_checkpoint(settings, nn.load_state(hf_hub_download(name, "model.safetensors")))
    return model, Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def greedy_decoder(model: GPT2, budget: float = 3.0) -> Any:
    """A function from the newest tokens, and how many came before them, to the likeliest next one.

    The first prompt gets a program for its length. After that jit names what it sees changing: `start`, for
    one program that takes every later step, and the length, for one that takes every later prompt.
    """

    @zyxc.jit(budget=budget, fallback=False)
    def next_token(tokens: Tensor, start: int) -> Tensor:
        return zyxc.argmax(model(tokens, start), keepdims=True)

    return next_token


def generate(next_token: Any, prompt: Sequence[int], count: int) -> Iterator[int]:
    """The prompt goes through the model at once. Each token after it goes alone, and finds the rest cached."""
    tokens, start = zyxc.asarray(np.array(prompt, np.int64)), 0
    for _ in range(count):
        tokens, start = next_token(tokens, start), start + tokens.shape[0]
        yield tokens.numpy().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Continues each prompt with the likeliest tokens.")
    parser.add_argument("prompts", nargs="*", default=["The history of the city of Paris begins"])
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on Hugging Face")
    parser.add_argument("--tokens", type=int, default=64, help="how many to add to each prompt")
    parser.add_argument("--budget", type=float, default=3, help="seconds of measuring for each compile")
    options = parser.parse_args()

    model, tokenizer = download(options.model)
    next_token, room = greedy_decoder(model, options.budget), model.wpe.num_embeddings - options.tokens
    for text in options.prompts:
        prompt = tokenizer.encode(text).ids
        if not 0 < len(prompt) <= room:
            parser.error(f"a prompt has {len(prompt)} tokens, but needs at least 1 and has room for {room}")
        print(tokenizer.decode([*prompt, *generate(next_token, prompt, options.tokens)]), end="\n\n")
    print(f"from {len(next_token.programs)} programs")


if __name__ == "__main__":
    main()
