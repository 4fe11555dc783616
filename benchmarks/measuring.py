"""What the benchmarks of the online check share."""

import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from probe_server.commands import certs
from tests.processes import Server


def spread(values, unit="x", digits=2):
    """Return the median, with the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


def interval(ratios):
    """Return the median, with its 95% confidence interval by the sign test."""
    ordered = sorted(ratios)
    outside = max(int((len(ordered) - 1.96 * len(ordered) ** 0.5) / 2), 0)
    low, high = ordered[outside], ordered[-1 - outside]
    return f"{statistics.median(ordered):.3f}x ({low:.3f} to {high:.3f})"


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # Linux's number for that process's CPU clock.


@contextmanager
def serving(*flags):
    """Yield a real server with TLS on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        certs.write(Path(folder))
        server = Server(Path(folder, "results"), Path(folder), *flags)
        try:
            yield server
        finally:
            server.kill()
