"""Whole models, unchanged and with no fallback: small ones with random weights, and published ones."""

import pytest
import torch
import transformers
from torch_checks import assert_close, assert_gradients_match_eager, compiled

from bench.runners import pretrained

TOLERANCE = 1e-4
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}


def text(length=7):
    mask = torch.ones(2, length, dtype=torch.int64)
    mask[1, :2] = 0
    return {"input_ids": torch.randint(50, (2, length)), "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(4, 3, 32, 32)}


def bert():
    return transformers.BertModel(transformers.BertConfig(vocab_size=50, **LAYERS)), text()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, bos_token_id=0, eos_token_id=0, n_embd=16, n_layer=1, n_head=2
    )
    return transformers.GPT2LMHeadModel(config), text()


def llama():
    config = transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, **LAYERS)
    return transformers.LlamaForCausalLM(config), text()


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    return transformers.ResNetForImageClassification(config), image()


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **LAYERS)
    return transformers.ViTForImageClassification(config), image()


def whisper():
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    config = transformers.WhisperConfig(d_model=16, num_mel_bins=8, max_source_positions=10, **sizes)
    inputs = {"input_features": torch.randn(1, 8, 20), "decoder_input_ids": torch.randint(50, (1, 3))}
    return transformers.WhisperForConditionalGeneration(config), inputs


@pytest.mark.parametrize("make", [bert, gpt2, llama, resnet, vit, whisper])
@torch.no_grad()
def test_a_small_model_matches_eager_mode(make):
    model, inputs = make()
    assert_close(compiled(model.eval())(**inputs)[0], model(**inputs)[0])


@pytest.mark.slow
@torch.no_grad()
def test_generation_with_a_growing_cache_matches_eager_mode():
    model, inputs = llama()
    settings = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.eval().generate(**inputs, **settings).logits
    model.forward = compiled(model.forward, frozen=True)
    assert_close(model.generate(**inputs, **settings).logits, expected)


def language_loss(inputs):
    return lambda model: model(**inputs, labels=inputs["input_ids"]).loss


@pytest.mark.slow
def test_the_gradients_of_a_small_gpt2_match_eager_mode():
    model, inputs = gpt2()
    assert_gradients_match_eager(model.eval(), language_loss(inputs))


@pytest.mark.slow
def test_the_gradients_of_a_small_resnet_match_eager_mode():
    model, inputs = resnet()
    labels = torch.tensor([0, 2, 1, 1])
    assert_gradients_match_eager(model.train(), lambda m: m(**inputs, labels=labels).loss, TOLERANCE)


@torch.no_grad()
def test_the_fused_transformer_layers_of_inference_match_eager_mode():
    def function(x):
        return (
            after(x, src_key_padding_mask=padding),
            before(x, src_mask=later),
            attention(x, x, x, need_weights=False),
            attention(x, x, x, key_padding_mask=padding, attn_mask=later),
        )

    after = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    before = torch.nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=True).eval()
    for parameter in (*after.parameters(), *before.parameters()):
        parameter.normal_(std=0.5)
    attention, x = after.self_attn, torch.randn(2, 4, 8)
    padding, later = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool(), torch.ones(4, 4).triu(1).bool()
    assert_close(compiled(function)(x), function(x))


@pytest.mark.parametrize("options", [{"bidirectional": True}, {"bias": False}])
@torch._dynamo.config.patch(allow_rnn=True)
def test_an_lstm_and_its_gradients_match_eager_mode(options):
    def loss(model):
        y, (hidden, cell) = model(x)
        return (y.cumsum(0) ** 2).sum() + hidden.exp().sum() + cell.sin().sum()

    x = torch.randn(3, 2, 5)
    assert_gradients_match_eager(torch.nn.LSTM(5, 4, **options), loss)


@pytest.mark.large_models
@pytest.mark.parametrize("name", pretrained.SOURCES)
@torch.no_grad()
def test_a_published_model_matches_eager_mode(name):
    model, inputs = pretrained.load(name)
    assert_close(compiled(model)(**inputs)[0], model(**inputs)[0], TOLERANCE)


@pytest.mark.large_models
def test_the_gradients_of_distilgpt2_match_eager_mode():
    model, inputs = pretrained.load("hf_distilgpt2")
    assert_gradients_match_eager(model, language_loss(inputs), TOLERANCE)
