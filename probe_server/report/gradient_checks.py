"""The account of the gradient checks that an agent sends beside a job's kernels.

They are no calls of the job's. Only one that shows a wrong derivative gets a row.
"""

from dataclasses import replace

from probe_server.replay.skip_reasons import failed
from probe_server.report.rank_starts import Start
from probe_server.report.tables import printable
from probe_server.verdict.outcome import Row, Status, worst

_MOST_KEYS = 1000
_KERNEL_AT_FAULT = "its gradient is wrong, which a kernel that failed may explain"
_KERNELS_UNSEEN = failed(
    "its gradient is wrong, and not all its kernels were sampled; --coverage all finds the cause"
)


class GradientChecks:
    """The counts of one job: passes and errors by API, and skips by reason."""

    def __init__(self, counts: dict[str, dict[str, int]] | None = None) -> None:
        self.counts = counts or {"pass": {}, "error": {}, "skip": {}}

    def add(self, start: Start, api: str, rows: list[Row], kernels: Status) -> list[Row] | None:
        """Count a check, and return its rows if they are to be reported like a call's.

        `kernels` is the worst verdict on the kernels of that API call.
        """
        api, status = printable(api), worst(row.status for row in rows)
        row = next(row for row in rows if row.status is status)
        if row.may_be_a_kernels and (reason := self._doubt(start, api, kernels)):
            row = replace(row, status=Status.SKIP, message=reason, insight=None)
            rows = [row]
        key = printable(f"{api}: {row.message}") if row.status is Status.SKIP else api
        counts = self.counts[row.status.value.lower()]
        key = key if key in counts or len(counts) < _MOST_KEYS else "others"
        counts[key] = counts.get(key, 0) + 1
        return rows if row.status is Status.ERROR or row.message == _KERNELS_UNSEEN else None

    def _doubt(self, start: Start, api: str, kernels: Status) -> str:
        """Return why a wrong gradient cannot be put down to the derivative's formula."""
        if kernels.is_fault:
            return _KERNEL_AT_FAULT
        if start.coverage == "all" or api in self.counts["error"]:
            return ""
        erring = {name for name, status in start.suspects.items() if status == Status.ERROR}
        if erring - self.counts["error"].keys():
            return _KERNEL_AT_FAULT
        # A formula is wrong from the first call on, and the first calls' kernels are sampled.
        return _KERNELS_UNSEEN if api in self.counts["pass"] else ""
