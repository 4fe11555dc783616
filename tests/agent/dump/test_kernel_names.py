"""What a name in `list` means at MindSpore's level L2."""

import json
from pathlib import Path

import pytest

from probe_agent.mindspore.dump import kernel_files
from probe_proto import config


def settings(folder, name):
    values = {"task": "tensor", "level": "L2", "dump_path": str(folder), "tensor": {"list": [name]}}
    return kernel_files.read(config.Section(Path("config.json"), "", values))


@pytest.mark.parametrize("name", ["MatMul", "Default/d-Dense/MatMul-op0", "name-regex(Mat.*)"])
def test_kernels_and_their_types_get_a_kernel_dump(tmp_path, name):
    chosen = settings(tmp_path, name)
    written = json.loads(Path(kernel_files.configure(chosen, False, {})).read_text())
    assert (chosen.api, written["common_dump_settings"]["kernels"]) == ("", [name])


@pytest.mark.parametrize("name", ["Mint.add.0", "Primitive.matmul.MatMul.12.backward"])
def test_an_api_call_is_dumped_alone(tmp_path, name):
    assert settings(tmp_path, name).api == name
