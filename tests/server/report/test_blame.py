"""Blame, on made-up verdicts. Each rank does as the server asks, the way an agent would."""

import json
import math
import random
from dataclasses import asdict, is_dataclass, replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from probe_proto.call import Site
from probe_proto.codec import Label
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.report import merge
from probe_server.report.devices import MOST_PEERS, Devices, blame, physical_device
from probe_server.report.devices.blame import Evidence
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start
from probe_server.report.summary import Summary
from probe_server.verdict.outcome import Method, Row, Status
from tests.support.recorder import record

MM, RUNS = "aten.mm.default", 32


class Store:
    def __init__(self):
        self.values = {}

    def put(self, kind, key, value):
        self.values.setdefault(kind, {})[key] = value

    def load(self, kind):
        values = {k: v() if callable(v) else v for k, v in self.values.get(kind, {}).items()}
        return json.loads(json.dumps(values, default=lambda v: is_dataclass(v) and asdict(v)))


class Fleet:
    """`is_wrong(rank, seeded, runs)` says whether any of so many runs has an error."""

    def __init__(self, ranks, is_wrong, shape=lambda rank: "[16, 32]", accepted=()):
        self.ranks = range(ranks) if isinstance(ranks, int) else ranks
        self.is_wrong, self.shape = is_wrong, shape
        self.store, self.ledger = Store(), Ledger(accepted=accepted)
        self.devices = Devices(self.store, self.ledger)
        self.said, self.trials, self.numbers = [], 0, count()
        for rank in self.ranks:
            self.ledger.starts[str(rank)] = Start(rank, "torch", finished=True)
            visible = "ASCEND_RT_VISIBLE_DEVICES=4,5,6,7"
            hello = {"rank": rank, "host": f"node{rank // 4}", "visible_devices": visible}
            self.devices.begin(SimpleNamespace(start=str(rank), **hello))

    def send(self, rank, wrong, rerun=False, **insight):
        insight["case"] = ["float32", self.shape(rank), "contiguous"]
        status, start = Status.ERROR if wrong else Status.PASS, self.ledger.starts[str(rank)]
        rows = [Row(status, insight=insight, device=f"npu:{rank % 4}", rerun=rerun)]
        if not (rerun and self.ledger.passes_over(start, MM, rows)):
            self.ledger.add(start, MM, Site(), rows)
        self.said += filter(None, [self.devices.add_call(rank, str(rank), Label(MM, Site()), rows)])

    def run(self, steps, only_asked=False):
        for _ in range(steps):
            for rank in self.asked if only_asked else self.ranks:
                self.send(rank, self.is_wrong(rank, False, 1), inputs=str(next(self.numbers)))
                if self.devices.suspects_for(rank):
                    self.trials += 1
                    self.send(rank, self.is_wrong(rank, False, RUNS), rerun=True)
                    self.send(rank, self.is_wrong(rank, True, RUNS), True, seeded=self.shape(rank))
        return self

    @property
    def asked(self):
        return [rank for rank in self.ranks if self.devices.suspects_for(rank)]

    @property
    def summary(self):
        return self.devices.explained(self.ledger.summary("job"))

    @property
    def outcome(self):
        (finding,) = (summary := self.summary).findings
        return finding.blame, finding.repeats, [each.rank for each in summary.suspect_devices]


def by_chance(rate_of, seed=0):
    dice = random.Random(seed)
    return lambda rank, seeded, runs: dice.random() < 1 - (1 - rate_of(rank)) ** runs


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize(("rate", "repeats"), [(0.01, False), (0.3, False), (1, True)])
def test_a_bad_card_is_named_and_then_left_alone(ranks, rate, repeats):
    fleet = Fleet(ranks, by_chance(lambda rank: rate * (rank == 1))).run(800)
    assert (fleet.outcome, fleet.asked) == (("device", repeats, [1]), [])
    (suspect,), (finding,) = fleet.summary.suspect_devices, fleet.summary.findings
    assert (suspect.host, suspect.device, suspect.operators) == ("node0", "npu:5", [MM])
    assert [vars(each) for each in finding.devices] == [
        {"rank": 1, "host": "node0", "device": "npu:5"}
    ]
    assert (suspect.errors, suspect.peers_errors) == (finding.count, 0)
    assert suspect.checked + suspect.peers_checked == finding.checked
    assert suspect.peers_checked == 800 * (ranks - 1) and suspect.checked in (800, 801)
    assert fleet.trials < 150 * ranks and len(fleet.said) == 1
    assert "rank 1 (npu:5 on node0)" in fleet.said[0] + finding.blame_message


def test_two_ranks_on_one_card_do_not_blame_the_kernel():
    fleet = Fleet(2, lambda rank, seeded, runs: True)
    for rank, visible in enumerate(["4,5", "5,4"]):
        hello = {"host": "node0", "visible_devices": f"ASCEND_RT_VISIBLE_DEVICES={visible}"}
        fleet.devices.begin(SimpleNamespace(start=str(rank), rank=rank, **hello))
    assert fleet.run(50).outcome == ("undecided", True, [])


def test_each_of_several_bad_cards_is_named():
    fleet = Fleet(8, by_chance(lambda rank: {2: 0.2, 5: 0.01}.get(rank, 0))).run(600)
    assert fleet.outcome == ("device", False, [2, 5])


@pytest.mark.parametrize(("rate", "repeats"), [(0.002, False), (1, True)])
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_fault_of_every_rank_is_the_kernels_whoever_shows_it_first(ranks, rate, repeats):
    for seed in range(10):
        fleet = Fleet(ranks, by_chance(lambda rank: rate, seed))
        while not fleet.run(20).summary.findings:
            pass
        fleet.run(300, only_asked=True)
        assert (fleet.outcome, fleet.said, fleet.asked) == (("kernel", repeats, []), [], [])


@pytest.mark.parametrize("rate", [0.3, 1])
def test_a_fault_that_only_one_ranks_data_brings_out_accuses_no_card(rate):
    on_its_data = by_chance(lambda rank: rate * (rank == 1))
    fleet = Fleet(4, lambda rank, seeded, runs: not seeded and on_its_data(rank, seeded, runs))
    assert fleet.run(400).outcome == ("undecided", rate == 1, [])
    if rate == 1:
        assert not fleet.asked and "depends on its data" in fleet.summary.findings[0].blame_message


def test_a_fault_in_shapes_that_only_one_rank_runs_accuses_no_card():
    fleet = Fleet(4, lambda rank, *_: rank == 3, shape=lambda rank: f"[16, {32 + (rank == 3)}]")
    assert (fleet.run(400).outcome, fleet.asked) == (("undecided", True, []), [])


def test_a_pipeline_stage_is_compared_with_its_own_replicas():
    def stage(rank):
        return f"[16, {32 + rank // 2}]"

    assert Fleet(8, lambda rank, *_: rank >= 6, stage).run(50).outcome == ("kernel", True, [])
    assert Fleet(8, lambda rank, *_: rank == 6, stage).run(50).outcome == ("device", True, [6])


def test_a_lone_rank_is_asked_only_whether_the_fault_repeats():
    fleet = Fleet(1, lambda *_: True).run(50)
    assert (fleet.outcome, fleet.trials) == (("undecided", True, []), 3)


def test_a_suspect_is_cleared_once_its_peer_fails_as_much():
    fleet = Fleet(2, lambda rank, *_: rank == 1).run(50)
    assert fleet.outcome == ("device", True, [1])
    fleet.is_wrong = lambda *_: True
    assert (fleet.run(200).outcome, fleet.asked) == (("kernel", True, []), [])


def test_calls_that_two_ranks_had_alike_need_no_rerun():
    fleet = Fleet(2, None)
    for rank in (0, 1):  # One after the other, as from spools.
        for call in range(30):
            fleet.send(rank, rank == 1, inputs=str(call))
    assert fleet.outcome == ("device", None, [1])


def test_among_ten_thousand_ranks_few_are_asked():
    fleet = Fleet(10_000, lambda rank, *_: rank == 7777).run(1)
    assert len(fleet.asked) == MOST_PEERS + 1
    assert (fleet.run(8, only_asked=True).outcome, fleet.asked) == (("device", True, [7777]), [])
    fleet = Fleet(10_000, lambda *_: True).run(3)
    assert (fleet.outcome, fleet.asked) == (("kernel", True, []), []) and fleet.trials < 200


def test_a_restarted_server_keeps_the_evidence():
    fleet = Fleet(2, lambda rank, *_: rank == 1)
    for _ in range(40):
        before = fleet.run(1).summary, fleet.asked
        fleet.devices = Devices(fleet.store, fleet.ledger, resumed=True)
        assert (fleet.summary, fleet.asked) == before
    assert fleet.outcome == ("device", True, [1]) and fleet.devices.host_of(1) == "node0"


def test_an_accepted_operator_is_not_checked_harder():
    assert Fleet(2, lambda rank, *_: rank == 1, accepted=("mm",)).run(5).trials == 0


def test_a_kernel_that_writes_outside_its_output_is_not_run_again(tmp_path):
    call = replace(record(lambda: torch.ones(2, 2).mm(torch.ones(2, 2)))[-1], stray_bytes=4)
    rows = judge_and_diagnose(call, Method(), Destination(str(tmp_path), "0"), writer=None)
    fleet = Fleet(2, lambda *_: False).run(1)
    fleet.devices.add_call(1, "1", Label(MM, Site()), rows)
    assert rows[-1].status is Status.ERROR and not fleet.asked


def test_only_a_ranks_first_error_is_counted_from_a_rerun():
    fleet = Fleet(1, None)
    fleet.send(0, True, rerun=True, seeded="a")
    assert not fleet.summary.findings
    for wrong in (False, True, True, False):
        fleet.send(0, False)
        fleet.send(0, wrong, rerun=True)
    assert [fleet.ledger.counts[key] for key in ("pass", "error")] == [4, 1]
    assert fleet.ledger.starts["0"].received == 9


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_the_bound_holds_for_devices_that_are_alike(share):
    """Two signatures, of which the device mostly runs the one that fails more."""
    dice, chances = random.Random(0), []
    for _ in range(1000):
        own, peer = Evidence(0, "", ""), Evidence(1, "", "")
        for _ in range(100):
            is_own = dice.random() < share
            hard = dice.random() < (0.8 if is_own else 0.2)
            (own if is_own else peer).note_seeded(str(hard), dice.random() < (0.05, 0.5)[hard])
        chances.append(math.exp(blame.compare(own, [peer]).log_chance))
    assert all(sum(c <= level for c in chances) <= level * 1000 for level in (0.01, 0.1, 0.5))
    assert min(chances) < 0.5


@pytest.mark.parametrize(
    ("device", "visible", "physical"),
    [
        ("npu:1", "ASCEND_RT_VISIBLE_DEVICES=4, 6", "npu:6"),
        ("cuda:0", "CUDA_VISIBLE_DEVICES=GPU-8f6d,1", "cuda:GPU-8f6d"),
        ("npu:1", "CUDA_VISIBLE_DEVICES=4,6", "npu:1"),
        ("npu:2", "ASCEND_RT_VISIBLE_DEVICES=4,6", "npu:2"),
        ("npu:0", "ASCEND_RT_VISIBLE_DEVICES=", "npu:0"),
        ("cpu", "", "cpu"),
    ],
)
def test_a_device_is_named_by_its_number_in_the_host(device, visible, physical):
    assert physical_device(device, visible) == physical


def test_blame_across_servers():
    def stored(ranks, erring):
        fleet = Fleet(ranks, lambda rank, *_: rank in erring).run(50)
        return Summary.from_json(json.loads(fleet.summary.to_json()))

    healthy, lone = stored([4, 5], []), stored([6], [6])
    whole = merge.merged([stored([0, 1], [1]), healthy])
    (suspect,), (finding,) = whole.suspect_devices, whole.findings
    assert (finding.blame, finding.checked, suspect.peers_checked) == ("device", 200, 150)
    assert merge.merged([lone, stored([0], [0])]).findings[0].blame == "kernel"
    assert merge.merged([stored([0, 1, 2], [0, 1, 2]), healthy]).findings[0].blame == "kernel"
    # All of one server's ranks may be one host's.
    (finding,) = merge.merged([stored([0, 1], [0, 1]), healthy]).findings
    assert finding.blame == "undecided"
    assert "ranks 0-1 in 100 of 100 calls, and in none of 100" in finding.blame_message
