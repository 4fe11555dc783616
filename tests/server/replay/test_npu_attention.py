"""The kernel here is PyTorch's own attention, one sequence and one spelt-out mask at a time."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from probe_server.replay.npu import attention_layout
from tests.server.replay import calls
from tests.server.replay.calls import DTYPES, altered, gradients, honest, judged, make_call

HEADS, SIZE, SCALE = 4, 8, 0.4
TRIANGLE = torch.ones(64, 64, dtype=torch.bool).triu(1)
PREFIX_TRIANGLE = torch.cat([TRIANGLE, (torch.arange(64) >= 32).expand(32, 64)])


@dataclass
class Case:
    layout: str = "BNSD"
    lengths: tuple = ((6, 9), (6, 9))  # Of each sequence's queries and keys.
    sees: object = lambda b, i, j, d: True  # `d` is how many more keys there are than queries.
    options: dict = field(default_factory=dict)
    mask: object = None  # "whole" for what `sees` says.
    key_heads: int = HEADS
    value_size: int = SIZE
    extras: dict = field(default_factory=dict)  # The shapes of further random arguments.
    version: str = ""

    def visible(self, b):
        queries, keys = self.lengths[b]
        rows = [[self.sees(b, i, j, keys - queries) for j in range(keys)] for i in range(queries)]
        return torch.tensor(rows, dtype=torch.bool).reshape(queries, keys)

    def pack(self, sequences):
        """From a list of [heads, tokens, size]."""
        if self.layout == "TND":
            return torch.cat(sequences, 1).transpose(0, 1)
        spelt = self.layout.replace("H", "ND")
        x = torch.einsum(f"BNSD->{spelt}", torch.stack(sequences))
        return x.flatten(2) if "H" in self.layout else x

    def unpack(self, x, heads, side):
        if self.layout == "TND":
            return x.transpose(0, 1).split([pair[side] for pair in self.lengths], 1)
        x = x.unflatten(2, (heads, -1)) if "H" in self.layout else x
        return torch.einsum(f"{self.layout.replace('H', 'ND')}->BNSD", x)

    def random(self, heads, side, size, dtype):
        return self.pack([torch.randn(heads, n[side], size) for n in self.lengths]).to(dtype)

    def arguments(self, dtype):
        torch.manual_seed(0)
        options = {"head_num": HEADS, "input_layout": self.layout, "scale": SCALE, **self.options}
        options |= {key: torch.randn(shape).to(dtype) for key, shape in self.extras.items()}
        options["atten_mask"] = self.mask
        if isinstance(self.mask, str):
            options["atten_mask"] = ~torch.stack([self.visible(b)[None] for b in (0, 1)])
        if self.layout == "TND":
            for side, key in enumerate(("actual_seq_qlen", "actual_seq_kvlen")):
                ends = [*accumulate(pair[side] for pair in self.lengths), 0]
                options[key] = torch.tensor(ends) if self.version == "_v3" else ends
        shapes = (HEADS, 0, SIZE), (self.key_heads, 1, SIZE), (self.key_heads, 1, self.value_size)
        return [self.random(*shape, dtype) for shape in shapes], options

    def attend(self, query, key, value, pse=None, sink=None, query_rope=None, key_rope=None, **_):
        if query_rope is not None:
            query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
        keys, values = (self.unpack(x, self.key_heads, 1) for x in (key, value))
        results = []
        for b, (q, k, v) in enumerate(zip(self.unpack(query, HEADS, 0), keys, values, strict=True)):
            k, v = (x[torch.arange(HEADS) * self.key_heads // HEADS] for x in (k, v))
            bias = q.new_zeros(HEADS, q.shape[1], k.shape[1])
            if pse is not None and pse.dim() < 4:
                places = torch.arange(q.shape[1], dtype=q.dtype)
                distance = (places[:, None] - places).abs() ** (1 / (self.options["pse_type"] - 1))
                bias = -pse.expand(2, -1)[b, :, None, None] * distance
            elif pse is not None:
                bias = bias + pse[b % len(pse)] * (SCALE if self.options.get("pse_type", 1) else 1)
            bias = bias.masked_fill(~self.visible(b), -torch.inf)
            if sink is not None:  # A key and a value of zeros, with the sink as their bias.
                k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
                bias = torch.cat([bias, sink[:, None, None].expand(-1, q.shape[1], 1)], -1)
            scores = (torch.einsum("nid,njd->nij", q, k) * SCALE + bias).detach()
            peak = scores.amax(-1, keepdim=True)
            total = 1 / scores.softmax(-1).amax(-1, keepdim=True)
            results.append((scaled_dot_product_attention(q, k, v, bias, scale=SCALE), peak, total))
        output, *statistics = map(list, zip(*results, strict=True))
        seeds = (0, 0, 0) if self.version != "_v3" else (torch.tensor([0]), torch.tensor([0]))
        return self.pack(output), *map(self.store, statistics), query.new_empty(0), *seeds

    def store(self, sequences):
        if self.layout != "TND":
            return torch.stack(sequences).repeat(1, 1, 1, 8)
        if self.options.get("softmax_layout"):
            return self.pack(sequences).repeat(1, 1, 8)
        return torch.cat([x.flatten() for x in sequences]).reshape(-1, HEADS, 1).repeat(1, 1, 8)

    def differentiate(self, query, key, value, dy, **options):
        inputs = {"query": query, "key": key, "value": value}
        inputs |= {k: options[k] for k in ("query_rope", "key_rope", "sink") if k in options}

        def run(*values):
            return self.attend(**{**options, **dict(zip(inputs, values, strict=True))})

        found = dict(zip(inputs, gradients(run, dy, *inputs.values()), strict=True))
        rotary = ("query_rope", "key_rope") if self.version == "_v2" else ()
        found["pse"] = torch.randn_like(options["pse"]) if "pse" in options else None
        names = ("query", "key", "value", "pse", *rotary, "sink")
        return tuple(found.get(name, query.new_empty(0)) for name in names)

    def forward(self, dtype, fault=None):
        args, options = self.arguments(dtype)
        kernel = honest(self.attend, dtype, (1, 2))
        name = f"npu_fusion_attention{self.version}"
        return make_call(name, altered(kernel, *fault) if fault else kernel, *args, **options)

    def backward(self, dtype, fault=None):
        args, options = self.arguments(dtype)
        output, peak, total, *_ = honest(self.attend, dtype, (1, 2))(*args, **options)
        options |= {"softmax_max": peak, "softmax_sum": total, "attention_in": output}
        options["scale_value"] = options.pop("scale")
        args.append(self.random(HEADS, 0, self.value_size, dtype))
        kernel = honest(self.differentiate, dtype)
        name = f"npu_fusion_attention_grad{self.version}"
        return make_call(name, altered(kernel, *fault) if fault else kernel, *args, **options)


def sparse(mode, sees, mask=TRIANGLE, layout="BNSD", lengths=((6, 9), (6, 9)), **options):
    return Case(layout, lengths, sees, {"sparse_mode": mode, **options}, mask)


def scattered(b, i, j, d):
    return (b + 3 * i + j * j) % 4 != 1


def blind(b, i, j, d):
    return scattered(b, i, j, d) and (b, i) != (1, 2)


def prefixed(b, i, j, d):
    return j <= i + d or j < (5, 7, 3)[b]


UNEVEN = ((3, 5), (0, 2), (7, 8))
CASES = {
    **{name: Case(name, key_heads=2, value_size=6) for name in ("BNSD", "BSND", "BSH", "SBH")},
    "TND": Case("TND", UNEVEN, key_heads=1),
    "TND statistics": Case("TND", UNEVEN, options={"softmax_layout": "TND"}),
    "no mask, so no mode": Case(options={"sparse_mode": 2, "next_tockens": 0}),
    "mode 0": sparse(0, lambda b, i, j, d: -3 < j - i < 2, "whole", pre_tockens=2, next_tockens=1),
    "mode 0 in TND": sparse(0, lambda b, i, j, d: j <= i, TRIANGLE[:7, :8].byte(), "TND", UNEVEN),
    "mode 1": sparse(1, scattered, "whole", next_tockens=0),
    "mode 2": sparse(2, lambda b, i, j, d: j <= i),
    "mode 3": sparse(3, lambda b, i, j, d: j <= i + d, layout="TND", lengths=UNEVEN),
    "mode 3, blind rows": sparse(3, lambda b, i, j, d: j <= i + d, lengths=((9, 6), (9, 6))),
    "mode 4": sparse(4, lambda b, i, j, d: -3 <= j - i - d <= 1, pre_tockens=3, next_tockens=1),
    "mode 5": sparse(5, prefixed, "whole", prefix=[5, 7]),
    "mode 6": sparse(6, prefixed, PREFIX_TRIANGLE, "TND", UNEVEN, prefix=[5, 7, 3]),
    "mode 7": sparse(
        7, lambda b, i, j, d: j <= i + d - (b == 1) * 2, TRIANGLE, "TND", ((3, 3), (2, 6)),
        pre_tockens=6, next_tockens=-2,
    ),
    "mode 8": sparse(
        8, lambda b, i, j, d: j <= i + (b == 0) * (d + 1), TRIANGLE, "TND", ((3, 4), (5, 6)),
        pre_tockens=4, next_tockens=1,
    ),
    "blind rows": sparse(0, blind, "whole", inner_precise=2),
    "pse": Case(extras={"pse": (2, HEADS, 6, 9)}),
    "pse for each key": Case("BSH", extras={"pse": (2, HEADS, 1, 9)}),
    "sink": Case("SBH", sees=scattered, mask="whole", extras={"sink": (HEADS,)}),
    "v2": Case(
        "TND", UNEVEN, key_heads=2, version="_v2",
        extras={"query_rope": (10, HEADS, 4), "key_rope": (15, 2, 4), "sink": (HEADS,)},
    ),
    "v2, pse not scaled": Case(
        options={"pse_type": 0}, extras={"pse": (1, HEADS, 6, 9)}, version="_v2"
    ),
    "v2, slopes": Case(
        lengths=((7, 7), (7, 7)), options={"pse_type": 2}, extras={"pse": (HEADS,)}, version="_v2"
    ),
    "v2, slopes of the root": Case(
        "TND", ((3, 3), (7, 7)), options={"pse_type": 3}, extras={"pse": (2, HEADS)}, version="_v2"
    ),
    "v3": Case("TND", UNEVEN, version="_v3"),
}  # fmt: skip
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_direction = pytest.mark.parametrize("direction", [Case.forward, Case.backward])


@pytest.mark.parametrize("scores", [1 << 24, 170])
@each_direction
@each_case
def test_the_reference_agrees_with_pytorch_in_blocks_of_any_size(
    case, direction, scores, monkeypatch
):
    monkeypatch.setattr(attention_layout, "_CHUNK_SCORES", scores)
    calls.assert_reference_agrees(direction(case, torch.float64))


@each_case
def test_autograd_can_differentiate_the_forward_reference(case):
    args, options = case.arguments(torch.float64)
    dy = case.random(HEADS, 0, case.value_size, torch.float64)
    call, expected = case.forward(torch.float64), case.differentiate(*args, dy, **options)
    for name, due in zip(("query", "key", "value"), expected, strict=False):
        torch.testing.assert_close(calls.reference_gradient(call, name, dy), due)


@pytest.mark.parametrize("dtype", DTYPES)
@each_direction
@each_case
def test_an_honest_kernel_passes(case, direction, dtype):
    assert judged(direction(case, dtype)) == ("pass", "")


@each_direction
@each_case
def test_a_fault_is_found(case, direction):
    assert judged(direction(case, torch.bfloat16, (0, lambda y: y * 1.1)))[0] == "error"


@pytest.mark.parametrize(
    ("direction", "index"),
    [(Case.forward, 1), (Case.forward, 2), *((Case.backward, i) for i in (1, 2, 4, 5, 6))],
)
def test_a_fault_in_any_output_is_found(direction, index):
    assert judged(direction(CASES["v2"], torch.float32, (index, lambda y: y * 1.001)))[0] == "error"


def test_a_fault_in_forward_is_not_blamed_on_backward():
    """With a wrong sum, an honest backward's gradient of the values is wrong by the same factor."""
    case = CASES["BNSD"]
    args, options = case.arguments(torch.float32)
    output, peak, total, *_ = case.attend(*args, **options)
    options |= {"softmax_max": peak, "softmax_sum": total * 2, "attention_in": output}
    options["scale_value"] = options.pop("scale")

    def kernel(*args, **options):
        return tuple(g if g is None else g / 2 for g in case.differentiate(*args, **options))

    call = make_call(
        "npu_fusion_attention_grad", kernel, *args, torch.randn_like(output), **options
    )
    assert judged(call) == ("pass", "")


def garbage_in(index):
    def change(y):
        y[index] = torch.nan
        return y

    return change


@pytest.mark.parametrize(
    ("careful", "direction", "output", "index", "status"),
    [
        (0, Case.forward, 0, (1, 0, 2), "pass"), (0, Case.forward, 2, (1, 0, 2), "pass"),
        (0, Case.forward, 0, (1, 0, 3), "error"), (0, Case.backward, 0, (1, 0, 2), "pass"),
        (0, Case.backward, 2, (1, 0, 4), "pass"), (0, Case.backward, 2, (0, 0, 4), "error"),
        (2, Case.backward, 2, (1, 0, 4), "error"),
    ],
)  # fmt: skip
def test_what_a_blind_row_leaves_unspecified(careful, direction, output, index, status):
    case = sparse(0, blind, "whole", inner_precise=careful)
    assert judged(direction(case, torch.float32, (output, garbage_in(index))))[0] == status


def test_an_overflowed_gradient_under_a_mask_is_a_skip():
    call = CASES["mode 2"].backward(torch.float16)
    dy = replace(call.args[3], data=b"\x00\x7c" + call.args[3].data[2:])
    status, message = judged(replace(call, args=(*call.args[:3], dy)))
    assert status == "SKIP" and "infinity" in message


def test_tokens_beyond_the_last_sequence_are_not_judged():
    case = CASES["TND statistics"]
    args, options = case.arguments(torch.float32)

    def kernel(*inputs, **options):
        results = case.attend(*(x[:-2] for x in inputs), **options)
        return *(torch.cat([y, y[:2] * torch.nan]) for y in results[:3]), *results[3:]

    padded = [torch.cat([x, x[:2]]) for x in args]
    assert calls.check("npu_fusion_attention", kernel, *padded, **options) == ("pass", "")


@pytest.mark.parametrize(("slope", "status"), [(0, "pass"), (1, "SKIP")])
def test_a_compressed_bias(slope, status, monkeypatch):
    monkeypatch.setattr(attention_layout, "_COMPRESSED_BIAS_ROWS", 4)
    case = sparse(2, lambda b, i, j, d: j <= i, lengths=((9, 9), (9, 9)))
    args, options = case.arguments(torch.float32)
    place = torch.arange(9.0)
    alibi = -(place[:, None] - place).abs() * torch.rand(1, HEADS, 1, 1) + slope * place

    def kernel(*inputs, pse, **options):
        return case.attend(*inputs, pse=alibi)

    found = calls.check("npu_fusion_attention", kernel, *args, pse=alibi[:, :, -4:], **options)
    assert found[0] == status


def test_results_may_go_to_out_arguments():
    case = CASES["v3"]
    args, options = case.arguments(torch.float32)
    results = case.attend(*args, **options)

    def status(name, results, gain, *args, **options):
        def kernel(*args, workspace, out, **given):
            workspace.add_(1)
            return tuple(t.copy_(y * gain) for t, y in zip(out, results, strict=True))

        results = [torch.empty(0) if y is None else y for y in results]
        out = [torch.ones_like(y) for y in results]
        return calls.check(name, kernel, *args, **options, workspace=torch.zeros(9), out=out)[0]

    forward = partial(status, "npu_fusion_attention_v3.out", results)
    assert [forward(gain, *args, **options) for gain in (1, 1.01)] == ["pass", "error"]

    dy = torch.randn_like(results[0])
    backward = partial(
        status, "npu_fusion_attention_grad_v3.out", case.differentiate(*args, dy, **options)
    )
    options |= {"attention_in": results[0], "softmax_max": results[1], "softmax_sum": results[2]}
    options["scale_value"] = options.pop("scale")
    assert [backward(gain, *args, dy, **options) for gain in (1, 1.01)] == ["pass", "error"]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(options={"keep_prob": 0.9}), "dropout mask"),
        (Case(extras={"padding_mask": (2, 9)}), "`padding_mask`"),
        (Case(options={"pse_type": 2}, extras={"pse": (1, HEADS, 1, 1)}, version="_v2"), "`pse`"),
        (sparse(0, scattered, "whole", next_tockens=0), "does not agree"),
        (sparse(2, scattered, ~TRIANGLE), "does not agree"),
        (sparse(9, scattered), "`sparse_mode=9`"),
        (sparse(1, lambda b, i, j, d: False, "whole"), "hides everything"),
    ],
)
@each_direction
def test_what_cannot_be_judged_is_a_skip(case, reason, direction):
    status, message = judged(direction(case, torch.float32))
    assert status == "SKIP" and reason in message
