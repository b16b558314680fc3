"""examples/generate.py picks the tokens that transformers picks, from a few programs."""

import numpy as np
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from examples import generate

PROMPTS = [
    "The history of the city of Paris begins",
    "In the morning, after the storm had passed over the harbour, the fishermen found that",
    "Compilers are",
    "Why",
]


def tokens_of_transformers(model, prompt, count):
    tokens = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[
        0, len(prompt) :
    ].tolist()


@pytest.fixture(scope="module")
def tiny():
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "n_positions": 40, "n_embd": 32, "n_head": 2, "n_layer": 2}
    config = GPT2Config(**sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=None)
    theirs = GPT2LMHeadModel(config).eval()
    ours = generate.from_checkpoint(sizes, {name: x.numpy() for name, x in theirs.state_dict().items()})
    return theirs, ours, generate.greedy_decoder(ours, budget=0)


def test_a_tiny_random_model_fills_its_context_as_transformers_does_from_three_programs(tiny):
    theirs, _, next_token = tiny
    for length in (5, 17, 2, 1, 39):
        prompt = np.random.default_rng(length).integers(97, size=length).tolist()
        expected = tokens_of_transformers(theirs, prompt, 40 - length)
        assert list(generate.generate(next_token, prompt, 40 - length)) == expected
    assert len(next_token.programs) <= 3


def test_the_cache_stays_in_the_same_memory(tiny, monkeypatch):
    # State is updated in place only in a process with one thread, and other tests' libraries leave theirs behind.
    monkeypatch.setattr("threading.active_count", lambda: 1)
    _, ours, next_token = tiny
    steps = generate.generate(next_token, [1, 2, 3, 4, 5], 20)
    places = [ours.h[0].attn.keys.numpy().ctypes.data for _ in steps]
    assert len(set(places[2:])) == 1


@pytest.mark.models
def test_distilgpt2_gives_the_64_greedy_tokens_of_transformers_from_three_programs():
    model, tokenizer = generate.download(generate.MODEL)
    theirs, next_token = GPT2LMHeadModel.from_pretrained(generate.MODEL), generate.greedy_decoder(model)
    for prompt in (tokenizer.encode(text).ids for text in PROMPTS):
        assert list(generate.generate(next_token, prompt, 64)) == tokens_of_transformers(theirs, prompt, 64)
    assert len(next_token.programs) <= 3
