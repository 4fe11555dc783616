import ctypes
import errno
import os
import resource

import pytest

from probe_proto import host

V2 = "0::/jobs/7/step", "/ {} rw - cgroup2 cgroup2 rw"
V1 = "4:memory,cpu:/jobs/7/step", "/ {} rw shared:9 - cgroup cgroup rw,memory,cpu"
CONTAINER = "4:memory,cpu:/docker/a/jobs", "/docker/a {} ro - cgroup cgroup rw,memory,cpu"
PERIOD = {"jobs/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("layout", "files", "cores"),
    [
        (V2, {"jobs/memory.max": 5000, "jobs/7/memory.max": "max", "jobs/cpu.max": "250 100"}, 3),
        (V2, {"jobs/7/step/memory.high": 5000, "cpu.max": "max 100", "other/cpu.max": "1 9"}, 64),
        (V1, {"jobs/7/memory.limit_in_bytes": 5000, "jobs/cpu.cfs_quota_us": -1, **PERIOD}, 64),
        (CONTAINER, {"memory.limit_in_bytes": 5000, "jobs/cpu.cfs_quota_us": 50_000, **PERIOD}, 1),
    ],
)
def test_the_least_limit_of_all_enclosing_cgroups(tmp_path, monkeypatch, layout, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    mounted = tmp_path / "control groups"
    for name, content in files.items():
        (mounted / name).parent.mkdir(parents=True, exist_ok=True)
        (mounted / name).write_text(f"{content}\n")
    assert host.usable_cores(tmp_path) == 64 and host.usable_memory(tmp_path) > 5000
    (tmp_path / "cgroup").write_text(f"9:name=systemd:/\n{layout[0]}\n")
    mount = layout[1].format(str(mounted).replace(" ", r"\040"))
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 {mount}\n")
    assert (host.usable_cores(tmp_path), host.usable_memory(tmp_path)) == (cores, 5000)
    limited = mounted / next(name for name in files if files[name] == 5000)
    limited.with_name("memory.stat").write_text("anon 1200\nfile 3000\nshmem 300\n")
    assert host.free_memory(tmp_path) == 3500


def test_a_limit_is_blamed_only_for_its_own_errors(monkeypatch):
    limits = {resource.RLIMIT_NPROC: (40, 40)}
    monkeypatch.setattr(resource, "getrlimit", lambda n: limits.get(n, (-1, -1)))
    for error in RuntimeError("can't start new thread"), OSError(errno.EAGAIN, "fork"):
        assert "`ulimit -u` is 40" in host.limit_behind(error)
    for error in MemoryError(), OSError(errno.ENOSPC, "full"), KeyError("a"):
        assert host.limit_behind(error) is None
    assert "`ulimit -u` is 40" in host.suspected_limits()
    limits.clear()
    assert host.suspected_limits() == ""


@pytest.mark.parametrize("in_libc", [True, False])
def test_a_nameless_file_without_pythons_memfd_create(monkeypatch, in_libc):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if not in_libc:
        monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    with open(descriptor := host.nameless_file(), "wb"):
        assert os.fstat(descriptor).st_nlink == 0 and not os.get_inheritable(descriptor)
        assert ("memfd:" in os.readlink(f"/proc/self/fd/{descriptor}")) == in_libc
