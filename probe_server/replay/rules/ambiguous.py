"""Operators with several right answers: ties, repeated indices and factorizations.

Nobody promises an order, a sign, a pivot or a basis. An invariant maps the outputs to values that
are unique, such as the product of the factors.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from probe_server.replay.rule import Rule, Sum, always, each, ignoring
from probe_server.replay.schemas import Arguments
from probe_server.replay.tiling import plan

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


def _arg_ranking(a: Arguments, outputs: list[Any]) -> list[Any]:
    return _ranking(a, [a.self, outputs[0]])[1:]


def _unrequested(a: Arguments) -> Collection[int]:
    """Each device leaves these empty, or fills them, as it likes."""
    return [at for at, key in ((1, "return_inverse"), (2, "return_counts")) if not a.get(key)]


def _in_order(a: Arguments, outputs: list[Any]) -> list[Any]:
    """Unless it is to sort them, a device may give the distinct values in any order."""
    values, dim = outputs[0], a.get("dim", 0)
    if a.sorted or not values.numel() or (values != values).any():
        return outputs
    ordered, places = values.unique(dim=dim, return_inverse=True)
    if ordered.shape != values.shape:
        return outputs
    outputs = [ordered, *outputs[1:]]
    if a.return_inverse:
        known = (outputs[1] >= 0) & (outputs[1] < len(places))
        outputs[1] = torch.where(known, places[outputs[1] * known], -1)
    if a.get("return_counts"):
        outputs[2] = outputs[2][places.argsort()]
    return outputs


def _planes(dimensions: int) -> plan.Tilings:
    def tilings(a: Arguments, observed: list[Any]) -> Sequence[plan.Tiling]:
        shape = a.self.shape
        return [plan.along(shape, range(len(shape) - dimensions), list(a), len(observed))]

    return tilings


def _pooled(dimensions: int) -> Rule:
    def invariant(a: Arguments, outputs: list[Any]) -> list[Any]:
        values, index = outputs
        picked = _selected(a.self.flatten(-dimensions), -1, index.flatten(-dimensions))
        return [values, picked.reshape(index.shape)]

    return Rule(exact=always, invariant=invariant, tilings=_planes(dimensions))


def _any_writer(
    result: torch.Tensor,
    written: torch.Tensor,
    landed: torch.Tensor,
    tally: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Where indices repeat, any of the values may land. An element that holds one becomes 0.

    `landed` is what stands where each of `written` was to go, and `tally(zeros, counts)` adds
    numbers up in those places.
    """
    equal = (landed == written) | ((landed != landed) & (written != written))
    writers, matches = (
        tally(torch.zeros(result.shape), counts.float()) for counts in (equal | True, equal)
    )
    foreign = result.masked_fill(result == 0, math.nan if result.is_floating_point() else 1)
    return torch.where(writers > 1, foreign.masked_fill(matches > 0, 0), result)


def _put_at_indices(a: Arguments, result: torch.Tensor) -> torch.Tensor:
    landed = aten.index(result, a.indices)
    written = a["values"].reshape(a["values"].shape[-landed.dim() :])
    return _any_writer(result, written, landed, lambda z, n: aten.index_put(z, a.indices, n, True))


def _put(a: Arguments, result: torch.Tensor) -> torch.Tensor:
    index = a.index.flatten()
    return _any_writer(
        result, a.source.flatten(), result.take(index), lambda z, n: z.put(index, n, True)
    )


def _scattered(result: torch.Tensor, dim: int, index: torch.Tensor, source: Any) -> torch.Tensor:
    written = source[tuple(map(slice, index.shape))]
    return _any_writer(
        result, written, result.gather(dim, index), lambda z, n: z.scatter_add(dim, index, n)
    )


def _copied(a: Arguments, result: torch.Tensor) -> torch.Tensor:
    landed = result.index_select(a.dim, a.index)
    return _any_writer(result, a.source, landed, lambda z, n: z.index_add(a.dim, a.index, n))


def _accumulates(a: Arguments) -> bool:
    return bool(a.get("accumulate") or a.get("reduce"))


def _scattering(unique: Callable[[Arguments, torch.Tensor], torch.Tensor], source: str) -> Rule:
    def invariant(a: Arguments, outputs: list[Any]) -> list[Any]:
        no_index = "index" in a and a.index.numel() < 2
        if _accumulates(a) or source not in a or a[source].numel() < 2 or no_index:
            return outputs
        return [unique(a, outputs[0])]

    return Rule(exact=lambda a: not _accumulates(a), invariant=invariant, sum=Sum())


def _unpooled(a: Arguments, outputs: list[Any]) -> list[Any]:
    result, index, source = (t.flatten(-len(a.output_size)) for t in (*outputs, a.indices, a.self))
    return [_scattered(result, -1, index, source).reshape(outputs[0].shape)]


def _gram(vectors: torch.Tensor) -> torch.Tensor:
    return vectors.mH @ vectors


def _svd(a: Arguments, outputs: list[Any]) -> list[Any]:
    left, values, right = outputs
    if not a.compute_uv:
        return [None, values, None]
    rank = values.shape[-1]
    return [_gram(left), values, left[..., :rank] * values[..., None, :] @ right[..., :rank, :]]


def _eigh(a: Arguments, outputs: list[Any]) -> list[Any]:
    values, vectors = outputs
    return [values, vectors * values[..., None, :] @ vectors.mH if a.compute_v else None]


def _eig(a: Arguments, outputs: list[Any]) -> list[Any]:
    """Eigenvalues come in any order, so the real and the imaginary parts are sorted apart."""
    values, *vectors = outputs
    spectrum = torch.complex(values.real.sort().values, values.imag.sort().values)
    if not vectors:
        return [spectrum]
    residual = a.self.to(values.dtype) @ vectors[0] - vectors[0] * values[..., None, :]
    return [spectrum, residual + _gram(vectors[0]).diagonal(0, -2, -1)[..., None, :]]


def _qr(a: Arguments, outputs: list[Any]) -> list[Any]:
    q, r = outputs
    return [None, _gram(r)] if a.mode == "r" else [_gram(q), q @ r]


def _lu(a: Arguments, outputs: list[Any]) -> list[Any]:
    permutation, lower, upper = outputs
    product = lower @ upper
    return [None, None, permutation @ product if a.pivot else product]


def _packed_lu(a: Arguments, outputs: list[Any]) -> list[Any]:
    permutation, lower, upper = torch.lu_unpack(outputs[0], outputs[1])
    return [permutation @ lower @ upper, None, None]


def _ldl(a: Arguments, outputs: list[Any]) -> list[Any]:
    factor, pivots, _ = outputs
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype).expand_as(factor)
    return [torch.linalg.ldl_solve(factor, pivots, identity, hermitian=a.hermitian), None, None]


RULES = [
    *each(
        "max min median nanmedian kthvalue mode cummax cummin",
        Rule(exact=always, invariant=_by_value),
    ),
    *each("argmax argmin", Rule(exact=always, invariant=_arg_by_value)),
    *each("sort topk", Rule(exact=always, invariant=_ranking)),
    # An NPU shows this composite whole in inference mode.
    ("argsort", Rule(exact=always, invariant=_arg_ranking)),
    *each(
        "_unique _unique2 unique_dim",
        Rule(exact=always, unjudged=_unrequested, invariant=_in_order),
    ),
    *each("unique_consecutive unique_dim_consecutive", Rule(exact=always, unjudged=_unrequested)),
    *(
        (f"{name}_backward", Rule(sum=Sum(), tilings=_planes(n)))
        for n in (2, 3)
        for name in (f"max_pool{n}d_with_indices", f"adaptive_max_pool{n}d")
    ),
    *each("max_pool2d_with_indices adaptive_max_pool2d", _pooled(2)),
    *each("max_pool3d_with_indices adaptive_max_pool3d", _pooled(3)),
    *each("max_unpool2d max_unpool3d", Rule(exact=always, invariant=_unpooled)),
    *each("index_put _index_put_impl _unsafe_index_put", _scattering(_put_at_indices, "values")),
    ("put", _scattering(_put, "source")),
    ("scatter", _scattering(lambda a, result: _scattered(result, a.dim, a.index, a.src), "src")),
    ("index_copy", _scattering(_copied, "source")),
    ("_linalg_svd", Rule(invariant=_svd)),
    ("_linalg_eigh", Rule(invariant=_eigh)),
    *each("linalg_eig _linalg_eigvals", Rule(invariant=_eig)),
    ("linalg_qr", Rule(invariant=_qr)),
    ("linalg_lu", Rule(invariant=_lu)),
    ("linalg_lu_factor_ex", Rule(invariant=_packed_lu)),
    ("linalg_ldl_factor_ex", Rule(invariant=_ldl)),
    # These return the factorization that they used, for backward.
    ("_linalg_det", Rule(unjudged=ignoring(1, 2))),
    ("_linalg_slogdet", Rule(unjudged=ignoring(2, 3))),
    ("_linalg_solve_ex", Rule(unjudged=ignoring(1, 2, 3))),
    # Whether it returns residuals, a rank and singular values depends on the driver.
    ("linalg_lstsq", Rule(unjudged=ignoring(1, 2, 3))),
]
