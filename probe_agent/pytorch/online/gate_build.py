"""Builds gate.cpp against the job's own torch, tries it, and keeps it in the user's cache.

PyTorch's C++ interface changes with each release, so the library's name holds a digest of the torch
that it was built for. It gets that name only after it has passed its trial, in another process.
"""

import contextlib
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch

from probe_agent.online.scheduler import NEVER, Turns
from probe_agent.online.tensor_store import CAPACITY, TensorStore
from probe_agent.pytorch import compat, operators
from probe_agent.pytorch.online.gate import Count, Gate
from probe_agent.runtime import detached
from probe_agent.runtime.folders import IMPORT_ROOTS
from probe_proto import codec
from probe_proto.call import Symbol
from probe_proto.errors import UsageError
from probe_proto.torch_values import memory_at, read_elements

# Set to 0, it keeps the library from being built or loaded.
SWITCH = "PROBE_AGENT_NATIVE"
_SOURCE = Path(__file__).with_name("gate.cpp")
_SECONDS = 1800
# The job's agent, its `sitecustomize` and its device have no part in a build.
_PYTHON = (
    "import os, sys; sys.path[:0] = sys.argv[1:2]; sys.path += sys.argv[2:4]; {}; "
    "from probe_agent.pytorch.online import gate_build; gate_build.{}"
)
_WITHOUT_THE_JOB = ("env", "-u", "PYTHONPATH", "TORCH_DEVICE_BACKEND_AUTOLOAD=0")


@cache
def library_path() -> Path:
    """Return where the library for this torch is, or would be."""
    folder = Path(torch.__file__).with_name("lib")
    sizes = [(folder / name).stat().st_size for name in ("libc10.so", "libtorch_cpu.so")]
    facts = torch.__version__, torch.version.git_version, sizes, platform.machine(), _abi()
    source = _SOURCE.read_bytes() + _SOURCE.with_name("host_call.h").read_bytes()
    digest = hashlib.sha256(repr(facts).encode() + source).hexdigest()[:16]
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.abspath(root), "npu-probe", f"gate-{digest}.so")


def find() -> Gate | None:
    """Return the gate, if it has been built and may be used."""
    if os.environ.get(SWITCH) == "0":
        return None
    try:
        status = library_path().stat()
        trusted = status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022
        return _load() if trusted else None
    except OSError:
        return None


def build_in_the_background() -> None:
    """Start a build at the lowest priority, unless it has failed before or cannot work."""
    with contextlib.suppress(OSError):
        path = library_path()
        if os.environ.get(SWITCH) == "0" or not _compiler():
            return
        if not (path.exists() or path.with_suffix(".log").exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.with_suffix(".lock").open("w") as lock:
                # The build inherits it, so a machine's ranks start one between them.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                start = "os.setsid(); os.nice(19); os.dup2(1, 2)"
                command = _python(start, "_build_detached(*map(int, sys.argv[4:]))")
                detached.Detached(command, [lock.fileno()])


def build() -> Path:
    """Build the library now, and return its path. Raises UsageError."""
    if not (compiler := _compiler()):
        raise UsageError("there is no C++ compiler on the PATH; install g++, or name one in CXX")
    try:
        path, home = library_path(), Path(torch.__file__).parent
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_suffix(f".{os.getpid()}.new")
        flags = [
            *("-O2", "-DNDEBUG", "-w", "-shared", "-fPIC", "-fvisibility=hidden"),
            *("-fno-access-control", f"-D_GLIBCXX_USE_CXX11_ABI={_abi()}"),
            *(f"-I{home / 'include'}", str(_SOURCE), f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10"),
        ]
        try:
            # Releases and compilers differ in which standard they take.
            failure = _run([*compiler, "-std=c++20", *flags, "-o", str(fresh)])
            failure = failure and _run([*compiler, "-std=c++17", *flags, "-o", str(fresh)])
            failure = failure or _run([*_python("pass", "_try(sys.argv[4])"), str(fresh)])
            if not failure:
                fresh.chmod(0o755)
                path.with_suffix(".log").unlink(missing_ok=True)
                return fresh.replace(path)
        finally:
            fresh.unlink(missing_ok=True)
        path.with_suffix(".log").write_text(failure)
    except OSError as error:
        raise UsageError(f"it cannot be built: {error}; set XDG_CACHE_HOME to a folder") from None
    raise UsageError(
        f"it does not fit torch {torch.__version__} and this compiler, so the hooks stay in "
        f"Python; {path.with_suffix('.log')} says why"
    )


@cache
def _load() -> Gate:
    return Gate(library_path())


def _abi() -> int:
    return int(torch.compiled_with_cxx11_abi())


def _compiler() -> list[str]:
    with contextlib.suppress(ValueError):
        if named := shlex.split(os.environ.get("CXX", "")):
            return named if shutil.which(named[0]) else []
    return [found for name in ("c++", "g++", "clang++") if (found := shutil.which(name))][:1]


def _python(first: str, call: str) -> list[str]:
    code, site = _PYTHON.format(first, call), str(Path(torch.__file__).parents[1])
    return [*_WITHOUT_THE_JOB, sys.executable, "-c", code, site, *IMPORT_ROOTS]


def _run(command: list[str]) -> str:
    """Return what went wrong, if anything."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        return f"{error}\n"
    return f"{shlex.join(command)}\n{done.stderr[-8000:]}\n" if done.returncode else ""


def _build_detached(*descriptors: int) -> None:
    detached.settle(keep=descriptors)
    with contextlib.suppress(UsageError):
        build()


def _try(path: str) -> None:
    """Raise or crash, unless the library at `path` does all that the agent relies on."""
    gate, turns, seen = Gate(Path(path)), Turns(), list[str]()

    class Mode(compat.TorchDispatchMode):
        def __init__(self) -> None:
            compat.TorchDispatchMode.__init__(self)

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(str(func))
            gate.remember(1)
            return func(*args, **(kwargs or {}))

    def check(held: bool, what: str) -> None:
        if not held:
            raise RuntimeError(f"the gate is wrong about {what}: the mode saw {seen}")
        seen.clear()

    aten, x, wide, mode = torch.ops.aten, torch.rand(3, 3), torch.rand(3, 4), Mode()
    for overload in (aten.mm.default, aten.t.default, aten.linear.default, aten.matmul.default):
        gate.add(overload, operators.describe(overload))
    expected, weight = x.mm(x), x.clone().requires_grad_()
    gate.follow(mode, turns, idle=False)
    turns.taken[1] = 2
    with mode:
        products = [x.mm(x) for _ in range(4)]
        check(len(seen) == 2 and turns.calls[1] == gate.count(Count.REPEATS) == 2, "turns")
        turns.taken[1] = NEVER
        with torch.inference_mode():
            x.t().mm(wide), torch.nn.functional.linear(x, x), torch.nn.functional.linear(x, x)
        check(seen == ["aten.mm.default"] * 2 and gate.count(Count.NOT_COMPUTING) == 3, "layouts")
        with Mode():
            x.mm(x)
        check(len(seen) == 1, "another mode")
        for _ in range(2):
            with contextlib.suppress(RuntimeError):
                wide.mm(wide)
                check(False, "an error")
        products.append(weight.mm(x))
        x.exp()
        check(seen[-1] == "aten.exp.default", "the mode after an error")
    check(all(map(expected.equal, products)) and products[-1].requires_grad, "the results")
    store, taken = TensorStore(memoryview(bytearray(CAPACITY)), lambda _: True), []

    class Taker:
        def begin(self, operator: object, room: int, *storages: object) -> int:
            return store.lend(room)

        def end(self, parts: list[int], *rest: object) -> None:
            store.take_back()
            taken.append(codec.decode(memory_at(*parts[:2]), b"".join(store.copies(parts[2:]))))

    gate.add(aten.sum.dim_IntList, operators.describe(aten.sum.dim_IntList))
    gate.follow(mode, None, False, Taker())
    part = wide[:, 1:]
    with mode:
        total = part.sum([-1], dtype=torch.float64)
    (call,) = taken
    values: Any = call.args, call.result
    check(
        not seen
        and (call.args[1:], call.kwargs) == (([-1],), {"dtype": Symbol("dtype", "float64")})
        and (values[0][0].data, values[1].data) == (read_elements(part), read_elements(total)),
        "a call that it copies",
    )
