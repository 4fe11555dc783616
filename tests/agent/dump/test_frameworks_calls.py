"""The calls that vllm-ascend, verl, SGLang and MindSpeed RL make of msprobe's debugger."""

import gc
import json
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

from probe_agent import UsageError
from probe_agent.pytorch import PrecisionDebugger
from probe_agent.pytorch.dump.single_save import SingleSave
from probe_agent.pytorch.hooks.mode_stacks import FUNCTION_MODES
from probe_server.dumps.dump import read_dump

X = torch.ones(2)
FORWARD = ["Functional.linear.0.forward", "Module.0.Linear.forward.0"]


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(2, 2))


def written(root):
    """Return the names in each dump under `root`, by its folder."""
    return {
        str(path.parent.relative_to(root)): list(json.loads(path.read_text())["data"])
        for path in root.rglob("dump.json")
    }


def serve(model, **keywords):
    PrecisionDebugger.start(model, **keywords)
    with torch.inference_mode():
        model(X)
        PrecisionDebugger.stop()
    PrecisionDebugger.step()


def test_an_engine_dumps_each_forward_pass_as_a_step(dumps, model, capfd):
    dumps.debugger(level="mix")
    for _ in range(2):
        serve(model, scheduled_tokens={"request": 1}, rank_id=None)
    assert written(dumps.path) == {"step0/rank0": FORWARD, "step1/rank0": FORWARD}
    assert "no effect" not in capfd.readouterr().err


@pytest.mark.parametrize("certain", [False, True])
def test_rank_id_names_the_folder_and_is_what_the_file_chooses(dumps, model, monkeypatch, certain):
    if certain:
        monkeypatch.setenv("RANK", "0")
    dumps.debugger(level="mix", rank=[3])
    serve(model, rank_id=3)
    assert written(dumps.path) == {"step0/rank3": FORWARD}


@pytest.mark.parametrize("resets", [True, False])
def test_each_stage_gets_its_own_folder_and_numbers(dumps, model, resets):
    debugger = dumps.debugger(level="mix", step=[0])
    other = torch.nn.Sequential(torch.nn.Tanh())
    for stage, net in (("actor", model), ("ref", other), ("again", model)):
        debugger.service.first_start = True
        debugger.service.config.dump_path = str(dumps.path / stage)
        debugger.start(net)
        net(X)
        debugger.stop()
        if resets:
            debugger.service.reset_status()
    assert debugger.service.config.dump_path == str(dumps.path / "again")
    dumps.close()
    assert written(dumps.path) == {
        "actor/step0/rank0": FORWARD,
        "ref/step0/rank0": ["Torch.tanh.0.forward", "Module.0.Tanh.forward.0"],
        "again/step0/rank0": FORWARD,
    }


def test_a_backward_is_not_put_under_the_names_of_a_later_stage(dumps, model, capfd):
    debugger = dumps.debugger(section={"list": ["linear"]})
    debugger.start()
    loss = model(X).sum()
    debugger.service.reset_status()
    model(X)
    loss.backward()
    debugger.stop()
    assert written(dumps.path) == {"step0/rank0": FORWARD[:1]}
    assert dumps.read()["skipped"]["backward_of_earlier_step"] == 1
    assert "a second dump replaces the first" in capfd.readouterr().err


def test_token_range_takes_those_calls_of_the_model_after_each_start(dumps, model):
    debugger = dumps.debugger(section={"list": ["linear"]})
    for step in range(2):
        debugger.start(model, [1, 2])
        for token in range(4):
            model(X * token)
        debugger.stop()
        debugger.step()
        entries = dumps.read(step=step)["data"].values()
        assert [entry["input_args"][0]["Max"] for entry in entries] == [1, 2]


def test_a_token_range_that_never_comes_is_told_of(dumps, model, capfd):
    dumps.debugger()
    serve(model, token_range=[1, 1])
    assert not written(dumps.path) and "to reach token_range" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "remedy"),
    [
        ({"token_range": [2, 1]}, "first and last token"),
        ({"token_range": "01"}, "first and last token"),
        ({"token_range": (0, 1)}, "the model too"),
        ({"rank_id": -1}, "give a number"),
    ],
)
def test_bad_arguments_of_start(dumps, keywords, remedy):
    with pytest.raises(UsageError, match=remedy):
        dumps.debugger().start(**keywords)


def test_dump_enable_follows_the_file_while_the_job_runs(dumps, model, capfd):
    dumps.debugger(dump_enable=False)
    serve(model)
    dumps.configure(dump_enable=True)
    serve(model)
    dumps.config.write_text("{")
    serve(model)
    dumps.configure(dump_enable=True, level="mix")
    serve(model)
    dumps.configure(dump_enable=False, level="mix")
    serve(model)
    assert written(dumps.path) == {"step1/rank0": FORWARD[:1], "step3/rank0": FORWARD}
    said = capfd.readouterr().err
    assert "off until the file is corrected" in said and "not a setting" not in said


def test_any_thread_may_start_and_stop(dumps, model):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        debugger = first.submit(dumps.debugger, level="mix").result()
        serve(model)
        second.submit(serve, model).result()
        first.submit(lambda: (debugger.start(model), model(X))).result()
        debugger.stop()
        first.submit(model, X).result()
        debugger.step()
        second.submit(serve, model).result()
        first.submit(serve, model).result()
        assert [pool.submit(FUNCTION_MODES.length).result() for pool in (first, second)] == [0, 0]
    assert written(dumps.path) == {f"step{step}/rank0": FORWARD for step in range(5)}


def test_a_model_in_a_thread_that_has_not_started_is_a_gap(dumps, model, capfd):
    with ThreadPoolExecutor(1) as pool:
        assert dumps.run(lambda: pool.submit(model, X).result()) == {}
    assert "start() and stop() in that thread" in capfd.readouterr().err
    assert "thread" in read_dump(dumps.path).gaps[0]


def test_a_task_that_cannot_change_its_folder_says_so(dumps, capfd):
    debugger = dumps.debugger("free_benchmark")
    debugger.service.config.dump_path = dumps.path / "stage"
    assert "cannot change its dump_path" in capfd.readouterr().err


def test_a_forked_worker_dumps_with_its_parents_debugger(dumps, model):
    dumps.debugger(level="mix")
    if not (child := os.fork()):
        try:
            serve(model, rank_id=1)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    serve(model)
    assert written(dumps.path) == {"step0/rank0": FORWARD, "step0/rank1": FORWARD}


def test_the_debugger_keeps_no_model_alive(dumps):
    models = [torch.nn.Linear(2, 2)]
    dumps.debugger(level="mix").start(models)
    PrecisionDebugger.stop()
    reference = weakref.ref(models.pop())
    gc.collect()
    assert reference() is None


def test_what_the_debugger_lacks_is_an_attribute_error_with_a_remedy(dumps):
    debugger = dumps.debugger()
    for owner in (PrecisionDebugger, debugger, debugger.service, debugger.service.config):
        with pytest.raises(AttributeError, match=r"no register_custom_api.*use mindstudio-probe"):
            owner.register_custom_api()
    with pytest.raises(AttributeError):
        debugger.service.config.level = "L0"


def test_single_save_writes_each_micro_step_and_adds_nothing_to_a_dump(dumps, monkeypatch, capfd):
    monkeypatch.setattr(SingleSave, "_instance", None)
    saver, loss = SingleSave(dumps.path), torch.tensor([3.0, -4.0], dtype=torch.bfloat16)
    saver.step()
    data = {"loss": loss.requires_grad_(), "ids": [torch.arange(3)], "text": "a", "../x": X[:0]}
    assert dumps.run(lambda: [saver.save(data) for _ in range(2)], risk_level="ALL") == {}
    folder = dumps.path / "data/loss/step1/rank0/micro_step1"
    figures = {"max": 3, "min": -4, "mean": -0.5, "norm": 5, "shape": [2]}
    assert json.loads((folder / "loss.json").read_text()) == {"data": figures}
    assert numpy.load(folder / "loss.npy").tolist() == [3, -4]
    assert len(list(dumps.path.glob("data/*/step1/rank0/micro_step0/*.npy"))) == 3
    assert capfd.readouterr().err.count("not saved") == 1
