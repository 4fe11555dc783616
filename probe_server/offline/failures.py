"""What a dump says of its own completeness."""

from probe_server.dumps.dump import Dump
from probe_server.report.tables import printable


def gaps(dump: Dump) -> list[str]:
    """Return why no check of this dump can be complete."""
    return [printable(f"the dump is incomplete: {cause}") for cause in dump.gaps]
