"""The watch's records, as a real agent in this process leaves them in a shared folder."""

import math
import weakref
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from probe_agent import Agent
from probe_agent.online.watch import plan
from probe_agent.pytorch.online.watch import tensors
from tests.support.poisoned import Network, at, loss_of, nan, train
from tests.support.recorder import Recorder
from tests.support.watch_records import Watched, watched


@pytest.fixture
def watching(tmp_path):
    @contextmanager
    def run(**options):
        records, folder = Watched(), tmp_path / str(len(list(tmp_path.iterdir())))
        with Agent(nfs_path=folder, **options):
            yield records
        vars(records).update(vars(watched(folder)[0]))
        assert not records.gaps

    return run


def test_each_step_has_its_loss_and_gradient_norm_and_the_weights_do_not_change(watching):
    norms, plain = [], Network()
    optimizer = torch.optim.SGD(plain.parameters(), 0.01)
    optimizer.register_step_pre_hook(
        lambda *_: norms.append(torch.nn.utils.get_total_norm(p.grad for p in plain.parameters()))
    )
    losses = train(plain, 40, optimizer=optimizer)
    with watching() as records:
        train(model := Network(), 40)
    assert [each.step for each in records.readings] == list(range(40))
    assert [each.loss for each in records.readings] == [loss.item() for loss in losses]
    assert [each.gradient_norm for each in records.readings] == pytest.approx(
        [norm.item() for norm in norms], rel=1e-5
    )
    assert not (records.anomalies or records.unwatched or records.partly)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert not any(parameter._backward_hooks for parameter in model.parameters())


@pytest.mark.parametrize(
    ("coverage", "where", "expected"),
    [
        ("sample", "in_forward", ("forward", "layers.1", "output")),
        ("sample", "in_backward", ("backward", "layers.1", "input_gradient")),
        ("all", "in_forward", ("forward", "layers.1", "intermediate")),
        ("all", "in_backward", ("backward", "layers.1", "intermediate_gradient")),
    ],
)
def test_a_nan_is_placed_and_a_job_that_stays_nan_sends_little(watching, coverage, where, expected):
    model = Network()
    with watching(coverage=coverage) as records:
        train(model, 12, at(3, model.layers[1], where, nan))
    assert records.first == (3, "non_finite", *expected)
    assert [each.step for each in records.anomalies] == [3, 4, 5]
    assert math.isnan(records.readings[-1].loss)


def llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=3, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_llamas_layer_is_named_with_or_without_checkpoints(watching, reentrant):
    model = llama().train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = torch.optim.AdamW(model.parameters())
    with watching(steps="9") as records:
        for step in range(4):
            if step == 3:
                model.model.layers[1].mlp.register_full_backward_hook(lambda _, g, __: (nan(g[0]),))
            tokens, mask = torch.randint(50, (2, 8)), torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
            model(input_ids=tokens, attention_mask=mask, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert records.first == (3, "non_finite", "backward", "model.layers.1", "input_gradient")
    assert len(records.readings) == 4


@pytest.mark.parametrize("reads_updates", [True, False])
def test_a_nan_that_the_update_makes_is_the_optimizers(watching, monkeypatch, reads_updates):
    if not reads_updates:
        monkeypatch.setattr(plan.Plan, "next_pass", lambda _: plan.BASIC)
    model = Network()
    optimizer = torch.optim.Adam(model.parameters())

    def spoil(step, batch):
        if step == 4:
            optimizer.state[model.layers[2].up.bias]["exp_avg_sq"][0] = -1e9

    with watching() as records:
        train(model, 7, spoil, optimizer)
    assert records.first == (4, "non_finite", "optimizer", "layers.2.up", "parameter")


def test_a_spike_is_placed_and_the_next_two_steps_are_checked_closely(watching):
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    with watching() as records:
        train(model, 60, at(40, model.layers[2], "in_forward", lambda x: x * 300), optimizer)
    assert records.first == (40, "spike", "forward", "layers.2", "output")
    (anomaly,) = records.anomalies
    first = anomaly.trail[anomaly.first]
    assert 1 < first.usual < 10 < first.value
    products = Counter(step for step, operator in records.calls if operator == "aten.addmm.default")
    assert products[41] == products[42] == 8


def scaled_steps(model, steps, scaler, before=lambda step, batch: None, optimized=None):
    optimizer = torch.optim.SGD((optimized or model).parameters(), 0.01)
    for step in range(steps):
        before(step, batch := torch.randn(32, 16))
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def test_the_overflows_that_a_scaler_expects_are_no_anomaly(watching):
    model = Network()
    scaler = torch.amp.GradScaler("cpu", init_scale=3e8, growth_interval=3)
    with watching() as records:  # The other gradients are never cleared, and stay infinite.
        scaled_steps(model, 80, scaler, optimized=model.head)
    skipped = [each for each in records.readings if each.overflow_expected]
    assert len(skipped) > 20 and not records.anomalies
    assert all(0 < each.loss < 10 for each in records.readings)
    assert all(each in skipped or 0 < each.gradient_norm < 30 for each in records.readings)


def test_a_nan_in_forward_is_an_anomaly_under_a_scaler_and_so_is_skipping_for_ever(watching):
    model = Network()

    def spoil(step, batch):
        model.layers[0].in_forward = nan if step == 8 else None
        model.layers[2].in_backward = nan if step >= 20 else None

    with watching() as records:
        scaled_steps(model, 70, torch.amp.GradScaler("cpu"), spoil)
    places = [(each.step, each.trail[each.first].module) for each in records.anomalies]
    assert places == [(8, "layers.0"), (20, "layers.2")]


def test_a_loss_scale_of_the_jobs_own_is_recognised(watching):
    """As DeepSpeed and Megatron do it: a product, and no update after an overflow."""
    model, scale = Network().half(), 2.0**30
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watching() as records:
        for _ in range(40):
            (loss_of(model, torch.randn(32, 16).half()) * scale).backward()
            if all(each.grad.isfinite().all() for each in model.parameters()):
                optimizer.step()
            else:
                scale /= 2
            optimizer.zero_grad()
    assert records.readings[0].overflow_expected and not records.anomalies
    assert all(0 < each.loss < 10 for each in records.readings)


def test_masks_and_a_nan_that_the_loss_leaves_out_are_no_anomaly(watching):
    class Masked(Network):
        fill = 0.0

        def forward(self, x, mask):
            return super().forward(x).masked_fill(mask < 0, self.fill)

    model = Masked()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    fills = [-math.inf, torch.finfo().min, -1e9]
    with watching() as records:
        for step in range(60):
            mask = torch.zeros(32, 1)
            mask[:4] = model.fill = fills[step % 3] if step > 30 else 0.0
            with torch.no_grad():
                model(torch.randn(32, 16), mask)
            model.fill = math.nan
            model(torch.randn(32, 16), mask)[4:].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(records.readings) == 60 and not records.anomalies


def test_a_batch_that_the_job_skips_for_its_nan_is_an_anomaly(watching):
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watching() as records:
        for number in range(8):
            loss = loss_of(model, torch.randn(32, 16) / (number != 5))
            if loss.isfinite():
                loss.backward()
                optimizer.step()
    assert records.first == (5, "non_finite", "input", "Network", "input")


def test_micro_batches_make_one_reading(watching):
    model, losses = Network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watching() as records:
        for _ in range(4):
            losses.append(loss_of(model, torch.randn(32, 16)))
            torch.autograd.grad(losses[-1], model.head.weight, retain_graph=True)
            losses[-1].backward()
        optimizer.step()
    (reading,) = records.readings
    norm = torch.nn.utils.get_total_norm(each.grad for each in model.parameters())
    assert reading.loss == pytest.approx(sum(losses).item() / 4)
    assert reading.gradient_norm == pytest.approx(norm.item())


def test_a_job_with_no_module_has_its_steps_read(watching):
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.0)
    with watching() as records:
        for step in range(30):
            (weight * (math.inf if step == 25 else step + 1)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [each.loss for each in records.readings[:25]] == list(range(4, 104, 4))
    assert records.readings[20].gradient_norm == 42
    assert records.first == (25, "non_finite", "forward", "", "loss")


def test_with_no_credit_the_loss_is_still_read_and_the_rest_is_counted(watching, monkeypatch):
    monkeypatch.setattr(plan, "HEAD_START_SECONDS", 0.0)
    monkeypatch.setattr(plan, "_REVISION_SECONDS", 0.0)
    model = Network()
    with watching(budget=0.001) as records:
        train(model, 50, at(45, model.layers[1], "in_forward", nan))
    assert [each.step for each in records.readings] == list(range(50))
    assert records.first == (45, "non_finite", "forward", "", "loss")
    assert len(records.partly) == 3 and all(40 < steps < 50 for steps in records.partly.values())


def test_it_can_be_turned_off_and_the_steps_are_then_counted(watching):
    model = Network()
    with watching(no_watch=True) as records:
        train(model, 5, at(2, model.layers[1], "in_forward", nan))
    assert records.unwatched == {"the watch was turned off": 5}
    assert not (records.readings or records.anomalies)


def test_its_kernels_are_seen_by_no_mode_and_it_keeps_no_tensor_alive(watching):
    def observed():
        model, outputs = Network(), []
        model.layers[0].register_forward_hook(lambda *call: outputs.append(weakref.ref(call[2])))
        with Recorder() as recorder:
            train(model, 3)
        torch.utils.swap_tensors(model.head.weight, nn.Parameter(torch.ones(1, 16)))
        return [call.operator for call in recorder.calls], [each() for each in outputs]

    plain = observed()
    with watching(coverage="all") as records:
        assert observed() == plain
    sent = Counter(operator for _, operator in records.calls)
    assert sent["aten.addmm.default"] == 24 and len(records.readings) == 3
    assert not sent.keys() & {"aten.aminmax.default", "aten._foreach_norm.Scalar"}


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_is_watched_and_compiled_no_more_often(watching, whole):
    def compiled(graphs):
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        torch.compiler.reset()
        model = Network()
        for layer in () if whole else model.layers:
            layer.compile(backend=backend, fullgraph=True)
        model = torch.compile(model, backend=backend, fullgraph=True) if whole else model
        return train(model, 9, lambda step, batch: step == 6 and batch.mul_(math.inf))

    plain, graphs = [], []
    losses = compiled(plain)
    with watching(steps="99") as records:
        compiled(graphs)
    torch.compiler.reset()
    assert graphs == plain
    assert [each.loss for each in records.readings[:6]] == [loss.item() for loss in losses[:6]]
    assert records.first == (6, "non_finite", "input", "Network", "input")
    assert any("compiled as a whole" in reason for reason in records.partly) == whole


def test_a_failure_of_the_watch_is_a_gap_and_calls_are_still_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_host_norms", lambda tensors: 1 / 0)
    with Agent(nfs_path=tmp_path, coverage="all"):
        train(Network(), 3)
    records = watched(tmp_path)[0]
    assert records.gaps == [
        "the watch failed with ZeroDivisionError; the job's log has the traceback"
    ]
    assert records.unwatched == {"the watch failed with ZeroDivisionError": 3}
    assert (2, "aten.addmm.default") in records.calls
