"""Tells whether a job ran to its end, or was interrupted, raised or exited with an error.

No signal handler is replaced and no exception is caught, so the job ends as it would alone.
"""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from probe_agent.runtime.patches import Function, Patch

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def describe(error: BaseException | None) -> str:
    """Return how `error` cuts a job short, or nothing if it is a regular end."""
    if error is None or isinstance(error, GeneratorExit):
        return ""
    if isinstance(error, SystemExit):
        return describe_status(error.code)
    if isinstance(error, KeyboardInterrupt):
        return "the job was interrupted by SIGINT"
    return f"the job raised {type(error).__name__}"


def describe_status(code: object) -> str:
    """Return how the `code` that `sys.exit` was given cuts a job short, if it does."""
    status = code % 256 if isinstance(code, int) else int(code is not None)
    return f"the job exited with status {status}" if status else ""


class Signals:
    """A record of the signals that the job handles, and may then answer with a regular exit.

    Python writes each to its wake-up descriptor. If the job uses that itself, none is recorded.
    """

    def __init__(self) -> None:
        self._pipe: tuple[int, int] | None = None
        self._tried = False

    def watch(self) -> None:
        if not self._tried and threading.current_thread() is threading.main_thread():
            self._tried = True
            pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            if _replace_wakeup(-1, pipe[1]):
                self._pipe = pipe
            else:
                _close(pipe)

    def describe(self) -> str:
        """Return how the job was told to stop since `watch`, if it was."""
        with contextlib.suppress(OSError):
            received = os.read(self._pipe[0], 1 << 16) if self._pipe else b""
            for number in _STOP_SIGNALS:
                if number in received:
                    return f"the job was interrupted by {number.name}"
        return ""

    def remove(self) -> None:
        pipe, self._pipe = self._pipe, None
        # Otherwise it stays open, since the job may have kept its number to put it back.
        if pipe is not None and _replace_wakeup(pipe[1], -1):
            _close(pipe)


def _replace_wakeup(expected: int, descriptor: int) -> bool:
    try:
        found = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
        if found != expected:
            signal.set_wakeup_fd(found, warn_on_full_buffer=False)
    except (OSError, ValueError):  # Only the main thread may.
        return False
    return found == expected


def _close(pipe: tuple[int, int]) -> None:
    for descriptor in pipe:
        os.close(descriptor)


class ExitStatus:
    """The way in which the interpreter exits, which Python does not tell an `atexit` handler.

    The interpreter reads `SystemExit.code` just before it runs those handlers. That is the only
    reading with no Python code beneath it, so a property in the attribute's place can tell it
    from a `SystemExit` that the job catches.
    """

    def __init__(self) -> None:
        self._exit: str | None = None
        self._attributes: dict[str, Any] = gc.get_referents(vars(SystemExit))[0]
        self._found = self._attributes["code"]
        self._property = property(self._read, self._found.__set__, self._found.__delete__)
        self._patch = Patch(sys, "exit", _with_an_instance)

    def watch(self) -> None:
        self._set_attribute(self._property)
        if sys.version_info < (3, 12):
            self._patch.apply()

    def describe(self) -> str:
        """Call this at exit."""
        if self._exit is not None:
            return self._exit
        # At a prompt, an exception ends nothing.
        return "" if hasattr(sys, "ps1") else describe(getattr(sys, "last_value", None))

    def remove(self) -> None:
        if self._attributes["code"] is self._property:
            self._set_attribute(self._found)
        self._patch.undo()

    def _read(self, error: SystemExit) -> object:
        code = self._found.__get__(error)
        if sys._getframe().f_back is None:
            self._exit = describe_status(code)
        return code

    def _set_attribute(self, value: object) -> None:
        self._attributes["code"] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def _with_an_instance(original: Function) -> Function:
    """Have `sys.exit` make its exception, which before Python 3.12 it does only if caught."""

    def call(*args: Any) -> None:
        try:
            original(*args)
        except SystemExit:
            raise

    return call


def before_immediate_exit(action: Callable[[str], None]) -> Patch:
    """Return a patch of `os._exit`, by which forked children end without `atexit` handlers."""

    def wrap(original: Function) -> Function:
        def call(status: int) -> None:
            try:
                action(describe_status(status))
            finally:
                original(status)

        return call

    return Patch(os, "_exit", wrap)
