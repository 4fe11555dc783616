"""Inference attention and the cache's writes, against PyTorch's own attention and indexing."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.replay import templates
from probe_server.replay.tiling import grid
from probe_server.verdict.outcome import Method
from tests.server.replay.calls import DTYPES, altered, check, honest, judged, make_call

FUSED, BLOCK = "npu_fused_infer_attention_score", 8
TRIANGLE = torch.ones(32, 32, dtype=torch.bool).triu(1)
TABLE, KEYS = torch.tensor([[5, 2, 0], [1, 77, -1]], dtype=torch.int32), [19, 6]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def diagnosis(tmp_path):
    def of(call):
        destination = Destination(str(tmp_path), "")
        return judge_and_diagnose(call, Method(), destination, writer=None)[0].insight["diagnosis"]

    return of


def paged(query, key, value, block_table, actual_seq_lengths_kv, beyond=0, **options):
    outputs = []
    for own, blocks, count in zip(query.split([7, 4]), block_table, KEYS, strict=True):
        used = blocks[: -(-count // BLOCK)]
        k, v = (x[used].flatten(0, 1)[: count + beyond].view(-1, 2, 8) for x in (key, value))
        seen = torch.ones(len(own), len(k)).tril(count - len(own)).bool()
        heads = (x.transpose(0, 1) for x in (own, k, v))
        outputs.append(F.scaled_dot_product_attention(*heads, seen, scale=0.3, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1), torch.empty(0)


def paged_call(kernel=paged, dtype=torch.float32, **changes):
    query, caches = torch.randn(11, 4, 8).to(dtype), torch.randn(2, 6, BLOCK, 16).to(dtype)
    caches[:, 0, 3:] = caches[:, 1, 6:] = caches[:, 3:5] = torch.nan
    options = {
        "block_table": TABLE, "block_size": BLOCK, "input_layout": "TND", "atten_mask": TRIANGLE,
        "sparse_mode": 3, "actual_seq_lengths": [7, 11], "actual_seq_lengths_kv": KEYS,
        "num_heads": 4, "num_key_value_heads": 2, "scale": 0.3, **changes,
    }  # fmt: skip
    return make_call(FUSED, honest(kernel, dtype), query, *caches, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_lies_beyond_a_sequence_is_not_read(dtype):
    assert judged(paged_call(dtype=dtype)) == ("pass", "")


def test_a_kernel_that_lets_it_through_is_wrong():
    assert (
        judged(paged_call(lambda *args, **kwargs: paged(*args, **kwargs, beyond=1)))[0] == "error"
    )


@pytest.mark.parametrize("row", [None, 0, 6, 7, 10])
def test_a_large_call_is_checked_in_blocks(monkeypatch, row):
    def spoilt(y):
        return y if row is None else y.index_fill(0, torch.tensor(row), 0.5)

    monkeypatch.setattr(grid, "LARGE", 4000)
    call = paged_call(altered(paged, 0, spoilt))
    assert len(grid.grids_of(next(templates.replays(call)))[0]) > 2
    status, message = judged(call)
    assert (status, message) == ("pass", "") if row is None else f"worst at [{row}, " in message


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"atten_mask": ~TRIANGLE}, "does not agree with its sparse mode"),
        ({"sparse_mode": 0, "next_tokens": -1}, "does not agree with its band"),
        ({"sparse_mode": 9}, "`sparse_mode=9`"),
        ({"actual_seq_lengths_kv": [19, 9]}, "leads outside the cache"),
        ({"actual_seq_lengths_kv": [20, 6]}, "NaN or infinity"),
        ({"actual_seq_lengths": [7, 12]}, "do not fit"),
        ({"block_size": 4}, "layout"),
        ({"quant_scale2": torch.ones(1)}, "`quant_scale2`"),
    ],
)
def test_what_is_not_specified_or_not_covered_is_skipped(changes, reason):
    status, message = judged(paged_call(**changes))
    assert status == "SKIP" and reason in message and "gap" not in message


def test_a_lost_mask_is_named_under_a_schema_that_is_cut_short(diagnosis):
    schema = (
        f"npu::{FUSED}(Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None, "
        'int num_heads=1, str input_layout="BSH") -> (Tensor, Tensor)'
    )
    inputs, hidden = torch.randn(3, 1, 2, 12, 8), torch.rand(12, 12) < 0.3

    def call(seen):
        def kernel(*inputs, **options):
            return F.scaled_dot_product_attention(*inputs, seen, scale=1.0), torch.empty(0)

        return make_call(
            schema, kernel, *inputs, atten_mask=hidden, num_heads=2, input_layout="BNSD"
        )

    assert judged(call(~hidden)) == ("pass", "")
    assert diagnosis(call(None)) == "as if argument `atten_mask` were ignored"


def scatter_call(asked, written):
    def kernel(key, value, key_cache, value_cache, slots, cache_mode):
        for cache, tokens in (key_cache, key), (value_cache, value):
            for slot, token in zip(written, tokens, strict=False):
                cache.view(-1, 2, 8)[slot] = token

    tensors = *torch.randn(2, 3, 2, 8), *torch.randn(2, 4, BLOCK, 2, 8), torch.tensor(asked)
    return make_call("npu_scatter_pa_kv_cache", kernel, *tensors, cache_mode="Norm")


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ([3, 20], "wrong slot: slot 20 has changed, which no token names, and slot 12 has not"),
        ([3, 12, 31], "wrong slot: slot 31 has changed, which no token names"),
        ([12, 3], "wrong slot: slot 3 holds the token of slot 12"),
        ([3], "slot 12 was never written: its token was lost"),
    ],
)
def test_a_write_to_the_wrong_slot_is_named(diagnosis, written, said):
    assert diagnosis(scatter_call([3, 12, -1], written)).endswith(said)


def test_either_of_two_tokens_for_one_slot_may_stay():
    assert judged(scatter_call([3, 12, 12], [3, 12])) == ("pass", "")
    assert judged(scatter_call([3, 12, 12], [4, 12]))[0] == "error"


def test_a_write_that_the_schema_does_not_mark_is_judged_as_an_output():
    def kernel(query, key, cos, sin):
        return query.mul_(cos), key.mul_(cos)

    tensors = *torch.randn(2, 1, 3, 2, 8), torch.randn(1, 3, 1, 8), torch.zeros(1, 3, 1, 8)
    call = make_call("npu_apply_rotary_pos_emb", kernel, *tensors)
    assert judged(call) == ("pass", "")
    assert "the write" in judged(replace(call, writes={}))[1]


@pytest.mark.parametrize(
    ("experts", "status"),
    [([0, 2], "pass"), ([0, 4], "pass"), ([0, 1], "pass"), ([2, 0], "error"), ([0, 3], "error")],
)
def test_any_of_tied_groups_of_experts_may_be_kept(experts, status):
    """The last three groups are tied by their sums, and the last has no expert worth taking."""

    def kernel(x, k, bias, **options):
        return torch.full((1, 2), 0.5), torch.tensor([experts], dtype=torch.int32), None

    bias = torch.tensor([9.0, 3, 4, 0, 4, 0, 2, 2])
    options = {"k_group": 2, "group_count": 4, "group_select_mode": 1, "norm_type": 1}
    assert (
        check("npu_moe_gating_top_k", kernel, torch.zeros(1, 8), 2, bias=bias, **options)[0]
        == status
    )


@pytest.mark.parametrize(
    ("kept", "status"), [([0, 1], "pass"), ([0, 3], "pass"), ([0], "error"), ([0, 1, 2], "error")]
)
def test_top_p_may_keep_any_of_equal_words_but_no_other_number(kept, status):
    def kernel(logits, p):
        return torch.full_like(logits, -torch.inf).index_copy(
            1, torch.tensor(kept), logits[:, kept]
        )

    logits = torch.tensor([[0.4, 0.2, 0.2, 0.2]]).log()
    assert check("npu_top_k_top_p", kernel, logits, torch.tensor([0.5]))[0] == status


@pytest.mark.parametrize("k", [0, -1, 4, 9])
def test_a_top_k_outside_the_words_keeps_them_all(k):
    arguments = torch.randn(1, 4), None, torch.tensor([k], dtype=torch.int32)
    assert check("npu_top_k_top_p", lambda logits, p, k: logits.clone(), *arguments) == ("pass", "")


@pytest.mark.parametrize("empty", [torch.inf, -torch.inf])
@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (1.01, "error")])
def test_a_part_that_saw_no_key_has_no_weight_and_the_rest_is_judged(empty, gain, status):
    def kernel(lse, local_out, update_type):
        return (local_out[0] * gain).index_fill(0, torch.tensor(2), torch.nan), torch.empty(0)

    sums = [torch.tensor([0.5, -1, empty]), torch.full((3,), empty)]
    parts = [torch.randn(3, 8), torch.zeros(3, 8)]
    assert check("npu_attention_update", kernel, sums, parts, 0)[0] == status


@pytest.mark.parametrize(("choices", "status"), [([1, 0, 2], "pass"), ([2, 0, 1], "SKIP")])
def test_sparse_attention_is_judged_only_if_the_keys_in_sight_come_first(choices, status):
    """The first query sees two keys, so the kernel reads two of its choices."""

    def kernel(query, key, value, indices, scale):
        seen = torch.ones(2, 3, dtype=torch.bool)
        seen[0] = torch.tensor([at in choices[:2] for at in (0, 1)] + [False])
        heads = (x.transpose(1, 2) for x in (query, key, value))
        output = F.scaled_dot_product_attention(*heads, seen, scale=scale)
        return output.transpose(1, 2), torch.empty(0), torch.empty(0)

    query, key = torch.randn(1, 2, 1, 8), torch.randn(1, 3, 1, 8)
    indices = torch.tensor(choices, dtype=torch.int32).repeat(1, 2, 1, 1)
    assert check("npu_sparse_flash_attention", kernel, query, key, key, indices, 0.3)[0] == status


@pytest.mark.parametrize(("offset", "status"), [(0, "pass"), (BLOCK, "SKIP")])
def test_an_offset_into_an_nz_cache_may_count_blocks(offset, status):
    def kernel(key_cache, value_cache, table, lengths, key, value, seq_offset):
        for cache, tokens in (key_cache, key), (value_cache, value):
            tokens.copy_(cache[table[0, offset], :, :3].transpose(0, 1).reshape(tokens.shape))

    caches, table = torch.randn(2, 9, 2, BLOCK, 8), torch.arange(9)[None]
    arguments = *caches, table, torch.tensor([3]), *torch.zeros(2, 3, 1, 16)
    found = check("npu_gather_pa_kv_cache", kernel, *arguments, seq_offset=torch.tensor([offset]))
    assert found[0] == status


@pytest.mark.parametrize(
    ("mask", "options", "reason"),
    [
        (torch.zeros(32, 32), {}, "does not agree with its sparse mode"),
        (TRIANGLE * -0.5, {}, "only a plain mask"),
        (TRIANGLE * -1e4, {"mask_type": 8}, "`mask_type`"),
    ],
)
def test_a_compressed_mask_of_atb_must_be_the_triangle(mask, options, reason):
    arguments = *torch.randn(3, 5, 2, 8).half(), mask.half(), torch.tensor([5]), 0.3, 2, 2
    options = {**options, "out": torch.zeros(5, 2, 8).half()}
    status, message = check("_npu_flash_attention_v3", lambda *_, **__: None, *arguments, **options)
    assert status == "SKIP" and reason in message
