"""A quantised decoder that generates from a paged cache, and other calls on large caches."""

from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import torch

from probe_agent.pytorch.online import excerpts
from tests.cann import control
from tests.npu.jobs.lagging import stalled
from tests.npu.jobs.stage import perform

npu, atb = torch.ops.npu, torch.ops.atb
WIDTH, HEADS, KEY_HEADS, SIZE, WORDS = 128, 4, 2, 32, 96
BLOCKS, BLOCK = 512, 16
CACHE_BYTES = BLOCKS * BLOCK * KEY_HEADS * SIZE * 2
PROMPTS = [15, 6]
TABLE = [[300, 7, *range(10, 400)], [41, 120, *range(11, 401)]]  # With stale entries.
# Each operator of the decoder, and its kernel's output that is to be wrong.
KERNELS = {
    "aten.embedding.default": "aclnnEmbedding",
    "npu.npu_rms_norm.default": "aclnnRmsNorm",
    "npu.npu_dynamic_quant.default": "aclnnDynamicQuant@1",
    "npu.npu_quant_matmul.default": "aclnnQuantMatmul",
    "npu.npu_mrope.default": "aclnnRopeWithSinCosCache@1",
    "npu.npu_scatter_pa_kv_cache.default": "aclnnScatterPaKvCache:misindex",
    "npu.npu_fused_infer_attention_score.default": "aclnnFusedInferAttentionScore",
    "npu.npu_add_rms_norm_quant.default": "aclnnAddRmsNormQuant",
    "npu.npu_swiglu.default": "aclnnSwiGlu",
    "npu.npu_add_rms_norm.default": "aclnnAddRmsNorm",
    "aten.matmul.default": "aclnnMatmul",
    "npu.npu_top_k_top_p.default": "aclnnApplyTopKTopP",
    "aten.argmax.default": "aclnnArgMax",
}


@contextmanager
def unchecked():
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def made(*shape, scale=1.0, dtype=torch.bfloat16):
    with unchecked():
        return (torch.randn(shape) * scale).to(dtype).npu()


def ints(values, dtype=torch.int32):
    with unchecked():
        return torch.tensor(values, dtype=dtype).npu()


def empty_caches(*shape):
    """The keys and the values share a storage, and what was never written holds NaN."""
    return made(2, *(shape or (BLOCKS, BLOCK, KEY_HEADS, SIZE)), scale=torch.nan).unbind()


class Decoder:
    """One layer with int8 weights, as vllm-ascend runs it."""

    def __init__(self):
        torch.manual_seed(0)
        self.words, self.head = made(WORDS, WIDTH), made(WIDTH, WORDS, scale=0.1)
        self.gamma, self.angles = made(WIDTH), made(64, SIZE, scale=0.7)
        self.qkv, self.out, self.up, self.down = (
            (made(WIDTH, width, scale=30, dtype=torch.int8), made(width, scale=3e-3))
            for width in (2 * WIDTH, WIDTH, 2 * WIDTH, WIDTH)
        )
        with unchecked():
            self.mask = torch.ones(64, 64, dtype=torch.bool).triu(1).npu()
            self.step = torch.full((WIDTH,), 0.04).npu()
        self.table, self.caches, self.lengths = ints(TABLE), empty_caches(), [0, 0]

    def linear(self, x, weight, scale):
        x, per_token = npu.npu_dynamic_quant(x)
        return npu.npu_quant_matmul(
            x, weight, scale, pertoken_scale=per_token, output_dtype=torch.bfloat16
        )

    def advance(self, counts):
        """Return the positions and the slots of so many more tokens of each sequence."""
        places = [
            (s, self.lengths[s] + at) for s, count in enumerate(counts) for at in range(count)
        ]
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        slots = ints([TABLE[s][at // BLOCK] * BLOCK + at % BLOCK for s, at in places])
        return ints([at for _, at in places], torch.int64), slots

    def attend(self, x, counts, positions, slots):
        parts = self.linear(x, *self.qkv).split([WIDTH, WIDTH // 2, WIDTH // 2], -1)
        query, key, value = (part.contiguous() for part in parts)
        query, key = npu.npu_mrope(positions, query, key, self.angles, SIZE)
        new = (each.view(-1, KEY_HEADS, SIZE) for each in (key, value))
        npu.npu_scatter_pa_kv_cache(*new, *self.caches, slots, cache_mode="Norm")
        return npu.npu_fused_infer_attention_score(
            query.view(-1, HEADS, SIZE), *(each.flatten(2) for each in self.caches),
            atten_mask=self.mask, block_table=self.table, input_layout="TND", block_size=BLOCK,
            actual_seq_lengths=[counts[0], sum(counts)], actual_seq_lengths_kv=self.lengths,
            num_heads=HEADS, num_key_value_heads=KEY_HEADS, scale=SIZE**-0.5, sparse_mode=3,
        )[0].flatten(1)  # fmt: skip

    def logits(self, words, counts, *places):
        x = torch.embedding(self.words, words)
        mixed = self.linear(
            self.attend(npu.npu_rms_norm(x, self.gamma)[0], counts, *places), *self.out
        )
        normal, _, x = npu.npu_add_rms_norm_quant(x, mixed, self.gamma, self.step, None)
        gated = npu.npu_swiglu(npu.npu_quant_matmul(normal, *self.up, output_dtype=torch.bfloat16))
        x = npu.npu_add_rms_norm(x, self.linear(gated, *self.down), self.gamma)[0]
        return (x @ self.head)[counts[0] - 1 :: counts[1]].contiguous()

    def next_words(self, words, counts):
        logits = self.logits(words, counts, *self.advance(counts))
        return npu.npu_top_k_top_p(logits, ints([0.9] * 2, torch.bfloat16), ints([20] * 2)).argmax(
            -1
        )

    def prefill(self):
        return self.next_words(ints(range(sum(PROMPTS)), torch.int64), PROMPTS)

    def generate(self):
        words = [self.prefill()]
        for _ in range(2):  # The first sequence goes on into a second block.
            words.append(self.next_words(words[-1], [1, 1]))
        return [each.cpu().tolist() for each in words]


def generation():
    with unchecked():
        alone = Decoder().generate()
    return alone, Decoder().generate()


@cache
def prefilled():
    with unchecked():
        decoder = Decoder()
        decoder.prefill()
    return decoder


def faulty(kernel):
    """Each starts from the healthy prompt's cache, whose other slots hold numbers."""
    decoder = prefilled()
    with unchecked():
        decoder.caches = [each.cpu().nan_to_num(0.5).npu() for each in decoder.caches]
    decoder.lengths = PROMPTS
    with control.planted(kernel):
        decoder.next_words(ints([3, 4], torch.int64), [1, 1])


def other_forms():
    """Return how often the host waited, and whether the results are the job's own caches."""
    tokens, slots, table = made(2, KEY_HEADS, SIZE), ints([4800, -1]), ints([[300, 7]])
    plain, tiled = empty_caches(), empty_caches(BLOCKS, 4, BLOCK, 16)
    rope, ranks = made(BLOCKS * 2, BLOCK, 1, 32), made(BLOCKS * 2, BLOCK, 1, 64)
    query, out, lengths = made(1, HEADS, SIZE), made(1, HEADS, SIZE), torch.tensor([1]).int()
    wide, turned, gathered, one = made(1, 1, 256), made(1, 1, 128), made(2, 1, 2, SIZE), ints([1])
    latents = made(2, 1, 1, 96), made(64), made(2, 1, 1, 32), made(2, 1, 1, 32), slots.long()
    with stalled() as blocked:
        atb._npu_reshape_and_cache(tokens, tokens, *plain, slots)
        atb._npu_paged_attention(query, *plain, KEY_HEADS, HEADS, 0.2, table, lengths, out)
        npu.npu_gather_pa_kv_cache(*plain, table, one, *gathered)
        npu.npu_scatter_pa_kv_cache(tokens, tokens, *tiled, slots)
        npu.npu_scatter_nd_update_(ranks.view(-1, 64), slots[:1, None], tokens.view(2, 64)[:1])
        returned = npu.npu_kv_rmsnorm_rope_cache(*latents, rope, ranks, cache_mode="PA")
        npu.npu_fused_infer_attention_score(
            wide, ranks[:, :, 0], ranks[:, :, 0], query_rope=turned, key_rope=rope[:, :, 0],
            block_table=table, block_size=BLOCK, actual_seq_lengths_kv=[20], num_heads=4,
            num_key_value_heads=1, scale=0.1,
        )  # fmt: skip
    return blocked, returned[0].data_ptr() == rope.data_ptr()


def padding_written():
    """No slot is due, and the one that is written lies far from those that are sent."""
    token = made(1, KEY_HEADS, SIZE)
    with control.planted("aclnnScatterPaCache:misindex"):
        npu.npu_scatter_pa_cache(token, ints([-1]), key_cache=empty_caches()[0])


if __name__ == "__main__":
    scenes = {scene.__name__: scene for scene in (generation, other_forms, padding_written)}
    scenes |= {operator: partial(faulty, kernel) for operator, kernel in KERNELS.items()}
    with mock.patch.object(excerpts, "LARGE_TABLE_BYTES", CACHE_BYTES):
        perform(scenes)
