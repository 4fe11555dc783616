"""One stream's verdicts by step, operator, output and dtype, for an agent that asks for them."""

import json
import math
from collections.abc import Sequence
from typing import Any

from probe_proto.codec import Label
from probe_server.report.tables import printable
from probe_server.verdict.outcome import Row, Status

# Together they keep an Ack well below the 4 MiB that gRPC takes.
_MOST_BYTES = 2 << 20
_LONGEST_MESSAGE = 600
_LONGEST_NAME = 200
_RANKS = {status.value: rank for rank, status in enumerate(Status)}


class VerdictTable:
    """It keeps the worst row of each kind. It is in memory only, so a restart empties it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str, int, str], dict[str, Any]] = {}

    def add(self, label: Label, rows: Sequence[Row]) -> None:
        operator = printable(label.operator)[:_LONGEST_NAME]
        for output, row in enumerate(rows):
            key = label.site.step, operator, output, row.device_dtype[:_LONGEST_NAME]
            entry = dict(zip(("step", "operator", "output", "dtype"), key, strict=True))
            ratio = row.error_to_allowed
            entry.update(
                status=row.status.value,
                message=printable(row.message)[:_LONGEST_MESSAGE],
                error_to_allowed=ratio if ratio is not None and math.isfinite(ratio) else None,
            )
            if (known := self._entries.get(key)) is not None:
                self._entries[key] = {
                    **max(known, entry, key=_badness),
                    "calls": known["calls"] + 1,
                }
            elif len(self._entries) * _LONGEST_MESSAGE < _MOST_BYTES:
                self._entries[key] = {**entry, "calls": 1}

    def encoded(self) -> list[str]:
        """Return the entries as JSON, the worst first, as far as they fit."""
        texts, room = [], _MOST_BYTES
        for entry in sorted(self._entries.values(), key=_badness, reverse=True):
            text = json.dumps(entry)
            if (room := room - len(text)) < 0:
                break
            texts.append(text)
        return texts


def _badness(entry: dict[str, Any]) -> tuple[int, float]:
    return _RANKS[entry["status"]], entry["error_to_allowed"] or 0.0
