"""The real torch_npu's HCCL process group and fused communication, on two ranks."""

import json
import uuid
from collections import defaultdict
from typing import NamedTuple

import pytest

from probe_proto import fused_communication
from tests.npu.jobs import two_ranks
from tests.support.processes import run


class Scene(NamedTuple):
    rows: list  # Both ranks', each with its "Rank".
    runs: list  # For each rank, what it observed with the agent and without.

    def blamed(self):
        rows = (row for row in self.rows if row["Status"] != "pass")
        return {
            (row["Operator"].removesuffix(".default"), row["Rank"], row["Status"]) for row in rows
        }

    def collectives(self):
        names = ("c10d.", "npu_custom_dist.", *fused_communication.OPERATORS)
        return [row for row in self.rows if row["Operator"].startswith(names)]


@pytest.fixture(scope="module")
def job():
    """A process may come back to this module, and then runs the job again."""
    return uuid.uuid4().hex


@pytest.fixture(scope="module")
def scenes(job, shared_server, with_npu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    process = run(
        *("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2),
        *("-m", two_ranks.__name__, shared_server.address, shared_server.tls, job, folder),
        env={**with_npu, "ASCEND_RT_VISIBLE_DEVICES": "0,1"},
        timeout=900,
    )
    assert process.returncode == 0 and "checking is off" not in process.stderr, process.stderr
    results, rows = shared_server.job(job), defaultdict(list)
    assert results.summary["gaps"] == results.summary["events"] == []
    for rank in 0, 1:
        for row in results.details(rank):
            rows[int(row["Step"])].append({**row, "Rank": rank})
    told = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    return {
        name: Scene(rows[step], [each[name] for each in told])
        for step, name in enumerate(two_ranks.SCENES)
    }


@pytest.mark.parametrize("name", two_ranks.HEALTHY)
def test_a_healthy_scene_passes_on_both_ranks(scenes, name):
    assert scenes[name].blamed() == set()
    assert {row["Rank"] for row in scenes[name].collectives()} == {0, 1}


@pytest.mark.parametrize("name", two_ranks.SCENES)
def test_the_agent_changes_no_value_and_adds_no_wait(scenes, name):
    for checked, unchecked in scenes[name].runs:
        assert checked == unchecked


@pytest.mark.parametrize(("name", "fault", "operator"), two_ranks.FAULTS)
def test_a_fault_is_blamed_on_its_operator_and_rank(scenes, name, fault, operator):
    blamed = scenes[f"{name} {fault}"].blamed()
    others = {each for each in blamed if not (name == "ddp" and each[0].startswith("replica."))}
    assert others == {(operator, 1, "error")}


def test_the_default_coverage_finds_a_fault_in_a_fused_operator(scenes, job, shared_server):
    (finding,) = shared_server.job(f"{job}-sampled").summary["findings"]
    assert (finding["operator"], finding["ranks"]) == ("npu.npu_mm_all_reduce_base.default", [1])


def test_a_fault_is_tried_in_every_fused_operator():
    assert {operator for *_, operator in two_ranks.FAULTS} >= set(fused_communication.OPERATORS)


def test_a_missing_wait_is_found_and_not_made_up_for(scenes):
    scene = scenes["missing_wait"]
    assert scene.runs[0][0]["digest"] != scenes["wait"].runs[0][0]["digest"]
    errors = [row for row in scene.rows if row["Status"] == "error"]
    assert [(row["Operator"], row["Rank"]) for row in errors] == [
        ("c10d.allreduce_.default", rank) for rank in (0, 1)
    ]
    assert all(
        "in flight" in row["Message"] and "two_ranks.py:" in row["Message"] for row in errors
    )
