"""Explains a wrong sum, by finding the mistake that would give the same values."""

from collections.abc import Callable, Mapping

import numpy as np

from probe_proto.collectives import Part
from probe_server.verdict.collectives.references import Array, Reference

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
    got, values, slack = (each[known].astype(float) for each in (got, reference.values, slack))
    if np.count_nonzero(values) > 1:
        if (np.abs(np.sort(got) - np.sort(values)) <= slack.max()).all() and (
            np.abs(got - values).max() > 8 * slack.max()
        ):
            return "the order is wrong: the values are right, but in other places"
        scale = got @ values / (values @ values)
        if (np.abs(got - scale * values) <= slack * max(abs(scale), 1) + 1e-12 * np.abs(got)).all():
            return f"the result is {scale:.4g} times the right one"
    if is_wrong.mean() < 0.25:
        return ""
    for name, make in narrower.items():
        if (make().errors(reference.values + residual) <= _SLACK).all():
            return f"the precision is low: the errors are those of a sum in {name}"
    return _replaced_rank(part, reference.terms[:, known].astype(float), got)


def _replaced_rank(part: Part, terms: Array, got: Array) -> str:
    """Fit each rank's share in the result, which is 1 for all whose data is in it."""
    if terms.shape[1] < _POSITIONS_PER_RANK * len(terms):
        return ""
    shares = np.linalg.lstsq(terms.T, got, rcond=None)[0]
    absent = np.abs(shares) < _NEAR
    if absent.sum() != 1 or not (np.abs(shares[~absent] - 1) < _NEAR).all():
        return ""
    rank = part.rank_at(int(absent.argmax()))
    return f"other values, such as stale data, took the place of those of rank {rank}"
