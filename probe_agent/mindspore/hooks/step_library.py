"""Tells the library that `HOOK_TOOL_PATH` names where steps begin and end.

    if hooks := HookLoader.from_environment():
        hooks.step_begin(device=0, step=3)
        hooks.step_end()
        hooks.unload()

A process holds one such library at a time. Any thread may call, and hooks run without the GIL.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path

import mindspore

from probe_agent.mindspore import runtime
from probe_agent.runtime import log
from probe_proto.errors import UsageError

VARIABLE = "HOOK_TOOL_PATH"
_NATIVE = Path(__file__).parent.with_name("libprobe_hooks.so.1")


class HookError(UsageError):
    """The library was refused, or one of its hooks threw. The text gives the reason."""


class HookLoader:
    """The binding of the native loader, which opens the library and calls its hooks."""

    def __init__(self, native: Path = _NATIVE) -> None:
        try:
            self._native = library = ctypes.CDLL(str(native))
        except OSError as error:
            raise HookError(
                f"{VARIABLE} needs npu-probe's hook loader, which is C++; install g++ and then "
                f"npu-probe again, or run `python native/build.py` in a checkout ({error})"
            ) from None
        for name in ("load", "unload", "step_begin", "step_end"):
            getattr(library, f"probe_hooks_{name}").restype = c_char_p
        library.probe_hooks_find.restype = c_void_p
        kernels = (POINTER(c_char_p), c_size_t)
        library.probe_hooks_step_begin.argtypes = (c_uint32, c_int32, *kernels, c_bool)

    @classmethod
    def from_environment(cls, native: Path = _NATIVE) -> HookLoader | None:
        """Return a loader with the library loaded, or None if the variable names none."""
        if not (path := os.environ.get(VARIABLE)):
            return None
        loader = cls(native)
        loader.load(path)
        return loader

    def load(self, path: str | os.PathLike[str]) -> None:
        subject = f"the hook library {os.fspath(path)!r} is refused"
        if b"\0" in (encoded := os.fsencode(path)):
            raise HookError(f"{subject}: its path holds a null byte")
        _check(subject, self._native.probe_hooks_load(encoded))

    def unload(self) -> None:
        _check("the hook library cannot be unloaded", self._native.probe_hooks_unload())

    def find(self, name: str) -> int | None:
        """Return a hook's address, which lasts until `unload`. None if there is no such hook."""
        address: int | None = self._native.probe_hooks_find(name.encode(errors="replace"))
        return address

    def step_begin(
        self, device: int, step: int, kernels: Sequence[str] = (), kernel_by_kernel: bool = True
    ) -> None:
        """Call the library's hook.

        To read `kernels`, a tool must be built like MindSpore: -D_GLIBCXX_USE_CXX11_ABI=0.
        """
        names = (c_char_p * len(kernels))(*(name.encode(errors="replace") for name in kernels))
        begin = self._native.probe_hooks_step_begin
        _check("MS_DbgOnStepBegin failed", begin(device, step, names, len(names), kernel_by_kernel))

    def step_end(self) -> None:
        _check("MS_DbgOnStepEnd failed", self._native.probe_hooks_step_end())


def _check(subject: str, reason: bytes | None) -> None:
    if reason is not None:
        raise HookError(f"{subject}: {reason.decode(errors='replace')}")


class StepHooks:
    """The library's hooks in a task. A refusal or a throw costs one message and nothing else."""

    def __init__(self) -> None:
        self._loader: HookLoader | None = None
        self._tried = self._open = False

    def begin(self, step: int) -> None:
        """Tell the library of a step. Further calls before `end` do nothing."""
        if self._open or (self._tried and self._loader is None):
            return
        try:
            if not self._tried:
                self._tried = True
                self._loader = None if _mindspore_calls_them() else HookLoader.from_environment()
            if self._loader is not None:
                self._open = True
                device = mindspore.get_context("device_id")
                self._loader.step_begin(device, step, (), not runtime.runs_whole_graphs())
        except HookError as error:
            self._give_up(error)

    def end(self) -> None:
        was_open, self._open = self._open, False
        if was_open and self._loader is not None:
            runtime.wait()
            try:
                self._loader.step_end()
            except HookError as error:
                self._give_up(error)

    def close(self) -> None:
        loader, self._loader, self._tried = self._loader, None, True
        if loader is not None:
            loader.unload()

    def disown(self) -> None:
        """Forget the library in a forked child, where the steps are still the parent's."""
        self._loader, self._tried = None, True

    def _give_up(self, error: HookError) -> None:
        log.say(f"no step hook is called, and the job goes on: {error}")
        self.close()


def _mindspore_calls_them() -> bool:
    enabled = os.environ.get("MS_HOOK_ENABLE") == "on"
    return enabled and runtime.device_target() == "Ascend" and runtime.runs_whole_graphs()
