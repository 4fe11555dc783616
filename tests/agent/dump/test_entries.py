import copy
import zlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from probe_agent import UsageError
from probe_agent.pytorch import PrecisionDebugger, module_dump, module_dump_end


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.drop(x + self.block(x)))


def backward_of(model):
    x = torch.randn(3, 4, requires_grad=True)
    return lambda: model(x).sum().backward()


def test_arguments_are_as_written_and_keep_what_msprobe_loses(dumps):
    x = torch.randn(4, 2).t()

    def job():
        x.softmax(-1, torch.float64)
        F.layer_norm(x, (4,), None, eps=0.1)
        with torch.autocast("cpu", torch.bfloat16):
            x * x
        x.view_as(x)

    data = dumps.run(job, "tensor")
    tensor, _, dtype = data["Tensor.softmax.0.forward"]["input_args"]
    assert (tensor["strides"], dtype["value"]) == ([1, 2], "torch.float64")
    assert torch.equal(dumps.tensor(tensor), x)
    norm, product = data["Functional.layer_norm.0.forward"], data["Tensor.__mul__.0.forward"]
    assert (len(norm["input_args"]), list(norm["input_kwargs"])) == (3, ["eps"])
    assert norm["context"]["tuples"] == ["input.1"]
    assert norm["context"]["source"].startswith("test_entries.py:")
    assert (product["context"]["autocast"], product["input_args"][1]["same_as"]) == ("bfloat16", 0)
    assert dumps.read()["complete"] and dumps.read()["skipped"] == {"not_computing": 1}
    names, frames = dumps.read("stack")["0"]
    assert names == ["Tensor.softmax.0.forward"] and "x.softmax(-1" in frames[0]


def test_an_input_is_as_it_was_before_the_call(dumps):
    x = torch.ones(3)
    entry = dumps.run(lambda: x.add_(1), "tensor", {"summary_mode": "md5"})["Tensor.add_.0.forward"]
    assert dumps.tensor(entry["input_args"][0]).tolist() == [1, 1, 1]
    assert entry["output"][0]["md5"] == f"{zlib.crc32(x.numpy().tobytes()):08x}"


def test_backward_has_the_gradient_of_every_argument(dumps):
    x, weight = torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    data = dumps.run(lambda: F.linear(x * x, weight).sum().backward(), "tensor")
    assert torch.equal(dumps.tensor(data["Functional.linear.0.backward"]["output"][1]), weight.grad)
    first, second = data["Tensor.__mul__.0.backward"]["output"]
    assert second is None and torch.equal(dumps.tensor(first), x.grad)


@pytest.mark.parametrize("given", [True, False])
def test_modules(dumps, given):
    model, x = Net(), torch.randn(3, 4, requires_grad=True)
    data = dumps.run(
        lambda: model(x).sum().backward(), "tensor", level="mix", model=model if given else None
    )
    block = data["Module.block.Sequential.backward.0"]
    arrived, added = dumps.tensor(block["input"][0]), dumps.tensor(block["output"][0])
    assert torch.equal(arrived + added, x.grad)  # The residual's part is not the block's.
    gradient = data["Module.head.Linear.parameters_grad.0"]["weight"][0]
    assert torch.equal(dumps.tensor(gradient), model.head.weight.grad)
    assert list(data["Module.head.Linear.forward.0"]["parameters"]) == ["weight", "bias"]
    parents = dumps.read("construct")
    assert parents["Functional.relu.0.backward"] == "Module.block.2.ReLU.backward.0"
    assert parents["Module.block.2.ReLU.forward.0"] == "Module.block.Sequential.forward.0"
    assert not model.head.weight._backward_hooks


LINEAR, HEAD = "Functional.linear.1", "Module.head.Linear"


@pytest.mark.parametrize(
    ("level", "section", "expected"),
    [
        ("L1", {"list": ["linear.1"]}, [f"{LINEAR}.forward", f"{LINEAR}.backward"]),
        ("L1", {"list": ["linear.1"], "data_mode": ["backward"]}, [f"{LINEAR}.backward"]),
        ("L0", {"list": ["head"], "data_mode": ["forward"]}, [f"{HEAD}.forward.0"]),
        ("mix", {"list": ["head.Linear.f"]}, [f"{LINEAR}.forward", f"{HEAD}.forward.0"]),
        (
            "L1",
            {"scope": ["Tensor.sum.0.forward", f"{LINEAR}.backward"]},
            ["Tensor.sum.0.forward", "Tensor.sum.0.backward", f"{LINEAR}.backward"],
        ),
    ],
)
def test_selection(dumps, level, section, expected):
    assert list(dumps.run(backward_of(Net()), "statistics", section, level=level)) == expected
    assert dumps.read()["skipped"]["out_of_scope"] > 0


def test_data_mode_removes_keys(dumps):
    data = dumps.run(backward_of(Net()), "statistics", {"data_mode": ["output"]})
    assert {key for entry in data.values() for key in entry} == {"output", "context"}


@pytest.mark.parametrize(
    ("top", "count"), [({}, 2), ({"risk_level": "ALL"}, 3), ({"risk_level": "CORE"}, 1)]
)
def test_risk_level(dumps, top, count):
    x = torch.ones(2, 2)
    assert len(dumps.run(lambda: (x @ x).sin().half(), **top)) == count


def test_module_dump(dumps):
    model, x = Net(), torch.randn(3, 4)

    def job():
        module_dump(model.block, "../../out")
        y = model.block(x)
        module_dump_end()
        y.sum().backward()

    data, unit = dumps.run(job, "tensor"), "Module.../../out.Sequential"
    assert list(data) == [
        f"{unit}.forward.0", "Tensor.sum.0.forward", "Tensor.sum.0.backward", f"{unit}.backward.0",
    ]  # fmt: skip
    assert "/" not in data[f"{unit}.forward.0"]["output"][0]["data_name"]
    assert all(path.stat().st_mode & 0o77 == 0 for path in [dumps.path, *dumps.path.rglob("*")])


def test_steps_by_hand(dumps, capfd):
    debugger, job = dumps.debugger(step=[5, "7-8"], rank=[0]), backward_of(Net())
    debugger.set_init_step(5)
    for _ in range(5):
        debugger.start()
        job()
        debugger.stop()
        PrecisionDebugger.step()
    assert sorted(path.name for path in dumps.path.iterdir()) == ["step5", "step7", "step8"]
    assert list(dumps.read(step=5)["data"]) == list(dumps.read(step=8)["data"])
    assert "probe-agent [rank 0]: step 7:" in capfd.readouterr().err


def test_steps_by_batches(dumps):
    loader = torch.utils.data.DataLoader(torch.arange(2.0))
    dumps.debugger(enable_dataloader=True)
    for batch in (batch for _ in range(2) for batch in loader):
        batch.exp()
    dumps.close()
    entries = [dumps.read(step=step)["data"]["Tensor.exp.0.forward"] for step in range(4)]
    assert [entry["input_args"][0]["Max"] for entry in entries] == [0, 1, 0, 1]


@pytest.mark.parametrize("task", ["statistics", "tensor", "overflow_check"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_training_is_unchanged(dumps, capfd, task, reentrant):
    def train(model):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=reentrant)
        for _ in range(2):
            x = torch.randn(3, 4, requires_grad=True)
            with torch.autocast("cpu", torch.bfloat16):
                y = checkpoint(model, x, use_reentrant=reentrant)
            y.float().prod().backward()
            optimizer.step()
        model.register_buffer("random", torch.get_rng_state())

    plain = Net()
    dumped = copy.deepcopy(plain)
    train(plain)
    data = dumps.run(lambda: train(dumped), task, level="mix")
    assert all(map(torch.equal, plain.state_dict().values(), dumped.state_dict().values()))
    assert "dumping is off" not in capfd.readouterr().err
    assert any("is_recompute" in entry for entry in data.values()) == (task != "overflow_check")


@pytest.mark.parametrize("level", ["L1", "mix"])
def test_a_compiled_function_is_counted_and_left_whole(dumps, level):
    graphs, model, x = [], Net().eval(), torch.randn(3, 4)
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    debugger = dumps.debugger(level=level)
    debugger.start(model)
    result = compiled(x).sin()
    debugger.stop()
    debugger.step()
    dumps.close()
    torch._dynamo.reset()
    assert torch.equal(result, model(x).sin()) and len(graphs) == 1
    assert dumps.read()["skipped"]["compiled"] and "Tensor.sin.0.forward" in dumps.read()["data"]
    assert not dumps.folder(step=1).exists()


def test_odd_calls_pass_through_and_are_accounted_for(dumps):
    x, loop = torch.ones(2, 2, requires_grad=True), []
    loop.append(loop)
    sparse, meta, freed = torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(9)
    freed.untyped_storage().resize_(0)

    def job():
        sparse.abs(), meta.abs(), torch.vmap(torch.sin)(x)
        nn.Sequential(nn.Identity())([freed, loop])
        nn.Sequential(nn.LazyLinear(2))(x)
        y = x - 1
        y[0].mul_(2)
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        with pytest.raises(RuntimeError, match="size"):
            x + torch.ones(3)

    data = dumps.run(job, "tensor", level="mix")
    unread = [data[f"Tensor.abs.{n}.forward"]["input_args"][0]["unread"] for n in (0, 1)]
    assert unread == ["sparse", "meta"] and dumps.read()["complete"]
    assert data["Module.0.Identity.forward.0"]["output"][0]["unread"] == "freed"
    assert data["Tensor.__add__.0.forward"]["context"]["raised"]
    assert {"traced", "backward_not_separable", "backward_repeated"} < set(dumps.read()["skipped"])


@pytest.mark.parametrize(
    ("task", "section", "top", "words"),
    [
        ("tensor", {"scope": ["one"]}, {}, "takes two names"),
        ("tensor", {"scope": ["a", "b"]}, {"level": "L0"}, "sees only modules"),
        ("tensor", {"data_mode": ["all", "input"]}, {}, "alone"),
        ("tensor", {}, {"level": "L2"}, "use L0, L1 or mix"),
        ("tensor", {}, {"dump_path": f"{__file__}/dump"}, "cannot write"),
        ("overflow_check", {"overflow_nums": 0}, {}, "-1 for all"),
        ("grad_probe", {}, {}, "choose from statistics"),
    ],
)
def test_bad_settings(dumps, task, section, top, words):
    with pytest.raises(UsageError, match=words):
        dumps.debugger(task, section, **top)


def test_slips_are_remarked_on(dumps, capfd):
    section = {"data_mod": [], "scope": ["Torch.x.0.forward", "Torch.y.0.forward"]}
    assert dumps.run(backward_of(Net()), "statistics", section, levle="L0") == {}
    log = capfd.readouterr().err
    assert "mean data_mode?" in log and "mean level?" in log and "has Torch.x.0.forward" in log


def test_the_free_benchmark_starts_from_the_same_debugger(dumps):
    debugger = dumps.debugger("free_benchmark", {"pert_mode": "no_change"})
    debugger.start()
    torch.ones(3).sin()
    debugger.stop()
    debugger._capture.close()
    assert any(dumps.path.iterdir()) and not dumps.folder().exists()
