"""The tasks that need no server, on the real torch_npu of two releases."""

import csv
import json
import os
from collections import Counter
from pathlib import Path

import pytest

from tests.cann import build
from tests.npu.jobs import faulty_dumps, perturbed, training
from tests.support.processes import BIN, run, script

OLD = os.environ.get("PROBE_TEST_OLD_NPU")
GELU = {"Functional.gelu.forward", "Functional.gelu.backward"}


class Machine:
    """An environment's commands, on a 910B."""

    def __init__(self, programs, variables, folder):
        self.programs, self.variables, self.folder = programs, variables, folder

    def run(self, program, *arguments, **variables):
        env = {**self.variables, **variables}
        return run(self.programs / program, *arguments, env=env, cwd=self.folder)

    def dump(self, task, *runs):
        """Return a dump of one step of each model. Nothing may be added to the job's output."""
        settings = {"task": task, "level": "mix", "dump_path": str(dump := self.folder / task)}
        (config := self.folder / "config.json").write_text(json.dumps(settings))
        models = ", ".join(str(each.split(":")) for each in runs)
        job = script(self.folder, ONE_STEP.format(module=training.__name__, models=models))
        process = self.run("python", job, config)
        assert (process.returncode, process.stdout) == (0, ""), process.stderr
        return dump

    def check(self, dump, *flags, **variables):
        """Return run-ut's exit status, its summary, and the APIs by their rows' status."""
        folder = self.folder / f"results{len(list(self.folder.glob('results*')))}"
        process = self.run("probe", "run-ut", "-api_info", dump, "-o", folder, *flags, **variables)
        assert process.returncode != 2, process.stderr
        apis = {}
        for row in table(folder, "*details*"):
            direction = "backward" if ".backward." in row["API Name"] else "forward"
            if row["Status"] != "pass":
                apis.setdefault(row["Status"], set()).add(f"{row['Operator']}.{direction}")
        return process.returncode, json.loads((folder / "summary.json").read_text()), apis


ONE_STEP = """
import sys, torch, torch_npu
from {module} import train
from probe_agent.pytorch import PrecisionDebugger

debugger = PrecisionDebugger(sys.argv[1])
debugger.start()
for model in [{models}]:
    train(*model, "npu", steps=1)
debugger.stop()
"""


def table(folder, pattern):
    (path,) = folder.glob(pattern)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def new(with_npu, tmp_path):
    return Machine(BIN, with_npu, tmp_path)


@pytest.fixture
def old(tmp_path):
    if not OLD:
        pytest.skip("PROBE_TEST_OLD_NPU does not name a folder made by scripts/setup-old-npu")
    return Machine(Path(OLD, "bin"), build.environment(Path(OLD, "torch-npu")), tmp_path)


@pytest.fixture(params=["new", "old"])
def machine(request):
    return request.getfixturevalue(request.param)


def test_the_free_benchmark_finds_only_the_faults_and_changes_nothing(new):
    process = new.run("python", "-m", perturbed.__name__, new.folder)
    assert process.returncode == 0, process.stderr
    cases = json.loads(process.stdout)
    assert {name: case["names"] for name, case in cases.items() if case["names"]} == {
        "faulty": ["Functional.gelu.0.forward"],
        "faulty, backward": ["Functional.gelu.0.backward"],
    }
    for case in cases.values():
        assert case["unchanged"] and not case["problem"] and case["counts"]["consistent"] > 5


def test_a_healthy_dump_shows_only_the_chips_habit(machine):
    runs = "llama:bfloat16", "llama:autocast", "resnet:float32", "convnet:float32"
    status, summary, apis = machine.check(machine.dump("tensor", *runs))
    assert (status, apis) == (0, {"warning": GELU})
    assert all("documented habit" in finding["message"] for finding in summary["findings"])
    origins = summary["offline"]
    assert (
        origins["devices"] == ["npu:0"] and origins["recorded"] > 0.8 * origins["run_again"] > 150
    )


def test_statistics_show_the_faulty_kernels_of_the_device(machine):
    dump, faults = machine.dump("statistics", "llama:bfloat16"), faulty_dumps.FAULTS
    status, _, apis = machine.check(dump, "-f", CANN_FAULT=",".join(faults))
    assert (status, apis["error"]) == (1, set(faults.values()))
    assert set().union(*apis.values()) == apis["error"]


def test_each_fault_is_blamed_on_its_api_alone_in_both_origins(new):
    process = new.run("python", "-m", faulty_dumps.__name__, new.folder)
    assert process.returncode == 0, process.stderr
    for fault, origins in json.loads(process.stdout).items():
        due = faulty_dumps.FAULTS[fault]
        assert origins.keys() == {"npu:0", "recorded"}, fault
        for statuses in origins.values():
            # A backward may be given what its forward got wrong.
            assert {name.rpartition(".")[0] for name in statuses} == {due.rpartition(".")[0]}
            assert [name for name, status in statuses.items() if status == "error"] == [due]


OVERFLOWS = """
import sys, torch, torch_npu
from probe_agent.pytorch import PrecisionDebugger
from tests.cann import control

debugger = PrecisionDebugger(task="tensor", dump_path=sys.argv[1], level="L1")
x = torch.linspace(1, 3, 16).half().npu()
debugger.start()
(x * 10).exp()
with control.planted("aclnnSigmoid:1e9"):
    x.sigmoid()
debugger.stop()
"""


def test_an_overflow_of_the_device_is_told_from_one_of_the_mathematics(machine):
    dump = machine.folder / "dump"
    assert machine.run("python", script(machine.folder, OVERFLOWS), dump).returncode == 0
    process = machine.run("probe", "overflow-check", "-api_info", dump)
    rows = table(machine.folder, "overflow_check_result_*")
    assert Counter((row["API Name"], row["Origin"], row["Cause"]) for row in rows) == {
        ("Tensor.exp.0.forward", "npu:0", "mathematics"): 1,
        ("Tensor.exp.0.forward", "recorded", "mathematics"): 1,
        ("Tensor.sigmoid.0.forward", "recorded", "device"): 1,
    }
    assert process.returncode == 1


def test_the_doctor_is_clean_under_the_old_release(old):
    process = old.run("probe-agent", "doctor")
    assert process.returncode == 0, process.stdout
    assert "torch 2.7.1" in process.stdout and "0 error, 0 skip" in process.stdout
