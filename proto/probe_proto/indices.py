"""Sets of ranks or steps as inclusive ranges, which stay small however large the job is."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from probe_proto.errors import UsageError

# Commas and dashes as Chinese keyboards and word processors type them, too.
_SEPARATOR = re.compile(r"[,;\uff0c\uff1b\u3001\s]+")
_DASH = re.compile(r"\s*[-\u2013\uff0d]\s*")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")

Span = tuple[int, int]


@dataclass(frozen=True)
class Indices:
    """A choice of ranks or steps, as people write it. With no range, it holds every integer."""

    ranges: tuple[Span, ...] = ()

    @classmethod
    def parse(cls, value: object, name: str) -> Indices:
        """Read `"0,2-3"`, `[0, "2-3"]`, `2` or None. `name` is the setting, for the error."""
        if value is None:
            return cls()
        if isinstance(value, range) and value.step == 1 and 0 <= value.start < value.stop:
            return cls(((value.start, value.stop - 1),))
        several = isinstance(value, Iterable) and not isinstance(value, str | dict)
        ranges = []
        for item in value if several else [value]:  # type: ignore[attr-defined]
            for word in _SEPARATOR.split(_DASH.sub("-", str(item).strip())):
                match = _RANGE.fullmatch(word)
                if not match or int(match[1]) > int(match[2] or match[1]):
                    raise UsageError(
                        f"{name}: {item!r} is not a number from 0 up or a rising range; "
                        "write it like 0,2-3"
                    )
                ranges.append((int(match[1]), int(match[2] or match[1])))
        return cls(tuple(sorted(set(ranges))))

    def __contains__(self, index: int) -> bool:
        return not self.ranges or any(first <= index <= last for first, last in self.ranges)

    def listed(self) -> Iterator[int]:
        """Yield the integers that were named."""
        for first, last in self.ranges:
            yield from range(first, last + 1)

    def ends_before(self, index: int) -> bool:
        """Tell whether nothing from `index` on is in the set."""
        return bool(self.ranges) and all(last < index for _, last in self.ranges)

    def __str__(self) -> str:
        return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in self.ranges)


def joined(spans: Iterable[Span]) -> list[Span]:
    """Return the same numbers as the fewest ranges, in order."""
    result: list[Span] = []
    for first, last in sorted(set(spans)):
        if result and first <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(last, result[-1][1]))
        elif first <= last:
            result.append((first, last))
    return result


def spans_of(numbers: Iterable[int]) -> list[Span]:
    return joined((number, number) for number in numbers)


def size(spans: Iterable[Span]) -> int:
    return sum(last - first + 1 for first, last in joined(spans))


def without(spans: Iterable[Span], removed: Iterable[Span]) -> list[Span]:
    result, holes = [], joined(removed)[::-1]
    for first, last in joined(spans):
        while holes and holes[-1][0] <= last:
            start, end = holes[-1]
            result.append((first, start - 1))
            first = max(first, end + 1)
            if end > last:  # It may reach into the next range too.
                break
            holes.pop()
        result.append((first, last))
    return joined(result)
