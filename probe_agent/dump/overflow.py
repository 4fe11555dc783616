"""Whether a call made a NaN or an infinity, judged from its elements' statistics."""

import math
from collections.abc import Iterable, Sequence

from probe_agent.dump.elements import Element

# Masks hide a position with a dtype's lowest number (float16, bfloat16, float32, float64), or with
# a power of ten from -1e4 down. Added up or cast to a narrower dtype, they become -inf, as meant.
_LOWEST = (-65504.0, -3.3895313892515355e38, -3.4028234663852886e38, -1.7976931348623157e308)
_MILDEST_MASK = -1e4
_FLOAT32_ROUNDING = 1e-7


def kinds(elements: Iterable[Element]) -> set[str]:
    """Return which of `nan`, `posinf` and `neginf` occur in tensors and scalars."""
    found = set()
    for element in elements:
        found |= {kind for kind in ("nan", "posinf", "neginf") if element.get(kind)}
        if element["type"] == "float" and not math.isfinite(value := element["value"]):
            found.add("nan" if math.isnan(value) else "posinf" if value > 0 else "neginf")
    return found


def made(api: str, inputs: Sequence[Element], outputs: Sequence[Element]) -> str:
    """Return `nan` or `inf` if the call made one, and nothing if it at most passed one on.

    `api` is the bare name, and empty for a backward call, which makes no mask.
    """
    if not (after := kinds(outputs)) or "nan" in (before := kinds(inputs)):
        return ""
    if "nan" in after:
        return "nan"
    if before or (api and after == {"neginf"} and _makes_mask(api, inputs)):
        return ""
    return "inf"


def _makes_mask(api: str, inputs: Sequence[Element]) -> bool:
    if api.rstrip("_") == "log":
        return _is_constant_mask(inputs[0])
    lowest = (e["value"] if e["type"] == "float" else e.get("Min") for e in inputs)
    return any(isinstance(value, float) and _hides(value) for value in lowest)


def _hides(value: float) -> bool:
    if value > _MILDEST_MASK:
        return False
    power = 10.0 ** min(round(math.log10(-value)), 308)
    return value in _LOWEST or math.isclose(-value, power, rel_tol=_FLOAT32_ROUNDING)


def _is_constant_mask(tensor: Element) -> bool:
    """Between 0 and 1, the squares add up to the sum only if each is 0 or 1."""
    if tensor.get("requires_grad") or tensor.get("Min") != 0 or tensor.get("Max") != 1:
        return False
    if tensor["Mean"] is None:  # Integers or bools.
        return True
    total = tensor["Mean"] * math.prod(tensor["shape"])
    return math.isclose(tensor["Norm"] ** 2, total, rel_tol=10 * _FLOAT32_ROUNDING)
