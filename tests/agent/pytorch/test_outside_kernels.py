"""Triton's launches, C++ extensions and `--kernel`. Only the entry points of Triton are real."""

import copy
import importlib.util
import inspect
import pickle
import subprocess
import sys
import sysconfig
from types import ModuleType

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probe_agent import UsageError
from probe_agent.pytorch import checked_kernel
from probe_agent.runtime import kernel_names

X = torch.ones(2, 2)
# A function as pybind11 makes them, which compiles in a moment. It returns its first argument.
EXTENSION = """
#include <Python.h>
static PyObject* first(PyObject*, PyObject* args) { return PySequence_GetItem(args, 0); }
static PyMethodDef functions[] = {
    {"fused", first, METH_VARARGS, "fused(x: torch.Tensor, mode: int = 0) -> torch.Tensor"},
    {"placed", first, METH_VARARGS, "placed(x: torch.Tensor, device: int) -> torch.Tensor"},
    {"flatten", first, METH_VARARGS, "flatten(arg0: list[torch.Tensor]) -> torch.Tensor"},
    {"version", first, METH_VARARGS, "version(arg0: int) -> int"},
    {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fused_ops", nullptr, 0, functions};
PyMODINIT_FUNC PyInit_fused_ops() { return PyModuleDef_Init(&module); }
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Return a function that loads the extension as `cpp_extension.load` does."""
    library = tmp_path_factory.mktemp("extension") / "fused_ops.so"
    headers = f"-I{sysconfig.get_paths()['include']}"
    command = ["g++", "-shared", "-fPIC", headers, "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=EXTENSION, text=True, check=True)

    def load():
        spec = importlib.util.spec_from_file_location("fused_ops", library)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


def rows(agent):
    found = [row for row in agent.results.details() if row["Operator"].startswith("custom.")]
    return [(row["Operator"], row["Status"], row["Message"]) for row in found]


def test_an_extension_is_counted_and_named_and_behaves_as_before(checked, load):
    with checked() as agent:
        extension = load()
        holder = type("Holder", (), {"kernel": extension.fused})()
        assert holder.kernel(X) is X and copy.deepcopy(extension.fused)(X, 1) is X
        assert extension.version(3) == 3 and extension.fused.__name__ == "fused"
        X.exp()
    assert type(extension.fused) is type(len)
    assert {row[:2] for row in rows(agent)} == {("custom.fused.fused_ops", "SKIP")}
    answer = agent.results.summary["answer"]
    assert answer["status"] == 3 and "custom.fused.fused_ops" in answer["left_out"]["operators"]
    assert "--kernel fused_ops.fused" in answer["gaps"][0]


def test_one_that_was_imported_earlier_is_found_where_the_job_has_put_it(
    checked, load, monkeypatch
):
    monkeypatch.setitem(sys.modules, "fused_ops", extension := load())
    monkeypatch.setitem(globals(), "fused", extension.fused)
    with checked(kernel="fused_ops.fused:x") as agent:
        globals()["fused"](X)
        X.exp()
    ((operator, status, reason),) = rows(agent)
    assert (operator, status) == ("custom.fused.fused_ops", "SKIP") and "no reference" in reason
    assert agent.complete and globals()["fused"] is extension.fused


def test_a_wrapper_passes_for_the_function(checked, load, monkeypatch):
    monkeypatch.setitem(sys.modules, "fused_ops", extension := load())
    original, graphs = extension.fused, []

    def compile_and_run():
        torch.compiler.reset()
        backend = lambda graph, inputs: graphs.append(graph.code) or graph  # noqa: E731
        with pytest.warns(UserWarning, match="does not know how to trace"):
            torch._dynamo.utils.warn_once_cache.clear()
            torch.compile(lambda x: extension.fused(x.sin()).cos(), backend=backend)(X)

    pickled = pickle.dumps(original)
    compile_and_run()
    with checked() as agent:
        wrapper = extension.fused
        assert wrapper is not original and {original: 1}[wrapper] and inspect.isbuiltin(wrapper)
        assert pickle.dumps(wrapper) == pickled and copy.copy(wrapper) is wrapper
        compile_and_run()
        extension.placed(X, 0)
    assert len(graphs) == 4 and graphs[:2] == graphs[2:]
    assert "custom.placed.fused_ops" in {row[0] for row in rows(agent)}


def test_one_that_only_prepares_or_packs_data_is_no_gap(checked, load):
    with checked() as agent:
        extension = load()
        extension.fused(torch.arange(4))
        extension.fused("text")
        extension.flatten([X.exp()])
    assert not rows(agent) and agent.results.summary["answer"]["status"] == 0


def test_one_may_be_named_by_a_module_that_imports_it(checked, load, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_ops", package := ModuleType("my_ops"))
    monkeypatch.setitem(sys.modules, "my_model", model := ModuleType("my_model"))
    with checked(kernel="my_ops.rms") as agent:
        package.rms = (extension := load()).fused
        y = X.exp()
        package.rms(y)
        model.rms = package.rms
    assert [row[0] for row in rows(agent)] == ["custom.rms.my_ops"] and agent.complete
    assert model.rms is package.rms is extension.fused and type(model.rms) is type(len)


def test_a_wrong_name_is_a_gap_that_says_what_is_wrong(checked, load):
    def late(x): ...

    names = ["copy.deepcopi", "absent.kernel", "fused:y", f"{__name__}.late"]
    with checked(kernel=names) as agent, pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "late", late)
        load().fused(X.exp())
    gaps = "\n".join(agent.results.summary["gaps"])
    for cause in (
        "did you mean deepcopy?",
        "imported no module absent",
        "it takes x, mode, and no y",
        "late was not checked: the job never called it",
    ):
        assert cause in gaps


class JITFunction:
    def __init__(self, fn):
        self.fn, self.arg_names = fn, ["x"]

    def run(self, x, grid, warmup):
        return "compiled"


def test_unmarked_triton_kernels_and_earlier_graphs_are_gaps(checked, monkeypatch, capfd):
    def scale(x): ...

    (triton := ModuleType("jit")).JITFunction = JITFunction
    monkeypatch.setitem(sys.modules, "triton.runtime.jit", triton)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: None)
    kernel = JITFunction(scale)
    with checked() as agent:
        X.exp()
        checked_kernel(name="marked")(lambda x: kernel.run(x, grid=1, warmup=False) and None)(X)
        kernel.run(X, grid=1, warmup=True)
        assert "incomplete" not in capfd.readouterr().err
        for _ in range(2):
            assert kernel.run(X, grid=1, warmup=False) == "compiled"
            torch.cuda.CUDAGraph.replay(kernel)
    launch, replay = sorted(agent.results.summary["gaps"])
    assert f"Triton kernel {__name__}.scale" in launch and "before the agent began" in replay
    assert [row[0].split(".")[1] for row in rows(agent)] == ["marked", "scale", "scale"]
    assert capfd.readouterr().err.count("the check is incomplete") == 2


def test_a_replay_inside_a_compiled_graph_that_is_checked_is_no_gap(checked, monkeypatch):
    def backend(graph, inputs):
        return lambda *args: torch.cuda.CUDAGraph.replay(graph) or graph(*args)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: None)
    torch.compiler.reset()
    with checked() as agent:
        torch.compile(lambda x: x.sin().cos(), backend=backend)(X)
    statuses = {r["Status"] for r in agent.results.details() if "compiled" in r["Operator"]}
    assert statuses == {"pass"} and not agent.results.summary["gaps"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("ops/rms.py:forward", "give a module and a function"),
        ("", "give a module and a function"),
        ("torch.ops.npu.npu_swiglu", "passes the dispatcher"),
        (["ops.f:a", "ops.f:b"], "ops.f twice"),
    ],
)
def test_a_name_that_cannot_be_right_is_refused_at_once(given, cause):
    with pytest.raises(UsageError, match=cause):
        kernel_names.checked(given, "--kernel")


@given(st.text("ab_1.:, é", max_size=12))
def test_a_name_is_refused_or_read_back_whole(text):
    try:
        (kept,) = kernel_names.checked(text, "--kernel")
    except UsageError:
        return
    name, colon, written = text.replace(" ", "").partition(":")
    parsed = kernel_names.parse(kept)
    assert str(parsed) == name
    assert parsed.writes == (set(filter(None, written.split(","))) if colon else None)
