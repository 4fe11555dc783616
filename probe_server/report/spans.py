"""Sets of ranks or steps as inclusive ranges, which stay small however large the job is."""

from collections.abc import Iterable

Span = tuple[int, int]


def joined(spans: Iterable[Span]) -> list[Span]:
    """Return the same numbers as the fewest ranges, in order."""
    result: list[Span] = []
    for first, last in sorted(set(spans)):
        if result and first <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(last, result[-1][1]))
        elif first <= last:
            result.append((first, last))
    return result


def of(numbers: Iterable[int]) -> list[Span]:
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
