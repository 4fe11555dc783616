"""What the benchmarks of the online check share."""

import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from probe_server.commands import certs
from tests.support.processes import Server

# Its 97.5th percentile, for 1 to 12 degrees of freedom. The last is a little too wide for more.
_STUDENTS_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18)


def spread(values, unit="x", digits=2):
    """Return the median, with the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


def interval(ratios, unit="x", digits=3):
    """Return the median, with its 95% confidence interval by the sign test."""
    ordered = sorted(ratios)
    outside = max(int((len(ordered) - 1.96 * len(ordered) ** 0.5) / 2), 0)
    low, high = ordered[outside], ordered[-1 - outside]
    return f"{statistics.median(ordered):.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


def mean_interval(values, unit="x", digits=3):
    """Return the mean, with its 95% confidence interval by Student's t, which suits few values."""
    mean = statistics.mean(values)
    if len(values) < 2:
        return f"{mean:.{digits}f}{unit} (one value, no interval)"
    t = _STUDENTS_T[min(len(values) - 1, len(_STUDENTS_T)) - 1]
    half = t * statistics.stdev(values) / len(values) ** 0.5
    return f"{mean:.{digits}f}{unit} ({mean - half:.{digits}f} to {mean + half:.{digits}f})"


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
