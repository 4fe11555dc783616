"""`-lm`, `-cm` and `-am`, on msprobe's dumps of one model in both frameworks and on small ones."""

import csv
import json
import re
import shutil

import pytest

from probe_server.commands import compare as compare_command
from probe_server.compare import compare
from probe_server.compare.mapping_files import NameMappings, read_mapping

CELLS = """
trunk.Trunk: body.Body
trunk.entry.Dense: body.project.Linear
Cell.readout.Dense.forward.0: Module.head.Linear.forward.0
trunk.stages.0.Stage: body.layers.0.Stage
trunk.stages.0.widen.Dense: body.layers.0.w1.Linear
"""


@pytest.fixture
def sample(samples):
    return samples / "cross-framework"


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def paired(path):
    rows = [row for row in read(path) if "N/A" not in (row["NPU Name"], row["Bench Name"])]
    return {row["NPU Name"]: row["Bench Name"] for row in rows}


def saved(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def crossed(folder, out, **options):
    return compare(
        {"npu_path": folder / "mindspore", "bench_path": folder / "pytorch"}, out, **options
    )


def test_the_sample_is_paired_rightly_and_agrees(sample, tmp_path):
    found = crossed(sample, tmp_path, layer_mapping=sample / "layer_mapping.yaml")
    (table,) = found.tables
    assert (found.exit_status, table.counts["error"], table.counts["warning"]) == (0, 0, 0)
    ours, theirs = paired(table.path), paired(sample / "msprobe_compare_result.csv")
    assert ours.keys() >= theirs.keys()
    assert (len(theirs), sum(ours[row] != theirs[row] for row in theirs)) == (90, 10)
    assert sum(".parameters_grad" in row for row in ours) == 12
    for left, right in ours.items():
        assert re.findall(r"\.\d+", left) == re.findall(r"\.\d+", right)
    for row in read(table.path):
        if row["Result"] == "pass":
            assert float(row["NPU l2norm"]) == pytest.approx(float(row["Bench l2norm"]), rel=5e-4)


def test_the_derived_mapping_gives_the_same_pairs(sample, tmp_path):
    (first,) = crossed(sample, tmp_path, layer_mapping=sample / "layer_mapping.yaml").tables
    derived = read_mapping(first.mapping)
    assert {row: other for row, other in derived.items() if other != "N/A"} == paired(first.path)
    again = crossed(sample, tmp_path, data_mapping=first.mapping)
    assert paired(again.tables[0].path) == paired(first.path)
    assert not again.gaps and not again.tables[0].parting


def test_a_changed_weight_is_traced_to_its_layer(sample, tmp_path):
    copy = shutil.copytree(sample, tmp_path / "sample", copy_function=shutil.copyfile)
    content = json.loads((path := copy / "mindspore/dump.json").read_text())
    entry = content["data"][name := "Cell.trunk.stages.1.narrow.Dense.forward.0"]
    entry["parameters"]["weight"]["Norm"] *= 1.001
    path.write_text(json.dumps(content))
    parting = crossed(copy, tmp_path, layer_mapping=copy / "layer_mapping.yaml").tables[0].parting
    assert (parting.row, parting.module) == (f"{name}.parameters.weight", "trunk.stages.1.narrow")
    assert parting.source.startswith("twin_mindspore.py:")


def test_a_cell_mapping_carries_its_children_along(sample, tmp_path):
    cells = saved(tmp_path / "cells.yaml", CELLS.replace("\n", "\r\n"), "utf-8-sig")
    found = crossed(sample, tmp_path, cell_mapping=cells)
    pairs = paired(found.tables[0].path)
    for left, right in {
        "Cell.trunk.gate.Tanh.backward.1": "Module.body.gate.Tanh.backward.1",
        "Cell.trunk.stages.0.widen.Dense.forward.0": "Module.body.layers.0.w1.Linear.forward.0",
        "Cell.readout.Dense.forward.0": "Module.head.Linear.forward.0",
    }.items():
        assert pairs[f"{left}.output.0"] == f"{right}.output.0"
    assert "Cell.trunk.stages.0.narrow.Dense.forward.0.output.0" not in pairs
    assert (found.exit_status, found.gaps) == (3, [])


def test_names_that_match_nothing_are_reported(sample, tmp_path, command):
    layers = (sample / "layer_mapping.yaml").read_text().replace("w2", "w3") + "Blok: {a: b}\n"
    status, said = command(
        compare_command, "-tp", sample / "mindspore", "-gp", sample / "pytorch", "-o", tmp_path,
        "-lm", saved(tmp_path / "l.yaml", layers),
        "-cm", saved(tmp_path / "c.yaml", "top.Dense: head.Linear"),
        "-am", saved(tmp_path / "a.yaml", "ms_api: Mint.abs\npt_api: Torch.abs"),
    )  # fmt: skip
    assert status == 3
    assert re.findall(r"mapping's (.*) matches nothing", said) == [
        "`narrow: w3` under `Stage`", "`a: b` under `Blok`", "`top.Dense: head.Linear`",
        "`Mint.abs: Torch.abs`",
    ]  # fmt: skip


def tensor(size, shape=(4, 8), dtype="Float32"):
    figures = {"Max": 2 * size, "Min": -size, "Mean": size / 4, "Norm": 5 * size}
    return {"type": "mindspore.Tensor", "dtype": dtype, "shape": list(shape), **figures}


def call(*sizes, **more):
    *args, output = (tensor(size) if isinstance(size, float) else size for size in sizes)
    return {"input_args": args, "input_kwargs": {}, "output": [output], **more}


def write(folder, mindspore, pytorch):
    for framework, data in {"mindspore": mindspore, "pytorch": pytorch}.items():
        (folder / framework).mkdir()
        text = json.dumps({"task": "statistics", "framework": framework, "data": data})
        text = text.replace("Float32", "torch.float32") if framework == "pytorch" else text
        (folder / framework / "dump.json").write_text(text)
        (folder / framework / "construct.json").write_text("{}")
    return folder


@pytest.mark.parametrize("swapped", [False, True])
def test_an_api_mapping_pairs_the_positions_it_names(tmp_path, swapped):
    write(
        tmp_path,
        {"Primitive.op.Fused.0.forward": call(1.0, 2.0, 3.0, 4.0)},
        {"NPU.npu_other.0.forward": call(3.5, 1.0, 4.0)},
    )
    rule = "- {ms_api: Primitive.Fused, pt_api: NPU.npu_other, ms_args: [0, 2], pt_args: [1, 0]}"
    paths = [tmp_path / "mindspore", tmp_path / "pytorch"][:: -1 if swapped else 1]
    given = dict(zip(("npu_path", "bench_path"), paths, strict=True))
    (table,) = compare(given, tmp_path, api_mapping=saved(tmp_path / "a.yaml", rule)).tables
    pairs = {
        (left[-1], right[-1])[:: -1 if swapped else 1] for left, right in paired(table.path).items()
    }
    assert pairs == {("0", "1"), ("2", "0"), ("0", "0")}
    assert table.parting.row.endswith(".input.0" if swapped else ".input.2")


def test_without_layers_the_parting_is_found_among_the_apis(tmp_path):
    """The first `exp` plays another part in each. After it, the runs agree once more."""
    write(
        tmp_path,
        {
            "Mint.exp.0.forward": call(7.0, 8.0),
            "Mint.add.0.forward": call(1.0, 2.0, 3.0),
            "Primitive.matmul.MatMul.0.forward": call(3.0, 9.0, 4.0),
            "Primitive.relu.ReLU.0.forward": call(4.0, 5.0),
        },
        {
            "Torch.exp.0.forward": call(9.0, 11.0),
            "Tensor.__radd__.3.forward": call(2.0, 1.0, 3.0),
            "Functional.linear.0.forward": call(3.0, 9.5, 4.5),
            "Functional.relu.0.forward": call(4.5, 5.5),
        },
    )
    (table,) = crossed(tmp_path, tmp_path).tables
    assert paired(table.path)["Mint.add.0.forward.input.0"] == "Tensor.__radd__.3.forward.input.1"
    assert table.parting.row == "Primitive.relu.ReLU.0.forward.input.0"


def test_of_calls_that_agree_the_nearest_is_the_partner(tmp_path):
    def relu(size):
        return call(*[tensor(size, dtype="BFloat16")] * 2)

    write(
        tmp_path,
        {"Functional.relu.0.forward": relu(1.0)},
        {"Functional.relu.0.forward": relu(1.02), "Functional.relu.1.forward": relu(1.001)},
    )
    pairs = paired(crossed(tmp_path, tmp_path).tables[0].path)
    assert pairs["Functional.relu.0.forward.input.0"] == "Functional.relu.1.forward.input.0"


def test_parameters_are_paired_whatever_they_are_called(tmp_path):
    ours = {"scale": tensor(3.0), "beta": tensor(4.0, (4, 1, 8)), "extra": tensor(5.0)}
    write(
        tmp_path,
        {"Cell.0.norm.Norm.forward.0": call(1.0, 2.0, parameters=ours)},
        {
            "Module.ln.Norm.forward.0": call(
                1.0, 2.0, parameters={"w2": tensor(3.0), "bias": tensor(4.0)}
            )
        },
    )
    mapping = saved(tmp_path / "l.yaml", "TopLayer: {norm: ln}\nNorm:\n\tscale: w2\nUnused:\n")
    found = crossed(tmp_path, tmp_path, layer_mapping=mapping)
    assert found.tables[0].counts == {"pass": 4, "warning": 1, "error": 0, "SKIP": 0}
    assert not found.gaps


def test_a_layer_of_another_shape_is_an_error(tmp_path):
    write(
        tmp_path,
        {"Cell.conv.Conv2d.forward.0": call(1.0, 2.0)},
        {"Module.conv.Conv2d.forward.0": call(1.0, tensor(2.0, (2, 6)))},
    )
    parting = crossed(tmp_path, tmp_path, layer_mapping=True).tables[0].parting
    assert parting.message == "the shape is [4, 8], not [2, 6]"


@pytest.mark.parametrize(
    ("flag", "text", "complaint"),
    [
        ("-lm", "a: b", "line 1: this is not a mapping; under each"),
        ("-lm", "A:\n  b: c\n  b: d", "line 3: b is mapped twice"),
        ("-lm", "A: {b: c", "not valid YAML at line 1 (expected ','"),
        ("-lm", "A:\n\tb: c\n  d: e", "both tabs and spaces"),
        ("-lm", "A:\n  b:\xa0c\n  b: d", "line 3: b is mapped twice"),
        ("-lm", "A: {b: c}", "holds no layers to map; dump at level mix or L0"),
        ("-lm", "", "holds no mapping"),
        ("-cm", "a.A: [b]", "line 1: this is not a pair of names"),
        ("-am", "- ms_api: Mint.abs", "needs both ms_api and pt_api"),
        ("-am", "{ms_api: a, pt_api: b, ms_arg: [0]}", "did you mean ms_args?"),
        ("-am", "{ms_api: a, pt_api: b, ms_args: [0], pt_args: []}", "make them equally long"),
        ("-am", "- !!python/object/apply:os.getcwd []", "this is not a mapping"),
    ],
)
def test_a_bad_mapping_is_refused(tmp_path, command, flag, text, complaint):
    write(tmp_path, {"Mint.abs.0.forward": call(1.0, 1.0)}, {"Torch.abs.0.forward": call(1.0, 1.0)})
    status, said = command(
        compare_command, "-tp", tmp_path / "mindspore", "-gp", tmp_path / "pytorch", "-o", tmp_path,
        flag, saved(tmp_path / "mapping.yaml", text),
    )  # fmt: skip
    assert status == 2
    assert complaint in said


@pytest.mark.parametrize("api", ["Tensor.__add__", "Torch.add"])
def test_a_layer_mapping_renames_an_api(tmp_path, api):
    """Their shapes differ, so nothing else would pair the two."""
    sides = {
        "mindspore": ("Mint.add.0.forward", "Cell.b.Block.forward.0", call(1.0, 2.0, 3.0)),
        "pytorch": (f"{api}.0.forward", "Module.b.Block.forward.0", call(1.0, tensor(9.0, [2]))),
    }
    data = ({inner: entry, layer: call(1.0, 3.0)} for inner, layer, entry in sides.values())
    folder = write(tmp_path, *data)
    for side, (inner, layer, _) in sides.items():
        saved(folder / side / "construct.json", json.dumps({inner: layer}))
    layers = saved(tmp_path / "l.yaml", "Block:\n  add: __add__\n")
    found = crossed(folder, tmp_path / "out", layer_mapping=layers)
    assert paired(found.tables[0].path)["Mint.add.0.forward.output.0"].startswith(api)
    assert (found.exit_status, found.gaps) == (1, [])


def test_the_merge_key_brings_in_what_is_not_said_again(tmp_path):
    text = "A: &a {up: fc1, down: fc2}\nB: &b {up: no, act: relu}\nC:\n  <<: [*a, *b]\n  down: w\n"
    children = NameMappings.read(saved(tmp_path / "l.yaml", text), None, None).children
    merged = {child: names for (owner, child), names in children.items() if owner == "C"}
    assert merged == {"up": ["fc1"], "down": ["w"], "act": ["relu"]}


def test_a_full_width_colon_is_named_unless_it_is_in_a_comment(tmp_path):
    text = "Block:  # 注\N{FULLWIDTH COLON}块\n  up: fc1\n  down\N{FULLWIDTH COLON}fc2\n"
    with pytest.raises(ValueError, match=r"line 3: . is a full-width colon"):
        NameMappings.read(saved(tmp_path / "l.yaml", text), None, None)
