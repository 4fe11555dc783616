"""Pairing, files and refusals, on dumps written by hand and on msprobe's."""

import csv
import json
import math
import runpy
from pathlib import Path

import openpyxl
import pytest

from probe_proto.call import READ_FAILED
from probe_server.commands import compare as compare_command
from probe_server.compare import compare


def tensor(size=1.0, shape=(4, 8), dtype="torch.float32", **more):
    figures = {"Max": 2 * size, "Min": -2 * size, "Mean": 0.0, "Norm": 5 * size}
    return {"type": "torch.Tensor", "dtype": dtype, "shape": list(shape), **figures, **more}


def call(*args, out=None):
    return {"input_args": list(args) or [tensor()], "input_kwargs": {}, "output": [out or tensor()]}


def plain(value):
    return {"type": type(value).__name__, "value": value}


def write(folder, data, encoding="utf-8", **header):
    folder.mkdir(parents=True, exist_ok=True)
    content = {"task": "statistics", "level": "L1", **header, "data": data}
    (folder / "dump.json").write_text(json.dumps(content), encoding)
    return folder / "dump.json"


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def compared(tmp_path):
    def run(target, bench, **options):
        paths = write(tmp_path / "a", target), write(tmp_path / "b", bench)
        given = dict(zip(("npu_path", "bench_path"), paths, strict=True))
        found = compare(given, tmp_path / "out", **options)
        return found, None if options.get("xlsx") else read(found.tables[0].path)

    return run


def not_passed(rows):
    return {row["NPU Name"]: row["Result"] for row in rows if row["Result"] != "pass"}


SIN = "Torch.sin.0.forward"
DEVICE = {"type": "torch.device", "value": "npu:0"}
INTEGERS = {"dtype": "torch.int64", "Mean": None, "Norm": None}


@pytest.mark.parametrize(
    ("ours", "theirs", "result"),
    [
        (tensor(1 + 1e-7), tensor(), "pass"),
        (tensor(1.001), tensor(), "error"),
        (tensor(1.001e-20), tensor(1e-20), "error"),
        (tensor(0), tensor(), "error"),
        (tensor(1.004, dtype="torch.bfloat16"), tensor(dtype="torch.bfloat16"), "pass"),
        (tensor(1.05, dtype="torch.bfloat16"), tensor(dtype="torch.bfloat16"), "error"),
        (tensor(1.002, dtype="torch.bfloat16"), tensor(), "warning"),
        (tensor(dtype="Float32"), tensor(), "pass"),
        (tensor(requires_grad=True), tensor(requires_grad=False), "warning"),
        (tensor(shape=(8, 4)), tensor(), "error"),
        (tensor(math.nan), tensor(), "error"),
        (tensor(math.nan), tensor(math.nan), "pass"),
        (tensor(Min=-math.inf, Norm=math.inf), tensor(Min=-3.4e38, Norm=math.inf), "pass"),
        (tensor(1.01, Min=-1e9, Norm=1e9), tensor(Min=-1e9, Norm=1e9), "error"),
        (tensor(Max=10**8 + 1, Min=0, **INTEGERS), tensor(Max=10**8, Min=0, **INTEGERS), "error"),
        (tensor(Max=None), tensor(Max=None), "SKIP"),
        (plain(0.1), plain(0.2), "error"),
        (plain(10**400), plain(1.5), "error"),
        (DEVICE, {**DEVICE, "value": "cuda:1"}, "pass"),
        (None, tensor(), "error"),
        ({}, {}, "SKIP"),
    ],
)
def test_an_input(compared, ours, theirs, result):
    _, rows = compared({SIN: call(ours)}, {SIN: call(theirs)})
    assert rows[0]["Result"] == result


def test_checksums(compared):
    def run(*sums):
        first, second = (tensor(md5=checksum) for checksum in sums)
        return {SIN: call(first, out=second), "Torch.cos.0.forward": call(second, out=second)}

    found, rows = compared(run("aa", "bb"), run("aa", "cc"))
    assert [row["Result"] for row in rows] == ["pass", "error", "warning", "warning"]
    assert (rows[1]["NPU MD5"], rows[1]["BENCH MD5"]) == ("bb", "cc")
    assert "within rounding" in found.tables[0].parting.message


def test_unwritten_memory_is_known_again_by_its_nans(compared):
    def run(junk):
        return {
            "Torch.empty.0.forward": call(plain(4), out=tensor(junk)),
            SIN: call(tensor(junk), out=tensor(3 * junk)),
        }

    found, rows = compared(run(7.0), run(math.nan))
    assert [row["Result"] for row in rows] == ["pass", "SKIP", "SKIP", "SKIP"]
    assert found.tables[0].reasons == {"it is memory that nothing has written yet": 3}


def test_memory_that_nothing_wrote_is_not_judged(compared):
    def run(junk):
        return {
            "Torch.empty.0.forward": call(plain(4), out=tensor(junk)),
            "Tensor.copy_.0.forward": call(tensor(junk), tensor()),
        }

    found, rows = compared(run(7), run(math.nan))
    assert (found.exit_status, set(not_passed(rows).values())) == (0, {"SKIP"})


def test_an_extra_call_is_unpaired_and_shifts_nothing_under_fuzzy_matching(compared):
    def run(calls):
        apis, data = [api for api, _ in calls], {}
        names = [f"Torch.{api}.{apis[:at].count(api)}" for at, api in enumerate(apis)]
        for name, (_, size) in zip(names, calls, strict=True):
            data[f"{name}.forward"] = call(tensor(size))
        for name, (_, size) in reversed(list(zip(names, calls, strict=True))):
            data[f"{name}.backward"] = {"input": [tensor(size)], "output": []}
        return data

    calls = [(api, 1 + at) for at, api in enumerate(["sin", "cos", "tan"] * 3)]
    longer = [*calls[:3], ("cos", 99), *calls[3:]]
    assert compared(run(longer), run(calls))[0].exit_status == 1
    found, rows = compared(run(longer), run(calls), fuzzy_match=True)
    assert found.exit_status == 3
    assert {name[:11] for name in not_passed(rows)} == {"Torch.cos.1"}
    _, rows = compared(run(calls), run(longer), fuzzy_match=True)
    assert [row["Bench Name"][:11] for row in rows[6:8]] == ["Torch.cos.1"] * 2


def test_data_mapping(compared, tmp_path):
    ours = {"NPU.fused.0.forward": call(tensor(3), tensor(4)), "NPU.sin.0.forward": call()}
    theirs = {"Torch.add.0.forward": call(tensor(4), tensor(3)), SIN: call()}
    file = tmp_path / "map.yaml"
    lines = [
        f"NPU.fused.0.forward.{left}: Torch.add.0.forward.{right}"
        for left, right in [("input.0", "input.1"), ("input.1", "input.0"), ("output.0",) * 2]
    ]
    file.write_text("\n".join([*lines, f"NPU.sin.0.forward: {SIN}", "a: b"]), "utf-8-sig")
    found, rows = compared(ours, theirs, data_mapping=file)
    assert (len(rows), not_passed(rows)) == (5, {})
    assert found.gaps == ["the mapping's `a: b` matches nothing"]
    for text in "a: [b", "- a", "a: {b: c}", "a: b\na: c", "":
        file.write_text(text)
        with pytest.raises(ValueError, match=r"map\.yaml"):
            compared(ours, theirs, data_mapping=file)


def test_one_bad_entry_costs_one_row(compared):
    good = {f"Torch.sin.{n}.forward": call() for n in range(3)}
    found, rows = compared({**good, "Torch.sin.1.forward": call(tensor(shape=["x"]))}, good)
    assert (found.exit_status, len(rows)) == (3, 5)
    assert not_passed(rows) == {"Torch.sin.1.forward": "SKIP"}


def test_text_stays_text_and_a_workbook_is_coloured(compared):
    ours, theirs = ({SIN: call(plain("=1+1"), plain("#REF!\a"), tensor(-n))} for n in (1, 2))
    _, rows = compared(ours, theirs)
    assert (rows[0]["NPU max"], rows[2]["NPU max"]) == ("'=1+1", "-2")
    found, _ = compared(ours, theirs, xlsx=True)
    header, *lines = openpyxl.load_workbook(found.tables[0].path).active.rows
    at = [cell.value for cell in header].index("NPU max")
    assert [(line[at].value, line[at].data_type) for line in lines[:3]] == [
        ("=1+1", "s"), ("#REF!\\x07", "s"), (-2, "n"),
    ]  # fmt: skip
    assert [line[0].fill.fgColor.rgb for line in lines[1:3]] == ["00000000", "00FFC7CE"]


def test_folders_pair_by_step_and_rank(command, tmp_path):
    for side, ranks in ("a", (0, 1, 2)), ("b", (0, 1)):
        for step, rank in ((step, rank) for step in (0, 1) for rank in ranks):
            size = 1 + ((side, step, rank) == ("a", 1, 1))
            write(tmp_path / side / f"step{step}" / f"rank{rank}", {SIN: call(out=tensor(size))})

    def run(step, *flags):
        sides = ("-tp", tmp_path / "a" / step, "-gp", tmp_path / "b" / step)
        return command(compare_command, *sides, "-o", tmp_path / "out", *flags)

    status, said = run("")
    assert status == 1
    assert f"step1_rank1-rank1: the runs part at {SIN}.output.0" in said
    assert run("step0")[0] == 3
    assert run("step0", "--rank", "0-1")[0] == run("", "--step", "0", "--rank", "1")[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark(command, tmp_path, encoding):
    write(tmp_path / "a", {SIN: call()}, encoding)
    (tmp_path / "i.json").write_text('{"npu_path": "a", "bench_path": "a/dump.json"}', encoding)
    assert command(compare_command, "-i", tmp_path / "i.json", "-o", tmp_path)[0] == 0


@pytest.mark.parametrize(
    "text", ['{"task": "x", "data": {"a', "a,b", '{"a": 1}', "[" * 99999, ""], ids=range(5)
)
def test_a_cut_or_foreign_file_is_refused_by_name(command, tmp_path, text):
    good = write(tmp_path, {SIN: call()})
    (bad := tmp_path / "bad.json").write_text(text)
    for flags in ("-tp", good, "-gp", bad), ("-i", bad):
        status, said = command(compare_command, *flags, "-o", tmp_path / "out")
        assert (status, "bad.json" in said) == (2, True)
    assert not list(tmp_path.glob("out/*"))


def test_nothing_compared_is_not_a_pass(compared):
    assert compared({}, {})[0].exit_status == 3


def test_what_msprobe_records_otherwise_in_backward_is_not_compared(tmp_path):
    def backward(arriving, leaving):
        return {"input": arriving, "output": leaving}

    one, other = tensor(), tensor(2.0)
    ours = {
        "Functional.linear.0.backward": backward([one], [other, other]),
        "Module.body.Body.backward.0": backward([other, one], [one, one]),
        "Module.head.Head.backward.0": backward([one], [other]),
    }
    theirs = dict.fromkeys(ours, backward([one], [one]))
    theirs["Module.body.Body.backward.0"] = backward([None, one], [one])
    paths = write(tmp_path / "a", ours, format=1), write(tmp_path / "b", theirs)
    (table,) = compare({"npu_path": paths[0], "bench_path": paths[1]}, tmp_path).tables
    assert table.parting.row == "Module.head.Head.backward.0.output.0"
    assert table.counts == {"pass": 3, "SKIP": 5, "warning": 0, "error": 1}


@pytest.mark.parametrize("release", ["msprobe-1.2.1", "msprobe-26.2.0"])
def test_the_drift_is_traced_to_qkv(command, samples, tmp_path, release):
    drift, honest = (
        samples / release / name / "step0" for name in ("statistics_drift", "statistics")
    )
    status, said = command(compare_command, "-tp", drift, "-gp", honest, "-o", tmp_path)
    assert status == 1
    assert "part at Functional.linear.0.forward.input.1 (in qkv, train.py:19)" in said
    for row in read(*tmp_path.glob("*.csv")):
        if row["NPU Dtype"] == "torch.float32" and row["NormRelativeErr"].endswith("%"):
            assert row["Result"] != "pass" or float(row["NormRelativeErr"][:-1]) < 0.01


@pytest.mark.parametrize("mode", ["statistics", "tensor"])
def test_the_rows_and_columns_are_msprobes(samples, tmp_path, mode):
    folder = samples / "msprobe-26.2.0"
    found = compare(dict.fromkeys(("npu_path", "bench_path"), folder / mode), tmp_path, True)
    ours, theirs = read(found.tables[0].path), read(*folder.glob(f"compare_{mode}/*.csv"))
    assert found.exit_status == 0
    assert list(ours[0]) == list(theirs[0])
    assert [row["NPU Name"] for row in ours] == [row["NPU Name"] for row in theirs]
    for our, their in zip(ours[:2], theirs, strict=False):
        assert float(our.pop("Cosine", 1)) == pytest.approx(float(their.pop("Cosine", 1)), 1e-15)
        assert our == their


def test_the_example(samples, tmp_path, capsys):
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "compare_runs.py")
    runs = (samples / "msprobe-26.2.0" / name for name in ("statistics_drift", "statistics"))
    assert example["main"](*runs, tmp_path) == 1
    assert "Module.qkv.Linear.forward.0.parameters.weight" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("out", "header", "words"),
    [
        (tensor(Max="#VALUE!"), {}, "a dump is damaged in 1 row"),
        (tensor(Max=None, Min=None, unread=f"{READ_FAILED}OOM"), {}, "reading it failed"),
        (tensor(shape=["4", "8"]), {}, "not a list of whole numbers"),
        (tensor(), {"complete": False}, "its job ended while dumping"),
        (tensor(), {"skipped": {"compiled": 1}}, "compiled code"),
    ],
    ids=range(5),
)
def test_a_dump_that_lacks_something_never_passes(command, tmp_path, out, header, words):
    path = write(tmp_path, {SIN: call(), "Torch.cos.0.forward": call(out=out)}, **header)
    status, said = command(compare_command, "-tp", path, "-gp", path, "-o", tmp_path)
    assert status == 3 and words in said


def test_a_rank_that_left_no_dump_on_either_side_is_missed(command, tmp_path):
    write(tmp_path / "step0/rank0", {SIN: call()})
    (tmp_path / "step0/rank1").mkdir()
    flags = "-tp", tmp_path, "-gp", tmp_path, "-o", tmp_path / "out"
    status, said = command(compare_command, *flags)
    assert status == 3 and "rank1 holds no dump.json" in said
    assert command(compare_command, *flags, "--rank", 0)[0] == 0


def test_a_dump_whose_keys_were_sorted_is_refused(command, tmp_path):
    data = {f"Torch.sin.{n}.{way}": call() for n in (0, 1) for way in ("backward", "forward")}
    path = write(tmp_path, data)
    status, said = command(compare_command, "-tp", path, "-gp", path, "-o", tmp_path)
    assert status == 2 and "does not sort keys" in said


def test_an_unknown_key_of_the_input_file_is_named(command, tmp_path):
    write(tmp_path / "a", {SIN: call()})
    (tmp_path / "i.json").write_text('{"npu_path": "a", "bench_path": "a", "stack_pth": "s"}')
    status, said = command(compare_command, "-i", tmp_path / "i.json", "-o", tmp_path)
    assert status == 0 and "stack_pth is not a setting" in said
