"""Calls the step hooks of the library that `HOOK_TOOL_PATH` names, through native/hook_loader.cpp.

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

from probe_proto.errors import UsageError

VARIABLE = "HOOK_TOOL_PATH"
_NATIVE = Path(__file__).with_name("libprobe_hooks.so.1")


class HookError(UsageError):
    """The library was refused, or one of its hooks threw. The text gives the reason."""


class HookLoader:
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
        """To read `kernels`, a tool must be built like MindSpore: -D_GLIBCXX_USE_CXX11_ABI=0."""
        names = (c_char_p * len(kernels))(*(name.encode(errors="replace") for name in kernels))
        begin = self._native.probe_hooks_step_begin
        _check("MS_DbgOnStepBegin failed", begin(device, step, names, len(names), kernel_by_kernel))

    def step_end(self) -> None:
        _check("MS_DbgOnStepEnd failed", self._native.probe_hooks_step_end())


def _check(subject: str, reason: bytes | None) -> None:
    if reason is not None:
        raise HookError(f"{subject}: {reason.decode(errors='replace')}")
