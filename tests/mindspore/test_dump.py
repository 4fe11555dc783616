import json
import zlib

import numpy
import pytest

from tests.support import msprobe_files


def family(entries):
    return {name.partition(".")[0] for name in entries}


def norms(side):
    return sorted(element["Norm"] for element in side if element and "Norm" in element)


def test_it_agrees_with_msprobes_dump_of_the_same_script(worker, samples, dump):
    folder = samples / "cross-framework"
    worker("dumping.sample", msprobe_files.JOBS, dump.path.parent)
    theirs = json.loads((folder / "mindspore/dump.json").read_text())["data"]
    parents = json.loads((folder / "mindspore/construct.json").read_text())
    ours = dump.entries()
    assert set(ours) == {name for name in theirs if ".Shape." not in name}
    assert dump.read("construct") == {name: parents.get(name) for name in ours}
    for name, entry in ours.items():
        for key in set(entry) & {"input_args", "input", "output", "weight", "bias"}:
            expected = norms(theirs[name][key])
            if name == "Mint.sub.0.backward":  # msprobe's hooks make the target need a gradient.
                expected = expected[:1]
            assert norms(entry[key]) == pytest.approx(expected, rel=1e-5), name
    stacks = {name: frames for names, frames in dump.read("stack").values() for name in names}
    assert "mint.add(self.narrow(" in stacks["Mint.add.0.forward"][0]


@pytest.mark.parametrize(
    ("kind", "level", "families"),
    [
        (
            "Language",
            "mix",
            {"Cell", "Primitive", "Mint", "MintFunctional", "Functional", "Tensor"},
        ),
        ("Vision", "L0", {"Cell"}),
        ("Vision", "L1", {"Primitive", "Mint", "Functional", "Tensor"}),
    ],
)
def test_training_is_unchanged_at_each_level(worker, plain, dump, kind, level, families):
    assert worker("dumping.trained", dump.config("tensor", level=level), kind) == plain[kind]
    assert family(dump.entries(0)) == families
    assert list(dump.entries(0)) == list(dump.entries(1))
    assert set(dump.read()["skipped"]) <= {"not_computing", "risk_level"}


@pytest.mark.parametrize("variant", ["recompute", "half"])
def test_training_is_unchanged_under_recomputation_and_mixed_precision(worker, dump, variant):
    expected = worker("dumping.trained", None, "Language", variant)
    config = dump.config(level="mix")
    assert worker("dumping.trained", config, "Language", variant, False) == expected
    entries = dump.entries()
    assert "Cell.blocks.0.qkv.Dense.parameters_grad.0" in entries
    again = {e["context"].get("module") for e in entries.values() if e.get("is_recompute")}
    assert ("blocks.0.qkv" in again) == (variant == "recompute")


def test_only_a_chosen_step_has_wrappers_and_stopping_restores_all(worker, dump):
    unchosen, after_it, chosen, after_all = worker("dumping.replaced", dump.config(step=[1]))
    assert (unchosen, after_it, after_all) == (0, 0, 0)
    assert chosen > 1000


def test_backward_has_each_calls_own_gradients(worker, dump):
    worker("dumping.shared_input", dump.config("tensor"))
    entries = dump.entries()

    def gradients(name, side="output"):
        return [e and dump.array(e).tolist() for e in entries[f"{name}.backward"][side]]

    assert gradients("Tensor.__mul__.0") == [[[2, 4]], None]
    assert entries["Tensor.__mul__.0.forward"]["input_args"][1]["same_as"] == 0
    assert gradients("Mint.matmul.0", "input") == [[[3]]]
    assert gradients("Mint.matmul.0") == [[[15, 21]], [[3], [6]]]
    assert gradients("Functional.var.0") == [[[-0.5, 0.5]]]


def test_values_of_every_kind(worker, dump):
    config = dump.config("tensor", {"summary_mode": "md5"}, risk_level="ALL")
    assert worker("dumping.values", config) == worker("dumping.values", None) is not None
    entries = dump.entries()
    (half,) = entries["Tensor.astype.0.forward"]["output"]
    assert (half["dtype"], dump.array(half).tolist()) == ("BFloat16", [3, -4])
    assert half["md5"] == f"{zlib.crc32(bytes([0x40, 0x40, 0x80, 0xC0])):08x}"
    odd = entries["Mint.abs.0.forward"]["input_args"][0]
    assert (odd["nan"], odd["neginf"], odd["Max_except_inf_nan"]) == (1, 1, 1)
    assert numpy.isnan(odd["Max"])
    assert dump.array(entries["Mint.neg.0.forward"]["input_args"][0]).tolist() == [[1, 3], [2, 4]]
    empty = entries["Functional.zeros.0.forward"]
    assert empty["input_args"][1] == {"type": "mindspore.dtype", "value": "Float16"}
    assert empty["output"][0]["Max"] is None
    written = entries["Tensor.__setitem__.0.forward"]
    assert (written["input_args"][0]["Max"], written["output"][0]["Max"]) == (4, 2)
    assert entries["Tensor.__gt__.0.forward"]["output"][0]["nonzero"] == 1
    assert {"Primitive.tanh.Tanh.0.forward", "Mint.add.0.forward"} <= set(entries)
    assert "Mint.cos.0.forward" not in entries
    assert entries["Mint.matmul.0.forward"]["context"]["raised"]


def test_scope_list_and_data_mode(worker, dump):
    section = {"list": ["Cell.blocks.1.qkv"], "data_mode": ["backward", "output"]}
    worker("dumping.trained", dump.config(section=section, level="mix"), "Language")
    assert {name: set(entry) - {"context"} for name, entry in dump.entries().items()} == {
        "Primitive.bias_add.BiasAdd.1.backward": {"output"},
        "Primitive.matmul.MatMul.1.backward": {"output"},
        "Cell.blocks.1.qkv.Dense.backward.0": {"output"},
        "Cell.blocks.1.qkv.Dense.parameters_grad.0": {"weight", "bias"},
    }
    scope = ["Mint.matmul.1.forward", "Tensor.masked_fill.1.forward"]
    worker("dumping.trained", dump.config(section={"scope": scope}), "Language")
    assert list(dump.entries()) == [scope[0], "Tensor.__truediv__.1.forward", scope[1]]


def test_jitted_functions_compile_and_are_dumped_whole(worker, dump):
    results = worker("dumping.jitted", dump.config("tensor", level="mix"))
    assert results == [76, [19, 65], [6, 32], [2, 4]]
    entries = dump.entries()

    def gradients(name):
        return [dump.array(entries[name][side][0]).tolist() for side in ("input", "output")]

    assert gradients("Jit.square.0.backward") == [[1, 1], [6, 16]]
    assert gradients("Jit.Scaled.0.backward") == [[6, 16], [18, 64]]
    assert dump.array(entries["Jit.Scaled.0.forward"]["output"][0]).tolist() == [3, 8]
    assert dump.array(entries["Cell.0.Scaled.parameters_grad.0"]["weight"][0]).tolist() == [6, 32]
    assert dump.read("construct")["Jit.Scaled.0.forward"] == "Cell.0.Scaled.forward.0"
    assert "Mint.sin.0.forward" in entries
    assert not {"Mint.add.0.forward", "Functional.relu.0.forward"} & set(entries)


def test_an_overflow_in_backward_comes_with_its_forward(worker, dump):
    worker("dumping.overflowing", dump.config("overflow_check"))
    entries = dump.entries()
    assert list(entries) == ["Mint.sqrt.0.forward", "Mint.sqrt.0.backward"]
    assert dump.array(entries["Mint.sqrt.0.forward"]["input_args"][0]).tolist() == [0, 8]
    assert "Mint.sqrt.0.backward made an infinity, at dumping.py" in worker.said


def test_a_folder_that_cannot_be_written_costs_only_the_dump(worker, plain, dump):
    config = dump.config()
    dump.path.mkdir()
    (dump.path / "step0").touch()
    assert worker("dumping.trained", config, "Vision") == plain["Vision"]
    assert worker.said.count("dumping is off from step 0, and the job goes on") == 1


def test_a_model_that_is_no_cell_is_refused(worker, dump):
    assert "give a mindspore.nn.Cell" in worker("dumping.refusal", dump.config(level="L0"), "net")


def test_seed_all_can_remove_dropout(worker):
    assert worker("dumping.without_dropout") == [1, 1, 1]
