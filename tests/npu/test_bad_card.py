"""Two ranks on the real torch_npu, of which one has a card whose products are wrong."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import run


def test_the_card_is_named_with_no_wait_and_no_trace_in_the_job(shared_server, with_npu):
    name, server = uuid.uuid4().hex, shared_server

    def start(rank):
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "ASCEND_RT_VISIBLE_DEVICES": str(4 + rank)}
        arguments = server.address, server.tls, name, "aclnnMm" * rank
        return run("python", "-m", "tests.npu.jobs.bad_card", *arguments, env={**with_npu, **place})

    with ThreadPoolExecutor() as threads:
        for process in threads.map(start, (0, 1)):
            assert process.returncode == 0, process.stderr
            facts = json.loads(process.stdout)
            assert facts.pop("kernels") > 5
            assert facts == {"same_weights": True, "waits": 0, "same_state": True}
    summary = server.job(name).summary
    (finding,), (suspect,) = summary["findings"], summary["suspect_devices"]
    assert (finding["operator"], finding["blame"]) == ("aten.mm.default", "device")
    assert (suspect["rank"], suspect["device"], suspect["repeats"]) == (1, "npu:5", True)
    assert summary["gaps"] == []
