"""Attention gives 0 for a query whose scores are all minus infinity, and is still one kernel."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch_checks import assert_close, compiled


def operands(length):
    """The scores of the second query overflow. The other queries are blind to the feature that does it."""
    q, k, v = torch.randn(3, 1, 2, length, 16)
    q[..., 0], k[..., 0] = 0, -1e20
    q[..., 1, 0] = 1e20
    return q, k, v


@pytest.mark.parametrize("length", [3, 300])
@pytest.mark.parametrize("mask", ["none", "causal", "given"])
def test_a_query_whose_scores_all_overflow_gives_zero(length, mask, programs):
    is_seen = torch.rand(length, length) > 0.3
    is_seen[2] = False

    def attend(q, k, v):
        return scaled_dot_product_attention(
            q, k, v, is_seen if mask == "given" else None, 0, mask == "causal"
        )

    qkv = operands(length)
    actual = compiled(attend)(*qkv)
    assert not actual[..., 1, :].any()
    assert_close(actual, attend(*qkv))
    if length > 3:
        kinds = [kernel["kind"] for kernel in programs[0].report["kernels"]]
        assert kinds[-1] == "attention" and set(kinds[:-1]) <= {"map"}


def test_such_a_query_adds_nothing_to_the_gradients(programs):
    q, k, v = operands(300)
    leaves, g = (k.requires_grad_(), v.requires_grad_()), torch.randn_like(v)
    results = compiled(scaled_dot_product_attention)(q, k, v), scaled_dot_product_attention(q, k, v)
    assert_close(*((y, *torch.autograd.grad(y, leaves, g)) for y in results))
    assert "attention" in [kernel["kind"] for kernel in programs[0].report["kernels"]]


def test_scores_that_overflow_upwards_stay_nan():
    q, k, v = operands(300)
    assert compiled(scaled_dot_product_attention)(q, -k, v)[..., 1, :].isnan().all()
    assert scaled_dot_product_attention(q, -k, v)[..., 1, :].isnan().all()
