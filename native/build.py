"""Builds the C++ libraries into this checkout: python native/build.py

They link to neither Python nor torch, so one build serves every release of both. CXX, CXXFLAGS and
LDFLAGS are honoured.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).resolve().parent
_FLAGS = ("-std=c++14", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden")
_SECONDS = 600


class Library(NamedTuple):
    source: str
    # Its place in the packages. The number is its interface's, so a stale build is never loaded.
    target: str
    flags: tuple[str, ...]


HOOK_LOADER = Library(
    "hook_loader.cpp",
    "probe_agent/mindspore/libprobe_hooks.so.1",
    # Hooks are handed strings in MindSpore's layout, which is the one from before C++11.
    ("-D_GLIBCXX_USE_CXX11_ABI=0", "-pthread", "-ldl"),
)
COMPARISON = Library("comparison.cpp", "probe_server/verdict/libprobe_comparison.so.2", ())
# Without fused multiply-adds, equal tensors get equal figures on every machine.
STATISTICS = Library(
    "statistics.cpp", "probe_agent/dump/libprobe_statistics.so.1", ("-ffp-contract=off",)
)
LIBRARIES = (HOOK_LOADER, COMPARISON, STATISTICS)


class BuildError(Exception):
    """There is no compiler, or it failed."""


def find_compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        return named
    if found := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None):
        return [found]
    raise BuildError("there is no C++ compiler on the PATH; install g++, or name one in CXX")


def compile_to(output: Path, arguments: Sequence[str], compiler: Sequence[str] = ()) -> Path:
    """The file is renamed into place, since a running process may have the old one mapped."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        fresh = Path(scratch, output.name)
        command = [*(compiler or find_compiler()), *_FLAGS, *arguments, "-o", str(fresh)]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
        if done.returncode:
            raise BuildError(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
        return fresh.replace(output)


def build(library: Library, root: Path) -> Path:
    """Build `library` at its place under `root`. Raises BuildError."""
    try:
        own = [f for name in ("CXXFLAGS", "LDFLAGS") for f in shlex.split(os.getenv(name, ""))]
        arguments = ["-shared", "-fPIC", *own, str(SOURCES / library.source), *library.flags]
        return compile_to(root / library.target, arguments)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from None


def build_all(root: Path) -> list[Library]:
    """Return the libraries that could be built, and say why the others could not."""
    built = []
    for library in LIBRARIES:
        try:
            build(library, root)
        except BuildError as error:
            print(f"npu-probe: native/{library.source} is left out: {error}", file=sys.stderr)
        else:
            built.append(library)
    return built


if __name__ == "__main__":
    sys.exit(len(build_all(SOURCES.parent)) < len(LIBRARIES))
