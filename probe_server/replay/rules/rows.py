"""Operators that treat each row apart, and so can be cut between rows."""

from collections.abc import Sequence
from typing import Any

from probe_server.replay import cuts
from probe_server.replay.cuts import Axis, Cut
from probe_server.replay.rule import Rule, each
from probe_server.replay.schemas import Arguments


def _beside_dim(a: Arguments, observed: list[Any]) -> Sequence[Cut]:
    shape = a.tensors()[0].shape
    others = [dim for dim in range(len(shape)) if dim != a.dim % len(shape)]
    return [cuts.along(shape, others, list(a), len(observed))]


def _by_sample(a: Arguments, observed: list[Any]) -> Sequence[Cut]:
    """The mean's divisor is an argument, so no sample depends on another."""
    names = dict.fromkeys(("grad_output", "self", "target", "grad_input"), 0)
    return [Cut([Axis(len(a.self), names, {0: 0})])] if a.self.dim() > 1 else ()


RULES = [
    # Masks of minus infinity pass through these.
    *each("_softmax _log_softmax", Rule(strict_with_infinities=True, cuts=_beside_dim)),
    *each(
        "_safe_softmax _softmax_backward_data _log_softmax_backward_data", Rule(cuts=_beside_dim)
    ),
    *each("nll_loss_backward nll_loss2d_backward", Rule(cuts=_by_sample)),
]
