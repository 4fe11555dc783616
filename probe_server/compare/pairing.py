"""Which entry of one dump stands for which of the other."""

import bisect
import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from probe_server.dumps.dump import Dump
from probe_server.dumps.names import Name, parse_name

# So many calls in a row must match before two runs count as in step again.
_ANCHOR = 3
_LOOKAHEAD = 512
# PyTorch does not tell our dump which side of an operator the tensor stood on.
_REFLECTED = re.compile(r"__r(add|mul|and|or|xor)__")

_Key = tuple[str, str, str]  # Operator, direction and input shapes.


def by_name(target: Dump, bench: Dump) -> dict[str, str]:
    """Pair entries of the same name. Releases differ in whether `parameters_grad` has a counter."""
    partners = {parse_name(name) or name: name for name in bench.data}
    pairs = {name: partners.pop(parse_name(name) or name, None) for name in target.data}
    return {name: partner for name, partner in pairs.items() if partner is not None}


def by_sequence(target: Dump, bench: Dump) -> dict[str, str]:
    """Pair entries without their counters, so that an extra call in one run shifts nothing.

    Forward calls are aligned by operator and input shapes. A backward entry follows its forward.
    """
    names = [{text: parse_name(text) for text in dump.data} for dump in (target, bench)]
    leading = [list(leading_entries(side)) for side in names]
    keys = [
        [(_operator(name), name.direction, _shapes(dump.data[text])) for text, name in side]
        for dump, side in zip((target, bench), leading, strict=True)
    ]
    pairs, calls = {}, {}
    for left, right in _align(*keys):
        (text, name), (partner, other) = leading[0][left], leading[1][right]
        pairs[text], calls[name.call] = partner, other.call
    taken = set(pairs.values())
    rest = {(n.call, n.direction): text for text, n in names[1].items() if n and text not in taken}
    for text, found in names[0].items():
        key = found and (calls.get(found.call, ""), found.direction)
        if key and key in rest and text not in pairs:
            pairs[text] = rest.pop(key)
    return pairs


def in_order(
    target: Dump, bench: Dump, pairs: Mapping[str, str]
) -> Iterator[tuple[str | None, str | None]]:
    """Follow the target's run. A call of the bench alone comes after the one that it followed."""
    paired = set(pairs.values())
    extras: dict[str | None, list[str]] = defaultdict(list)
    last = None
    for name in _as_run(bench):
        if name in paired:
            last = name
        else:
            extras[last].append(name)
    yield from ((None, extra) for extra in extras.pop(None, ()))
    for name in _as_run(target):
        yield name, pairs.get(name)
        yield from ((None, extra) for extra in extras.pop(pairs.get(name), ()))


def _as_run(dump: Dump) -> list[str]:
    """msprobe 1.2.1 keeps a place for `parameters_grad` in forward, and fills it in backward."""
    places: dict[str, float] = {name: at for at, name in enumerate(dump.data)}
    ends = {name.rpartition(".backward.")[0]: at for name, at in places.items()}
    for name in places:
        if name.endswith(".parameters_grad"):
            end = ends.get(name.removesuffix(".parameters_grad"), len(places))
            places[name] = max(places[name], end + 0.5)
    return sorted(places, key=places.__getitem__)


def leading_entries(names: Mapping[str, Name | None]) -> Iterator[tuple[str, Name]]:
    """Yield the forward entries, and the others of calls that have none."""
    forward = {name.call for name in names.values() if name and name.direction == "forward"}
    for text, name in names.items():
        if name and (name.direction == "forward" or name.call not in forward):
            yield text, name


def _operator(name: Name) -> str:
    return _REFLECTED.sub(r"__\1__", name.operator)


def _shapes(content: Any) -> str:
    values = content.get("input_args") if isinstance(content, dict) else None
    items = values[:2] if isinstance(values, list) else []
    return repr([item["shape"] for item in items if isinstance(item, dict) and "shape" in item])


def _align(left: Sequence[_Key], right: Sequence[_Key]) -> Iterator[tuple[int, int]]:
    starts: dict[Hashable, list[int]] = defaultdict(list)
    for at in range(len(right)):
        starts[hash(tuple(right[at : at + _ANCHOR]))].append(at)
    i = j = since_i = since_j = 0
    while i < len(left) and j < len(right):
        if left[i] == right[j] and (since_i, since_j) == (i, j):
            yield i, j
            since_i, since_j = i, j = i + 1, j + 1
        elif anchor := _next_anchor(left, right, starts, i, j):
            i, j = anchor
            yield from _within_gap(left, right, range(since_i, i), range(since_j, j))
            since_i, since_j = i, j
        else:
            i += _LOOKAHEAD
    yield from _within_gap(left, right, range(since_i, len(left)), range(since_j, len(right)))


def _next_anchor(
    left: Sequence[_Key],
    right: Sequence[_Key],
    starts: Mapping[Hashable, list[int]],
    i: int,
    j: int,
) -> tuple[int, int] | None:
    """Return the place where the runs meet again that passes over the fewest calls."""
    best = None
    for at in range(i, min(i + _LOOKAHEAD, len(left))):
        if best and at + j >= sum(best):
            break
        places = starts.get(hash(tuple(left[at : at + _ANCHOR])), [])
        if (found := bisect.bisect_left(places, j)) < len(places):
            place = places[found]
            if left[at] == right[place] and (best is None or at + place < sum(best)):
                best = at, place
    return best


def _within_gap(
    left: Sequence[_Key], right: Sequence[_Key], lefts: range, rights: range
) -> Iterator[tuple[int, int]]:
    """Pair equal calls, and then calls of the same operator, so that a wrong shape is shown."""
    open_left, open_right = dict.fromkeys(lefts), dict.fromkeys(rights)
    for width in (3, 2):
        queues: dict[Hashable, deque[int]] = defaultdict(deque)
        for j in open_right:
            queues[right[j][:width]].append(j)
        for i in list(open_left):
            if queue := queues.get(left[i][:width]):
                del open_left[i], open_right[queue[0]]
                yield i, queue.popleft()
