"""A mixture of experts: its gate, the routing of its tokens, and its grouped products."""

import numpy as np

from tests.cann.kernels import quantised_products
from tests.cann.kernels.fused_activations import softmax
from tests.cann.kernels.quantisers import after_rows, cast
from tests.cann.registry import KERNELS, Handle, Out, kernel, register
from tests.cann.tensors import Tensor

ROWS, INNER_AXIS = 0, 2
ENDS, SIZES = range(2)


@kernel
def aclnnMoeGatingTopKSoftmax(x, finished, k: int, y: Out, experts: Out, rows: Out):
    """A finished token goes to the expert after the last."""
    shares = softmax(x)
    chosen = np.argsort(-shares, -1, kind="stable")[..., :k]
    top = np.take_along_axis(shares, chosen, -1)
    if finished is not None:
        chosen = np.where(finished[..., None], x.shape[-1], chosen)
    return top, chosen, np.arange(chosen.size).reshape(k, -1).T


def _refuse_padding(padded):
    if padded:
        raise NotImplementedError("paddedMode")


def _rows(permuted, places, choices):
    """Return [tokens, choices, width]. A token that was dropped lies past the end, and is zero."""
    padded = np.concatenate([permuted, np.zeros_like(permuted[:1])])
    return padded[np.minimum(places, len(permuted))].reshape(-1, choices, permuted.shape[-1])


@kernel
def aclnnMoeTokenPermute(tokens, experts, count: int, padded: bool, permuted: Out, places: Out):
    """`places` says where each choice of each token went."""
    _refuse_padding(padded)
    order = np.argsort(experts.ravel(), kind="stable")
    return tokens[order[: permuted.shape[0]] // (experts.size // len(tokens))], np.argsort(order)


@kernel
def aclnnMoeTokenPermuteGrad(grad, places, choices: int, padded: bool, out: Out):
    _refuse_padding(padded)
    return _rows(grad, places, choices).sum(1)


@kernel
def aclnnMoeTokenUnpermute(permuted, places, probs, padded: bool, shape, out: Out):
    """A row whose weight is zero is not read."""
    _refuse_padding(padded)
    if probs is None:
        return _rows(permuted, places, 1)
    weights = probs[..., None]
    return np.where(weights == 0, 0, _rows(permuted, places, probs.shape[1]) * weights).sum(1)


@kernel
def aclnnMoeTokenUnpermuteGrad(
    permuted, grad, places, probs, padded: bool, shape, dpermuted: Out, dprobs: Out
):
    _refuse_padding(padded)
    spread, of_probs = grad, None
    if probs is not None:
        spread = (grad[:, None] * probs[..., None]).reshape(len(places), -1)
        of_probs = (_rows(permuted, places, probs.shape[1]) * grad[:, None]).sum(-1)
    gradient, inside = dpermuted.read(), places < dpermuted.shape[0]
    gradient[places[inside]] = spread[inside]
    return gradient, of_probs


def _grouped(x, weight, bias, ends, axis, y):
    if axis == INNER_AXIS:
        factors = zip(np.split(x[0], ends, 1), np.split(weight[0], ends), strict=True)
        products = [left @ right for left, right in factors][:-1]
        return [np.stack(products)] if len(y) == 1 else products
    weight = weight[0] if weight[0].ndim == 3 else weight
    x = np.split(x[0], ends)[:-1] if len(x) == 1 and len(ends) else x
    products = [left @ right for left, right in zip(x, weight, strict=True)]
    if bias:
        bias = bias[0] if bias[0].ndim == 2 else bias
        products = [product + row for product, row in zip(products, bias, strict=True)]
    if len(y) > 1 or products[0].ndim > 2:
        return products
    # The rows after the last group are left as they were.
    products = np.concatenate(products)
    return [np.concatenate([products, y[0].read()[len(products) :]])]


@kernel
def aclnnGroupedMatmul(
    x, weight, bias, scale, offset, weight_scale, weight_offset, ends, split_item: int, y: Out
):
    """This first version knows only where the groups of rows end."""
    if scale or weight_scale:
        raise NotImplementedError("quantised products")
    return _grouped(x, weight, bias, ends or [], ROWS, y)


@kernel
def aclnnGroupedMatmulV4(
    x: Tensor, weight: Tensor, bias, scale: Tensor, offset, weight_scale: Tensor, weight_offset,
    token_scale, groups, activation_input, activation_scale, activation_offset, split_item: int,
    axis: int, groups_are: int, activation: int, y: Out, activated: Out, dynamic_scale: Out,
):  # fmt: skip
    if activation or groups_are not in (ENDS, SIZES):
        raise NotImplementedError("activations and sparse lists of groups")
    ends = [] if groups is None else np.cumsum(groups) if groups_are == SIZES else groups
    if scale or weight_scale or x[0].dtype == "int8":
        lists = x, weight, bias, scale, weight_scale, weight_offset, token_scale
        found = quantised_products.grouped(*(v[0] if v else None for v in lists), ends, axis)
        found = cast(found, y[0]) if y[0].dtype == "int8" else found
        return [after_rows(found, y[0])], None, None
    x, weight = ([tensor.read() for tensor in tensors] for tensors in (x, weight))
    return _grouped(x, weight, bias, ends, axis, y), None, None


def _with_hints(name, *hints):
    """Later versions add a hint for tuning, and the size of a group of terms."""
    parameters = KERNELS["aclnnGroupedMatmulV4"].parameters
    register(
        name,
        [*parameters[:16], *hints, *parameters[16:]],
        lambda *given: aclnnGroupedMatmulV4(*given[:16], *given[-3:]),
    )


_with_hints("aclnnGroupedMatmulV5", Handle)
_with_hints("aclnnGroupedMatmulWeightNz", Handle, int)
