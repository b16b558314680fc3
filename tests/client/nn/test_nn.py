"""Every layer and loss gives PyTorch's outputs and gradients, from PyTorch's own state."""

from typing import NamedTuple

import numpy as np
import optree
import pytest
import torch

import zyxc
from zyxc import nn

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape)


def in_torch(tree):
    def convert(x):
        return torch.tensor(x, requires_grad=x.dtype.kind == "f") if isinstance(x, np.ndarray) else x

    return optree.tree_map(convert, tree)


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-9, atol=1e-11, strict=True)


def assert_same_values_and_gradients(ours, theirs, inputs, options, parameters=((), ())):
    """Both are called in float64, and differentiated for a random weighting of their results."""
    torch_inputs = in_torch(inputs)
    expected = optree.tree_leaves(theirs(*torch_inputs, **in_torch(options)))
    weights = [floats(*y.shape) for y in expected]
    sources = [*parameters[1], *(x for x in optree.tree_leaves(torch_inputs) if x.requires_grad)]
    total = sum((y * torch.tensor(w)).sum() for y, w in zip(expected, weights, strict=True))
    expected += torch.autograd.grad(total, sources, materialize_grads=True)

    inputs = optree.tree_map(zyxc.asarray, inputs)
    sources = [*parameters[0], *(x for x in optree.tree_leaves(inputs) if x.dtype.kind == "f")]
    with zyxc.Tape(budget=0) as tape:
        actual = optree.tree_leaves(ours(*inputs, **options))
        total = sum(zyxc.sum(y * w) for y, w in zip(actual, weights, strict=True))
        actual += tape.gradient(total, sources)
    assert_close(actual, expected)


class Layer(NamedTuple):
    name: str
    args: tuple
    settings: dict
    inputs: tuple
    options: dict
    training: bool


def layer(name, *args, on, given=None, training=True, **settings):
    inputs = tuple(floats(*x) if isinstance(x, list) else x for x in on)
    return pytest.param(Layer(name, args, settings, inputs, given or {}, training), id=name)


FUTURE = np.triu(np.ones((3, 3), bool), 1)
PADDING = np.array([[False, False, False, True], [False, False, False, False]])
EXTREMES = np.array([-800.0, -1.5, 0.0, 0.5, 800.0])

LAYERS = [
    layer("Linear", 4, 3, on=[[2, 5, 4]]),
    layer("Linear", 4, 3, bias=False, on=[[4]]),
    layer("Embedding", 5, 3, padding_idx=-1, on=[np.array([[0, 4, 2], [2, 2, 1]])]),
    layer("Flatten", 1, 2, on=[[2, 3, 4, 2]]),
    layer("Dropout", on=[[5]], training=False),
    *(layer(name, on=[EXTREMES]) for name in ("ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh")),
    layer("Softplus", on=[EXTREMES]),
    layer("GELU", "tanh", on=[[5]]),
    layer("Softmax", 0, on=[[3, 4]]),
    layer("LogSoftmax", 1, on=[[3, 4]]),
    layer("Conv1d", 4, 6, 3, padding="same", dilation=2, groups=2, on=[[4, 7]]),
    layer("Conv2d", 2, 3, (3, 2), stride=2, padding=(1, 0), on=[[2, 2, 6, 5]]),
    layer("Conv3d", 1, 2, 2, bias=False, on=[[1, 1, 3, 3, 4]]),
    layer("ConvTranspose1d", 4, 2, 3, 2, 1, 1, groups=2, on=[[2, 4, 5]]),
    layer("ConvTranspose2d", 2, 3, 2, stride=2, on=[[1, 2, 3, 3]]),
    layer("ConvTranspose3d", 1, 2, 2, on=[[1, 1, 2, 2, 2]]),
    layer("MaxPool1d", 3, 2, 1, on=[[2, 7]]),
    layer("MaxPool2d", 2, ceil_mode=True, on=[[1, 2, 5, 4]]),
    layer("MaxPool3d", 2, on=[[1, 1, 2, 4, 4]]),
    layer("AvgPool1d", 2, on=[[1, 2, 6]]),
    layer("AvgPool2d", 3, 2, 1, count_include_pad=False, on=[[1, 2, 5, 4]]),
    layer("AvgPool3d", 2, on=[[1, 1, 2, 4, 4]]),
    layer("AdaptiveAvgPool1d", 3, on=[[1, 2, 7]]),
    layer("AdaptiveAvgPool2d", 1, on=[[1, 2, 5, 4]]),
    layer("AdaptiveAvgPool3d", (1, 2, 2), on=[[1, 1, 2, 4, 4]]),
    layer("LayerNorm", (3, 4), on=[[2, 3, 4]]),
    layer("LayerNorm", 4, elementwise_affine=False, on=[[2, 4]]),
    layer("RMSNorm", 4, on=[[2, 3, 4]]),
    layer("GroupNorm", 2, 4, on=[[2, 4, 3]]),
    layer("BatchNorm1d", 3, momentum=None, on=[[5, 3]]),
    layer("BatchNorm1d", 3, affine=False, track_running_stats=False, on=[[2, 3, 4]], training=False),
    layer("BatchNorm2d", 3, on=[[2, 3, 2, 4]]),
    layer("BatchNorm3d", 2, on=[[2, 2, 1, 2, 3]], training=False),
    layer("MultiheadAttention", 4, 2, on=[[3, 2, 4], [4, 2, 4], [4, 2, 4]], given={"key_padding_mask": PADDING}),
    layer(
        "MultiheadAttention", 4, 2, kdim=3, vdim=5, bias=False,
        on=[[3, 4], [2, 3], [2, 5]], given={"attn_mask": floats(2, 3, 2), "average_attn_weights": False},
    ),
    layer(
        "TransformerEncoderLayer", 4, 2, 8, 0.0, "gelu", batch_first=True, norm_first=True,
        on=[[2, 3, 4]], given={"src_mask": FUTURE, "is_causal": True},
    ),
    layer(
        "TransformerDecoderLayer", 4, 2, 8, training=False,
        on=[[3, 2, 4], [4, 2, 4]], given={"tgt_mask": FUTURE, "memory_key_padding_mask": PADDING},
    ),
    layer("RNN", 2, 3, 2, nonlinearity="relu", bias=False, on=[[2, 2]]),
    layer("RNN", 2, 3, 2, bidirectional=True, on=[[2, 2, 2], [4, 2, 3]]),
    layer("GRU", 2, 3, batch_first=True, on=[[2, 3, 2]]),
    layer("LSTM", 2, 3, bidirectional=True, on=[[2, 2, 2], (floats(2, 2, 3), floats(2, 2, 3))]),
]  # fmt: skip


@pytest.mark.parametrize("case", LAYERS)
def test_a_layer_gives_pytorchs_outputs_gradients_and_buffers(case):
    theirs = getattr(torch.nn, case.name)(*case.args, **case.settings).double().train(case.training)
    ours = getattr(nn, case.name)(*case.args, **case.settings).astype("float64").train(case.training)
    for tensor in theirs.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.tensor(RNG.uniform(0, 0.3, tensor.shape))
    ours.load_state_dict(theirs.state_dict())

    assert list(ours.state_dict()) == list(theirs.state_dict())
    parameters = ours.parameters(), list(theirs.parameters())
    assert_same_values_and_gradients(ours, theirs, case.inputs, case.options, parameters)
    assert_close(ours.buffers(), theirs.buffers())


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (300, 400)),
        ("Embedding", (300, 40)),
        ("Conv2d", (20, 400, 3, 1, 0, 1, 2)),
        ("ConvTranspose2d", (20, 400, 3)),
        ("BatchNorm2d", (4,)),
        ("TransformerDecoderLayer", (400, 4, 500)),
        ("LSTM", (20, 100)),
    ],
)
def test_initial_weights_have_pytorchs_distributions(name, args):
    zyxc.random.seed(0)
    torch.manual_seed(0)
    ours, theirs = getattr(nn, name)(*args).state_dict(), getattr(torch.nn, name)(*args).state_dict()
    for key, tensor in theirs.items():
        quantiles = [np.quantile(x.numpy(), [0.1, 0.9]) for x in (ours[key], tensor)]
        np.testing.assert_allclose(*quantiles, rtol=0.2, err_msg=key)
        assert ours[key].dtype == tensor.numpy().dtype


LABELS = np.array([0, 3, -100, 1, 3])
CLASS_WEIGHTS = RNG.uniform(0.5, 2, 4)
SHARES = RNG.dirichlet(np.ones(4), 5)
MASKED = np.where(np.arange(4) == 2, -np.inf, floats(5, 4))


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("cross_entropy", (MASKED, LABELS), {}),
        ("cross_entropy", (floats(5, 4), LABELS), {"weight": CLASS_WEIGHTS, "label_smoothing": 0.2}),
        ("cross_entropy", (floats(2, 4, 3), RNG.integers(4, size=(2, 3))), {"ignore_index": 1, "reduction": "none"}),
        ("cross_entropy", (floats(4), np.array(2)), {"reduction": "sum"}),
        ("cross_entropy", (floats(5, 4), SHARES), {"weight": CLASS_WEIGHTS, "label_smoothing": 0.1}),
        ("nll_loss", (floats(5, 4), LABELS), {"weight": CLASS_WEIGHTS}),
        ("mse_loss", (floats(5, 4), floats(5, 4)), {}),
        ("l1_loss", (floats(5, 4), floats(5, 4)), {"reduction": "sum"}),
        ("huber_loss", (floats(5, 4), floats(5, 4)), {"delta": 0.7, "reduction": "none"}),
        ("binary_cross_entropy_with_logits", (EXTREMES, RNG.random(5)), {"reduction": "none"}),
        ("binary_cross_entropy_with_logits", (floats(5, 4), RNG.random((5, 4))), {"weight": CLASS_WEIGHTS}),
    ],
)  # fmt: skip
def test_a_loss_gives_pytorchs_value_and_gradients(name, inputs, options):
    def theirs(*args, **kwargs):
        kwargs = optree.tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, kwargs)
        return getattr(torch.nn.functional, name)(*args, **kwargs)

    assert_same_values_and_gradients(getattr(nn, name), theirs, inputs, options)


def test_positive_examples_can_weigh_more():
    logits, target = floats(5, 4), RNG.random((5, 4))
    theirs = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(CLASS_WEIGHTS))(*in_torch((logits, target)))
    assert_close([nn.binary_cross_entropy_with_logits(logits, target, pos_weight=CLASS_WEIGHTS)], [theirs])


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_that_is_no_class_is_refused(label):
    with pytest.raises(IndexError), zyxc.Tape(budget=0):
        float(nn.cross_entropy(floats(2, 4), np.array([0, label])))


@pytest.mark.parametrize("padding", [None, np.array([[False, False, True]])])
@pytest.mark.parametrize("need_weights", [False, True])
def test_causal_attention_needs_no_mask(padding, need_weights):
    theirs = torch.nn.MultiheadAttention(4, 2, batch_first=True).double()
    ours = nn.MultiheadAttention(4, 2, batch_first=True).astype("float64")
    ours.load_state_dict(theirs.state_dict())
    x = floats(1, 3, 4)
    with zyxc.Tape(budget=0):
        actual, _ = ours(x, x, x, padding, need_weights, is_causal=True)
    assert_close([actual], theirs(*in_torch((x, x, x, padding, True, FUTURE)))[:1])


@pytest.mark.parametrize("p", [0.25, 1])
def test_dropout_zeroes_its_share_and_the_gradient_follows_the_same_mask(p):
    dropout, x = nn.Dropout(p), zyxc.asarray(np.ones(10_000, np.float32))
    with zyxc.Tape(budget=0) as tape:
        y = dropout(x)
        [gradient] = tape.gradient(zyxc.sum(y), [x])
    assert set(y.numpy().tolist()) <= {0, float(np.float32(4 / 3))}
    assert np.mean(y.numpy() == 0) == pytest.approx(p, abs=0.02)
    np.testing.assert_array_equal(gradient.numpy(), y.numpy())


@pytest.mark.parametrize(
    ("act", "kind", "message"),
    [
        (lambda: nn.Linear(4, 0), ValueError, "Linear: 'out_features' must be 1 or more, not 0"),
        (lambda: nn.Linear(4.0, 2), TypeError, "Linear: 'in_features' must be an integer"),
        (lambda: nn.Linear(4, 2)(floats(3, 5)), ValueError, r"Linear: .* \(\.\.\., 4\), not \(3, 5\)"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, r"'in_channels' \(3\) must be a multiple"),
        (lambda: nn.Conv2d(3, 4, (3,)), ValueError, "Conv2d: 'kernel_size'"),
        (lambda: nn.Conv1d(3, 4, 3)(floats(2, 4, 5)), ValueError, r"Conv1d: .* \(batch, 3, width\)"),
        (lambda: nn.Dropout(1.5), ValueError, "Dropout: 'p' must be from 0 to 1"),
        (lambda: nn.BatchNorm1d(3)(floats(1, 3)), ValueError, "too few values"),
        (lambda: nn.Flatten(2)(floats(1, 3)), IndexError, "Flatten"),
        (lambda: nn.TransformerEncoderLayer(6, 4), ValueError, "multiple of 'nhead'"),
        (lambda: nn.TransformerEncoderLayer(4, 2, activation="swish"), ValueError, "one of 'relu', 'gelu'"),
        (lambda: nn.GRU(2, 3)(floats(4, 5, 2), floats(5, 3)), ValueError, r"initial state .* \(1, 5, 3\)"),
        (lambda: nn.LSTM(2, 3)(floats(4, 2), floats(1, 3)), TypeError, "must be a pair"),
        (lambda: nn.Sequential(zyxc.relu), TypeError, "item 0 must be a Module"),
        (lambda: nn.mse_loss(floats(5, 1), floats(5)), ValueError, r"mse_loss: the target .* \(5, 1\)"),
        (lambda: nn.l1_loss(floats(5), floats(5), reduction="max"), ValueError, "'reduction'"),
        (lambda: nn.nll_loss(floats(5, 4), floats(5)), TypeError, "labels must be integers"),
        (lambda: nn.nll_loss(floats(4, 4), LABELS), ValueError, "nll_loss: the labels"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_layer_and_the_cause(act, kind, message):
    with pytest.raises(kind, match=message) as caught:
        act()
    assert isinstance(caught.value, zyxc.Error)
