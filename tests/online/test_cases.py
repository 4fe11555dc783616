"""The shared training jobs, unedited."""

import json

import pytest

from tests.processes import BIN, notices, run

# The operator at fault, and its diagnosis.
FAULTS = {
    "slightly_large": ("silu.default", "0.05% too large throughout"),
    "last_column": ("mm.default", "only the last column"),
    "through_bfloat16": ("_log_softmax.default", "as if computed in bfloat16"),
    "backward_only": ("silu_backward.default", None),
    "lost_write": ("addcdiv_.default", "the output was never written"),
    "one_element": ("silu.default", "a single element is wrong"),
    "strides_ignored": ("neg.default", "as if a strided input were read as contiguous"),
    "argument_ignored": ("addcmul_.default", "as if argument `value` were ignored"),
    "input_overwritten": ("rsqrt.default", "it overwrites its input `self`"),
    "stray_nan": ("_log_softmax_backward_data.default", "one element is NaN"),
    "flipped_bit": ("mm.default", "one flipped bit (bit 24)"),
}
# Runs a reproducer as it is, and then with the fault planted, and prints both exit statuses.
REPRODUCE = """
import runpy, sys, faults
script, fault = sys.argv.pop(1), sys.argv.pop(1)
main = runpy.run_path(script)["main"]
without = main()
faults.plant(fault)
print(without, main())
"""
REAL_BUGS = {
    "fused_sgd_does_nothing": "_fused_sgd",
    "attention_misreads_strides": "flash_attention",
    "strided_out_is_scrambled": "narrow_copy",
    "sum_stalls_in_bfloat16": "index_put",
    "write_lands_outside_the_view": "_fused_adam",
}


def digest(process):
    (line,) = (line for line in process.stdout.splitlines() if '"weights"' in line)
    return json.JSONDecoder().raw_decode(line[line.index("{") :])[0]["weights"]


def test_one_faulty_rank_of_three(serve, cases):
    job = ["--standalone", "--nproc-per-node", 3, cases / "train.py", "--checkpointing"]
    job += ["--fault", "backward_only", "--fault-rank", 2]
    server = serve("--rank-list", "0,2")
    checked = server.launch("--ranks", "0,2", "--steps", "1-2", "--", BIN / "torchrun", *job)
    assert (checked.returncode, server.wait()) == (0, 1)
    assert digest(checked) == digest(run("torchrun", *job))

    alarms = [row for row in server.details(2) if row["Status"] in ("error", "warning")]
    assert {row["Operator"] for row in alarms} == {"aten.silu_backward.default"}
    assert all(
        ".mlp" in r["Module"] and r["Source"].startswith("modeling_llama.py:") for r in alarms
    )
    assert {row["Status"] for row in server.details(0)} <= {"pass", "SKIP"}
    assert {row["Step"] for row in server.details(0)} <= {"1", "2"}
    assert not list(server.folder.glob("*rank1*"))
    assert "error: aten.silu_backward.default" in server.output
    assert "diagnosis: only on rank 2, where the same kernel passes elsewhere" in server.output


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_blames_its_operator_alone(shared_server, cases, fault):
    arguments = ["--fault", fault, "--steps", 2]
    job, results = shared_server.check(cases / "train.py", "--coverage", "all", arguments=arguments)
    (finding,), (operator, diagnosis) = results.summary["findings"], FAULTS[fault]
    assert (finding["operator"], finding["status"]) == (f"aten.{operator}", "error")
    assert finding["diagnosis"].startswith(diagnosis) if diagnosis else not finding["diagnosis"]
    assert sum(f"error in aten.{operator} (step " in line for line in notices(job)) == 1
    assert f"aten.{operator}" in (results.folder / "report.html").read_text()
    script = shared_server.folder / finding["reproducer"]
    repeat = ["--repeat", 40] * (fault == "flipped_bit")
    statuses = run("python", "-c", REPRODUCE, script, fault, *repeat, cwd=cases).stdout
    assert statuses.splitlines()[-1] == "0 1"


def test_a_fallback_brings_the_loss_back(cases):
    def losses(*command):
        lines = run(*command).stdout.splitlines()
        return [line for line in lines if line.startswith("step")]

    job = [cases / "train.py", "--fault", "lost_write"]
    mended = losses("probe-agent", "--fallback", "aten.addcdiv_", "--", BIN / "python", *job)
    assert len(mended) == 3 and mended == losses("python", job[0]) != losses("python", *job)


@pytest.mark.parametrize("model", ["llama", "gpt2", "resnet"])
def test_clean_training_is_clean_and_unchanged(shared_server, cases, model):
    arguments = ["--model", model, "--steps", 2]
    process, results = shared_server.check(
        cases / "train.py", "--coverage", "all", arguments=arguments
    )
    assert digest(process) == digest(run("python", cases / "train.py", *arguments))
    assert all(row["Status"] == "pass" for row in results.details())
    assert all(
        float(value) == float(value) for r in results.details() for value in [*r.values()][4:21]
    )


@pytest.mark.parametrize("bug", REAL_BUGS)
def test_real_bugs_of_the_cpu(shared_server, cases, bug):
    _, results = shared_server.check(cases / "real_bugs.py", arguments=[bug])
    (operator,) = results.blamed
    assert REAL_BUGS[bug] in operator
