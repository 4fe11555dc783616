import json
import math
import os
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probe_proto import files
from probe_proto.call import Symbol
from probe_proto.errors import UsageError
from probe_server.dumps.call_sites import read_parents, read_stacks, source_line
from probe_server.dumps.dump import parse_entry, read_dump
from probe_server.dumps.elements import BadEntry, Opaque, TensorRecord, parse_element, tensors_in
from probe_server.dumps.names import Name, parse_name
from probe_server.dumps.tensor_files import load_tensor

TENSOR = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": math.inf}
DUMP = {"task": "statistics", "data": {"Module.层.Linear.forward.0": {"input_args": [TENSOR]}}}
TEXT = json.dumps(DUMP, ensure_ascii=False, indent=1)


@pytest.mark.parametrize("release", ["1.2.1", "26.2.0"])
def test_reads_what_msprobe_wrote(samples, release):
    dump = read_dump(samples / f"msprobe-{release}" / "tensor")
    for name in dump.data:
        assert parse_name(name)
        entry = dump.entry(name)
        for record in tensors_in([entry.args, entry.kwargs, entry.output, entry.parameters]):
            tensor = load_tensor(dump.tensor_folder, record)
            assert str(tensor.dtype) == record.dtype
    first = "Functional.embedding.0.forward"
    assert source_line(read_stacks(dump.path.with_name("stack.json"))[first]) == "train.py:18"
    assert read_parents(dump.path.with_name("construct.json"))[first].startswith("Module.emb.")
    assert dump.step == 0


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Torch.linalg.norm.3.forward", Name("Torch", "linalg.norm", 3, "forward")),
        ("Module.a.0.Linear.backward.2", Name("Module", "a.0.Linear", 2, "backward")),
        ("Module.a.Linear.parameters_grad", Name("Module", "a.Linear", 0, "parameters_grad")),
        ("Torch.add", None),
    ],
)
def test_names(text, name):
    assert parse_name(text) == name


@pytest.mark.parametrize(
    ("content", "element"),
    [
        ({}, Opaque()),
        ({"type": "slice", "value": [1, None, 2]}, Symbol("slice", "1::2")),
        ({"type": "torch.device", "value": "cpu:None"}, Symbol("device", "cpu")),
        ({"type": "torch.memory_format", "format": "x"}, Symbol("memory_format", "x")),
        ({"type": "torch.Size", "value": [2, 4]}, (2, 4)),
        ({"type": "int64", "value": 3}, 3),
        ({"type": "float", "value": "-Infinity"}, -math.inf),
        ({"type": "torch.ProcessGroup", "group_ranks": [0]}, Opaque("torch.ProcessGroup")),
        (TENSOR, TensorRecord("torch.float32", (2,), max=math.inf)),
    ],
)
def test_elements(content, element):
    assert parse_element(content) == element


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_encodings(tmp_path, monkeypatch, encoding, large):
    if large:
        monkeypatch.setattr(files, "MAX_BYTES", 10)
    (tmp_path / "dump.json").write_text(TEXT, encoding)
    assert read_dump(tmp_path).data == DUMP["data"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("a,b\n1,2", "is not JSON"),
        ("[1]", "no JSON object"),
        ('{"task": "tensor"}', "is not a dump"),
        ('{"data":' + "[" * 200_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_refusals_name_the_file(tmp_path, text, words):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(UsageError, match=rf"x\.json .*{words}"):
        read_dump(tmp_path / "x.json")


def test_a_file_cut_anywhere_is_called_cut(tmp_path):
    for length in range(1, len(TEXT)):
        (tmp_path / "x.json").write_text(TEXT[:length], "utf-8")
        with pytest.raises(UsageError, match="cut short"):
            read_dump(tmp_path / "x.json")


KEYS = st.sampled_from([*TENSOR, "value", "input_args", "input_kwargs", "output", "strides"])
WORDS = st.sampled_from(["torch.Tensor", "slice", "torch.Size", "int", "float", "complex", "nan"])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(ANY_JSON, WORDS, KEYS)
def test_any_entry_is_parsed_or_bad(content, kind, key):
    for entry in content, {"input_args": [content, {**TENSOR, "type": kind, key: content}]}:
        try:
            parsed = parse_entry("Torch.add.0.forward", entry)
        except BadEntry as error:
            assert str(error)
        else:
            assert all(record.size >= 0 for record in tensors_in([parsed.args, parsed.output]))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_tensor_files_run_nothing_and_stay_inside(tmp_path):
    folder = tmp_path / "rank0" / "dump_tensor_data"
    folder.mkdir(parents=True)
    torch.save(torch.ones(2), tmp_path / "outside.pt")
    torch.save(torch.ones(3), folder / "other.pt")
    torch.save(Trap(tmp_path / "sprung"), folder / "trap.pt")
    (folder / "link.pt").symlink_to(tmp_path / "outside.pt")
    for name, words in {
        "../../outside.pt": "outside the",
        str(tmp_path / "outside.pt"): "outside the",
        "link.pt": "outside the",
        "trap.pt": "more than a tensor",
        "other.pt": "shape",
        "absent.pt": "is not in",
        "a\0b": "not the name",
    }.items():
        with pytest.raises(BadEntry, match=words):
            load_tensor(folder, TensorRecord("torch.float32", (2,), file=name))
    assert not Path(tmp_path / "sprung").exists()


def test_torch_is_not_given_a_file_whose_code_old_releases_would_run(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "tar.pt", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    torch.save(torch.ones(2), tmp_path / "script.pt")
    with zipfile.ZipFile(tmp_path / "script.pt", "a") as archive:
        archive.writestr("script/constants.pkl", b"")
    loaded = []
    monkeypatch.setattr(torch, "load", lambda *arguments, **options: loaded.append(arguments))
    for name in ("tar.pt", "script.pt"):
        with pytest.raises(BadEntry, match=r"more than a tensor.*ValueError"):
            load_tensor(tmp_path, TensorRecord("torch.float32", (2,), file=name))
    assert not loaded
