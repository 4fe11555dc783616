"""Routing on a 310P, and routing and rotary calls that are as large as a prompt's."""

import pytest
import torch

from probe_server.replay import templates
from probe_server.replay.tiling import grid
from tests.server.replay.calls import altered, check, gradients, judged, make_call

TOKENS, CHOICES, FEATURES, EXPERTS = 24, 2, 64, 4
ROWS = TOKENS * CHOICES


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def unpermute(rows, places, probs):
    return (rows[places.long()].view(*probs.shape, -1) * probs[..., None]).sum(1)


def expand(x, experts, quant_mode=-1, **options):
    order = experts.flatten().argsort(stable=True)
    rows = x[order // CHOICES]
    scales = rows.abs().amax(1) / 127
    rows = (rows / scales[:, None]).round().char() if quant_mode == 1 else rows
    return rows, order.argsort().int(), experts.flatten().bincount(minlength=EXPERTS), scales


def chosen():
    return torch.rand(TOKENS, EXPERTS).argsort()[:, :CHOICES].int()


@pytest.mark.parametrize(
    ("counted", "experts", "status"),
    [(torch.cumsum, [0, 4], "pass"), (torch.add, [0, 4], "error"), (torch.cumsum, [4, 8], "SKIP")],
)
def test_a_310p_gives_the_ends_of_all_experts_whatever_is_asked(counted, experts, status):
    kernel = altered(expand, 2, lambda counts: counted(counts, 0).int())
    options = {"expert_num": EXPERTS, "active_expert_range": experts, "expert_tokens_num_type": 1}
    x = torch.randn(TOKENS, FEATURES)
    assert check("npu_moe_init_routing_v2", kernel, x, chosen(), **options)[0] == status


def t(*shape):
    return torch.randn(shape)


def places():
    return torch.randperm(ROWS).int()


def permute(x, experts):
    return expand(x, experts)[:2]


def unpermute_backward(rows, grad, places, probs):
    return gradients(lambda rows, probs: unpermute(rows, places, probs), grad, rows, probs)


def finalize(rows, skip, skip2, bias, probs, places, experts, mode):
    return unpermute(rows, places, probs) + skip + (bias[experts] * probs[..., None]).sum(1)


def turn(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def turn_in_place(query, key, cos, sin):
    return query.copy_(turn(query, cos, sin)), key.copy_(turn(key, cos, sin))


def by_position(positions, query, key, table, size):
    cos, sin = (half.repeat(1, 2)[:, None] for half in table[positions].chunk(2, 1))
    return tuple(turn(x.view(len(x), -1, size), cos, sin).flatten(1) for x in (query, key))


def join(sums, parts, kind):
    sums = torch.stack(sums)
    return (sums.softmax(0)[..., None] * torch.stack(parts)).sum(0), sums.logsumexp(0)


_COUNTED = {"expert_num": EXPERTS, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
# The operator, its kernel, how many of its results are judged, and its arguments.
LARGE = {
    "expand": ("npu_moe_init_routing_v2", expand, 3,
               lambda: (t(TOKENS, FEATURES), chosen(), _COUNTED)),
    "expand_int8": ("npu_moe_init_routing_v2", expand, 4,
                    lambda: (t(TOKENS, FEATURES), chosen(), {**_COUNTED, "quant_mode": 1})),
    "permute": ("npu_moe_token_permute", permute, 2, lambda: (t(TOKENS, FEATURES), chosen(), {})),
    "permute_backward": (
        "npu_moe_token_permute_grad",
        lambda x, grad, experts, places: unpermute(grad, places, torch.ones(TOKENS, CHOICES)), 1,
        lambda: (t(TOKENS, FEATURES), t(ROWS, FEATURES), chosen(), places(), {})),
    "unpermute": ("_npu_moe_token_unpermute", lambda *args: (unpermute(*args), args[0]), 1,
                  lambda: (t(ROWS, FEATURES), places(), t(TOKENS, CHOICES), {})),
    "unpermute_backward": (
        "npu_moe_token_unpermute_grad", unpermute_backward, 2,
        lambda: (t(ROWS, FEATURES), t(TOKENS, FEATURES), places(), t(TOKENS, CHOICES), {})),
    "finalize": ("npu_moe_finalize_routing", finalize, 1, lambda: (
        t(ROWS, FEATURES), t(TOKENS, FEATURES), None, t(EXPERTS, FEATURES), t(TOKENS, CHOICES),
        places(), chosen(), 2, {})),
    "rotary": ("npu_rotary_mul", turn, 1, lambda: (t(2, 32, 4, 8), *t(2, 1, 32, 1, 8), {})),
    "rotary_in_place": ("npu_apply_rotary_pos_emb", turn_in_place, 2,
                        lambda: (t(1, 32, 4, 8), t(1, 32, 2, 8), *t(2, 1, 32, 1, 8), {})),
    "mrope": ("npu_mrope", by_position, 2,
              lambda: (torch.randint(9, (48,)), t(48, 32), t(48, 16), t(9, 8), 8, {})),
    "join": ("npu_attention_update", join, 2, lambda: ([*t(2, 128)], [*t(2, 128, 8)], 1, {})),
}  # fmt: skip


def one_wrong(y):
    y = y.clone(memory_format=torch.contiguous_format)
    y.view(-1)[y.numel() * 2 // 3] += 3
    return y


@pytest.mark.parametrize("case", LARGE)
def test_a_large_call_is_checked_in_blocks(monkeypatch, case):
    monkeypatch.setattr(grid, "LARGE", 3000)
    name, kernel, results, arguments = LARGE[case]

    def call(kernel):
        *args, options = arguments()
        return make_call(name, kernel, *args, **options)

    right = call(kernel)
    assert len(grid.grids_of(next(templates.replays(right)))[0]) > 2
    assert judged(right) == ("pass", "")
    for index in range(results):
        assert judged(call(altered(kernel, index, one_wrong)))[0] == "error"
