"""Trains a small character-level GPT on sums written out in words, then lets it write some."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import zyxc
from zyxc import Tensor, nn, optim

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 32, 64, 4, 2, 16
PEAK_RATE = 5e-3
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


class GPT(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        self.characters = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens: Any) -> Any:
        x = self.characters(tokens) + self.positions.weight
        for layer in self.layers:
            x = layer(x, is_causal=True)
        return self.head(self.norm(x))


def sums_in_words(rng: np.random.Generator) -> str:
    pairs = rng.integers(6, size=(2000, 2))
    return "".join(f"{NUMBERS[a]} plus {NUMBERS[b]} is {NUMBERS[a + b]}.\n" for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="learn this file instead")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--budget", type=float, default=3, help="seconds of measuring for each compile")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    text = options.text.read_text() if options.text else sums_in_words(rng)
    alphabet = sorted(set(text))
    tokens = np.searchsorted(alphabet, list(text))
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)
    model = GPT(len(alphabet))
    optimizer = optim.AdamW(model)

    def loss_of(batch: Tensor) -> Tensor:
        logits = zyxc.reshape(model(batch[:, :-1]), (BATCH * CONTEXT, -1))
        return nn.cross_entropy(logits, zyxc.reshape(batch[:, 1:], (-1,)))

    @zyxc.jit(budget=options.budget, fallback=False)
    def train(batch: Tensor) -> Any:
        loss, gradients = nn.value_and_grad(model, loss_of)(batch)
        gradients, _ = optim.clip_grad_norm(gradients, 1.0)
        optimizer.step(gradients)
        return loss

    @zyxc.jit(budget=options.budget, fallback=False)
    def advance(context: Tensor) -> Tensor:
        following = zyxc.random.categorical(model(context)[-1])
        return zyxc.concat([context[1:], following[None]])

    for step in range(options.steps):
        optimizer.lr = PEAK_RATE * (1 - step / options.steps)
        loss = train(zyxc.asarray(rng.choice(windows, BATCH)))
        if step % 100 == 0 or step == options.steps - 1:
            print(f"step {step:4}  loss {float(loss):.3f}")

    context = zyxc.asarray(tokens[:CONTEXT])
    print(text[:CONTEXT], end="")
    for _ in range(200):
        context = advance(context)
        print(alphabet[context.numpy()[-1]], end="")
    print()


if __name__ == "__main__":
    main()
