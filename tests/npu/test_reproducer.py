import shlex

from tests.npu.jobs import second_device
from tests.server.page.results import Report
from tests.support.processes import run


def test_the_pages_command_fails_on_the_faulty_device(shared_server, with_npu):
    faulty = {**with_npu, "ASCEND_RT_VISIBLE_DEVICES": "0,1", "CANN_FAULT": "aclnnExp"}
    _, results = shared_server.check(second_device.__file__, env=faulty)
    page = Report(results.folder)
    assert "--fallback aten.exp.default" in page.text
    process = run(*shlex.split(page.command), cwd=results.folder, env=faulty)
    assert process.returncode == 1, process.stderr
    assert "aten.exp.default on npu:1" in process.stdout
