"""A tensor's statistics where it has no ordinary ones."""

import math

from probe_agent.dump.elements import Element

NOTHING = {"Max": None, "Min": None, "Mean": None, "Norm": None}


def not_finite(low: float, high: float, counts: dict[str, int]) -> Element:
    """`low` and `high` are the finite extremes, the wrong way round if there are none."""
    values = {"nan": math.nan, "posinf": math.inf, "neginf": -math.inf}
    finite = [low, high] if low <= high else []
    present = [values[kind] for kind in counts]
    if "nan" in counts:
        found = dict.fromkeys(NOTHING, math.nan)
    else:
        extremes = present + finite
        found = {"Max": max(extremes), "Min": min(extremes), "Mean": sum(present), "Norm": math.inf}
    least, most = finite or (None, None)
    return {**found, "Max_except_inf_nan": most, "Min_except_inf_nan": least, **counts}
