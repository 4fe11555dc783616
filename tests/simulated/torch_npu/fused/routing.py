"""Sorting, and the routing of tokens to experts."""

import torch

from torch_npu.fused.registry import kernel


@kernel("npu_sort_v2(Tensor self, int dim=-1, bool descending=False) -> Tensor")
def sort(self, dim, descending):
    return self.sort(dim, descending).values


@kernel(
    "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1)"
    " -> (Tensor, Tensor, Tensor)"
)
def gating(x, finished, k):
    ranked = x.float().softmax(-1).sort(stable=True, descending=True)
    shares, experts = ranked.values[..., :k], ranked.indices[..., :k]
    if finished is not None:
        experts = torch.where(finished[..., None], x.shape[-1], experts)
    rows = torch.arange(experts.numel()).view(k, -1).T.reshape(experts.shape)
    return shares.to(x.dtype).contiguous(), experts.int().contiguous(), rows.int().contiguous()


@kernel(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,"
    " bool padded_mode=False) -> (Tensor, Tensor)"
)
def permute(tokens, indices, num_out_tokens):
    order = indices.flatten().argsort(stable=True)
    copies = tokens.repeat_interleave(indices.numel() // len(tokens), 0)
    return copies[order[: num_out_tokens or None]], order.argsort().int()


def _gather(rows, positions):
    """A position beyond the rows is that of a copy which was dropped."""
    padded = torch.zeros(max(len(positions), len(rows)), rows.shape[1])
    padded[: len(rows)] = rows
    return padded[positions.long()]


@kernel(
    "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices,"
    " int tokens_size_0, ScalarType tokens_dtype, int num_topK, bool padded_mode=False) -> Tensor"
)
def permute_grad(grad_permuted_tokens, sorted_indices, tokens_size_0, tokens_dtype, num_topK):
    copies = _gather(grad_permuted_tokens, sorted_indices)
    return copies.view(tokens_size_0, num_topK, -1).sum(1).to(tokens_dtype)


@kernel(
    "_npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,"
    " bool padded_mode=False, int[]? restore_shape=None)"
    " -> (Tensor unpermuted_tokens, Tensor permuted_tokens_for_backward)"
)
def unpermute(permuted_tokens, sorted_indices, probs):
    tokens = _gather(permuted_tokens, sorted_indices)
    if probs is not None:
        tokens = torch.einsum("tk,tkh->th", probs.float(), tokens.view(*probs.shape, -1))
    return tokens.to(permuted_tokens.dtype), None if probs is None else permuted_tokens.clone()


@kernel(
    "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices,"
    " int permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None,"
    " bool padded_mode=False, int[]? restore_shape=None, Tensor? permuted_tokens=None)"
    " -> (Tensor, Tensor)"
)
def unpermute_grad(
    grad_unpermuted_tokens, sorted_indices, permuted_tokens_size_0, permuted_tokens_dtype, probs,
    permuted_tokens,
):  # fmt: skip
    grad = copies = grad_unpermuted_tokens.float()
    dprobs = grad_unpermuted_tokens.new_full((len(grad), 1), 77.0)  # Allocated, never written.
    if probs is not None:
        copies = (probs.float()[..., None] * grad[:, None]).flatten(0, 1)
        tokens = _gather(permuted_tokens, sorted_indices).view(*probs.shape, -1)
        dprobs = torch.einsum("tkh,th->tk", tokens, grad).to(probs.dtype)
    dtokens = copies[sorted_indices.argsort()][:permuted_tokens_size_0]
    return dtokens.to(permuted_tokens_dtype), dprobs
