"""Our own dumps of three models: compared with their ports to PyTorch, and checked by run-ut."""

import csv
import json
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from probe_server.compare import compare
from tests.server.mindspore import data, ports

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")


@pytest.fixture(scope="module")
def dumps(in_mindspore, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    in_mindspore("-m", "tests.server.mindspore.models", folder)
    return folder


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize("model", ports.MAPPINGS)
def test_a_port_agrees_and_a_changed_weight_is_traced(dumps, tmp_path, model, task):
    (mapping := tmp_path / "layers.yaml").write_text(textwrap.dedent(ports.MAPPINGS[model]))
    port = ports.dump(tmp_path / "port", model, task)

    def against_port(run):
        paths = {"npu_path": dumps / model / run, "bench_path": port}
        return compare(paths, tmp_path, layer_mapping=mapping)

    same = against_port("same")
    assert same.exit_status == 0
    rows = read(same.tables[0].path)
    layers = [row for row in rows if row["NPU Name"].endswith((".weight", ".gamma", ".output.0"))]
    assert all(row["Result"] == "pass" for row in layers if ".Dense." in row["NPU Name"])
    assert same.tables[0].counts["pass"] > 80

    changed = against_port("changed")
    assert changed.exit_status == 1
    assert changed.tables[0].parting.module == data.CHANGED[model].rpartition(".")[0]


@pytest.mark.parametrize(("task", "run"), [("statistics",) * 2, ("tensor", "Convolutional/same")])
def test_two_mindspore_dumps_are_compared_by_name(dumps, tmp_path, task, run):
    same, changed = dumps / run, dumps / "Convolutional/changed"
    honest = {"npu_path": dumps / "Convolutional/same", "bench_path": same}
    assert compare(honest, tmp_path).exit_status == 0
    (table,) = compare({"npu_path": changed, "bench_path": same}, tmp_path).tables
    assert (table.mode, table.mapping) == (task, None)
    assert table.parting.row == "Primitive.conv2d.Conv2D.1.forward.input.1"


def run_ut(dump, folder):
    command = "-m", "probe_server.commands.probe", "-f", "mindspore", "run_ut"
    done = subprocess.run(
        [sys.executable, *command, "-api_info", dump, "-o", folder], capture_output=True, text=True
    )
    rows = read(next(folder.glob("accuracy_checking_result_*")))
    verdicts = {
        r["API name"]: (r["Forward Test Success"], r["Backward Test Success"]) for r in rows
    }
    return done, verdicts, json.loads((folder / "summary.json").read_text())


def spoil(file, change):
    np.save(file, change(np.load(file)))


def test_run_ut_finds_the_faults_in_a_tensor_dump(dumps, tmp_path):
    dump = shutil.copytree(dumps / "Convolutional/same/step0/rank0", tmp_path / "dump")
    files = dump / "dump_tensor_data"
    spoil(files / "Primitive.conv2d.Conv2D.0.forward.output.0.npy", lambda values: values * 1.001)
    spoil(files / "Primitive.bn_train.BatchNorm.0.backward.output.1.npy", np.flip)
    np.save(files / "Primitive.relu.ReLU.0.forward.input.0.npy", np.array([{}]), allow_pickle=True)
    done, verdicts, summary = run_ut(dump, tmp_path / "out")
    assert done.returncode == 1
    assert verdicts.pop("Primitive.conv2d.Conv2D.0") == ("error", "pass")
    assert verdicts.pop("Primitive.bn_train.BatchNorm.0") == ("pass", "error")
    assert verdicts.pop("Primitive.relu.ReLU.0")[0] == "SKIP"
    assert verdicts.pop("Functional.cross_entropy.0")[0] != "SKIP"  # The CPU's `exp` is inexact.
    assert set(verdicts.values()) == {("pass", "pass")}
    finding = next(f for f in summary["findings"] if f["operator"] == "Primitive.Conv2D")
    assert finding["module"] == "features.0"
    assert (tmp_path / "out" / finding["reproducer"]).with_name("call.npz").is_file()


def test_run_ut_takes_a_dump_in_msprobe_s_form(dumps, tmp_path):
    """It has no attributes, and lists a primitive's gradients from the last to the first."""
    dump = shutil.copytree(dumps / "Transformer/same/step0/rank0", tmp_path / "dump")
    content = json.loads((dump / "dump.json").read_text())
    del content["format"]
    for name, entry in content["data"].items():
        entry.pop("context", None)
        if name.startswith("Primitive.") and name.endswith("forward"):
            entry["input_kwargs"] = {}
        elif name.startswith("Primitive."):
            entry["output"] = [gradient for gradient in entry["output"][::-1] if gradient]
    (dump / "dump.json").write_text(json.dumps(content))
    _, verdicts, _ = run_ut(dump, tmp_path / "out")
    assert verdicts["Primitive.matmul.MatMul.0"][0] == "SKIP"  # Its weight is square.
    for name in ("Primitive.matmul.MatMul.4", "Primitive.bias_add.BiasAdd.0", "Tensor.__add__.0"):
        assert verdicts[name] == ("pass", "pass")


def test_run_ut_passes_nothing_in_a_statistics_dump(dumps, tmp_path):
    done, verdicts, _ = run_ut(dumps / "statistics", tmp_path)
    assert done.returncode == 3
    assert "dump with the task `tensor`" in done.stderr
    assert set(verdicts.values()) == {("SKIP", "SKIP")}
