"""Finds a sum that is scaled by less than the worst order of adding could move one element.

That takes many ranks and a narrow format. Roundings of unlike elements mostly cancel in a fit of
the scale. What does not cancel, as when small terms are lost beside a large sum, is measured by
adding the sample in several orders.
"""

import math

import numpy as np

from probe_proto.formats import NumberFormat
from probe_server.verdict.collectives.references import Array, Reference

_LEAST_DISTINCT = 24  # Equal elements are rounded alike.
_STANDARD_ERRORS = 6.0
_OF_THE_ORDERS_TRIED = 2.0
_MOST_RANKS = 1024


def scale_to_allowed(reference: Reference, got: Array, number: NumberFormat) -> float:
    """Return how far the result's scale is from 1, over what an honest sum's may be."""
    ranks = len(reference.terms)
    usable = np.isfinite(reference.allowed + reference.values + got)
    usable &= np.abs(reference.values) * number.unit > ranks * number.floor
    if ranks > _MOST_RANKS or len(np.unique(got[usable])) < _LEAST_DISTINCT:
        return 0.0
    weights = 1 / reference.allowed[usable]
    values, result = reference.values[usable] * weights, got[usable] * weights
    size = float(values @ values)
    off = float(result @ values) / size - 1
    scatter = math.sqrt(np.mean((result - (1 + off) * values) ** 2) / size)
    allowed = 2 * number.unit + _STANDARD_ERRORS * scatter  # A rounded divisor scales all alike.
    if abs(off) > allowed:
        sums = _in_several_orders(reference.terms[:, usable], number) * weights
        allowed += _OF_THE_ORDERS_TRIED * float(np.abs(sums @ values / size - 1).max())
    return abs(off) / allowed


def _in_several_orders(terms: Array, number: NumberFormat) -> Array:
    """Return a line for each order: the ranks' own, its reverse, and the largest first."""
    by_size = np.take_along_axis(terms, np.argsort(-np.abs(terms), 0), 0)
    sums = np.zeros((3, terms.shape[1]))
    for addends in np.stack([terms, terms[::-1], by_size], 1):
        fractions, exponents = np.frexp(sums + addends)
        sums = np.ldexp(np.rint(fractions / number.unit) * number.unit, exponents)
    return sums
