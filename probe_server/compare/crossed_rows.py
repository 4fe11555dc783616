"""Pairs the rows of two entries whose frameworks order and spell their arguments differently."""

from collections.abc import Callable, Collection, Mapping

from probe_server.compare import counterparts, sensitivity
from probe_server.compare.distance import grain_of, of_statistics
from probe_server.compare.name_mappings import ApiRule
from probe_server.compare.rows import Row, Side, plain_shape
from probe_server.dumps.elements import TensorRecord
from probe_server.dumps.names import Name

Sides = Mapping[str, Side]
# Statistics this near are evidence that two tensors play the same part. It is no verdict.
_NEAR, _NEAR_GRAINS = 1e-3, 8
# Beyond this, as in an optimizer's lists, rows go by position alone.
_MOST_SEARCHED = 64
_LEADING = (".input.0", ".output.0")


def alike(one: object, other: object) -> bool:
    if not _same_shape(one, other):
        return False
    assert isinstance(one, TensorRecord) and isinstance(other, TensorRecord)
    if (found := of_statistics(one, other, coarse=True)) is None:
        return False
    grain = grain_of(one, other)
    share = max(_NEAR, _NEAR_GRAINS * grain) if grain else 0.0
    return found.peak <= share * found.top and found.rms <= share * found.size


def by_rule(name: Name, rule: ApiRule | None, ours: Sides, theirs: Sides) -> dict[str, str]:
    """In backward, the gradients of the outputs come in and those of the arguments go out."""
    if rule is None:
        return {}
    parts = {"input": rule.args, "output": rule.outputs}
    if name.direction == "backward":
        parts = {"input": rule.outputs}
    told = {}
    for role, positions in parts.items():
        for left, right in positions:
            for suffix in ours:
                rest = suffix.removeprefix(f".{role}.{left}")
                if rest != suffix and rest[:1] in ("", ".") and f".{role}.{right}{rest}" in theirs:
                    told[suffix] = f".{role}.{right}{rest}"
    return told


def parameters(
    name: Name, ours: Sides, theirs: Sides, renamed: Callable[[str, Collection[str]], str | None]
) -> dict[str, str]:
    """Pair a layer's parameters, or their gradients, by their names."""
    prefix = "." if name.direction == "parameters_grad" else ".parameters."
    left, right = (
        [suffix.removeprefix(prefix) for suffix in side if suffix.startswith(prefix)]
        for side in (ours, theirs)
    )
    usual = {_usual(key): key for key in right}
    found = {k: renamed(k, right) or (k if k in right else usual.get(_usual(k))) for k in left}
    return {prefix + key: prefix + partner for key, partner in found.items() if partner}


def partners(
    name: Name, ours: Sides, theirs: Sides, told: Mapping[str, str], partial: bool
) -> dict[str, str]:
    """`partial` is for msprobe, which may record any step inside an API as its backward."""
    pairs, taken = dict(told), set(told.values())

    def pair(fits: Callable[[str, Side, Side], bool], anywhere: bool = False) -> None:
        searched = anywhere and len(theirs) <= _MOST_SEARCHED
        for suffix, side in ours.items():
            for other in theirs if searched else theirs.keys() & {suffix}:
                free = suffix not in pairs and other not in taken
                if free and side.role == theirs[other].role and fits(suffix, side, theirs[other]):
                    pairs[suffix] = other
                    taken.add(other)

    kinds = sensitivity.families(name.api)
    forward, one_step = name.direction == "forward", "simple" in kinds and "product" not in kinds

    def by_shape(suffix: str, one: Side, other: Side) -> bool:
        doubtful = partial and not (forward or name.is_module or one_step) and one.role == "output"
        return not doubtful and _same_shape(one.value, other.value)

    def by_position(suffix: str, one: Side, other: Side) -> bool:
        tensors = [isinstance(side.value, TensorRecord) for side in (one, other)]
        return forward and suffix in _LEADING if all(tensors) else not (any(tensors) and forward)

    if name.direction == "parameters_grad":
        return pairs
    if forward:  # A result in the wrong place is a difference.
        pair(lambda suffix, one, other: name.is_module and suffix == _LEADING[1])
    for anywhere in (False, True):
        pair(lambda _, one, other: alike(one.value, other.value), anywhere)
    if told and not name.is_module:  # A rule's list of positions is complete.
        roles = {ours[suffix].role for suffix in told}
        ours = {suffix: side for suffix, side in ours.items() if side.role not in roles}
    pair(by_shape)
    if not name.is_module:
        pair(lambda suffix, one, other: one.role == "input" and by_shape(suffix, one, other), True)
    pair(by_position)
    return pairs


def excuse(row: Row) -> str:
    """Return why a row of two paired entries is not judged, or nothing if it is."""
    if row.target is None or row.bench is None:
        is_parameter = row.side.role == "parameter" or ".parameters_grad" in row.side.name
        if is_parameter and _usual(row.side.name.rpartition(".")[2]) not in counterparts.BUFFERS:
            return ""
        return "the other model's call has no such value"
    values = row.target.value, row.bench.value
    if row.records or values[0] == values[1] or row.side.role == "parameter":
        return ""
    if any(isinstance(value, TensorRecord) for value in values):
        return "only one run has this tensor or needed this gradient"
    return "the frameworks spell such values differently; what follows from it is compared"


def _usual(parameter: str) -> str:
    return counterparts.PARAMETERS.get(parameter, parameter)


def _same_shape(one: object, other: object) -> bool:
    tensors = isinstance(one, TensorRecord) and isinstance(other, TensorRecord)
    return tensors and plain_shape(one) == plain_shape(other)  # type: ignore[arg-type]
