"""The verdict on a quantised output. An element may be a step off only at a tie.

A tie is a value that lies within the honest error of the kernel's own arithmetic from a boundary
between two steps.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from probe_server.replay import formats
from probe_server.replay.codes import Quantised
from probe_server.verdict.lazy_reference import LazyReference
from probe_server.verdict.outcome import Status
from probe_server.verdict.output_pair import Decision, OutputPair
from probe_server.verdict.tolerance import DEVIATIONS_ALLOWED, ERROR_FACTOR, TRIALS

# So many elements beyond their allowance are an error, though none is far beyond it.
_TOO_MANY = 32
# From four trials on, no better estimate can undo this many times the allowance.
_BEYOND_DOUBT = 8.0


def stored_like(form: Quantised, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a tensor of the shape and dtype that hold `values`. `dtype` is the one observed."""
    shape = [*values.shape[:-1], *(size // form.code.per_element for size in values.shape[-1:])]
    due = dtype if form.code.holds(dtype) else form.code.dtype
    return torch.empty(shape, dtype=due, device="meta")


def stored(form: Quantised, values: Tensor, actual: Tensor | None) -> Tensor:
    """Return the tensor that a right kernel gives for `values`."""
    found = form.code.encode(form.nearest(values))
    return (
        found.view(actual.dtype) if actual is not None and form.code.holds(actual.dtype) else found
    )


def decide(
    form: Quantised, actual: Tensor, reference: LazyReference, index: int
) -> tuple[OutputPair, Decision]:
    """Return the numbers in output `index` beside the right ones, and the decision."""
    values, actual = reference.expected[index], actual.double().contiguous()
    distance = form.distance(actual, values).flatten()
    suspects = distance.nonzero().flatten()
    part = OutputPair(actual, values, torch.float32).part(suspects)
    excess = allowed = distance[suspects]
    if len(suspects):
        for round_, allowed in enumerate(_allowances(form, part, reference, index)):
            excess = (distance[suspects] / allowed).nan_to_num_(torch.inf, torch.inf)
            if excess.max() <= 1 or (round_ and (excess > _BEYOND_DOUBT).sum() >= _TOO_MANY):
                break
    ratio, off, right = float(excess.max()) if len(excess) else 0.0, excess > 1, actual.clone()
    right.view(-1)[suspects[off]] = form.nearest(part.expected[off])
    pair = OutputPair(actual, right, torch.float32)
    if ratio <= 1 and allowed.isinf().any():
        return pair, Decision(
            Status.SKIP, ratio, "it is so ill-conditioned that no allowance follows"
        )
    if ratio <= 1:
        return pair, Decision(Status.PASS, ratio)
    status, cause = Status.WARNING, "a step off, at a value that is nearly a tie"
    if ratio > ERROR_FACTOR or off.sum() >= _TOO_MANY:
        status, cause = Status.ERROR, f"not the {form.code.name} that its value is rounded to"
    decision = part.failure(status, ratio, cause, excess, allowed)
    return pair, _in_stored_places(decision, form.code.per_element)


def _allowances(
    form: Quantised, part: OutputPair, reference: LazyReference, index: int
) -> Iterator[Tensor]:
    """Yield ever better estimates of how far the kernel's arithmetic may move each value."""
    assert part.origin is not None
    least = part.least_allowance()
    if form.slack:
        yield least + formats.taken(form.slack(), part.origin[1])
        return
    yield least
    for deviation in reference.deviations(index, part, TRIALS[1:]):
        yield least.maximum(deviation * DEVIATIONS_ALLOWED)


def _in_stored_places(decision: Decision, per_element: int) -> Decision:
    """Point at the elements of a packed output. The message counts the numbers in them."""
    if per_element == 1 or decision.off is None:
        return decision
    places = decision.off // per_element
    others = places[places != places[0]].unique()
    return decision._replace(off=torch.cat([places[:1], others]), mismatch=None)
