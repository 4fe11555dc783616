"""Tells a call that could not be judged from one that is skipped on purpose.

It goes by the reason, since that is all that a result file keeps for `-csv_path`.
"""

import re
from collections import Counter

from probe_server.dumps.dump import Dump
from probe_server.report.tables import printable

_FAILURES = (
    # Our own code failed, or memory ran out.
    r"the replay failed on the server",
    r"it could not be replayed",
    r"ran out of memory",
    r"too large to replay",
    r"the plugin \S+.* (failed|returned a)",
    # A reference does not fit the operator that it was written for.
    r"the reference (needs the|does not know its) argument",
    r"(outputs|results), and the (replay|reference) \d",
    r"(more arguments|another number of results) than its schema",
    r"it returned nothing, but the reference",
    # This machine's torch or device failed.
    r"it fails when run again",
    r"run again, it (crashed|made no progress)",
    r"torch \S+ (has no such operator|lacks this API|cannot read its schema)",
    r"torch does not know its argument",
    # The dump is damaged.
    r"the entry cannot be used",
    r"the call cannot be read",
    r"it is not the name of (a call|an operator)",
)
_ANY = re.compile("|".join(_FAILURES))


def is_failure(reason: str) -> bool:
    return _ANY.search(reason) is not None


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
