"""Explains wrong values, by finding the mistake that would give the same values."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from probe_proto.collectives import Part, Sketch
from probe_proto.formats import FORMATS, NumberFormat
from probe_server.verdict.collectives.references import Array, Reference, array

WRONG_ORDER = "the order is wrong: the values are right, but in other places"
_NARROW = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
# A mistaken sum rounds other partial sums than the right one.
_SLACK = 3.0
_POSITIONS_PER_RANK = 16  # That a fit of each rank's share needs.
_NEAR = 0.35


def explain_sum(
    part: Part, reference: Reference, got: Array, narrower: Mapping[str, Callable[[], Reference]]
) -> str:
    """`narrower` gives the reference in each format below the tensor's, the widest first."""
    is_wrong = reference.errors(got) > 1
    known = np.isfinite(reference.values + reference.allowed)
    if not np.isfinite(got[is_wrong]).all():
        return "it gave a NaN or an infinity, though each rank's input there was finite"
    if not known[is_wrong].all():
        return "it gave a finite value, though a rank's input there was not"
    residual, slack = got - reference.values, _SLACK * reference.allowed
    for sign, mistake in (-1, "left out"), (1, "counted twice"):
        terms = sign * reference.terms[:, is_wrong]
        fits = (np.abs(residual[is_wrong] - terms) <= slack[is_wrong]).all(1)
        if fits.any() and (np.abs(residual) > 2 * slack).any():
            who = f"rank {part.rank_at(int(fits.argmax()))}" if fits.sum() == 1 else "one rank"
            return f"the data of {who} was {mistake}"
    if _is_reordered(got[is_wrong], reference.values[is_wrong], slack[is_wrong]):
        return WRONG_ORDER
    got, values, slack = (each[known].astype(float) for each in (got, reference.values, slack))
    if scaled := _scaled(got, values, slack):
        return scaled
    if is_wrong.mean() < 0.25:
        return ""
    for name, make in narrower.items():
        if (make().errors(reference.values + residual) <= _SLACK).all():
            return f"the precision is low: the errors are those of a sum in {name}"
    return _by_shares(part, reference.terms[:, known].astype(float), got)


def explain_copy(sent: Sketch, received: Sketch) -> str:
    """Explain floating elements that were only to be moved, from a sample of each side's."""
    number = FORMATS.get(sent.dtype)
    if number is None or (sent.dtype, len(sent.sample)) != (received.dtype, len(received.sample)):
        return ""
    values, got = array(sent.sample, sent.dtype), array(received.sample, sent.dtype)
    if (differs := got != values).sum() < 2 or not np.isfinite(got + values).all():
        return ""
    if _is_reordered(got[differs], values[differs], np.zeros(1)):
        return WRONG_ORDER
    if scaled := _scaled(got, values, _SLACK * number.unit * np.abs(values)):
        return scaled
    for name, narrow in narrower_formats(sent.dtype).items():
        if (np.abs(got - values) <= narrow.unit * np.abs(values) + narrow.floor).all():
            return f"the precision is low: the errors are those of a cast to {name}"
    return ""


def narrower_formats(dtype: str) -> dict[str, NumberFormat]:
    """Return the formats that data may have been cast to on its way, the widest first."""
    unit = FORMATS[dtype].unit if dtype in FORMATS else 1.0
    return {name: FORMATS[name] for name in _NARROW if FORMATS[name].unit > unit}


def scaled_by(got: Array, values: Array) -> str:
    known = np.isfinite(got + values)
    scale = got[known] @ values[known] / (values[known] @ values[known])
    digits = 2 - math.floor(math.log10(min(max(abs(scale - 1), 1e-15), 0.01)))
    return f"the result is {scale:.{digits}g} times the right one"


def _is_reordered(got: Array, values: Array, slack: Array) -> bool:
    fits = np.abs(np.sort(got) - np.sort(values)) <= slack.max()
    return bool(fits.all() and np.abs(got - values).max() > 8 * slack.max())


def _scaled(got: Array, values: Array, slack: Array) -> str:
    if np.count_nonzero(values) < 2:
        return ""
    scale = got @ values / (values @ values)
    fits = np.abs(got - scale * values) <= slack * max(abs(scale), 1) + 1e-12 * np.abs(got)
    is_clear = (np.abs((scale - 1) * values) > slack / _SLACK).any()
    return scaled_by(got, values) if fits.all() and is_clear else ""


def _by_shares(part: Part, terms: Array, got: Array) -> str:
    """Fit each rank's share in the result, which is 1 for all whose data is in it."""
    if terms.shape[1] < _POSITIONS_PER_RANK * len(terms):
        return ""
    shares = np.linalg.lstsq(terms.T, got, rcond=None)[0]
    absent = np.abs(shares) < _NEAR
    if absent.all() and abs(np.linalg.norm(got) / np.linalg.norm(terms.sum(0)) - 1) < _NEAR:
        return "the values have the right size but belong elsewhere: a wrong order, or stale data"
    if absent.sum() != 1 or not (np.abs(shares[~absent] - 1) < _NEAR).all():
        return ""
    rank = part.rank_at(int(absent.argmax()))
    return f"other values, such as stale data, took the place of those of rank {rank}"
