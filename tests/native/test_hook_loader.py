import contextlib
import os
import shutil
from pathlib import Path

import pytest

from native import build
from probe_agent.mindspore.hooks.step_library import HookError, HookLoader

HERE = Path(__file__).parent
REFUSALS = {
    "absent.so": "the file does not exist",
    "dangling.so": "the file does not exist",
    "tool": "does not end in .so",
    "tool.so.1": "does not end in .so",
    "folder.so": "not a regular file",
    "pipe.so": "not a regular file",
    "text.so": "cannot be loaded",
    "cut.so": "truncated",
    "half.so": "lacks the symbol MS_DbgOnStepEnd",
    "unresolved.so": "defined_nowhere",
}


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools") / "工具 a"
    flags = ["-shared", "-fPIC", "-O0", str(HERE / "hook_tool.cpp"), *build.HOOK_LOADER.flags]
    tool = build.compile_to(folder / "tool.so", flags)
    build.compile_to(folder / "half.so", [*flags, "-DWITHOUT_END"])
    build.compile_to(folder / "unresolved.so", [*flags, "-DUNRESOLVED"])
    for name in "tool", "tool.so.1":
        shutil.copy(tool, folder / name)
    (folder / "link.so").symlink_to(tool)
    (folder / "link").symlink_to(tool)
    (folder / "versioned.so").symlink_to("tool.so.1")
    (folder / "dangling.so").symlink_to(folder / "absent.so")
    (folder / "folder.so").mkdir()
    os.mkfifo(folder / "pipe.so")
    (folder / "text.so").write_text("no library\n" * 20)
    (folder / "cut.so").write_bytes(tool.read_bytes()[:5000])
    return folder


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return build.build(build.HOOK_LOADER, tmp_path_factory.mktemp("native"))


@pytest.fixture
def loader(native):
    yield (loader := HookLoader(native))
    with contextlib.suppress(HookError):
        loader.unload()


def test_the_hooks_get_mindspores_arguments(loader, native, tools, tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_LOG", str(tmp_path / "log"))
    monkeypatch.setenv("HOOK_TOOL_PATH", "tool.so")  # A bare name is in the working folder.
    monkeypatch.chdir(tools)
    hooks = HookLoader.from_environment(native)
    hooks.step_begin(3, 7, ["Default/MatMul-op0", "加"], kernel_by_kernel=False)
    hooks.step_end()
    hooks.step_begin(0, 8)
    lines = [line.partition(" ")[2] for line in (tmp_path / "log").read_text("utf-8").splitlines()]
    assert lines == ["begin 3 7 graph Default/MatMul-op0 加", "end", "begin 0 8 kbyk"]


def test_without_the_variable_nothing_is_needed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_TOOL_PATH", "")
    assert HookLoader.from_environment(tmp_path / "unbuilt") is None
    monkeypatch.setenv("HOOK_TOOL_PATH", "tool.so")
    with pytest.raises(HookError, match=r"install g\+\+"):
        HookLoader.from_environment(tmp_path / "unbuilt")


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_has_its_reason_and_leaves_nothing_loaded(loader, tools, name):
    with pytest.raises(HookError, match=REFUSALS[name]):
        loader.load(tools / name)
    assert loader.find("MS_DbgOnStepBegin") is None
    assert f"{tools / name}\n".encode() not in Path("/proc/self/maps").read_bytes()
    loader.load(tools / "tool.so")


@pytest.mark.parametrize("name", ["link.so", "link", "versioned.so"])
def test_a_symbolic_link_is_followed(loader, tools, name):
    loader.load(tools / name)
    assert loader.find("MS_DbgOnStepBegin")


def test_one_library_is_loaded_at_a_time(loader, tools):
    for needs_one in loader.unload, loader.step_end, lambda: loader.step_begin(0, 0):
        with pytest.raises(HookError, match="no library is loaded"):
            needs_one()
    loader.load(tools / "tool.so")
    with pytest.raises(HookError, match="already loaded"):
        loader.load(tools / "tool.so")
    assert loader.find("MS_DbgOnStepBegin") and loader.find("MS_DbgOnStepEnd")
    assert loader.find("malloc") is None
    loader.unload()
    assert loader.find("MS_DbgOnStepEnd") is None


def test_a_hook_that_throws_does_not_end_the_job(loader, tools):
    loader.load(tools / "tool.so")
    for step, reason in (-1, "the tool gave up"), (-2, "threw an exception"):
        with pytest.raises(HookError, match=f"MS_DbgOnStepBegin failed: .*{reason}"):
            loader.step_begin(0, step)
    loader.step_begin(0, 0)


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_threads_load_call_and_unload_under_sanitizers(sanitized, sanitizers, tools, tmp_path):
    flags = [*build.HOOK_LOADER.flags]
    source = ["-shared", "-fPIC", "-O0", f"-fsanitize={sanitizers}", str(HERE / "hook_tool.cpp")]
    tool = build.compile_to(tmp_path / "tool.so", [*source, *flags])
    sources = [HERE / "hook_host.cpp", build.SOURCES / "hook_loader.cpp"]
    bad = [tools / name for name in REFUSALS]
    assert sanitized(sanitizers, [*sources, *flags], tool, *bad) == "done\n"
