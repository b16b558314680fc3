"""Loss functions, with PyTorch's names, layouts and reductions."""

from typing import Any, Literal, TypeAlias

import zyxc._array_api as xp
from zyxc._tensor.tensor import Tensor
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.nn._settings import check_choice, check_range, shaped

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits, whose axis 1 is the class, against integer labels or against probabilities.

    A label that is neither a class nor `ignore_index` raises IndexError when the loss is computed.
    """
    name = "cross_entropy"
    check_range(name, most=1, label_smoothing=label_smoothing)
    logits, target = xp.asarray(logits), xp.asarray(target)
    log_probs = xp.log_softmax(_classes_last(name, logits), axis=-1)
    if target.dtype.kind in "biu" or target.shape != logits.shape:
        return _label_loss(name, log_probs, target, weight, ignore_index, reduction, label_smoothing)
    shares = _classes_last(name, target) * (1 - label_smoothing) + label_smoothing / log_probs.shape[-1]
    return _reduce(
        name, -xp.sum(log_probs * shares * _class_weights(name, weight, log_probs), axis=-1), reduction
    )


def nll_loss(
    log_probs: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """`cross_entropy` for logits that have been through `log_softmax`."""
    log_probs = _classes_last("nll_loss", xp.asarray(log_probs))
    return _label_loss("nll_loss", log_probs, xp.asarray(target), weight, ignore_index, reduction, 0)


def mse_loss(prediction: Any, target: Any, *, reduction: Reduction = "mean") -> Tensor:
    return _reduce("mse_loss", xp.square(_errors("mse_loss", prediction, target)), reduction)


def l1_loss(prediction: Any, target: Any, *, reduction: Reduction = "mean") -> Tensor:
    return _reduce("l1_loss", xp.abs(_errors("l1_loss", prediction, target)), reduction)


def huber_loss(prediction: Any, target: Any, *, reduction: Reduction = "mean", delta: float = 1.0) -> Tensor:
    """Half the square of an error that is within `delta`, and a straight line beyond."""
    if not delta > 0:
        raise BadValueError(f"huber_loss: 'delta' must be more than 0, not {delta}")
    errors = _errors("huber_loss", prediction, target)
    sizes = xp.abs(errors)
    losses = xp.where(sizes < delta, xp.square(errors) * 0.5, (sizes - delta / 2) * delta)
    return _reduce("huber_loss", losses, reduction)


def binary_cross_entropy_with_logits(
    logits: Any, target: Any, weight: Any = None, *, reduction: Reduction = "mean", pos_weight: Any = None
) -> Tensor:
    name = "binary_cross_entropy_with_logits"
    logits = xp.asarray(logits)
    target = xp.astype(shaped(name, "the target", target, logits.shape), logits.dtype)
    positive = target if pos_weight is None else target * pos_weight
    losses = positive * xp.logaddexp(-logits, 0) + (1 - target) * xp.logaddexp(logits, 0)
    return _reduce(name, losses if weight is None else losses * weight, reduction)


def _label_loss(
    name: str,
    log_probs: Tensor,
    labels: Tensor,
    weight: Any,
    ignore_index: int,
    reduction: Reduction,
    smoothing: float,
) -> Tensor:
    if labels.dtype.kind not in "iu":
        raise BadTypeError(f"{name}: labels must be integers, not {labels.dtype}")
    classes = log_probs.shape[-1]
    labels = xp.astype(shaped(name, "the labels", labels, log_probs.shape[:-1]), "int64")
    counts = labels != ignore_index
    # Looking its weight up is what refuses a bad label. `take` counts a negative index from the end, so a
    # negative label is first moved out of that range.
    class_weights = _class_weights(name, weight, log_probs)
    positions = xp.where(counts, xp.where(labels < 0, labels - classes, labels), 0)
    weights = xp.where(counts, xp.take(class_weights, positions, axis=0), 0)
    # A compare and a sum join the softmax's row kernel, forward and backward. A gather's gradient would not.
    losses = -xp.sum(xp.where(labels[..., None] == xp.arange(classes), log_probs, 0), axis=-1) * weights
    if smoothing:
        losses = losses * (1 - smoothing) - xp.mean(log_probs * class_weights, axis=-1) * smoothing
    losses = xp.where(counts, losses, 0)
    if reduction != "mean":
        return _reduce(name, losses, reduction)
    return xp.astype(_total(losses) / _total(weights), losses.dtype)


def _total(x: Tensor) -> Tensor:
    """The sum in at least float32, since that of a large batch overflows half precision."""
    return xp.sum(x, dtype="float32" if x.dtype.itemsize < 4 else None)


def _classes_last(name: str, scores: Tensor) -> Tensor:
    shaped(name, "the input", scores, ("classes",), ("batch", "classes", "..."))
    return xp.moveaxis(scores, 1, -1) if scores.ndim > 2 else scores


def _class_weights(name: str, weight: Any, log_probs: Tensor) -> Tensor:
    if weight is None:
        return xp.ones(log_probs.shape[-1], dtype=log_probs.dtype)
    return xp.astype(shaped(name, "'weight'", weight, log_probs.shape[-1:]), log_probs.dtype)


def _errors(name: str, prediction: Any, target: Any) -> Tensor:
    # Broadcasting (n, 1) against (n,) would give a loss that trains, and is wrong.
    tensor = xp.asarray(prediction)
    return tensor - shaped(name, "the target", target, tensor.shape)


def _reduce(name: str, losses: Tensor, reduction: Reduction) -> Tensor:
    check_choice(name, "reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return losses
    return xp.mean(losses) if reduction == "mean" else xp.sum(losses)
