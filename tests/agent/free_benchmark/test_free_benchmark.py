import csv
import itertools
import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from probe_agent.free_benchmark.settings import MODES
from probe_agent.pytorch.free_benchmark import task as benchmark_task
from probe_proto.config import Section
from probe_proto.errors import UsageError

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")
HEADER = "rank,pert_mode,stage,step,api_name,max_rel,dtype,shape,output_index"


@pytest.fixture
def benchmark(tmp_path):
    """Return a context manager that runs the task, and then has its rows, counts and reasons."""

    @contextmanager
    def run(manual=True, root=(), **task):
        values = {"dump_path": str(tmp_path), "free_benchmark": task, **dict(root)}
        session = benchmark_task.begin(Section(Path("config.json"), "", values), False, manual)
        found = SimpleNamespace(session=session)
        session.resume()
        try:
            yield found
        finally:
            session.close()
        assert not torch._C._len_torch_function_stack()
        if (table := tmp_path / "free_benchmark.csv").exists():
            lines = table.read_text().splitlines()
            assert lines[0] == HEADER
            found.rows = list(csv.DictReader(lines))
            found.names = [row["api_name"] for row in found.rows]
            vars(found).update(json.loads((tmp_path / "free_benchmark_rank0.json").read_text()))
            assert not found.problem

    return run


@contextmanager
def planted(operator, kernel):
    """The fault spares float64, as a device's fault spares the CPU."""
    original = torch.library.get_kernel(operator, "CPU")

    def faulty(keys, *args):
        def honest(*values):
            return original.call_boxed(keys, *values)

        return honest(*args) if args[0].dtype == torch.float64 else kernel(honest, *args)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(operator, faulty, "CPU", with_keyset=True)
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 16, max_norm=3.0)
        self.stem = nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6), nn.ReLU(True))
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.2))
        self.head = nn.Linear(16, 9)

    def forward(self, ids):
        x = self.stem(self.embedding(ids))
        x = x + checkpoint(self.mlp, x, use_reentrant=False)
        scores = (x @ x.mT / 4).masked_fill(torch.ones(6, 6).triu(1) > 0, -torch.inf)
        x = scores.softmax(-1) @ x + x.topk(2).values.prod(-1, keepdim=True) + x.detach().round()
        x[:, 0] = x[:, 1] * 2
        x += functional.scaled_dot_product_attention(*[x.clone()] * 3, is_causal=True)
        return functional.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def train(precision, steps=1):
    torch.manual_seed(0)
    model = Net().to(torch.float32 if precision == "autocast" else getattr(torch, precision))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, foreach=True)
    for _ in range(steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            loss = model(torch.randint(9, (3, 6)))
        loss.backward()
        optimizer.step()
    return [torch.get_rng_state(), *model.state_dict().values()]


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize(
    ("mode", "precision"),
    [
        *itertools.product(MODES, ["bfloat16", "autocast"]),
        *itertools.product(MODES[1:4], ["float32"]),
        ("improve_precision", "float16"),
    ],
)
def test_an_honest_job_gets_no_row_and_is_left_alone(benchmark, mode, precision, stage):
    plain = train(precision)
    with benchmark(pert_mode=mode, fuzz_stage=stage) as found:
        checked = train(precision)
    assert all(map(torch.equal, plain, checked))
    assert found.rows == []
    assert found.counts["consistent"] >= 12
    assert found.reasons["it draws random numbers"]


def scaled_in_halves(honest, *args):
    return honest(*args) * (1.05 if args[0].element_size() == 2 else 1)


def through_bfloat16(honest, *args):
    return honest(*(x.bfloat16() for x in args)).float()


def odd_inputs_off(honest, *args):
    return honest(*args) * (1 + (args[-1].view(torch.int32) & 1) / 1000)


def last_element_stale(honest, *args):
    result = honest(*args)
    result[-1, -1] = result[-1, -2]
    return result


def flickering(honest, *args, calls=itertools.count()):  # noqa: B008
    return honest(*args) * (1 + next(calls) % 2 * 2**-20)


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize(
    ("mode", "dtype", "kernel"),
    [
        ("improve_precision", torch.bfloat16, scaled_in_halves),
        ("improve_precision", torch.float16, scaled_in_halves),
        ("add_noise", torch.float32, through_bfloat16),
        ("bit_noise", torch.float32, odd_inputs_off),
        ("change_value", torch.float32, last_element_stale),
        ("no_change", torch.float32, flickering),
    ],
)
def test_a_faulty_kernel_gets_the_only_row(benchmark, mode, dtype, kernel, stage):
    torch.manual_seed(0)
    x = torch.randn(256, 256).to(dtype).requires_grad_()
    operator = aten.silu.default if stage == "forward" else aten.silu_backward.default
    with planted(operator, kernel), benchmark(pert_mode=mode, fuzz_stage=stage) as found:
        (functional.silu(x * 2) + 1).float().sum().backward()
    (row,) = found.rows
    assert row.pop("max_rel")
    assert list(row.values()) == [
        *("0", mode, stage, "0", f"Functional.silu.0.{stage}"),
        *(str(dtype), "torch.Size([256, 256])", ""),
    ]


@pytest.mark.parametrize("mode", ["add_noise", "bit_noise"])
def test_noise_finds_cancellation_but_not_a_step(benchmark, mode):
    x = torch.linspace(2, 3, 64)
    near, whole = x + 1e-5, torch.arange(2.0, 66)
    with benchmark(pert_mode=mode) as found:
        x - near, whole.floor(), whole.ceil(), x - whole
    assert found.names == ["Tensor.__sub__.0.forward"]


def test_an_overflow_is_a_row_unless_a_mask_asks_for_it(benchmark):
    x, mask = torch.full((4,), -300.0).half(), torch.full((4,), -65504.0).half()
    with benchmark() as found:
        x + mask, x * x
    assert [(row["api_name"], row["max_rel"]) for row in found.rows] == [
        ("Tensor.__mul__.0.forward", "inf")
    ]


def test_noise_keeps_probabilities_in_range(benchmark):
    p = torch.tensor([0.0, 0.3, 1.0])
    with benchmark(pert_mode="bit_noise") as found:
        functional.binary_cross_entropy(p, p)
    assert found.counts == {"consistent": 1, "inconsistent": 0, "fixed": 0, "not_checked": 0}


def test_fix_hands_over_the_raised_result_and_keeps_the_graph(benchmark):
    x = torch.randn(8, 8).bfloat16().requires_grad_()
    expected = functional.silu(x.float()).bfloat16()
    with (
        planted(aten.silu.default, scaled_in_halves),
        benchmark(handler_type="fix", list=["silu"]) as found,
    ):
        y = checkpoint(functional.silu, x, use_reentrant=False)
        y.sum().backward()
    assert torch.equal(y, expected)
    assert x.grad.any()
    assert found.counts["fixed"] >= 1


@pytest.mark.parametrize(
    ("root", "task", "calls"),
    [
        ({}, {}, 6),
        ({"step": [1]}, {}, 3),
        ({}, {"list": ["cos"]}, 2),
        ({}, {"scope": ["Torch.sin.1.forward"]}, 2),
    ],
)
def test_selection(benchmark, root, task, calls):
    x = torch.ones(3)
    with benchmark(root=root, pert_mode="no_change", **task) as found:
        for _ in range(2):
            torch.sin(x), torch.sin(x.view(1, 3)), torch.cos(x)
            found.session.pause()
            torch.cos(x)
            found.session.step()
            found.session.resume()
    assert found.counts["consistent"] == calls


def test_updates_count_the_steps(benchmark):
    with benchmark(False, {"step": [1]}, pert_mode="no_change", list=["conv1d"]) as found:
        train("float32", steps=3)
    assert found.counts["consistent"] == 1


def test_another_rank_writes_nothing(benchmark, tmp_path):
    with benchmark(root={"rank": [1]}, pert_mode="no_change"):
        torch.ones(3).sin()
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_repeated_is_counted_and_runs_once(benchmark):
    calls, x = [], torch.rand(4, 4)
    with torch.library._scoped_library("mine", "DEF") as library:
        library.define("note(Tensor x) -> Tensor")
        library.impl("note", lambda x: calls.append(1) or x.clone(), "CPU")
        sparse = x.to_sparse()
        with benchmark(pert_mode="no_change") as found:
            torch.ops.mine.note(x), sparse.sin(), torch.vmap(torch.sin)(x)
            x.bernoulli(generator=torch.Generator())
            with pytest.raises(RuntimeError, match="size of tensor"):
                x + torch.ones(3)
            with torch.inference_mode():
                x.cos().add_(1)
    assert calls == [1]
    assert sorted(found.reasons.values()) == [1, 1, 1, 1]
    assert found.counts["consistent"] == 2


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"pert_mode": "noise"}, "choose from improve_precision"),
        ({"handler_type": "fix", "pert_mode": "add_noise"}, "improve_precision or to_cpu"),
        ({"handler_type": "fix", "fuzz_stage": "backward"}, "set fuzz_stage to forward"),
        ({"fuzz_device": "cpu"}, "set pert_mode to to_cpu"),
        ({"scope": ["a"], "list": ["b"]}, "keep one"),
    ],
)
def test_a_bad_setting_is_refused(benchmark, task, message):
    with pytest.raises(UsageError, match=message), benchmark(**task):
        pass


def test_a_failure_of_ours_logs_its_traceback_and_spares_the_job(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(benchmark_task, "computes", None)
    file = Section(Path("config.json"), "", {"dump_path": str(tmp_path)})
    session = benchmark_task.begin(file, False, False)
    try:
        assert torch.ones(2).mul(3).tolist() == [3, 3]
    finally:
        session.close()
    said = capfd.readouterr().err
    assert "the free benchmark is off" in said and said.count("Traceback") == 1


def test_a_misspelt_key_gets_the_nearest(benchmark, capfd):
    with benchmark(pert_mod="add_noise"):
        pass
    assert "did you mean pert_mode?" in capfd.readouterr().err
