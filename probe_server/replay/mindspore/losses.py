"""Losses. MindSpore gives no true gradient for most labels and class weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from probe_server.replay.mindspore.spec import Entries, Only, Reference, api
from probe_server.replay.rule import takes
from probe_server.replay.schemas import Arguments

_BOTH = "MintFunctional|Functional"
_REDUCTIONS = {0: "sum", 1: "mean", 2: "none"}  # A primitive may hold the number.
_MEAN = takes("input target", reduction="mean")
_WEIGHTED = takes("input target", weight=None, reduction="mean")
_CLASSES = takes("input target", weight=None, ignore_index=-100, reduction="mean")
_LABELS = ("target", "weight", "pos_weight")


def _loss(function: Callable[..., Any], broadcasts: bool = False) -> Reference:
    """MindSpore's class numbers may be 32 bits wide."""

    def compute(a: Arguments) -> Any:
        value, target = a.input, a.target if a.target.is_floating_point() else a.target.long()
        if broadcasts:
            value, target = torch.broadcast_tensors(value, target)
        options = {key: a[key] for key in list(a)[2:] if not key.startswith("#")}
        options["reduction"] = _REDUCTIONS.get(a.reduction, a.reduction)
        return function(value, target, **options)

    return compute


def _dense_cross_entropy(a: Arguments) -> Any:
    """Its second output is the first's derivative, for labels that add up to one."""
    logarithms = a.input.log_softmax(-1)
    return -(a.target * logarithms).sum(-1), logarithms.exp() - a.target


def _kl_div(value: Any, target: Any, reduction: str, log_target: bool = False) -> Any:
    """PyTorch's own warns of `mean`."""
    terms = functional.kl_div(value, target, reduction="none", log_target=log_target)
    if reduction == "batchmean":
        return terms.sum() / len(value)
    return terms if reduction == "none" else getattr(torch, reduction)(terms)


def _labelled(names: str, parameters: dict[str, Any], loss: Reference, **options: Any) -> Entries:
    """Return the entries of a loss that differentiates neither its labels nor its weights."""
    constants = tuple(key for key in _LABELS if key in parameters)
    return api(names, parameters, loss, constants=constants, **options)


_WITH_LOGITS = _loss(functional.binary_cross_entropy_with_logits)
_SMOOTH = _loss(functional.smooth_l1_loss)

SPECS = [
    *api(
        f"{_BOTH}.cross_entropy",
        _CLASSES | {"label_smoothing": 0.0},
        _loss(functional.cross_entropy),
        constants=("weight",),
    ),
    *_labelled(
        f"{_BOTH}.nll_loss", _CLASSES | {"label_smoothing": Only(0.0)}, _loss(functional.nll_loss)
    ),
    *api(f"{_BOTH}.mse_loss", _MEAN, _loss(functional.mse_loss, broadcasts=True)),
    *api(f"{_BOTH}.l1_loss Primitive.L1LossExt", _MEAN, _loss(functional.l1_loss, broadcasts=True)),
    *api("MintFunctional.smooth_l1_loss", _MEAN | {"beta": 1.0}, _SMOOTH),
    *api("Functional.smooth_l1_loss", takes("input target", beta=1.0, reduction="none"), _SMOOTH),
    *api("Primitive.SmoothL1Loss", takes("input target beta reduction"), _SMOOTH),
    *api("Functional.huber_loss", _MEAN | {"delta": 1.0}, _loss(functional.huber_loss)),
    *_labelled(
        f"{_BOTH}.kl_div",
        _MEAN | {"log_target": False},
        _loss(_kl_div),
        applies=lambda a: a.reduction in ("none", "sum", "mean", "batchmean"),
    ),
    *_labelled(f"{_BOTH}.binary_cross_entropy", _WEIGHTED, _loss(functional.binary_cross_entropy)),
    *_labelled(
        "MintFunctional.binary_cross_entropy_with_logits",
        _WEIGHTED | {"pos_weight": None},
        _WITH_LOGITS,
    ),
    *_labelled(
        "Functional.binary_cross_entropy_with_logits",
        takes("input target", weight=None, pos_weight=None, reduction="mean"),
        _WITH_LOGITS,
    ),
    *_labelled(
        "Primitive.BCEWithLogitsLoss",
        takes("input target", weight=None, pos_weight=None) | takes("reduction"),
        _WITH_LOGITS,
    ),
    *_labelled(
        "Primitive.NLLLoss",
        takes("input target weight reduction ignore_index"),
        lambda a: (_loss(functional.nll_loss)(a), None),
    ),
    *_labelled(
        "Primitive.SigmoidCrossEntropyWithLogits",
        takes("input target"),
        lambda a: _WITH_LOGITS(a.replaced(reduction="none")),
    ),
    *_labelled(
        "Primitive.SoftmaxCrossEntropyWithLogits", takes("input target"), _dense_cross_entropy
    ),
    *api(
        "Primitive.SparseSoftmaxCrossEntropyWithLogits",
        takes("input target is_grad"),
        lambda a: functional.cross_entropy(a.input, a.target.long()),
        applies=lambda a: not a.is_grad,
    ),
]
