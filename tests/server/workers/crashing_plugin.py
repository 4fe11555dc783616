"""A plugin whose references crash or wait, and the calls that run them."""

import os
import time
from pathlib import Path

from probe_proto.call import Call, Site, Tensor
from tests.support.wire import framed

ONE = Tensor("float32", (1,), (1,), b"\0\0\x80\x3f")


def crash(x, folder):
    Path(folder, f"worker{os.getpid()}").touch()
    os.abort()


def wait(x, folder):
    """The test says when, by making the file `go`."""
    Path(folder, f"worker{os.getpid()}").touch()
    while not Path(folder, "go").exists():
        time.sleep(0.02)
    return x


REFERENCES = {"custom.crash": crash, "custom.wait": wait}


def install(folder):
    """Return what to put on a server's path."""
    (record := folder / "crashing_plugin-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: crashing_plugin\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        f"[npu_probe.references]\ncrashing_plugin = {__name__}:REFERENCES\n"
    )
    paths = [folder, Path(__file__).parents[3], os.environ.get("PYTHONPATH")]
    return os.pathsep.join(map(str, filter(None, paths)))


def record(name, folder):
    site = Site(api=f"Custom.{name}.0")
    return framed(Call(f"custom.{name}.default", site, args=(ONE, str(folder)), result=ONE))


def worker_ids(folder):
    """Return the ids of the processes that have begun such a call."""
    return [int(path.name.removeprefix("worker")) for path in folder.glob("worker*")]
