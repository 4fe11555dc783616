"""What the hooks know of each thread, and a hook on each thread's start."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from traceback import walk_stack
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from probe_agent.pytorch import compat
from probe_agent.runtime.patches import Function, Patch, Patches


class ThreadState:
    """Where one thread is. The hooks read it at each call, so it is all in one object."""

    __slots__ = (
        "after_pass", "api", "builds_graph", "claimed", "claims", "has_modes", "in_api",
        "in_kernel", "in_own_kernel", "loops", "modes_above", "module", "pass_began", "passes",
        "place", "place_in_graph", "unwatched", "watched_pass",
    )  # fmt: skip

    def __init__(self) -> None:
        self.has_modes = False
        self.in_api = self.in_kernel = self.in_own_kernel = False
        # The innermost running module while the thread has modes, and otherwise the outermost.
        self.module: Any = None
        self.unwatched = False  # Whether it is inside a module, with no modes.
        self.passes = self.loops = 0
        self.pass_began = 0.0
        self.after_pass: Callable[[], None] | None = None  # For when the outermost module returns.
        # What is told of the calls of some modules in the outermost. A `PassHook` may set it.
        self.watched_pass: Any = None
        # Ours that have passed the call down, and are to see inside it too.
        self.modes_above: tuple[object, ...] = ()
        # These are the `Labels`'.
        self.api: tuple[str, int] | None = None
        self.place: Any = None
        # While generated code runs, it gives the direction and the place of a library's call.
        self.place_in_graph: Callable[[], tuple[bool, Any]] | None = None
        self.claimed = 0
        self.builds_graph = False  # Whether it has made a node since its hooks went in.
        self.claims: Any = None

    def note_loop(self) -> None:
        """Take the running modules for a loop around passes, so that those they call are passes."""
        self.module, self.unwatched = None, False
        self.loops += 1


class _Current(threading.local):
    def __init__(self) -> None:
        self.thread = ThreadState()


current = _Current()


class ThreadHook:
    """A hook that is installed as it is made. Each new thread calls `on_start` first."""

    installed: ClassVar[dict["ThreadHook", None]] = {}

    def __init__(self, on_start: Callable[[], None]) -> None:
        self.on_start = on_start
        _PATCHES.set(True, renew=True)
        ThreadHook.installed[self] = None

    def remove(self) -> None:
        ThreadHook.installed.pop(self, None)
        if not ThreadHook.installed:
            _PATCHES.set(False)


def _with_hooks(original: Function) -> Function:
    def run(thread: threading.Thread) -> None:
        for hook in () if id(thread) in _idle else tuple(ThreadHook.installed):
            with suppress(Exception):  # `start` would wait for ever.
                hook.on_start()
        original(thread)

    return run


def _noting_idle(original: Function) -> Function:
    """Inductor's threads and tqdm's monitor never compute, and would keep their hooks for ever."""

    def start(thread: threading.Thread) -> None:
        if type(thread).__module__ == "tqdm._monitor" or _in_inductor():
            _idle[id(thread)] = thread
        original(thread)

    return start


def _in_inductor() -> bool:
    names = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    return any(str(name).startswith(compat.INDUCTOR_PACKAGES) for name in names)


_idle: WeakValueDictionary[int, threading.Thread] = WeakValueDictionary()
_PATCHES = Patches(
    lambda: [
        Patch(threading.Thread, "_bootstrap_inner", _with_hooks),
        Patch(threading.Thread, "start", _noting_idle),
    ]
)


class AtThreadEnd:
    """Keep one in a `threading.local`, to have `action` called on its thread as that ends.

    PyTorch frees the modes that are left on a thread only after Python has let go of it. That
    takes the GIL, and aborts a process that is by then exiting.
    """

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action
        self._thread = threading.get_ident()

    def __del__(self, get_ident: Callable[[], int] = threading.get_ident) -> None:
        try:
            if get_ident() == self._thread:
                self._action()
        except Exception:
            pass
