"""Factorizations are not unique: signs, phases, pivots and bases are free. Their products are."""

from typing import Any

import torch

from probe_server.replay.rule import Rule, each, ignoring
from probe_server.replay.schemas import Arguments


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
