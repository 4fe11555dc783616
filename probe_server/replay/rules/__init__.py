"""The one registry of operators that need special treatment, each with its reason beside it.

An entry is named without overload or trailing underscore, and serves all those forms.
"""

from functools import cache

from probe_server.replay.rule import Rule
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
    rules: dict[str, Rule] = {}
    for family in _FAMILIES:
        for name, rule in family.RULES:
            if rules.setdefault(name, rule) is not rule:
                raise ValueError(f"{name} has two rules")
    return rules


@cache
def rule_for(name: str) -> Rule:
    if name.startswith("_foreach_"):
        single = name.removeprefix("_foreach_")
        reduces = single in ("max", "norm", "powsum", "mm")
        return Rule(exact=rule_for(single).exact, elementwise=not reduces)
    return registry().get(name, Rule())
