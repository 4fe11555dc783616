"""The page's command finds a fault that comes and goes, and clears a healthy device."""

import itertools
import shlex
from collections import Counter

import pytest
import torch

from probe_proto.call import Site
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start
from probe_server.verdict.outcome import Method
from tests.server.diagnosis.test_diagnosis import (
    MM,
    Device,
    faulty_call,
    matrices,
    reproduce,
    through,
)
from tests.server.page.results import written


def everywhere(result, turn):
    result *= 1.03


def at_another_element_each_time(result, turn):
    result.view(-1)[turn * 37 % result.numel()] += 3


def now_and_then(spoil, period):
    turns = itertools.count(1)

    def kernel(a, b):
        result = a @ b
        if (turn := next(turns)) % period == 0:
            spoil(result, turn)
        return result

    return kernel


def page_of(folder, kernel, calls):
    ledger, diagnosed = Ledger(), Counter()
    start = ledger.starts["a"] = Start(0, "torch", finished=True)
    for step in range(calls):
        call = faulty_call(MM, matrices, kernel)
        rows = judge_and_diagnose(
            call, Method(), Destination(str(folder), "1"), diagnosed=diagnosed
        )
        ledger.add(start, str(MM), Site(step), rows)
    return written(folder, ledger.summary("job"))


@pytest.mark.parametrize("spoil", [everywhere, at_another_element_each_time])
def test_the_pages_command_tells_the_faulty_device(tmp_path, monkeypatch, spoil):
    kernel = now_and_then(spoil, period=15)
    page = page_of(tmp_path, kernel, calls=16)
    python, script, *flags = shlex.split(page.command)
    assert (python, flags) == ("python", ["--repeat", "400"])
    assert f"--fallback {MM}" in page.text
    monkeypatch.chdir(tmp_path)
    with Device(MM, kernel):
        assert (reproduce(script), reproduce(script, *flags)) == (0, 1)
    assert reproduce(script, *flags) == 0
    with Device(MM, through(torch.float16)):  # As coarse as TF32, which a healthy device may use.
        assert reproduce(script) == 0


@pytest.mark.parametrize(("calls", "flags"), [(1, ["--repeat", "40"]), (10, [])])
def test_a_fault_must_show_often_to_count_as_lasting(tmp_path, calls, flags):
    page = page_of(tmp_path, now_and_then(everywhere, period=1), calls)
    assert shlex.split(page.command)[2:] == flags
