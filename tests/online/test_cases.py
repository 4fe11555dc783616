"""The shared training jobs, unedited."""

import json

import pytest

from tests.processes import BIN, run

FAULTS = {
    "slightly_large": "silu.default",
    "last_column": "mm.default",
    "through_bfloat16": "_log_softmax.default",
    "backward_only": "silu_backward.default",
    "lost_write": "addcdiv_.default",
    "one_element": "silu.default",
    "strides_ignored": "neg.default",
    "argument_ignored": "addcmul_.default",
    "input_overwritten": "rsqrt.default",
    "stray_nan": "_log_softmax_backward_data.default",
    "flipped_bit": "mm.default",
}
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


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_blames_its_operator_alone(shared_server, cases, fault):
    arguments = ["--fault", fault, "--steps", 2]
    _, results = shared_server.check(cases / "train.py", "--coverage", "all", arguments=arguments)
    assert results.blamed == [f"aten.{FAULTS[fault]}"]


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
