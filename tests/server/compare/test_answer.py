"""The last lines of `probe compare`."""

import math

import pytest

from probe_server.commands import compare as compare_command
from tests.server.compare.test_compare import SIN, call, plain, tensor, write

COS, TAN = "Torch.cos.0.forward", "Torch.tan.0.forward"
NAN = tensor(math.nan)


@pytest.fixture
def answer(command, tmp_path):
    """Compare two runs, each a dump's entries or those by folder. Return the status and answer."""

    def run(target, bench):
        for side, dumps in ("a", target), ("b", bench):
            by_folder = any(name.startswith("step") for name in dumps)
            for folder, data in (dumps if by_folder else {"": dumps}).items():
                write(tmp_path / side / folder, data)
        sides = "-tp", tmp_path / "a", "-gp", tmp_path / "b"
        status, said = command(compare_command, *sides, "-o", tmp_path / "out")
        return status, said.rpartition("\n\n")[2]

    return run


def test_runs_that_agree_with_a_mask_in_both(answer):
    run = {SIN: call(tensor(Min=-math.inf, Norm=math.inf))}
    assert answer(run, run) == (
        0,
        "Answer: no NaN, infinity or divergence was found in what was compared: 2 of 2 rows, in 1 "
        "pair of dumps.\n",
    )


def test_a_wrong_output_gets_the_command_that_checks_its_call(answer, tmp_path):
    status, said = answer({SIN: call(out=tensor(2))}, {SIN: call()})
    assert status == 1 and said.startswith(f"Answer: the runs first part at {SIN}.output.0: ")
    assert said.endswith(f"probe run-ut -api_info {tmp_path}/a/dump.json\n")


def test_a_different_input_does_not_blame_its_call(answer):
    status, said = answer({SIN: call(tensor(2))}, {SIN: call()})
    assert status == 1 and "before that call" in said and "run-ut" not in said


@pytest.mark.parametrize(
    ("ours", "theirs", "status", "words"),
    [
        (NAN, tensor(), 1, "the tested run has a NaN"),
        (tensor(), tensor(Max=math.inf), 1, "the trusted run has an infinity"),
        (tensor(Min=-math.inf), tensor(), 1, "the tested run has an infinity"),
        (NAN, NAN, 0, "both runs have a NaN"),
    ],
)
def test_the_first_nan_or_infinity_is_named(answer, ours, theirs, status, words):
    found, said = answer(*({SIN: call(), COS: call(out=x), TAN: call(x)} for x in (ours, theirs)))
    assert found == status and f"NaN or infinity is at {COS}.output.0: {words}." in said
    assert "no NaN" not in said


@pytest.mark.parametrize("junk", [NAN, tensor(7)])
def test_unwritten_memory_is_no_nan_and_does_not_rule_one_out(answer, junk):
    def run(junk):
        return {
            "Torch.empty.0.forward": call(plain(4), out=junk),
            "Tensor.view.0.forward": call(junk, out=junk),
            "Tensor.copy_.0.forward": call(junk, tensor()),
        }

    status, said = answer(run(NAN), run(junk))
    assert status == 0 and "NaN" not in said


def test_of_many_ranks_the_earliest_step_and_call_is_named(answer):
    def run(wrong=""):
        names = "Distributed.recv.0.forward", SIN, COS
        return {name: call(out=tensor(2 if name.startswith(wrong or "-") else 1)) for name in names}

    faults = {
        "step10/rank0": SIN,
        "step2/rank1": COS,
        "step2/rank2": "Distributed",
        "step2/rank3": SIN,
    }
    status, said = answer({k: run(v) for k, v in faults.items()}, dict.fromkeys(faults, run()))
    assert status == 1 and f"first part in step2_rank3-rank3, at {SIN}.output.0" in said
    assert "3 other pairs" in said


def test_an_incomplete_comparison_says_why_and_what_to_try(answer):
    status, said = answer({SIN: call(), COS: call()}, {SIN: call()})
    assert status == 3 and said.startswith("Answer: the comparison is incomplete")
    assert "2 rows found no partner (try --fuzzy-match" in said


def test_nothing_compared_clears_nothing(answer):
    status, said = answer({}, {})
    assert status == 3 and "nothing could be compared" in said and "no NaN" not in said
