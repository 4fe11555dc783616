"""What each release stored still opens whole, and its public interface still stands."""

import csv
import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from probe_server.compare import compare
from tests.release import interface
from tests.support.processes import Results, run

HERE = Path(__file__).parent
RELEASES = [path.stem for path in sorted(HERE.glob("*.txt"))]
FAULT = "aten.tanh.default"


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    shutil.unpack_archive(HERE / f"{request.param}.tar.xz", tmp_path)
    return tmp_path


def key_paths(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from key_paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, path)


def verdicts(results):
    names = ("API Name", "Step", "Operator", "Module", "Source", "Status")
    return [[row[name] for name in names] for row in results.details()]


@pytest.mark.parametrize("release", RELEASES)
def test_the_public_interface_has_only_grown(release):
    absent = () if importlib.util.find_spec("mindspore") else ("probe_agent.mindspore",)
    script = f"from {interface.__name__} import *\n"
    script += f"print(*facts([p for p in PACKAGES if p not in {absent}]), sep='\\n')"
    process = run("python", "-c", script, cwd=HERE.parents[1])
    assert process.returncode == 0, process.stderr
    released = (HERE / f"{release}.txt").read_text().splitlines()
    assert {fact for fact in released if not fact.startswith(absent)} <= set(
        process.stdout.splitlines()
    )


def test_an_unfinished_job_is_finished_from_its_spool(stored):
    old, new = Results(stored / "results"), Results(stored / "unfinished")
    assert 0 < len(new.details()) < len(old.details())
    flags = "--nfs-path", stored / "spool", "--rank-list", 0, "--workers", 1
    process = run("probe-server", *flags, "-o", new.folder)
    assert process.returncode == 1, process.stdout + process.stderr
    assert (verdicts(new), new.blamed) == (verdicts(old), [FAULT])
    assert [list(row.values())[:3] for row in new.results()] == [
        list(row.values())[:3] for row in old.results()
    ]
    assert (new.summary["counts"], new.summary["gaps"]) == (old.summary["counts"], [])
    assert new.summary["findings"][0]["count"] == old.summary["findings"][0]["count"]
    assert set(key_paths(old.summary)) <= set(key_paths(new.summary))


def test_results_get_their_page_again_and_the_reproducer_runs(stored):
    results = Results(stored / "results")
    before = results.summary, results.details()
    (page := results.folder / "report.html").unlink()
    process = run("probe", "report", results.folder)
    assert process.returncode in (0, 1), process.stderr
    text = page.read_text()
    assert FAULT in text and all(row["API Name"].split(".")[1] in text for row in before[1])
    assert (results.summary, results.details()) == before
    healthy = run("python", results.folder / before[0]["findings"][0]["reproducer"])
    assert healthy.returncode == 0, healthy.stderr


def test_a_dump_is_checked_and_compared(stored):
    dump = stored / "dump/step1/rank0/dump.json"
    process = run("probe", "run-ut", "-api_info", dump, "-o", stored / "checked")
    assert process.returncode == 1, process.stdout + process.stderr
    summary = json.loads((stored / "checked/summary.json").read_text())
    assert [finding["operator"] for finding in summary["findings"]] == ["Torch.tanh"]
    assert (summary["counts"]["skip"], summary["gaps"]) == (0, [])

    paths = {"npu_json_path": str(dump), "bench_json_path": str(dump)}
    comparison = compare(paths, str(stored / "compared"))
    (table,) = comparison.tables
    with table.path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    tensors = list(dump.parent.glob("dump_tensor_data/*.pt"))
    assert (comparison.exit_status, table.parting) == (0, None)
    assert table.counts["pass"] == len(rows) >= len(tensors)
