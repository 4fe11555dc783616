"""Every thread that computes is checked, and is left as it was found."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from probe_agent.pytorch import fallback
from tests.support.processes import script

X = torch.ones(2, 2)
ADDMM, TANH = "aten.addmm.default", "aten.tanh.default"


def hooks():
    return torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()


def in_threads(*works):
    with ThreadPoolExecutor(len(works)) as pool:
        return [future.result() for future in [pool.submit(work) for work in works]]


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(X).sum().backward()
        optimizer.step()


def rows(agent, operator):
    return [row for row in agent.results.details() if row["Operator"] == operator]


@pytest.mark.parametrize("coverage", ["all", "sample"])
def test_a_new_thread_is_checked_from_its_first_call(checked, coverage):
    with checked(coverage) as agent:
        in_threads(lambda: X @ X, X.exp)
    assert agent.complete
    assert {row["API name"] for row in agent.results.results()} == {
        "Tensor.__matmul__.0",
        "Tensor.exp.0",
    }


def test_steps_are_counted_in_the_thread_that_trains(checked):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    with checked(steps="1,3") as agent:
        in_threads(lambda: train(model, 5))
    assert agent.results.steps_of(TANH) == [1, 3] and agent.complete
    assert [row["Module"] for row in rows(agent, "aten.tanh_backward.default")] == ["1", "1"]
    assert hooks() == 0


def test_a_thread_that_evaluates_or_loads_begins_no_step(checked):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    frozen = nn.Linear(2, 2).requires_grad_(False)
    first, second = (torch.optim.SGD([weight], 0.1) for weight in model.parameters())
    with checked() as agent:
        for _ in range(2):
            model(X).sum().backward()
            first.step()
            in_threads(torch.no_grad()(lambda: model(X)), lambda: frozen(X))
            second.step()
    assert agent.results.steps_of(TANH) == [0, 0, 1, 1]


def test_threads_that_train_side_by_side_keep_their_names_and_modules(checked):
    models = [nn.Sequential(), nn.Sequential()]
    for model, name, layer in zip(models, "ab", (nn.Tanh(), nn.Sigmoid()), strict=True):
        model.add_module("linear", nn.Linear(2, 2)), model.add_module(name, layer)
    with checked() as agent:
        in_threads(*[lambda model=model: train(model, 30) for model in models])
    assert agent.complete and not agent.findings
    names = [(row["Step"], row["API Name"]) for row in agent.results.details()]
    assert len(names) == len(set(names)) and len(rows(agent, ADDMM)) == 60
    for name, operator in zip("ab", ("tanh", "sigmoid"), strict=True):
        modules = [row["Module"] for row in rows(agent, f"aten.{operator}_backward.default")]
        assert len(modules) == 30 and set(modules) <= {name, " "} and modules.count(name) > 20


def test_backward_finds_the_forward_calls_of_a_thread_that_has_ended(checked):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    with checked() as agent:
        (out,) = in_threads(lambda: model(X))
        out.backward(X)
    (row,) = rows(agent, "aten.tanh_backward.default")
    assert (row["API Name"], row["Module"]) == ("Torch.tanh.0.backward.output.0", "1")


def test_a_thread_that_called_a_module_in_another_step_is_still_seen(checked):
    with checked(steps=[1]) as agent, ThreadPoolExecutor(1) as pool:
        pool.submit(nn.Tanh(), X).result()
        agent.step()
        pool.submit(X.mm, X).result()
    assert agent.results.steps_of("aten.mm.default") == [1]


def test_a_pool_that_is_older_than_the_agent_joins_and_leaves_at_a_module(checked):
    layer, x = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval(), torch.rand(2, 5, 8)
    infer = torch.no_grad()(lambda: layer(x))
    before = nn.Module.__call__, threading.Thread._bootstrap_inner
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(infer).result()
        with checked() as agent:
            pool.submit(infer).result()
        # With any mode left, the layer would leave its fast path.
        assert torch.equal(pool.submit(infer).result(), expected)
        assert pool.submit(hooks).result() == 0
        assert (nn.Module.__call__, threading.Thread._bootstrap_inner) == before
    assert agent.complete and rows(agent, "aten.native_layer_norm.default")


def test_a_thread_that_ends_after_the_agent_takes_its_wrappers_along(checked):
    before = nn.Module.__call__
    with ThreadPoolExecutor(1) as pool, checked():
        pool.submit(X.exp).result()
    assert nn.Module.__call__ is before


def test_a_kernel_is_not_blamed_for_another_threads_writes(checked):
    shared, done = torch.zeros(1 << 16), threading.Event()

    def write():
        while not done.is_set():
            shared.add_(1)

    def read():
        for _ in range(100):
            shared.neg()
        done.set()

    with checked() as agent:
        in_threads(write, read)
    assert not agent.findings and agent.complete
    skipped = agent.results.summary["reasons"]["skip"]
    assert skipped and all("another thread wrote" in reason for reason in skipped)


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_fallback_holds_in_old_and_new_threads_and_ends_with_its_block():
    library, model = torch.library.Library("aten", "IMPL"), nn.SiLU()
    expected = model(X)
    library.impl("silu", lambda x: x * 0, "CPU")
    try:
        with ThreadPoolExecutor(1) as old:
            assert not old.submit(model, X).result().any()
            with fallback.replacing(["aten.silu"]):
                results = [old.submit(model, X).result(), *in_threads(lambda: model.forward(X))]
            assert not old.submit(model, X).result().any() and not old.submit(hooks).result()
    finally:
        library._destroy()
    torch.testing.assert_close(results, [expected] * 2)


IMPORTED_IN_A_THREAD = """
import threading

def train():
    import torch
    model = torch.nn.Linear(2, 2)
    model(torch.ones(1, 2)).sum().backward()

for _ in range(2):  # The second thread is often given the id of the first.
    (thread := threading.Thread(target=train)).start()
    thread.join()
train()
"""


def test_torch_is_first_imported_in_a_thread(shared_server, tmp_path):
    job = script(tmp_path, IMPORTED_IN_A_THREAD)
    _, results = shared_server.check(job, "--coverage", "all")
    assert results.summary["answer"]["status"] == 0 and len(results.steps_of(ADDMM)) == 3
