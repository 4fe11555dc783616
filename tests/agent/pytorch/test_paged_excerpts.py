"""Calls on a paged cache that is too large to send, with kernels in PyTorch's own indexing."""

import pytest
import torch
from torch.nn import functional as F

from probe_agent.pytorch.online.excerpts import ExcerptedCall
from probe_agent.pytorch.online.snapshot import Snapshot
from probe_agent.pytorch.operators import Operator
from probe_proto import codec
from probe_proto.call import Site
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.verdict.outcome import Method
from tests.agent.pytorch.test_excerpts import HostDownload
from tests.server.replay.calls import judged, schemas

BLOCKS, BLOCK, SIZE = 4096, 16, 64
both_ways = pytest.mark.parametrize("download", [None, HostDownload])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def caches():
    return torch.randn(2, BLOCKS, BLOCK, 1, SIZE, generator=torch.Generator().manual_seed(0))


def sent(name, written, download, kernel, *args, **kwargs):
    operator = Operator(
        f"npu.{name}.default", name, schemas()[name], True, False, False, frozenset(written)
    )
    cut = ExcerptedCall.of(operator, args, kwargs, download)
    snapshot = Snapshot(operator, *cut.rest, "cpu", set())
    header, buffers = codec.encode(cut.amend(snapshot.finish(Site(), cut.finish(kernel()))))
    return codec.decode(header, b"".join(buffers))


def insight(call, folder):
    return judge_and_diagnose(call, Method(), Destination(str(folder), ""))[0].insight


@both_ways
@pytest.mark.parametrize(("last", "status"), [(9, "pass"), (10, "error")])
def test_attention_sends_the_blocks_in_use(caches, download, last, status, tmp_path):
    (keys, values), query = caches.flatten(3), torch.randn(1, 1, 2 * SIZE)
    table = torch.arange(2000, dtype=torch.int32)[None].index_fill(1, torch.tensor(0), 4000)
    table[0, 1] = 9

    def kernel():
        key, value = (x[[4000, last]].view(1, -1, SIZE)[:, :20] for x in (keys, values))
        whole = torch.cat([key, value], -1)
        return F.scaled_dot_product_attention(query, whole, value, scale=0.1), torch.empty(0)

    call = sent(
        "npu_fused_infer_attention_score", (), download, kernel, query[..., :SIZE], keys, values,
        actual_seq_lengths_kv=[20], block_table=table, query_rope=query[..., SIZE:],
        key_rope=values, scale=0.1, block_size=BLOCK,
    )  # fmt: skip
    assert [excerpt.kept for excerpt in call.excerpts] == [{0: [9, 4000]}] * 3
    assert judged(call)[0] == status
    if status == "error":
        (saved,) = (tmp_path / insight(call, tmp_path)["reproducer"]).parent.glob("call.pt")
        case = torch.load(saved)
        assert case["tensors"][case["kwargs"]["key_rope"]["tensor"]]["shape"] == list(values.shape)


@both_ways
@pytest.mark.parametrize(
    ("written", "said"),
    [
        ({700: 0, 50000: 1}, None),
        ({700: 0, 50000: 1, 30000: None}, None),
        (
            {700: 0, 50001: 1},
            "slot 50001 has changed, which no token names, and slot 50000 has not",
        ),
        ({700: 0, 50016: 1}, "wrong slot, outside the part of the cache that was sent"),
        ({700: 0, 50000: 1, 123: 2}, "wrong slot, outside the part of the cache that was sent"),
        ({700: 0}, "slot 50000 was never written"),
    ],
)
def test_a_token_is_found_in_any_wrong_slot(caches, download, written, said, tmp_path):
    """None stands for what another stream writes meanwhile."""
    own, tokens = caches.clone(), torch.randn(2, 3, 1, SIZE)

    def kernel():
        for slot, token in written.items():
            own.flatten(1, 2)[:, slot] = 1.0 if token is None else tokens[:, token]

    given = *tokens, *own, torch.tensor([700, 50000, -1])
    call = sent("npu_scatter_pa_kv_cache", (2, 3), download, kernel, *given, cache_mode="Norm")
    assert len(call.excerpts[0].kept[0]) <= 9
    assert judged(call)[0] == ("error" if said else "pass")
    assert said is None or said in insight(call, tmp_path)["diagnosis"]
