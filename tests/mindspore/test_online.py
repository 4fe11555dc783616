import json
import uuid
from pathlib import Path

import pytest

from tests.support.processes import notices, run, script

EXAMPLE = Path(__file__).parents[2] / "examples/train_mindspore.py"


@pytest.fixture
def options(shared_server):
    address, tls = shared_server.address, str(shared_server.tls)
    return {"server": address, "tls_path": tls, "coverage": "all", "job_id": uuid.uuid4().hex}


def test_an_unedited_job_keeps_its_losses_and_its_real_fault_is_found(
    worker, python, shared_server
):
    name = uuid.uuid4().hex
    flags = "--job-id", name, "--steps", "1-2", "--ranks", "3"
    job = shared_server.launch(*flags, "--", python, EXAMPLE, env={"RANK_ID": "3"})
    assert job.returncode == 0, job.stderr
    assert job.stdout == worker("checking.output_of", EXAMPLE)
    (finding,) = shared_server.job(name).summary["findings"]
    expected = {"operator": "Mint.tanh", "status": "error", "ranks": [3], "first_step": 1}
    assert expected.items() <= finding.items()
    assert (finding["module"], finding["source"]) == ("Regressor", "train_mindspore.py:23")


@pytest.mark.parametrize("kind", ["Language", "Vision"])
def test_honest_training_is_unchanged_and_passes(worker, plain, shared_server, options, kind):
    assert worker("checking.trained", options, kind) == {"result": plain[kind], "complete": True}
    results = shared_server.job(options["job_id"])
    counts = results.summary["counts"]
    assert (counts["error"], counts["skip"], counts["lost"]) == (0, 0, 0)
    assert results.steps_of("Mint.mean" if kind == "Vision" else "Tensor.mean") == [0, 0, 1, 1]
    rows = {row["API Name"]: row["Module"] for row in results.details()}
    assert rows["Primitive.bias_add.BiasAdd.0.backward.output.1"] in ("head", "blocks.0.qkv")


def test_a_wrong_gradient_is_found_and_the_rest_is_counted(worker, shared_server, options):
    assert worker("checking.faulty", options) == ["Mint.exp"]
    results = shared_server.job(options["job_id"])
    rows = {row["API Name"]: row["Status"] for row in results.details() if row["Step"] == "0"}
    assert rows["Mint.exp.0.forward.output.0"] != "error"
    assert rows["Mint.exp.0.backward.output.0"] == "error"
    counts = results.summary["counts"]
    assert (counts["not_sampled"], counts["not_computing"]) == (1, 1)


def test_the_wrappers_follow_a_change_of_coverage(worker, shared_server, options):
    assert worker("checking.adjusted", options) == [[False, True, False], []]
    operators = [row["Operator"] for row in shared_server.job(options["job_id"]).details()]
    assert operators == ["Mint.neg", "Primitive.Tanh", "Mint.square"]


def test_msprobes_config_asks_for_the_online_check(worker, plain, shared_server, dump, options):
    host, _, port = options["server"].rpartition(":")
    section = {"online_run_ut": True, "host": host, "port": port, "tls_path": options["tls_path"]}
    config = dump.config("tensor", {**section, "list": ["Cell.head.Dense"]}, step=[1])
    environment = {"SLURM_JOB_ID": options["job_id"]}
    assert worker("checking.trained_in", environment, config) == plain["Vision"]
    rows = shared_server.job(options["job_id"]).results()
    assert {(row["API name"], row["Step"]) for row in rows} == {
        ("Primitive.matmul.MatMul.0", "1"),
        ("Primitive.bias_add.BiasAdd.0", "1"),
    }


def test_a_step_has_all_its_updates_even_if_they_are_skipped(worker, dump):
    worker("checking.two_optimizers", dump.config())
    updates = [sum("assign_sub" in name for name in dump.entries(step)) for step in dump.steps()]
    assert updates == [4, 0, 4]


def test_a_compiled_step_is_counted(worker, dump):
    worker("checking.compiled_steps", dump.config(step=["1-9"]))
    assert [list(dump.entries(step)) for step in dump.steps()] == [["Jit.train_step.0.forward"]] * 2


def test_other_steps_have_only_the_wrappers_that_count_them(worker, dump):
    before, chosen, after = worker("checking.wrappers_by_step", dump.config(step=[1]))
    assert before == ["Cell.compile_and_run", "Optimizer.__call__", "_PyNativeExecutor.new_graph"]
    assert len(chosen) > 1000
    assert after == []


def test_the_launcher_dumps_the_framework_that_computes(python, dump, tmp_path):
    """The job's own error comes late, from MindSpore's pipeline, and still reaches it."""
    job = script(
        tmp_path,
        """
        import contextlib, os
        with contextlib.suppress(ImportError):
            import torch
            torch.ones(2) + 1
        import mindspore as ms
        from mindspore.mint import cumsum, sin

        x = ms.Tensor([1.0, 2.0])
        if not os.fork():
            os._exit(0)
        os.wait()
        sin(x + x)
        try:
            cumsum(x, 0).asnumpy()
        except RuntimeError:
            print("it has no kernel")
        sin(x)
        """,
    )
    result = run("probe-agent", "--config", dump.config(), "--", python, job)
    assert (result.returncode, result.stdout) == (0, "it has no kernel\n"), result.stderr
    assert not any("is off" in line for line in notices(result))
    assert dump.read()["framework"] == "mindspore"
    assert json.dumps(list(dump.entries())).count("Mint.sin") == 2


@pytest.mark.parametrize("scaled", [False, True])
def test_the_loss_and_the_gradients_are_watched(worker, shared_server, options, scaled):
    results = worker("checking.spoilt_batch", {**options, "coverage": "sample"}, scaled)
    summary = shared_server.job(options["job_id"]).summary
    series, (losses, norms) = summary["watch"]["ranks"]["0"], zip(*results, strict=True)
    assert series["loss"][:3] == pytest.approx(losses, rel=1e-5)
    assert series["gradient_norm"][:3] == pytest.approx(norms, rel=1e-5)
    assert [(event["kind"], event["step"]) for event in summary["events"]] == [("non_finite", 3)]
