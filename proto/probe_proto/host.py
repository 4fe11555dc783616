"""What this host allows a process: cores, memory, `ulimit`, and the calls that its Python has."""

import contextlib
import ctypes
import errno
import math
import os
import re
import resource
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SELF = Path("/proc/self")
_GRPC_FILES = 12
_GRPC_THREADS = 8  # Beside its pool, which follows the number of cores.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 32 << 20  # glibc allows no more.
_MOST_KEPT = 256 << 20
# The job's checkpoints come first: this much of a disk stays free, or a tenth of a small one.
DISK_RESERVE_BYTES = 4 << 30


class _Limit(NamedTuple):
    number: int
    flag: str
    subject: str
    unit: int  # In which bash's `ulimit` counts.
    ample: float  # From here on, it is not suspected of a failure that does not name it.


_FILES = _Limit(resource.RLIMIT_NOFILE, "-n", "open files", 1, 256)
_PROCESSES = _Limit(resource.RLIMIT_NPROC, "-u", "processes and threads", 1, 4097)
_ADDRESSES = _Limit(resource.RLIMIT_AS, "-v", "address space", 1024, math.inf)
_DATA = _Limit(resource.RLIMIT_DATA, "-d", "data size", 1024, math.inf)
_FILE_SIZE = _Limit(resource.RLIMIT_FSIZE, "-f", "file size", 1024, 1 << 30)
# A thread needs address space for its stack, and the system gives one error for both.
_BY_NUMBER = {
    errno.EMFILE: (_FILES,),
    errno.EAGAIN: (_PROCESSES, _ADDRESSES, _DATA),
    errno.ENOMEM: (_ADDRESSES, _DATA),
    errno.EFBIG: (_FILE_SIZE,),
}
_BY_TEXT = {
    "Too many open files": errno.EMFILE,
    "can't start new thread": errno.EAGAIN,
    "failed to map segment": errno.ENOMEM,
    "Cannot allocate memory": errno.ENOMEM,
    "can't allocate memory": errno.ENOMEM,
    "disk I/O error": errno.EFBIG,  # All that SQLite says.
}


def nameless_file() -> int:
    """Return the descriptor of a file in memory that has no name, and so cannot be left behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("probe")
    # conda's Python is built for a C library that lacks the call. The one at hand mostly has it.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is not None and (descriptor := create(b"probe", 1)) >= 0:  # MFD_CLOEXEC
        return int(descriptor)
    with tempfile.TemporaryFile() as file:  # Not /dev/shm, which is 64 MiB in a container.
        return os.dup(file.fileno())


def usable_cores(process: Path = _SELF) -> int:
    """Return the cores that the process may run on, or its CPU quota if that is less."""
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu", process):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No quota is "max", or -1.
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)


def usable_memory(process: Path = _SELF) -> int:
    """Return the machine's memory, or the least that a cgroup or `ulimit` allows."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    sizes += [int(value) for value in map(_value, (_ADDRESSES, _DATA)) if value < math.inf]
    for group in _groups("memory", process):
        sizes += _memory_limits(group)
    return min(sizes)


def free_memory(process: Path = _SELF) -> int:
    """Return how much of the `usable_memory` is left. Cached files count as free."""
    sizes = [usable_memory(process)]
    with contextlib.suppress(OSError, KeyError):
        sizes.append(_figures(Path("/proc/meminfo"))["MemAvailable:"] << 10)
    for group in _groups("memory", process):
        with contextlib.suppress(OSError):
            figures = _figures(group / "memory.stat")
            used = sum(figures.get(name, 0) for name in ("anon", "total_rss", "shmem"))
            sizes += [limit - used for limit in _memory_limits(group)]
    return max(min(sizes), 0)


def _memory_limits(group: Path) -> Iterator[int]:
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            yield int((group / name).read_text())


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def local_ranks() -> int:
    """Return how many ranks the launcher has started on this host, or 0 if it does not say."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(ranks) if ranks.isdecimal() else 0


def disk_room(path: Path) -> int:
    """Return how much may still be written at `path`, which need not exist yet."""
    try:
        usage = shutil.disk_usage(next(f for f in (path, *path.parents) if f.exists()))
    except OSError:
        return 0
    return usage.free - min(DISK_RESERVE_BYTES, usage.total // 10)


def require_room_for_grpc() -> None:
    """Take for a moment the files and threads that gRPC will, since it aborts if one is refused.

    Raises what the system does, for `limit_behind`.
    """
    done = threading.Event()
    with contextlib.ExitStack() as taken:
        for _ in range(_GRPC_FILES):
            taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        try:
            for _ in range(_GRPC_THREADS + min(max(os.cpu_count() or 1, 4), 16)):
                (thread := threading.Thread(target=done.wait, daemon=True)).start()
                taken.callback(thread.join)
        finally:
            done.set()


def limit_behind(error: BaseException) -> str | None:
    """Return cause and remedy, if `error` is what one of the process's limits brings about."""
    number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    number = number or next((n for text, n in _BY_TEXT.items() if text in str(error)), 0)
    limits = [limit for limit in _BY_NUMBER.get(number, ()) if _value(limit) < math.inf]
    if low := [limit for limit in limits if _value(limit) < limit.ample]:
        return _remedy(low)
    if number == errno.EAGAIN:
        return "no more processes or threads are allowed; raise `ulimit -u`, or the pids limit"
    return _remedy(limits) if limits else None


def suspected_limits() -> str:
    """Return a clause to follow an unexplained failure, if any of the limits is unusually low."""
    limits = (_FILES, _PROCESSES, _ADDRESSES, _DATA, _FILE_SIZE)
    low = [limit for limit in limits if _value(limit) < limit.ample]
    return f", perhaps because {_remedy(low)}" if low else ""


def reuse_freed_memory(limit: int) -> None:
    """Have malloc keep freed memory, up to an eighth of `limit`. Only glibc can be told to."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        kept = min(limit // 8, _MOST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, kept)
        mallopt(_M_MMAP_THRESHOLD, min(kept // 2, _LARGEST_BLOCK))


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """Yield the folders of the process's cgroup and of all above it, in versions 1 and 2."""
    try:
        memberships = os.fsdecode((process / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((process / "mountinfo").read_bytes()).splitlines()
    except OSError:
        return
    paths = {}  # By controller. Version 2 names none.
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    for line in mounts:
        fields, _, system = line.partition(" - ")
        if system.startswith("cgroup2 "):
            own = paths.get("")
        elif system.startswith("cgroup ") and controller in system.split()[-1].split(","):
            own = paths.get(controller)
        else:
            continue
        root, mounted = (Path(_unescaped(field)) for field in fields.split()[3:5])
        # A container's mount begins at its own group.
        inner = own.relative_to(root) if own and own.is_relative_to(root) else Path()
        yield from (mounted / group for group in (inner, *inner.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _value(limit: _Limit) -> float:
    soft = resource.getrlimit(limit.number)[0]
    return math.inf if soft == resource.RLIM_INFINITY else soft


def _remedy(limits: list[_Limit]) -> str:
    named = (
        f"{limit.subject} (`ulimit {limit.flag}` is {int(_value(limit)) // limit.unit})"
        for limit in limits
    )
    return f"the limit on {' or on '.join(named)} is too low; raise it"
