"""Inference attention, in the forms that vllm-ascend and MindSpeed use, and its cache."""

import torch

from tests.npu.jobs.fused.tensors import npu, on_device, triangle

atb = torch.ops.atb
BLOCK, QUERIES, KEYS = 16, [1, 3, 7], [21, 5, 32]
TABLE = [[4, 1, 7], [6, 99, -1], [2, 5, 0]]  # The last of each, and 99, are not used.
SLOTS = [35, -1, 17, 100, 101, 0]
GROUPED = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.3}
PAGED = {"block_size": BLOCK, "actual_seq_lengths_kv": KEYS}


def ints(values):
    return on_device(values).int()


def cache(t, heads=2, size=16, layout="BSH"):
    """Each slot that no sequence reaches holds NaN."""
    values = torch.full((8, BLOCK, heads, size), torch.nan)
    for blocks, length in zip(TABLE, KEYS, strict=True):
        for at in range(length):
            values[blocks[at // BLOCK], at % BLOCK] = torch.randn(heads, size)
    forms = {
        "BSH": values.flatten(2),
        "BSND": values,
        "BNSD": values.transpose(1, 2),
        "NZ": values.unflatten(-1, (-1, 16)).permute(0, 2, 3, 1, 4),
    }
    return t.of(forms[layout].contiguous())


def dense(t, layout, operator=None, queries=6, **options):
    def tensor(tokens, heads):
        sizes = {"B": 2, "N": heads, "S": tokens, "D": 8, "H": heads * 8, "T": 2 * tokens}
        return t.fixed(*(sizes[axis] for axis in layout.partition("_")[0]))

    inputs = tensor(queries, 4), tensor(20, 2), tensor(20, 2)
    if operator is None:
        return npu.npu_fused_infer_attention_score(
            *inputs, input_layout=layout, **GROUPED, **options
        )
    options |= {"num_heads": 4, "num_key_value_heads": 2, "scale_value": 0.3}
    return operator(*inputs, input_layout=layout, **options)


def paged(t, layout="BSH", overload="default", **options):
    return getattr(npu.npu_fused_infer_attention_score, overload)(
        t.fixed(12, 4, 16), cache(t, layout=layout), cache(t, layout=layout), input_layout="TND",
        block_table=ints(TABLE), actual_seq_lengths=[1, 4, 11], atten_mask=triangle(),
        **GROUPED, **PAGED, **{"sparse_mode": 3, **options},
    )  # fmt: skip


def paged_into_outputs(t):
    outputs = [t.fixed(12, 4, 16), torch.empty(12, 4, 1, device="npu")]
    workspace = torch.empty(1 << 16, dtype=torch.uint8, device="npu")
    paged(t, overload="out", softmax_lse_flag=True, workspace=workspace, out=outputs)


def paged_as_in_a_graph(t):
    """vllm-ascend gives the log-sum-exp that it does not ask for one element of any dtype."""
    paged(t, overload="out", out=[t.fixed(12, 4, 16), t.fixed(1)])


def with_sinks(t, overload="default", **options):
    return getattr(npu.npu_fused_infer_attention_score_v2, overload)(
        t.fixed(11, 4, 16), cache(t), cache(t), input_layout="TND", block_table=ints(TABLE),
        actual_seq_qlen=[1, 4, 11], actual_seq_kvlen=KEYS, block_size=BLOCK, atten_mask=triangle(),
        sparse_mode=4, pre_tokens=6, next_tokens=0, num_query_heads=4, num_key_value_heads=2,
        softmax_scale=0.3, learnable_sink=t.fixed(4), return_softmax_lse=True, **options,
    )  # fmt: skip


def latent(t):
    keys = cache(t, 1, 32, "NZ")
    return npu.npu_fused_infer_attention_score(
        t.fixed(3, 4, 1, 32), keys, keys, query_rope=t.fixed(3, 4, 1, 16),
        key_rope=cache(t, 1, 16, "NZ"), input_layout="BNSD_NBSD", block_table=ints(TABLE),
        num_heads=4, num_key_value_heads=1, scale=0.2, **PAGED,
    )  # fmt: skip


def speculating(t):
    """Each request has two queries. The second pads the batch, and has no keys."""
    keys = cache(t, 1, 32, "BNSD")
    return npu.npu_fused_infer_attention_score_v2(
        t.fixed(6, 4, 32), keys, keys, query_rope=t.fixed(6, 4, 16),
        key_rope=cache(t, 1, 16, "BNSD"), input_layout="TND_NTD", block_table=ints(TABLE),
        atten_mask=triangle().char(), sparse_mode=3, actual_seq_qlen=[2, 4, 6],
        actual_seq_kvlen=[21, 0, 32], block_size=BLOCK, num_query_heads=4, num_key_value_heads=1,
        softmax_scale=0.2,
    )  # fmt: skip


def context_parallel(t):
    """The mask has spare rows and columns, and this rank has no key of the second request."""
    return npu.npu_fused_infer_attention_score(
        t.fixed(3, 2, 4, 16), cache(t), cache(t), input_layout="BSND", block_table=ints(TABLE),
        atten_mask=t.hidden(3, 3, 64), actual_seq_lengths=[2, 2, 2], softmax_lse_flag=True,
        actual_seq_lengths_kv=[21, 0, 32], block_size=BLOCK, **GROUPED,
    )  # fmt: skip


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8).npu()


def quantised(t, shape, mode=0):
    factors = {f"{x}_antiquant_scale": t.of(torch.rand(shape) / 64) for x in ("key", "value")}
    factors |= {f"{x}_antiquant_mode": mode for x in ("key", "value")}
    return npu.npu_fused_infer_attention_score(
        t.fixed(3, 4, 1, 32), int8(8, 2, 1, BLOCK, 32), int8(8, 2, 1, BLOCK, 32),
        input_layout="BNSD", block_table=ints(TABLE), **GROUPED, **PAGED, **factors,
    )  # fmt: skip


def incremental_quantised(t):
    return npu.npu_incre_flash_attention(
        t.fixed(3, 1, 64), int8(8, BLOCK, 32), int8(8, BLOCK, 32), block_table=ints(TABLE),
        actual_seq_lengths=KEYS, block_size=BLOCK, antiquant_scale=t.of(torch.rand(2, 32) / 64),
        antiquant_offset=t.fixed(2, 32), num_heads=4, num_key_value_heads=2, scale_value=0.3,
    )  # fmt: skip


def atb_caches(t, tiled=False):
    return [cache(t, 2, 32, "NZ").flatten(1, 2) if tiled else cache(t, 2, 32, "BSND") for _ in "kv"]


def in_tiles(mask):
    return mask.unflatten(1, (-1, 16)).transpose(0, 1)[None].contiguous()


def scaled_triangle(t, size):
    return torch.full((size, size), 1 if t.dtype == torch.bfloat16 else -torch.inf).triu(1)


def atb_paged(t, tiled=False):
    caches, lengths = atb_caches(t, tiled), torch.tensor(KEYS).int().pin_memory()
    query, out = t.fixed(3, 4, 32), t.fixed(3, 4, 32)
    atb._npu_paged_attention(query, *caches, 2, 4, 0.3, ints(TABLE), lengths, out)


def atb_unpadded(t):
    inputs = t.fixed(24, 4, 8), t.fixed(24, 2, 8), t.fixed(24, 2, 8)
    atb._npu_flash_attention_unpad(
        *inputs, torch.tensor([5, 19]).int(), 0.3, 4, 2, t.fixed(24, 4, 8)
    )


def atb_masked(t, operator, mask):
    inputs = t.fixed(24, 4, 8), t.fixed(24, 2, 8), t.fixed(24, 2, 8)
    operator(*inputs, t.of(mask), torch.tensor([5, 19]).int(), 0.3, 4, 2, out=t.fixed(24, 4, 8))


def rows_of_queries():
    pairs = zip(QUERIES, KEYS, strict=True)
    return torch.cat([torch.full((q, 32), -1e4).triu(k - q + 1) for q, k in pairs])


def atb_chunked(t, operator, mask, tiled=False):
    operator(
        t.fixed(11, 4, 32), *atb_caches(t, tiled), ints(TABLE), context_lens=ints(KEYS),
        mask=t.of(mask), seq_len=torch.tensor(QUERIES).int(), num_kv_heads=2, num_heads=4,
        scale_value=0.3, out=t.fixed(11, 4, 32),
    )  # fmt: skip


def indexer_paged(t):
    return npu.npu_lightning_indexer(
        t.fixed(11, 4, 16), cache(t, 1, layout="BSND"), t.fixed(11, 4), block_table=ints(TABLE),
        actual_seq_lengths_query=ints([1, 4, 11]), actual_seq_lengths_key=ints(KEYS),
        layout_query="TND", layout_key="PA_BSND", sparse_count=8,
    )  # fmt: skip


def sparse(t):
    future = torch.ones(12, 20).triu(9)[:, None]
    indices = (torch.rand(2, 12, 1, 20) + future).argsort()[..., :12]
    indices[..., -1] = -1
    keys = t.fixed(2, 20, 1, 16)
    return npu.npu_sparse_flash_attention(
        t.fixed(2, 12, 4, 16), keys, keys, indices.int().npu(), 0.3, attention_mode=2,
        query_rope=t.fixed(2, 12, 4, 8), key_rope=t.fixed(2, 20, 1, 8), return_softmax_lse=True,
    )  # fmt: skip


def sparse_paged(t):
    keys, indices = cache(t, 1, layout="BSND"), ints([[[1, 0, 3, -1]]] * 11)
    return npu.npu_sparse_flash_attention(
        t.fixed(11, 4, 16), keys, keys, indices, 0.3, query_rope=t.fixed(11, 4, 16),
        key_rope=cache(t, 1, layout="BSND"), block_table=ints(TABLE), sparse_block_size=2,
        actual_seq_lengths_query=ints([1, 4, 11]), actual_seq_lengths_kv=ints(KEYS),
        layout_query="TND", layout_kv="PA_BSND", attention_mode=2,
    )  # fmt: skip


def scatter(t, operator, shape=(8, BLOCK, 2, 16), **options):
    operator(
        t.fixed(6, 2, 16),
        t.fixed(6, 2, 16),
        t.fixed(*shape),
        t.fixed(*shape),
        ints(SLOTS),
        **options,
    )


def gather(t):
    caches, outputs = [cache(t, layout="BSND") for _ in "kv"], [t.fixed(44, 2, 16) for _ in "kv"]
    offsets = ints([BLOCK, 0, 0])
    npu.npu_gather_pa_kv_cache(*caches, ints(TABLE), ints([5, 5, 32]), *outputs, seq_offset=offsets)


def norm_rope_cache(t, mode, index, shape=(8, BLOCK, 1)):
    return npu.npu_kv_rmsnorm_rope_cache(
        t.fixed(2, 1, 3, 48), t.fixed(32), t.fixed(2, 1, 3, 16), t.fixed(2, 1, 3, 16),
        on_device(index), t.fixed(*shape, 16), t.fixed(*shape, 32), cache_mode=mode,
        is_output_kv=True,
    )  # fmt: skip


def norm_rope_cache_int8(t):
    return npu.npu_kv_rmsnorm_rope_cache(
        t.fixed(2, 1, 3, 48), t.fixed(32), t.fixed(2, 1, 3, 16), t.fixed(2, 1, 3, 16),
        on_device(SLOTS), t.fixed(8, BLOCK, 1, 16), int8(8, BLOCK, 1, 32), cache_mode="PA_NZ",
        c_kv_scale=(torch.rand(32) * 60).npu(),
    )  # fmt: skip


def prolog(t):
    weights = (t.fixed(*shape) / 4 for shape in ((32, 16), (16, 48), (2, 8, 32), (32, 48)))
    return npu.npu_mla_prolog_v3(
        t.fixed(6, 32), *weights, t.fixed(16), t.fixed(32), t.fixed(6, 16), t.fixed(6, 16),
        t.fixed(8, BLOCK, 1, 32), t.fixed(8, BLOCK, 1, 16), cache_index=on_device(SLOTS),
        qc_qr_scale=0.5, kc_scale=2.0, query_norm_flag=True,
    )  # fmt: skip


CASES = {
    "infer_biased": lambda t: dense(
        t, "BSH", atten_mask=t.hidden(2, 1, 8, 32), pse_shift=t.fixed(1, 4, 6, 20),
        actual_seq_lengths=[6, 4], actual_seq_lengths_kv=[17], softmax_lse_flag=True),
    "infer_decoding": lambda t: dense(
        t, "BSND", queries=1, atten_mask=t.hidden(2, 20), next_tokens=0),
    "infer_causal": lambda t: dense(t, "BNSD_BSND", atten_mask=triangle(), sparse_mode=2),
    "infer_packed": lambda t: dense(
        t, "NTD_TND", actual_seq_lengths=[5, 5, 12], actual_seq_lengths_kv=[3, 9, 40],
        atten_mask=triangle(), sparse_mode=3, softmax_lse_flag=True),
    "infer_paged": lambda t: paged(t, softmax_lse_flag=True),
    "infer_paged_by_head": lambda t: paged(t, "BNSD", sparse_mode=4, pre_tokens=3, next_tokens=1),
    "infer_paged_out": paged_into_outputs,
    "infer_paged_out_unasked": paged_as_in_a_graph,
    "infer_latent": latent,
    "infer_speculating": speculating,
    "infer_context_parallel": context_parallel,
    "infer_int8": lambda t: (quantised(t, (2, 1, 32)), quantised(t, (3, 48), mode=1))[0],
    "infer_sinks": with_sinks,
    "infer_sinks_out": lambda t: with_sinks(
        t, "out", out=[t.fixed(11, 4, 16), torch.empty(11, 4, 1, device="npu")]),
    "prompt": lambda t: dense(
        t, "BNSD", npu.npu_prompt_flash_attention, pse_shift=t.fixed(2, 4, 6, 20)),
    "incremental": lambda t: dense(
        t, "BNSD", npu.npu_incre_flash_attention, queries=1, actual_seq_lengths=[9, 20]),
    "incremental_int8": incremental_quantised,
    "atb_paged": atb_paged,
    "atb_paged_nz": lambda t: atb_paged(t, tiled=True),
    "atb_unpadded": atb_unpadded,
    "atb_masked": lambda t: atb_masked(t, atb._npu_flash_attention, scaled_triangle(t, 20)),
    "atb_compressed": lambda t: atb_masked(
        t, atb._npu_flash_attention_v3, in_tiles(scaled_triangle(t, 128))),
    "atb_chunked": lambda t: atb_chunked(t, atb._npu_paged_attention_splitfuse, rows_of_queries()),
    "atb_chunked_nz": lambda t: atb_chunked(
        t, atb._npu_paged_attention_splitfuse, in_tiles(rows_of_queries()), tiled=True),
    "atb_chunked_compressed": lambda t: atb_chunked(
        t, atb._npu_paged_attention_splitfuse_v2, torch.full((2048, 2048), -1e4).triu(1), True),
    "atb_prefix": lambda t: atb_chunked(t, atb._npu_flash_attention_qlens, scaled_triangle(t, 128)),
    "indexer": lambda t: npu.npu_lightning_indexer(
        t.fixed(2, 12, 4, 16), t.fixed(2, 12, 1, 16), t.fixed(2, 12, 4), sparse_count=8,
        return_value=True),
    "indexer_paged": indexer_paged,
    "sparse": sparse,
    "sparse_paged": sparse_paged,
    "scatter": lambda t: scatter(t, npu.npu_scatter_pa_kv_cache, cache_mode="Norm"),
    "scatter_nz": lambda t: scatter(t, npu.npu_scatter_pa_kv_cache, (8, 2, BLOCK, 16)),
    "scatter_atb": lambda t: scatter(t, atb._npu_reshape_and_cache),
    "scatter_keys": lambda t: npu.npu_scatter_pa_cache(
        t.fixed(6, 1, 16), ints(SLOTS), key_cache=t.fixed(8, BLOCK, 1, 16)),
    "scatter_nd": lambda t: npu.npu_scatter_nd_update(
        t.fixed(4, 5, 8), on_device([[3, 0], [1, 4]]), t.fixed(2, 8)),
    "scatter_nd_in_place": lambda t: npu.npu_scatter_nd_update_(
        t.fixed(128, 8), on_device(SLOTS)[:, None], t.fixed(6, 8)),
    "gather_cache": gather,
    "norm_rope_cache": lambda t: norm_rope_cache(t, "PA", SLOTS),
    "norm_rope_cache_nz": lambda t: norm_rope_cache(t, "PA_BLK_NZ", [48, 16]),
    "norm_rope_cache_by_batch": lambda t: norm_rope_cache(
        t, "Norm", [[0, 1, 2], [7, 4, 5]], (2, 1, 9)),
    "norm_rope_cache_int8": norm_rope_cache_int8,
    "prolog": prolog,
}  # fmt: skip
# The kernels take only 16 bits.
_WIDE = {f"{case} float32" for case in CASES} | {"prolog float16"}
REFUSED = {"910B": _WIDE, "950": {*_WIDE, "prompt", "incremental", "incremental_int8"}}
_FUSED = "aclnnFusedInferAttentionScore@01"
SUSPECTS = {
    "infer_paged": {"npu_fused_infer_attention_score": _FUSED},
    "infer_sinks": {"npu_fused_infer_attention_score_v2": _FUSED},
    "prompt": {"npu_prompt_flash_attention": "aclnnPromptFlashAttention"},
    "incremental_int8": {"npu_incre_flash_attention": "aclnnIncreFlashAttention"},
    "atb_paged": {"atb._npu_paged_attention": "AtbPagedAttention"},
    "atb_unpadded": {"atb._npu_flash_attention_unpad": "AtbSelfAttention"},
    "atb_masked": {"atb._npu_flash_attention": "AtbSelfAttention"},
    "atb_chunked": {"atb._npu_paged_attention_splitfuse": "AtbPagedAttention"},
    "atb_compressed": {"atb._npu_flash_attention_v3": "AtbSelfAttention"},
    "atb_chunked_compressed": {"atb._npu_paged_attention_splitfuse_v2": "AtbPagedAttention"},
    "atb_prefix": {"atb._npu_flash_attention_qlens": "AtbSelfAttention"},
    "indexer": {"npu_lightning_indexer": "aclnnLightningIndexer@01"},
    "sparse": {"npu_sparse_flash_attention": "aclnnSparseFlashAttention@012"},
    "scatter": {"npu_scatter_pa_kv_cache": "aclnnScatterPaKvCache@01"},
    "scatter_atb": {"atb._npu_reshape_and_cache": "AtbReshapeAndCache@01"},
    "scatter_keys": {"npu_scatter_pa_cache": "aclnnScatterPaCache"},
    "scatter_nd": {"npu_scatter_nd_update": "aclnnScatterNdUpdate"},
    "scatter_nd_in_place": {"npu_scatter_nd_update_": "aclnnScatterNdUpdate"},
    "gather_cache": {"npu_gather_pa_kv_cache": "aclnnGatherPaKvCache@01"},
    "norm_rope_cache": {"npu_kv_rmsnorm_rope_cache": "aclnnKvRmsNormRopeCache@0123"},
    "prolog": {"npu_mla_prolog_v3": "aclnnMlaPrologV3WeightNz@01235"},
}
