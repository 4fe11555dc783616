"""The one registry of operators that need special treatment, each with its reason beside it.

An entry is named without overload or trailing underscore, and serves all those forms.
"""

from functools import cache

from probe_server.replay.rule import Rule, registered
from probe_server.replay.rules import (
    ambiguous,
    attention,
    exact,
    irregular,
    layers,
    optimizers,
    random,
    sums,
)

_FAMILIES = (ambiguous, attention, exact, irregular, layers, optimizers, random, sums)


@cache
def registry() -> dict[str, Rule]:
    return registered(entry for family in _FAMILIES for entry in family.RULES)


@cache
def rule_for(name: str) -> Rule:
    """Return an operator's entry. A `foreach` with none applies its namesake to each slot."""
    if name in registry():
        return registry()[name]
    if (single := name.removeprefix("_foreach_")) != name:
        return Rule(exact=rule_for(single).exact, elementwise=True, per_slot=True)
    return Rule()
