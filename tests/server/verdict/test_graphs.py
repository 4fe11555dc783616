"""Graphs are judged against eager's kernels, which round each step, and against a fused run."""

import json
from dataclasses import replace

import pytest
import torch
import torch._inductor.inductor_prims as inductor_prims
import torch.nn.functional as F
from torch import nn

from probe_proto import graph
from probe_proto.call import Call, Tensor, leaves
from probe_proto.graph import INPUT, OPAQUE, Graph, Node, Ref
from probe_server.replay import templates
from probe_server.replay.skip_reasons import is_failure
from probe_server.verdict import graphs
from probe_server.verdict.graphs import TOO_WIDE
from probe_server.verdict.judge import judge
from probe_server.verdict.outcome import Method
from tests.server.replay import test_npu_operators as npu
from tests.support.graph_calls import as_graph, graph_call, with_gradients
from tests.support.recorder import record

aten, prims = torch.ops.aten, torch.ops.prims
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows_of(*given, method=None, **options):
    return judge(graph_call(*given, **options), method or Method())


def statuses(rows):
    return [row.status.value for row in rows]


def unrounded(function):
    """Return a device that keeps all it computes in float32, and rounds only what it stores."""

    def device(*inputs):
        dtypes = [result.dtype for result in leaves(function(*inputs))]
        wide = function(*(x.float() if x.is_floating_point() else x for x in inputs))
        return [result.to(dtype) for result, dtype in zip(leaves(wide), dtypes, strict=True)]

    return device


def changed(function, change, at=0):
    def device(*inputs):
        results = list(leaves(function(*inputs)))
        results[at] = change(results[at].clone())
        return results

    return device


def norm(x, y):
    total = x + y
    return total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * y, total


SMOOTH = {
    "norm": norm,
    "softmax": lambda x, y: (x * 2 + y).softmax(-1),
    "gate": lambda x, y: F.silu(x) * y + F.gelu(y),
    "product": lambda x, y: (x @ y.T).mul(0.1).tanh() @ y,
    "sum": lambda x, y: (x * y).sum(0),
    "pool": lambda x, y: F.avg_pool2d((x * y)[None], 3, 2, 1),
    "small values": lambda x, y: (x * 0.01).expm1() * y,
    "mask": lambda x, y: torch.where(x * y + x > 0.3, y, 0) * 1.7,
}
JUMPS = {
    "comparison": lambda x, y: (x * 1.3 - y > 0.1, (x * 1.3 + y) / 3),
    "mask of a sum": lambda x, y: torch.where(x * 0.7 + y * 1.1 <= 0, 0, y).sum(0),
    "argmax": lambda x, y: (x.tanh() * 3 + y.tanh()).argmax(-1),
    "gather of the largest": lambda x, y: y.gather(1, (x.tanh() * 3).topk(4)[1]),
    "pool": lambda x, y: F.max_pool2d((x * 1.1 + y).relu()[None], 3, return_indices=True),
    "floor": lambda x, y: (x * 3.3 + y).floor() * y,
    "whole numbers": lambda x, y: (x * 1.7 + y).round().to(torch.int8),
    "eight bits": lambda x, y: (x * 1.7 + y).to(torch.float8_e4m3fn).to(x.dtype) * y,
    "cast out of range": lambda x, y: (x * 1e3).to(torch.int8),
    "overflow": lambda x, y: 1 / (x * 30).exp().to(torch.float16).to(x.dtype),
}


def pair(dtype):
    return [torch.randn(96, 128).to(dtype) for _ in range(2)]


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("name", SMOOTH)
def test_honest_runs_pass_and_three_per_cent_do_not(name, dtype):
    function, inputs = SMOOTH[name], pair(dtype)
    for device in function, unrounded(function):
        assert set(statuses(rows_of(function, *inputs, device=device))) == {"pass"}
    scaled = changed(unrounded(function), lambda t: t * 1.03)
    first, *others = rows_of(function, *inputs, device=scaled)
    assert statuses([first]) == ["error"] and "it comes from" in first.message
    assert set(statuses(others)) <= {"pass"}


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("name", JUMPS)
def test_either_side_of_a_jump_is_no_fault(name, dtype):
    function, inputs = JUMPS[name], pair(dtype)
    for device in function, unrounded(function):
        for row in rows_of(function, *inputs, device=device):
            assert not row.status.is_fault and not row.failed, row.message


@pytest.mark.parametrize("name", ["comparison", "mask of a sum", "argmax", "whole numbers"])
def test_a_fault_beside_jumps_is_found(name):
    device = changed(JUMPS[name], lambda t: t.roll(1, -1))
    assert statuses(rows_of(JUMPS[name], *pair(BF16), device=device))[0] == "error"


@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, 1.0])
def test_one_wrong_element_is_found(wrong):
    device = changed(norm, lambda t: t.put(torch.tensor(77), t.flatten()[77] + wrong))
    assert statuses(rows_of(norm, *pair(BF16), device=device)) == ["error", "pass"]


@pytest.mark.parametrize("change", [lambda t: t.double(), lambda t: t[1:]])
def test_a_wrong_form_is_found(change):
    first = rows_of(norm, *pair(torch.float32), device=changed(norm, change))[0]
    assert first.message.startswith("wrong") and statuses([first]) == ["error"]


def test_what_follows_a_faulty_output_is_judged_from_that_output():
    def device(x, y):
        first = x.exp() * 1.03
        return first, first.sqrt() + y

    def function(x, y):
        return (first := x.exp()), first.sqrt() + y

    rows = rows_of(function, *pair(torch.float32), device=device)
    assert statuses(rows) == ["error", "pass"] and rows[0].message.endswith("comes from exp")


def test_the_least_of_whole_numbers_has_one_answer():
    rows = rows_of(torch.min, torch.arange(3, 9).byte(), device=lambda x: x.min() * 0)
    assert statuses(rows) == ["error"]


def test_an_index_that_is_exact_in_floats_gets_no_slack():
    def upsampled(x, shift=0):
        return x[((torch.arange(shift, 64 + shift) + 0.0) * 0.5).long() % 32] * 1.1

    rows = rows_of(lambda x: upsampled(x), torch.randn(32, 8), device=lambda x: upsampled(x, 1))
    assert statuses(rows) == ["error"]


def test_a_deep_graph_is_not_passed_on_an_allowance_that_means_nothing():
    def chaotic(x):
        for _ in range(12):
            x = (x * 3.1).sin()
        return x

    (row,) = rows_of(chaotic, torch.randn(500).to(BF16))
    assert statuses([row]) == ["SKIP"] and row.message == TOO_WIDE


def writes(state, rows, other):
    half = state.view(2, 3, 16)[1].T
    state[rows] = state * 3
    half.add_(other[:16, :3]).relu_()
    state += state.flip(0)
    scratch = torch.empty(6, 16)
    torch.mul(state, 2, out=scratch)
    scratch.unsqueeze_(0).transpose_(0, 1)
    torch._foreach_mul_([scratch, other], 0.5)
    return half + 1, scratch


def test_writes_reach_views_and_inputs():
    inputs = torch.randn(6, 16), torch.arange(6), torch.randn(20, 4)
    assert statuses(rows_of(writes, *inputs)) == ["pass"] * 4

    def forgetful(state, rows, other):
        return writes(state, rows, other.clone())

    assert statuses(rows_of(writes, *inputs, device=forgetful)) == ["pass"] * 3 + ["error"]


def test_inputs_that_share_memory_see_each_others_writes():
    def function(first, second):
        first.mul_(2)
        return second + 1

    memory = torch.randn(50)
    assert set(statuses(rows_of(function, memory[:40], memory[10:]))) == {"pass"}
    stale = lambda first, second: function(first, second.clone())  # noqa: E731
    assert "error" in statuses(rows_of(function, memory[:40], memory[10:], device=stale))


def test_an_input_that_should_not_change_is_watched():
    device = lambda x: (x + 1, x.zero_())[0]  # noqa: E731
    assert statuses(rows_of(lambda x: x + 1, torch.randn(9), device=device)) == ["pass", "error"]


def test_a_new_result_may_not_share_a_changed_inputs_memory():
    def function(x):
        return x.copy_(x + 1)[1:], x.clone()

    assert set(statuses(rows_of(function, torch.randn(9)))) == {"pass"}
    rows = rows_of(function, torch.randn(9), device=lambda x: (function(x)[0], x))
    assert statuses(rows) == ["pass", "error", "pass"] and "memory of input 0" in rows[1].message


def test_sizes_may_be_symbolic():
    def function(x):
        return x.reshape(x.shape[0] * 2, x.shape[1] // 2)[1:] / x.shape[1] ** 0.5

    rows = rows_of(function, torch.randn(5, 6), tracing={"tracing_mode": "symbolic"})
    assert statuses(rows) == ["pass"]


def test_only_what_depends_on_an_unseen_draw_is_skipped():
    def function(x):
        kept = torch.rand_like(x) > 0.5
        return x * torch.rand_like(x), kept, x.exp() * kept, x.sin()

    rows = rows_of(function, torch.randn(99))
    assert statuses(rows) == ["SKIP", "SKIP", "pass", "pass"]
    assert "`rand_like`: it is random" in rows[0].message and not rows[0].failed
    device = changed(function, lambda t: t * 1.03, at=2)
    assert statuses(rows_of(function, torch.randn(99), device=device))[2] == "error"


def test_inductors_own_operators_are_known():
    def function(x):
        window = [3, 2], [2, 1], [1, 0], [1, 2]
        pooled, offsets = inductor_prims._low_memory_max_pool_with_offsets(x, *window, False)
        to_indices = inductor_prims._low_memory_max_pool_offsets_to_indices
        steps = prims.iota(9, start=2, step=3, dtype=torch.int64, device="cpu", requires_grad=False)
        narrow = prims.convert_element_type(prims.rev(x, [1]) * steps, BF16)
        return (
            pooled, offsets, to_indices(offsets, window[0], [8, 9], *window[1:]), narrow,
            inductor_prims.fma(x, x, x), *inductor_prims.prepare_softmax_online(x, 1),
            prims.var(x, [0, 2], 1), prims.sum(x, [1]), prims.div(steps, -steps.flip(0)),
            torch.ops.mkldnn._linear_pointwise(x, x[0, 0], x[0, 0, 0, :8], "gelu", [], "tanh"),
        )  # fmt: skip

    assert statuses(rows_of(function, torch.randn(2, 3, 8, 9))) == ["pass"] * 11


@pytest.mark.parametrize("case", npu.CASES, ids=lambda case: case.name)
def test_a_fused_operator_is_judged_by_its_reference(case):
    def judged(*fault):
        return statuses(judge(as_graph(npu.call_of(case, torch.float32, *fault)), Method()))

    assert set(judged()) == {"pass"}
    first = npu.judged_outputs(case)[0]
    assert set(judged((first, lambda y: y * 1.1 if y.is_floating_point() else y ^ 3))) != {"pass"}


def test_a_chips_habit_is_a_warning():
    function = lambda x: F.gelu(x * 2) + 1  # noqa: E731
    device = lambda x: F.gelu(x * 2, approximate="tanh") + 1  # noqa: E731
    x = torch.randn(999)
    (row,) = rows_of(function, x, device=device, precision={"chip": "Ascend910B1"}, fused=False)
    assert statuses([row]) == ["warning"] and "tanh form" in row.habit
    assert statuses(rows_of(function, x, device=device)) == ["error"]


def transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
    return nn.Sequential(nn.Embedding(40, 32), layer, nn.Linear(32, 40)), torch.randint(40, (2, 12))


def convolutional():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Conv2d(8, 8, 3)), torch.randn(4, 3, 12, 12)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("make", [transformer, convolutional])
def test_a_training_step_passes_and_a_wrong_gradient_does_not(make, dtype):
    model, x = make()
    x = x.to(dtype) if x.is_floating_point() else x
    function, state = with_gradients(model.to(dtype), lambda m, x: m(x).logsumexp(-1).mean())
    rows = rows_of(function, *state, x)
    assert all(row.message in ("", TOO_WIDE) for row in rows), [row.message for row in rows]
    assert statuses(rows).count("pass") >= len(rows) * 0.7
    last = len(list(model.parameters())) - 1
    gain = 1.001 if dtype == torch.float32 else 1.25
    rows = rows_of(function, *state, x, device=changed(function, lambda t: t * gain, last))
    assert [at for at, row in enumerate(rows) if row.status.is_fault] == [last]


def test_the_other_standards_apply():
    (row, _) = rows_of(norm, *pair(BF16), method=Method("msprobe", three_way=True))
    assert row.three_way is not None and row.metrics.cosine > 0.999


def test_one_kernel_of_a_replayed_graph_is_an_ordinary_call():
    (call,) = record(torch.ones(3).exp)
    assert statuses(judge(replace(call, operator=f"graph.{call.operator}"), Method())) == ["pass"]
    assert {"compiled", "graph"} <= set(templates.references())


def handmade(*nodes, schemas=()):
    held = Tensor("float32", (2,), (1,), bytes(8))
    nodes = (Node("x", INPUT, dtypes=("float32",)), *nodes)
    made = Graph(nodes, (Ref(len(nodes) - 1),), dict(schemas))
    kwargs = {graph.KEYWORD: graph.to_tensor(made)}
    return Call("compiled.graph", args=(held,), kwargs=kwargs, result=[held])


@pytest.mark.parametrize(
    ("operator", "args"),
    [
        ("aten.from_file.default", ("FILE", True, 2)),
        ("aten.save.default", (Ref(0), "FILE")),
        ("aten.set_.source_Tensor", (Ref(0), Ref(0))),
        ("aten.resize_.default", (Ref(0), [2])),
        ("aten.as_strided.default", (Ref(0), [2], [1 << 40])),
        ("aten.view.default", (Ref(0), [3])),
        ("Torch.save", (Ref(0), "FILE")),
        ("graph.aten.mm.default", (Ref(0), Ref(0))),
        ("mylib.unknown.default", (Ref(0),)),
        (OPAQUE, ("cond", Ref(0))),
        ("prims.rev.default.__class__.__init__", (Ref(0), [0])),
        ("mul", ([1], 1 << 40)),
        ("pow", (9, 1 << 60)),
        ("mul", ("text", 1 << 40)),
    ],
)
def test_a_node_may_run_only_what_a_call_may(operator, args, tmp_path):
    args = tuple(str(tmp_path / "file") if value == "FILE" else value for value in args)
    schema = "a::b(Tensor a, int[] dims) -> Tensor"
    schemas = {} if operator.startswith("aten") else {operator: schema}
    call = handmade(Node("y", operator, args, dtypes=("float32",)), schemas=schemas)
    rows = judge(call, Method())
    assert set(statuses(rows)) == {"SKIP"} and "out of memory" not in rows[0].message
    assert not list(tmp_path.iterdir())


def test_whole_numbers_that_nothing_wrote_may_be_any():
    def function(x):
        held = torch.empty(16, dtype=torch.int64)
        held[:14] = x
        return held * 2

    def device(*first):
        return lambda x: torch.cat([x[:1] + torch.tensor(first), x[1:], x[:2] - (1 << 47)]) * 2

    x = torch.arange(14)
    assert statuses(rows_of(function, x, device=device(0))) == ["pass"]
    assert statuses(rows_of(function, x, device=device(1))) == ["error"]


@pytest.mark.parametrize("hidden", [False, True])
def test_what_is_not_judged_of_hidden_kernels_leaves_a_gap(hidden):
    def gaps(function, *inputs):
        call = graph_call(function, *inputs)
        call.kwargs = {**call.kwargs, graph.HIDDEN: hidden}
        return [row.failed for row in judge(call, Method()) if row.status.value == "SKIP"]

    def wide(x):
        return (x * 1.1 + 300) - 300

    x = torch.randn(99).to(BF16)
    assert gaps(lambda x: (x + 1, torch.rand_like(x)), x) == gaps(wide, x) == [hidden]
    assert gaps(lambda x: (x + 1, wide(x)), x) == [False]
    # A mask at the right rate says nothing of the kernels.
    assert gaps(lambda x: (aten.bernoulli.p(x > 0, 0.5), wide(x)), x) == [hidden]


def test_a_graph_gets_only_so_much_time():
    (row,) = rows_of(torch.exp, torch.ones(3), method=Method(call_seconds=-1000))
    assert row.failed and "too long" in row.message


def test_a_graph_that_does_not_fit_its_call_leaves_a_gap():
    text = json.dumps({"version": 1}).encode()
    damaged = {graph.KEYWORD: Tensor("uint8", (len(text),), (1,), text)}
    for change in {"args": ()}, {"result": []}, {"kwargs": damaged}:
        (row,) = judge(replace(handmade(), **change), Method())
        assert is_failure(row.message) and "cannot be read" in row.message


@pytest.mark.parametrize("wrong", [None, 0, 5])
def test_a_graph_that_exceeds_the_memory_gets_the_same_verdicts_in_blocks(monkeypatch, wrong):
    model = nn.Sequential(nn.Linear(300, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 4))
    function, state = with_gradients(model, lambda run, x: run(x).square().mean())
    device = None if wrong is None else changed(function, lambda t: t * 1.01, wrong)
    call = graph_call(function, *state, torch.randn(8, 300), device=device)
    expected = ["error" if at == wrong else "pass" for at in range(7)]
    assert statuses(judge(call, Method())) == expected
    monkeypatch.setattr(graphs, "_memory", lambda: 1 << 20)
    assert statuses(judge(call, Method())) == expected
