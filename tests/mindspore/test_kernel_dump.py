import json
from pathlib import Path

import numpy
import pytest

from native import build
from probe_agent import UsageError
from probe_agent.mindspore.dump import kernel_files
from probe_proto import config
from tests.support.processes import run, script

DEFAULTS = {
    "dump_mode": 0,
    "net_name": "Net",
    "iteration": "all",
    "saved_data": "statistic",
    "input_output": 0,
    "kernels": [],
    "support_device": [0, 1, 2, 3, 4, 5, 6, 7],
}
CANN = """
    #include <string>
    static std::string told;
    #pragma GCC visibility push(default)
    extern "C" {
    int aclmdlInitDump() { told += "init "; return 0; }
    int aclmdlSetDump(const char* path) { told += path; return 0; }
    int aclmdlFinalizeDump() { told += " finalize;"; return 0; }
    const char* calls() { static std::string last; last.swap(told);
                          told = ""; return last.c_str(); }
    }
"""


def configured(dump, whole_graphs, environment, *arguments, **top):
    settings = kernel_files.read(config.load(dump.config(*arguments, level="L2", **top)))
    path = Path(kernel_files.configure(settings, whole_graphs, environment))
    return path, json.loads(path.read_text())


def test_kernel_by_kernel(dump):
    environment = {"MS_ACL_DUMP_CFG_PATH": "stale", "GRAPH_OP_RUN": "1"}
    path, content = configured(dump, False, environment)
    assert path == dump.path / "kernel_kbyk_dump.json"
    assert environment == {"MINDSPORE_DUMP_CONFIG": str(path), "GRAPH_OP_RUN": "1"}
    assert content == {
        "common_dump_settings": {**DEFAULTS, "path": str(dump.path)},
        "e2e_dump_settings": {"enable": True, "trans_flag": True},
    }


def test_whole_graphs(dump):
    environment = {}
    path, _ = configured(dump, True, environment)
    assert path == dump.path / "kernel_graph_dump.json"
    assert environment == {"MINDSPORE_DUMP_CONFIG": str(path), "MS_ACL_DUMP_CFG_PATH": str(path)}
    section = {"list": ["Default/MatMul-op0"], "data_mode": ["output"], "file_format": "bin"}
    _, content = configured(dump, True, environment, "tensor", section, step=[0, "2-3"], rank=[9])
    assert environment == {"MINDSPORE_DUMP_CONFIG": str(path)}
    assert content == {
        "common_dump_settings": {
            "dump_mode": 1,
            "path": str(dump.path),
            "net_name": "Net",
            "iteration": "0|2|3",
            "saved_data": "tensor",
            "input_output": 2,
            "kernels": ["Default/MatMul-op0"],
            "support_device": [9],
            "op_debug_mode": 0,
            "file_format": "bin",
        }
    }


@pytest.mark.parametrize(
    ("environment", "arguments", "remedy"),
    [
        ({"GRAPH_OP_RUN": "1"}, (), "unset it"),
        ({}, ("overflow_check",), "needs L0, L1 or mix"),
        ({}, ("tensor", {"scope": ["a", "b"]}), "use list"),
        ({}, ("tensor", {"file_format": "csv"}), "npy"),
    ],
)
def test_refusals(dump, environment, arguments, remedy):
    with pytest.raises(UsageError, match=remedy):
        configured(dump, True, environment, *arguments)
    assert not list(dump.path.glob("*.json"))


def test_statistics_that_would_end_a_job_on_a_cpu_are_refused(worker, dump):
    assert 'use task "tensor"' in worker("dumping.refusal", dump.config(level="L2"))


def test_mindspore_dumps_the_kernels_of_an_unedited_job(python, dump, tmp_path):
    job = script(
        tmp_path,
        """
        import mindspore as ms

        ms.set_context(mode=ms.GRAPH_MODE)
        layer = ms.nn.Dense(2, 1, weight_init="ones", has_bias=False)
        for step in range(4):
            print(layer(ms.Tensor([[1.0, float(step)]])).asnumpy().item())
        """,
    )
    settings = dump.config("tensor", {"data_mode": ["output"]}, level="L2", step=[1, 3])
    result = run("probe-agent", "--config", settings, "--", python, job)
    assert result.stdout.split() == ["1.0", "2.0", "3.0", "4.0"], result.stderr
    files = dump.path.glob("rank_0/Net/*/*/MatMul.*.npy")
    assert sorted((f.parent.name, numpy.load(f).item()) for f in files) == [("1", 2), ("3", 4)]


def test_one_call_is_dumped_through_cann(worker, plain, dump, tmp_path):
    cann = script(tmp_path, CANN, "cann.cpp")
    library = build.compile_to(tmp_path / "cann.so", ["-shared", "-fPIC", "-O0", str(cann)])
    file = dump.path / "kernel_config.json"
    for direction in ("forward", "backward"):
        section = {"list": [f"Mint.square.0.{direction}"]}
        settings = dump.config("tensor", section, level="L2", step=[1])
        told = f"init {file} finalize;"
        assert worker("checking.with_cann", settings, library) == [plain["Vision"], told]
    expected = {"dump_list": [], "dump_mode": "all", "dump_op_switch": "on"}
    assert json.loads(file.read_text()) == {"dump": {**expected, "dump_path": str(dump.path)}}
    assert worker("checking.with_cann", settings, None) == [plain["Vision"], ""]
    assert "the job goes on: dumping one call's kernels needs an NPU" in worker.said
    settings = dump.config("tensor", {"list": ["Mint.cube.0"]}, level="L2")
    worker("dumping.refusal", settings, None, {"RANK_ID": "2"})
    assert "no call was Mint.cube.0" in worker.said
    assert (dump.path / "kernel_config_2.json").exists()


def test_a_tools_hooks_are_called_at_each_steps_ends(worker, plain, dump, tmp_path):
    native = build.build(build.HOOK_LOADER, tmp_path)
    source = Path(__file__).parents[1] / "native/hook_tool.cpp"
    flags = ["-shared", "-fPIC", "-O0", str(source), *build.HOOK_LOADER.flags]
    tool, log = build.compile_to(tmp_path / "tool.so", flags), tmp_path / "log"
    for path in (tool, tmp_path / "absent.so"):
        variables = {"HOOK_TOOL_PATH": path, "HOOK_LOG": log}
        result = worker("checking.with_step_hooks", variables, native, dump.config(step=[1]))
        assert result == plain["Vision"]
    assert log.read_text() == "1 begin 0 0 kbyk\n2 end\n3 begin 0 1 kbyk\n4 end\n"
    assert worker.said.count("no step hook is called, and the job goes on") == 1
