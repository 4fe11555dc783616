import csv
import json
import os
import sys

import pytest
import torch

from probe_server.commands import entry
from probe_server.run_ut import resume
from tests.server.run_ut.entries import Writer
from tests.support.processes import first_on_path, script


@pytest.fixture
def command(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["probe", *map(str, arguments)])
        return entry.probe(), "".join(capsys.readouterr())

    return call


def table(folder, pattern="accuracy_checking_result_*"):
    (path,) = folder.glob(pattern)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def forward(folder):
    return {row["API name"]: row["Forward Test Success"] for row in table(folder)}


def save_as_excel(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [
            [c if c[0] not in "01" else c.replace(".", ",") for c in r] for r in csv.reader(file)
        ]
    with path.open("w", encoding="gbk", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)


def test_a_mixed_dump_with_msprobes_flags_and_then_resumed(tmp_path, command):
    torch.manual_seed(0)
    writer, out = Writer(tmp_path / "dump"), tmp_path / "out"
    writer.call("Functional.silu", torch.randn(40), spoil=lambda t: t * 1.1)
    for name in ("exp", "exp", "sin", "cos"):
        writer.call(f"Torch.{name}", torch.randn(40))
    writer.data["Torch.tan.0.forward"] = {"input_args": [{"type": "torch.Tensor"}]}
    writer.data["Distributed.all_reduce.0.forward"] = {"input_args": []}
    for call in ("Torch.tan.0", "Distributed.all_reduce.0"):
        writer.data[f"{call}.backward"] = {"input": [], "output": []}
    dump, config = writer.write(), tmp_path / "config.json"
    config.write_text(json.dumps({"run_ut": {"black_list": ["sin"], "whitelist": []}}), "utf-8-sig")
    flags = ["-api_info", dump, "-o", out, "-d", "cpu", "-f", "-config", config]

    status, said = command("-f", "pytorch", "run_ut", *flags, "-save_error_data")
    expected = {"Functional.silu.0": "error", "Torch.exp.1": "pass", "Torch.cos.4": "pass"}
    expected |= {"Torch.tan.0": "SKIP", "Distributed.all_reduce.0": "SKIP"}
    assert (status, forward(out)) == (1, expected)
    assert "did you mean white_list" in said and (out / "report.html").exists()
    assert list(out.glob("ut_error_data*/Functional.silu.0.forward.output.bench.0.pt"))
    counts, details = (
        json.loads((out / "summary.json").read_text())["counts"],
        table(out, "*details*"),
    )
    assert (counts["skip"], counts["not_sampled"]) == (4, 2)
    (only_recorded,) = json.loads((out / "summary.json").read_text())["findings"]
    assert (out / only_recorded["reproducer"]).exists()
    assert [row["Backward Test Success"] for row in table(out)][-2:] == ["SKIP", "SKIP"]

    (result,) = out.glob("*result*")
    result.write_bytes(b"".join(result.read_bytes().splitlines(keepends=True)[:3]))
    for path in out.glob("*.csv"):
        save_as_excel(path)
    assert resume.read(result).calls == {"Functional.silu.0", "Torch.exp.1"}
    status, _ = command("multi_run_ut", *flags, "-n", 2, "-csv_path", result)
    assert (status, forward(out), table(out, "*details*")) == (1, expected, details)
    assert json.loads((out / "summary.json").read_text())["counts"] == counts


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-d", "tpu"], "-d 'tpu'"),
        (["-n", "0"], "from 1 to 64"),
        (["-csv_path", "mine.csv"], "is not named"),
        (["-api_info", __file__], "test_commands.py is not JSON"),
    ],
)
def test_refusals(tmp_path, command, flags, words):
    dump = Writer(tmp_path).write()
    status, said = command("run-ut", "-api_info", dump, "-o", tmp_path / "out", *flags)
    assert status == 2 and words in said and not (tmp_path / "out").exists()


def test_an_empty_dump_is_not_a_pass(tmp_path, command):
    status, said = command("acc_check", "-api_info", Writer(tmp_path).write(), "-o", tmp_path)
    assert status == 3 and "no call was checked" in said


BREAKING_KERNELS = """
import os, resource, signal, sys, time

if any("probe_server.run_ut" in argument for argument in sys.orig_argv):
    import torch

    library = torch.library.Library("aten", "IMPL")
    library.impl("sinh", lambda x: os.kill(os.getpid(), signal.SIGSEGV), "CPU")
    library.impl("cosh", lambda x: time.sleep(1000), "CPU")
    library.impl("tanh_backward", lambda *_: os.abort(), "CPU")
    limit = lambda: resource.getrlimit(resource.RLIMIT_DATA)[0]
    library.impl("atanh", lambda x: torch.empty(limit(), dtype=torch.uint8)[:2].float(), "CPU")
"""


def test_a_crash_and_a_hang_cost_one_skip_each(tmp_path, command, monkeypatch):
    writer = Writer(tmp_path / "dump")
    for name in ("sinh", "neg", "cosh"):
        writer.call(f"Torch.{name}", torch.ones(2))
    script(tmp_path, BREAKING_KERNELS, "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", first_on_path(tmp_path)["PYTHONPATH"])
    status, said = command(
        "run-ut", "-api_info", writer.write(), "-o", tmp_path, "-d", "cpu", "--replay-seconds", 5
    )
    assert status == 3 and "2 calls could not be judged" in said
    crashed, passed, hung = table(tmp_path)
    assert "crashed" in crashed["Message"] and "no progress" in hung["Message"]
    assert passed["Forward Test Success"] == "pass"


def test_a_crash_spares_the_forward_and_a_worker_has_a_memory_limit(tmp_path, command, monkeypatch):
    writer = Writer(tmp_path / "dump", tensors=False)
    writer.call("Torch.tanh", torch.ones(2, requires_grad=True)).call("Torch.atanh", torch.zeros(2))
    script(tmp_path, BREAKING_KERNELS, "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", first_on_path(tmp_path)["PYTHONPATH"])
    assert command("run-ut", "-api_info", writer.write(), "-o", tmp_path, "-d", "cpu")[0] == 3
    crashed, greedy = table(tmp_path)
    assert (crashed["Forward Test Success"], crashed["Backward Test Success"]) == ("pass", "SKIP")
    assert "signal 6" in crashed["Message"] and "ran out of memory" in greedy["Message"]


def test_a_device_that_the_machine_lacks_is_refused_in_one_line(tmp_path, command):
    dump = Writer(tmp_path / "dump").call("Torch.exp", torch.ones(2)).write()
    status, said = command("run-ut", "-api_info", dump, "-o", tmp_path, "-d", "cuda:99")
    assert status == 2 and said.startswith("probe: -d cuda:99: this machine has"), said


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        # It outlasts its closed pipe, as a process with torch loaded does.
        ("import atexit, time; atexit.register(time.sleep, 9); import gone", "No module named"),
        ("raise RuntimeError from OSError('torch_npu: no libhccl.so')", "set_env.sh"),
        ("import os; os._exit(7)", "exit status 7"),
    ],
)
def test_a_worker_that_cannot_start_says_why(tmp_path, command, monkeypatch, source, cause):
    dump = Writer(tmp_path / "dump").call("Torch.exp", torch.ones(2)).write()
    script(tmp_path, source, "torch.py")
    monkeypatch.setenv("PYTHONPATH", first_on_path(tmp_path)["PYTHONPATH"])
    status, said = command("run-ut", "-api_info", dump, "-o", tmp_path)
    assert status == 2 and cause in said and "memory" not in said, said


def test_a_call_that_could_not_be_judged_leaves_either_check_incomplete(tmp_path, command):
    writer = Writer(tmp_path / "dump").call("Torch.exp", torch.ones(2))
    writer.call("Functional.of_a_later_torch", torch.ones(2), run=torch.exp)
    flags = ["-api_info", writer.write(), "-o", tmp_path, "-d", "cpu"]
    for name in ("overflow-check", "run-ut"):
        status, said = command(name, *flags)
        assert status == 3 and "1 call could not be judged" in said and "lacks this API" in said
    (result,) = tmp_path.glob("accuracy_checking_result_*")
    assert command("run-ut", *flags, "-csv_path", result)[0] == 3


def test_a_tensor_file_that_is_cut_short_leaves_either_check_incomplete(tmp_path, command):
    writer = (
        Writer(tmp_path / "dump").call("Torch.exp", torch.ones(2)).call("Torch.sin", torch.ones(2))
    )
    os.truncate(tmp_path / "dump" / "dump_tensor_data" / "4.pt", 200)
    for name in ("overflow-check", "run-ut"):
        status, said = command(name, "-api_info", writer.write(), "-o", tmp_path, "-d", "cpu")
        assert status == 3 and "4.pt is damaged" in said


def test_the_hint_for_a_missing_package_names_only_what_the_command_needs(
    tmp_path, command, monkeypatch
):
    for name in ("pandas", "yaml", "openpyxl", "prometheus_client"):
        monkeypatch.setitem(sys.modules, name, None)
    dump = Writer(tmp_path).write()
    assert command("run-ut", "-api_info", dump, "-o", tmp_path)[0] == 3
    status, said = command("compare", "-tp", dump, "-gp", dump, "-o", tmp_path)
    assert status == 2 and "needs openpyxl and yaml" in said and "[server]" in said


def test_msprobes_online_command_is_pointed_to_the_server(tmp_path, command):
    (config := tmp_path / "on line.json").write_text('{"run_ut": {"is_online": true}}')
    status, said = command("-f", "pytorch", "run_ut", "-config", config, "-o", "out")
    assert status == 2 and f"run: probe-server --config '{config}' -o out\n" in said
    status, said = command("run_ut")
    assert status == 2 and "-api_info is required" in said


def test_an_accepted_operator_is_listed_and_fails_nothing(tmp_path, command):
    writer = Writer(tmp_path / "dump")
    writer.call("Functional.silu", torch.linspace(-3, 3, 40), spoil=lambda t: t * 1.1)
    flags = "-api_info", writer.write(), "-o", tmp_path, "-d", "cpu", "-n", 1
    status, _ = command("multi_run_ut", *flags, "--accept", "Functional.silu", "--accept", "mm")
    answer = json.loads((tmp_path / "summary.json").read_text())["answer"]
    assert (status, answer["accepted"]) == (0, ["Functional.silu"])
    assert forward(tmp_path) == {"Functional.silu.0": "error"}
    assert command("report", tmp_path)[0] == 0
