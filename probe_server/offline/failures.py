"""Why the check of a dump is incomplete."""

from collections import Counter

from probe_server.dumps.dump import Dump
from probe_server.replay.failure import is_failure as is_failure
from probe_server.report.tables import printable


def gaps(dump: Dump, failures: Counter[str]) -> list[str]:
    """Return why a dump's check is incomplete. `failures` counts calls by their reason."""
    found = []
    if dump.header.get("complete") is False:
        cause = dump.header.get("problem") or "its job ended while dumping"
        found.append(f"the dump is incomplete: {cause}")
    for commonest, _ in failures.most_common(1):
        count = f"{failures.total():,} call{'' if failures.total() == 1 else 's'}"
        found.append(f"{count} could not be judged, most often because {commonest}")
    return list(map(printable, found))
