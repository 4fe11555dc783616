"""Operators whose answer depends on an order that nobody promises: ties, and repeated indices."""

import math
from collections.abc import Callable
from typing import Any

import torch

from probe_server.replay.rule import Rule, Sum, always, each
from probe_server.replay.schemas import Arguments

aten = torch.ops.aten


def _selected(values: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """Return the values that `index` points at, with NaN where it points at nothing."""
    values, size = torch.atleast_1d(values), torch.atleast_1d(values).shape[dim]
    shape = list(values.shape)
    shape[dim] = index.numel() // max(values.numel() // max(size, 1), 1)
    if index.numel() == 0:
        return index.double()
    wide = index.reshape(shape).long()
    picked = values.double().gather(dim, wide.clamp(0, size - 1))
    return picked.masked_fill((wide < 0) | (wide >= size), math.nan).reshape(index.shape)


def _by_value(a: Arguments, outputs: list[Any]) -> list[Any]:
    """Of equal values any may be chosen, so indices are judged by the values they select."""
    if not outputs[1:]:  # The overloads of `max` and `median` that return no index.
        return outputs
    return [outputs[0], _selected(a.self, a.dim, outputs[1])]


def _arg_by_value(a: Arguments, outputs: list[Any]) -> list[Any]:
    values, dim = (a.self.flatten(), 0) if a.dim is None else (a.self, a.dim)
    return [_selected(values, dim, outputs[0])]


def _ranking(a: Arguments, outputs: list[Any]) -> list[Any]:
    """As `_by_value`, and no element may be chosen twice. A stable sort has only one answer."""
    if a.get("stable") or a.self.dim() == 0:
        return outputs
    values, picked = _by_value(a, outputs)
    ordered, places = outputs[1].sort(a.dim)
    repeats = (
        ordered.diff(dim=a.dim, prepend=ordered.narrow(a.dim, 0, min(ordered.shape[a.dim], 1)) - 1)
        == 0
    )
    picked = picked.masked_fill(torch.zeros_like(repeats).scatter(a.dim, places, repeats), math.nan)
    if a.get("sorted", True):
        return [values, picked]
    values, order = values.sort(a.dim)
    return [values, picked.gather(a.dim, order)]


def _pooled(dimensions: int) -> Rule:
    def invariant(a: Arguments, outputs: list[Any]) -> list[Any]:
        values, index = outputs
        picked = _selected(a.self.flatten(-dimensions), -1, index.flatten(-dimensions))
        return [values, picked.reshape(index.shape)]

    return Rule(exact=always, invariant=invariant)


def _last_writer_unknown(operator: Callable[[Arguments], Any], source: str) -> Any:
    """Where indices repeat, any of the values may land. Those elements are left out."""

    def invariant(a: Arguments, outputs: list[Any]) -> list[Any]:
        if _accumulates(a) or source not in a or a[source].numel() < 2:
            return outputs
        blank = {name: torch.zeros_like(a[name], dtype=torch.float32) for name in ("self", source)}
        blank[source] += 1
        writers = operator(a.replaced(**blank))
        return [torch.where(writers > 1, outputs[0].new_zeros(()), outputs[0])]

    return invariant


def _accumulates(a: Arguments) -> bool:
    return bool(a.get("accumulate") or a.get("reduce"))


def _scattering(count: Callable[[Arguments], Any], source: str) -> Rule:
    return Rule(
        exact=lambda a: not _accumulates(a),
        invariant=_last_writer_unknown(count, source),
        sum=Sum(),
    )


def _unpooled(a: Arguments, outputs: list[Any]) -> list[Any]:
    index = a.indices.flatten(-len(a.output_size))
    flat = outputs[0].flatten(-len(a.output_size))
    writers = torch.zeros(flat.shape).scatter_add(-1, index, torch.ones(index.shape))
    return [flat.masked_fill(writers > 1, 0).reshape(outputs[0].shape)]


RULES = [
    *each(
        "max min median nanmedian kthvalue mode cummax cummin",
        Rule(exact=always, invariant=_by_value),
    ),
    *each("argmax argmin", Rule(exact=always, invariant=_arg_by_value)),
    *each("sort topk", Rule(exact=always, invariant=_ranking)),
    *each("max_pool2d_with_indices adaptive_max_pool2d", _pooled(2)),
    *each("max_pool3d_with_indices adaptive_max_pool3d", _pooled(3)),
    *each("max_unpool2d max_unpool3d", Rule(exact=always, invariant=_unpooled)),
    *each(
        "index_put _index_put_impl _unsafe_index_put",
        _scattering(lambda a: aten.index_put(a.self, a.indices, a["values"], True), "values"),
    ),
    ("put", _scattering(lambda a: a.self.put(a.index, a.source, True), "source")),
    ("scatter", _scattering(lambda a: a.self.scatter_add(a.dim, a.index, a.src), "src")),
    ("index_copy", _scattering(lambda a: a.self.index_add(a.dim, a.index, a.source), "source")),
]
