"""Reads the watch's records from the streams that a job has left in a shared folder."""

from dataclasses import dataclass, field

from probe_proto import spool, stream
from probe_proto.messages import message


@dataclass
class Watched:
    """What one rank has sent."""

    readings: list = field(default_factory=list)
    anomalies: list = field(default_factory=list)
    unwatched: dict = field(default_factory=dict)
    partly: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)  # Each one's step and operator.
    gaps: list = field(default_factory=list)

    @property
    def first(self):
        """The first anomaly's step and kind, and the phase, module and quantity it began in."""
        anomaly = min(self.anomalies, key=lambda each: each.step)
        place = anomaly.trail[anomaly.first]
        return anomaly.step, anomaly.kind, place.phase, place.module, place.quantity


def watched(folder):
    """Return them by rank."""
    ranks = {}
    for manifest in folder.rglob(spool.MANIFEST):
        files, reader = spool.StreamFolder(manifest.parent), stream.Reader()
        rank = ranks.setdefault(files.manifest().hello["rank"], Watched())
        while chunk := files.read(reader.offset):
            for record in reader.feed(chunk):
                _add(rank, message("Record").FromString(bytes(record.header)))
    return ranks


def _add(rank, record):
    if record.HasField("watch"):
        rank.readings += record.watch.readings
        rank.anomalies += record.watch.anomalies
        rank.unwatched, rank.partly = dict(record.watch.unwatched), dict(record.watch.partly)
    elif record.HasField("call"):
        rank.calls.append((record.call.site.step, record.call.operator))
    elif record.HasField("gap"):
        rank.gaps.append(record.gap.reason)
