"""Processes that run beside a job, and that it can neither wait for nor be kept open by.

An ordinary child would show in the job's `wait()` and raise its SIGCHLD. So would the first child
of a double fork, and its orphan would return to a job that is PID 1 or a subreaper. Linux hides a
child that is cloned with no exit signal, for as long as it runs no new program. Such a child
therefore calls the C library's `system`, and runs no Python, which would not be safe there.
"""

import contextlib
import ctypes
import enum
import errno
import fcntl
import os
import select
import shlex
import signal
import stat
import subprocess
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

_CLONE_VM, _CLONE_FILES, _CLONE_VFORK = 0x100, 0x400, 0x4000
_WAIT_ALL = 0x40000000  # __WALL: hidden children too.
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
_EXITING = 0x4  # PF_EXITING, among the flags in /proc/PID/stat.
_STACK_BYTES = 1 << 20
_START_MILLISECONDS = 20_000


class Detached:
    """The job's handle on a program, which gets the numbers of `descriptors` as its last arguments.

    One more follows them, which it must keep open: that is how its end is seen. It begins with
    `settle`. Raises OSError.
    """

    def __init__(self, program: Sequence[str], descriptors: Sequence[int]) -> None:
        self._life, held = os.pipe()
        weakref.finalize(self, os.close, self._life).atexit = False
        self._poll = select.poll()
        self._poll.register(self._life, select.POLLIN)
        self._hidden = 0
        self._child: subprocess.Popen[bytes] | None = None
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, held)
            copies = []
            for descriptor in (*descriptors, held):
                copies.append(fcntl.fcntl(descriptor, fcntl.F_DUPFD, 3))  # These are inherited.
                stack.callback(os.close, copies[-1])
            self.pid = self._start([*program, *map(str, copies)], copies)

    def wait(self, seconds: float) -> bool:
        """Return whether it has ended."""
        if not self._poll.poll(seconds * 1000):
            return False
        if self._child is not None:
            self._child.poll()
        if hidden := self._hidden:
            self._hidden = 0
            _reap(hidden)
        return True

    def kill(self) -> None:
        if not self.wait(0):  # Or its id may be another process's by now.
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)

    def _start(self, command: list[str], descriptors: list[int]) -> int:
        if os.access("/bin/sh", os.X_OK) and os.path.exists("/proc/self/fd"):
            try:
                return self._start_hidden(shlex.join(command), f"/proc/self/fd/{descriptors[-1]}")
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EPERM):
                    raise
        # Without a shell, or under an emulator that knows only the usual clones.
        quiet = subprocess.DEVNULL
        self._child = subprocess.Popen(
            command, stdin=quiet, stdout=quiet, pass_fds=descriptors, cwd="/"
        )
        return self._child.pid

    def _start_hidden(self, command: str, report: str) -> int:
        # In the job's folder, its own files could shadow the modules that the program imports.
        setting = "trap '' INT QUIT; cd /; exec </dev/null >/dev/null"
        if os.getpid() == 1:
            # Every orphan comes back, so the hidden child stays as the parent. It shares the job's
            # descriptors, since copies would keep the job's pipes open.
            self._hidden = _system(f"{setting}; echo $$ >{report}; exec {command}", _CLONE_FILES)
            patience = _START_MILLISECONDS
        else:
            with adopting_no_orphans():
                flags = _CLONE_VFORK | (_CLONE_VM if _may_share_memory() else 0)
                _reap(_system(f"{setting}; {command} & echo $! >{report}", flags))
            patience = 0
        if not self._poll.poll(patience):  # The shell could not fork, or be forked.
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return int(os.read(self._life, 32))


def _system(script: str, flags: int) -> int:
    """Run `script` from a hidden child, and return that child's id."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.clone.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)
    stack = ctypes.create_string_buffer(_STACK_BYTES)
    top = (ctypes.addressof(stack) + _STACK_BYTES) & ~15
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        # The job's handlers must not run in the child.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        child: int = libc.clone(libc.system, top, flags, os.fsencode(script))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if child < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return child


def _may_share_memory() -> bool:
    """Return whether the hidden child can be cloned with the job's memory.

    Sharing saves copying the job's page tables. Before 2.25, glibc's `clone` spoils ids.
    """
    try:
        release = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1]
        return tuple(map(int, release.split(".")[:2])) >= (2, 25)
    except (IndexError, OSError, ValueError):
        return False


def _reap(child: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, _WAIT_ALL)


@contextlib.contextmanager
def adopting_no_orphans() -> Iterator[None]:
    """Let orphans pass this process by for a while, even if it is a subreaper."""
    prctl, adopts = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_GET_SUBREAPER, ctypes.byref(adopts), 0, 0, 0)
    try:
        if adopts:
            prctl(_SET_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)
        yield
    finally:
        if adopts:
            prctl(_SET_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def settle(keep: Collection[int]) -> None:
    """Close all that the detached process has of the job's, but for stderr and `keep`."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in keep:
            with contextlib.suppress(OSError):  # One was the listing's own.
                os.close(descriptor)
    _close_standard(0, 1)
    os.chdir("/")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _close_standard(*descriptors: int) -> None:
    """Point them at the null device, so that no later file gets what is written to them."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(null, descriptor)
    if null > 2:
        os.close(null)


def may_be_awaited_by(command: int) -> bool:
    """Whether `command`, or a process under it, has adopted this one, and has no other children.

    Such a process may be waiting for all its children. Other sidecars do not count.
    """
    parent = ancestor = os.getppid()
    try:
        while ancestor != command:
            ancestor = int(
                Path(f"/proc/{ancestor}/stat").read_bytes().rpartition(b")")[2].split()[1]
            )
        lists = [path.read_text() for path in Path(f"/proc/{parent}/task").glob("*/children")]
        programs = [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in "".join(lists).split()]
    except OSError:  # Above the first process is 0, which has no folder.
        return False
    return all(b"probe_agent.sidecar" in program or not program for program in programs)


class _State(enum.Enum):
    RUNNING = enum.auto()
    EXITING = enum.auto()
    ENDED = enum.auto()


class JobProcess:
    """A detached process's view of the job, by its folder in /proc, which no later process gets."""

    def __init__(self, descriptor: int) -> None:
        self._folder = descriptor
        try:
            self._stderr: os.stat_result | None = os.fstat(2)
        except OSError:
            self._stderr = None

    @staticmethod
    def describe() -> int:
        """Return the descriptor for the job to hand over."""
        return os.open("/proc/self", os.O_RDONLY | os.O_DIRECTORY)

    def runs(self) -> bool:
        return self._state() is _State.RUNNING

    def has_ended(self) -> bool:
        """Whether it has closed its files too, which comes after freeing all its memory."""
        return self._state() is _State.ENDED

    @property
    def shares_stream(self) -> bool:
        """Whether someone may be waiting for the end of our stderr, as none does for a file's."""
        return self._stderr is not None and not stat.S_ISREG(self._stderr.st_mode)

    def follow_stderr(self) -> None:
        """Let go of stderr if the job has, as one does that turns itself into a daemon."""
        if self.shares_stream and not self._has_stderr() and self.runs():
            self.release_stderr()

    def release_stderr(self) -> None:
        if self.shares_stream:
            self._stderr = None
            _close_standard(2)

    def _state(self) -> _State:
        try:
            with open(os.open("stat", os.O_RDONLY, dir_fd=self._folder), "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
        except OSError as error:
            return _State.ENDED if error.errno in (errno.ENOENT, errno.ESRCH) else _State.RUNNING
        dead, flags, threads = fields[0] in (b"Z", b"X"), int(fields[6]), int(fields[17])
        if dead and threads <= 1:
            return _State.ENDED
        return _State.EXITING if dead or flags & _EXITING else _State.RUNNING

    def _has_stderr(self) -> bool:
        try:
            if self._is_stderr("2"):
                return True
            listing = os.open("fd", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._folder)
            try:  # A job that diverts stderr for a while keeps a copy, and may be putting it back.
                return any(map(self._is_stderr, [*os.listdir(listing), "2"]))
            finally:
                os.close(listing)
        except OSError:  # It cannot be seen, as after a change of user.
            return True

    def _is_stderr(self, number: str) -> bool:
        try:
            theirs = os.stat(f"fd/{number}", dir_fd=self._folder)
        except FileNotFoundError:
            return False
        return self._stderr is not None and os.path.samestat(theirs, self._stderr)
