"""Finds sidecars, which are not their jobs' children."""

import contextlib
from pathlib import Path


def sidecars(job):
    """Return the ids of the sidecars of the process `job`."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = path.read_bytes()
            if b"probe_agent.sidecar" in words and b'"process": %d}' % job in words:
                found.append(int(path.parent.name))
    return found
