"""Many ranks at once."""

import json
from contextlib import ExitStack

from tests.support.wire import Connection, ending, negation


def test_each_of_many_ranks_gets_its_verdicts_and_hears_of_the_fault(shared_server, call):
    data, ranks = call * 2 + negation("Torch.neg.1", result=2.0) + ending(3), range(70)
    with ExitStack() as stack:
        links = [stack.enter_context(Connection(shared_server, job="many", rank=r)) for r in ranks]
        for link in links:
            next(link.acks)
        for link in links:
            link.send(data)
        for link in links:
            findings = link.await_offset(len(data)).findings
            assert json.loads(findings["aten.neg.default"])["status"] == "error"
    job = shared_server.job("many")
    (finding,) = job.summary["findings"]
    assert (finding["ranks"], finding["checked"], job.summary["gaps"]) == ([*ranks], 210, [])
    for rank in ranks:
        assert [row["Status"] for row in job.details(rank)] == ["pass", "pass", "error"]
