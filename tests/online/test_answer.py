"""The answer of real jobs: the server's, and the agent's."""

import time
import uuid

import pytest
import torch

from probe_agent import Agent
from probe_agent.online.budget import Budget
from probe_agent.online.sampler import Sampler
from tests.server.page.results import Report
from tests.support.wire import deliver, ending, negation


@pytest.fixture
def check(shared_server):
    """Return a function that runs some steps under an agent, and gives that and the summary."""

    def run(count, each=lambda agent: torch.ones(4).exp(), **options):
        name = uuid.uuid4().hex
        with Agent(shared_server.address, shared_server.tls, job_id=name, **options) as agent:
            for _ in range(count):
                each(agent)
                agent.step()
        return agent, shared_server.job(name).summary

    return run


def test_only_a_job_that_was_all_checked_says_so(check):
    agent, summary = check(3, coverage="all")
    assert agent.complete and summary["answer"]["headline"] == "No fault found"
    assert summary["answer"]["checked"] == "6 of 6 calls were checked (100%)."


def test_the_first_steps_of_a_long_job_get_no_share(check):
    agent, summary = check(100, coverage="all", steps="0-1")
    answer = summary["answer"]
    assert agent.complete and answer["headline"] == "No fault in what was checked"
    assert (summary["coverage"]["share"], answer["left_out"]["steps"]) == (None, [[2, None]])
    assert "%" not in answer["checked"]


def test_a_step_that_the_hooks_left_gets_no_share(check, monkeypatch):
    monkeypatch.setattr(Budget, "round_is_due", lambda self: False)

    def long_step(agent):
        torch.ones(4).exp()
        monkeypatch.setattr(Sampler, "ends_between_calls", lambda self, has_steps: True)
        time.sleep(0.05)  # The agent looks at its budget only after some time, and some calls.
        for _ in range(200):
            torch.ones(4).exp()

    _, summary = check(1, long_step)
    assert summary["coverage"]["share"] is None
    assert "parts of a step" in summary["coverage"]["uncounted"]


def test_an_accepted_fault_is_listed_and_does_not_fail_the_check(serve):
    server = serve("--rank-list", 0, "--accept", "aten.neg", "--accept", "aten.typo")
    deliver(server, negation(result=2.0) + ending(1))
    assert server.wait() == 0
    answer, page = server.summary["answer"], Report(server.folder)
    assert (answer["accepted"], answer["unmatched"]) == (["aten.neg.default"], ["aten.typo"])
    assert page.answer == "clean" and server.summary["findings"][0]["accepted"]
    for text in (server.output, page.text):
        assert "aten.neg.default, wrong in 1 call" in text and "aten.typo matched no" in text
