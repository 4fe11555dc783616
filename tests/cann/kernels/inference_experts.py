"""Inference's routing of tokens to experts, routing by a map, and the sampler's filter."""

import numpy as np

from tests.cann.registry import Out, kernel


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _highest(scores, count):
    """Of equal scores it takes the last, where a reference might take the first."""
    return np.argsort(scores, kind="stable")[..., ::-1][..., :count]


@kernel
def aclnnMoeGatingTopK(
    x, bias, k: int, k_group: int, group_count: int, select_mode: int, renorm: int, norm_type: int,
    wants_norm: bool, factor: float, eps: float, y: Out, experts: Out, norm: Out,
):  # fmt: skip
    normal = 1 / (1 + np.exp(-x)) if norm_type else _softmax(x)
    groups = (normal + (0 if bias is None else bias)).reshape(len(x), group_count, -1)
    kept = _highest(np.sort(groups)[..., -1 - select_mode :].sum(-1), k_group)
    is_kept = (np.arange(group_count) == kept[..., None]).any(1)
    chosen = _highest(np.where(is_kept[..., None], groups, -np.inf).reshape(x.shape), k)
    weights = np.take_along_axis(normal, chosen, 1)
    weights /= weights.sum(1, keepdims=True) + np.float32(eps) if norm_type else 1
    return weights * np.float32(factor), chosen, normal if wants_norm else None


@kernel
def aclnnApplyTopKTopP(logits, p, k, out: Out):
    for at, row in enumerate(logits):
        if k is not None and 0 < k[at] < len(row):
            row[row < np.sort(row)[-k[at]]] = -np.inf
        if p is not None:
            order = np.argsort(row, kind="stable")
            row[order[:-1][np.cumsum(_softmax(row[order]))[:-1] <= 1 - p[at]]] = -np.inf
    return logits


@kernel
def aclnnMoeInitRoutingV3(
    x, expert_idx, scale, offset, active: int, capacity: int, experts: int, pads: int,
    count_type: int, wants_counts: bool, quant_mode: int, expert_range, row_type: int,
    expanded: Out, row_idx: Out, counted: Out, scaled: Out,
):  # fmt: skip
    """What the manual leaves unwritten gets a 7."""
    start, end = expert_range or (0, experts)
    rows = np.full((expanded.size // x.shape[1], x.shape[1]), 0 if pads else 7, np.float32)
    scales, counts, row = np.full(len(rows), 7, np.float32), [], 0
    indices = np.full(expert_idx.size, 7 if row_type else -1)
    for expert in range(start, end):
        choices = np.flatnonzero(expert_idx == expert)
        counts.append(len(choices))
        row = expert * capacity if pads else row
        for choice in choices[: capacity if pads else None]:
            token = choice // expert_idx.shape[1]
            values, own = x[token], scale[token] if quant_mode < 0 and scale is not None else 0
            if quant_mode == 0:
                values = np.clip(np.rint(values * scale + offset), -128, 127)
            elif quant_mode == 1:
                values = values if scale is None else values * scale[(expert - start) % len(scale)]
                own = np.abs(values).max() / 127
                values = np.rint(values / own)
            if row < len(rows):
                rows[row], scales[row] = values, own
            indices[row if row_type else choice] = choice if row_type else row
            row += 1
    if count_type == 2:
        pairs = [(start + at, count) for at, count in enumerate(counts) if count]
        counts = [*pairs, (0, 0), *[(7, 7)] * experts][:experts]
    counts = np.cumsum(counts) if count_type == 0 else np.array(counts)
    return rows, indices, counts if wants_counts else None, scales


@kernel
def aclnnMoeInitRouting(x, row_idx, expert_idx, active: int, rows: Out, places: Out, experts: Out):
    pairs = sorted(zip(expert_idx.flat, row_idx.flat, strict=True), key=lambda pair: pair[0])
    found = np.empty(len(pairs), np.int32)
    for place, (_, row) in enumerate(pairs):
        found[row] = place
    tokens = [row % len(x) for _, row in pairs[: rows.shape[0]]]
    return x[tokens], found, np.array([expert for expert, _ in pairs])


@kernel
def aclnnMoeComputeExpertTokens(experts, count: int, out: Out):
    return np.array([np.sum(experts <= expert) for expert in range(count)])


@kernel
def aclnnMoeFinalizeRoutingV2(
    rows, places, skip1, skip2, bias, scales, experts, mode: int, out: Out
):
    total = sum((x for x in (skip1, skip2) if x is not None), np.zeros(out.shape, np.float32))
    choices, rows = len(places) // len(total), rows.reshape(-1, out.shape[1])
    for token, choice in np.ndindex(len(total), choices):
        place = places[token * choices + choice if mode > 1 else choice * len(total) + token]
        if place >= 0:
            term = rows[place] + (0 if bias is None else bias[experts[token, choice]])
            total[token] += term * (1 if scales is None else scales[token, choice])
    return total


def _mapped_copies(indices, routing_map, tokens, pads):
    """Return the row, the token and the expert of each copy."""
    if pads:
        capacity = len(indices) // (1 if routing_map is None else routing_map.shape[1])
        return [(row, token, row // capacity) for row, token in enumerate(indices)]
    each = len(indices) // tokens
    if routing_map is None:
        return [(row, at // each, None) for at, row in enumerate(indices)]
    return [(row, *pair) for row, pair in zip(indices, np.argwhere(routing_map), strict=True)]


@kernel
def aclnnMoeTokenPermuteWithRoutingMap(
    tokens, routing_map, probs, count: int, pads: bool, permuted: Out, weights: Out, indices: Out
):
    pairs = []
    for expert, column in enumerate(routing_map.T):
        own = [*np.flatnonzero(column), *(np.flatnonzero(column == 0) if pads else ())]
        pairs += [
            (token, expert) for token in own[: count // routing_map.shape[1] if pads else None]
        ]
    sources = [token for token, _ in pairs]
    places = sources if pads else [pairs.index(pair) for pair in sorted(pairs)]
    chosen = None if probs is None else np.array([probs[pair] for pair in pairs])
    return tokens[sources], chosen, np.array(places)


@kernel
def aclnnMoeTokenPermuteWithRoutingMapGrad(
    grad, probs_grad, indices, routing_map, experts: int, tokens: int, pads: bool, dx: Out, dp: Out
):
    total, mapped = np.zeros(dx.shape, np.float32), np.zeros((tokens, experts), np.float32)
    for row, token, expert in _mapped_copies(indices, routing_map, tokens, pads):
        total[token] += grad[row]
        mapped[token, expert] = 0 if probs_grad is None else probs_grad[row]
    return total, mapped


@kernel
def aclnnMoeTokenUnpermuteWithRoutingMap(
    rows, indices, routing_map, probs, pads: bool, shape, out: Out, order: Out, ids: Out, used: Out
):
    total, weights = np.zeros(shape, np.float32), []
    for row, token, expert in _mapped_copies(indices, routing_map, shape[0], pads):
        weights.append(np.float32(1) if probs is None else probs[token, expert])
        total[token] += rows[row] * weights[-1]
    saved = (np.argsort(indices, kind="stable"), np.sort(indices)) if pads else (None, None)
    return total, *saved, np.array(weights)


@kernel
def aclnnMoeTokenUnpermuteWithRoutingMapGrad(
    grad, order, ids, routing_map, rows, probs, pads: bool, shape, drows: Out, dp: Out
):
    indices = order.copy()
    if pads:
        indices[order] = ids
    spread, mapped = np.zeros(drows.shape, np.float32), None if probs is None else probs * 0
    for row, token, expert in _mapped_copies(indices, routing_map, shape[0], pads):
        spread[row] = grad[token]
        if probs is not None:
            spread[row] *= probs[token, expert]
            mapped[token, expert] = grad[token] @ rows[row]
    return spread, mapped
