"""The part of reproduce.py that compiles a graph, or captures and replays it on its device.

A graph is a list of nodes, each an operator's name with its arguments and keywords. Among those, a
tuple holds the number of an earlier value: the inputs come first, and then each node's result.
"""

import importlib
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch

Function = Callable[..., Any]
Nodes = list[Any]


def leaves(value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, list) else ():
        yield from leaves(item)
    if not isinstance(value, list):
        yield value


def reads(nodes: Nodes) -> set[int]:
    return {leaf[0] for leaf in leaves(nodes) if isinstance(leaf, tuple)}


def target_of(name: str) -> Any:
    if "." not in name:  # It works on sizes, or takes one of several results.
        owners = operator, math, torch
        return next((getattr(each, name) for each in owners if hasattr(each, name)), round)
    if name.startswith("prims."):
        importlib.import_module("torch._inductor.inductor_prims")
    return reduce(getattr, name.split("."), torch.ops)


def build(nodes: Nodes, first: int, inputs: list[int], outputs: list[Any]) -> Any:
    """Return a module of `nodes`, whose results are numbered from `first`."""
    graph = torch.fx.Graph()
    values = {number: graph.placeholder(f"x{number}") for number in inputs}

    def argument(value: Any) -> Any:
        if isinstance(value, list):
            return [argument(item) for item in value]
        return values[value[0]] if isinstance(value, tuple) else value

    for number, (name, args, keywords) in enumerate(nodes, first):
        given = tuple(argument(args)), dict(argument(keywords))
        values[number] = graph.call_function(target_of(name), *given)
    graph.output(argument(outputs))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def replayed(function: Function, device: torch.device, *args: Any, **keywords: Any) -> Any:
    api = getattr(torch, device.type)
    kind = getattr(api, f"{device.type.upper()}Graph", None)
    if kind is None:
        print(f"{device.type} replays no graphs, so the kernels run one by one")
        return function(*args, **keywords)
    copied = partial(
        torch.fx.node.map_aggregate, fn=lambda v: v.clone() if torch.is_tensor(v) else v
    )
    function(*copied(args), **copied(keywords))  # Libraries set themselves up in their first call.
    with api.graph(graph := kind()):
        results = function(*args, **keywords)
    graph.replay()
    api.synchronize()
    return results


def as_in_the_job(
    case: dict[str, Any], device: torch.device, function: Function, dynamic: bool
) -> Any:
    if case["operator"].startswith("graph."):
        return partial(replayed, function, device)
    torch.compiler.reset()
    if (backend := case["backend"]) not in [*torch.compiler.list_backends(), "aot_eager"]:
        print(f"the backend {backend!r} is not here, unless a prepare.py registers it")
        backend = "inductor"
    return torch.compile(function, backend=backend, dynamic=dynamic)


class Attempt:
    """One of the call's graphs, which is compiled when it first runs."""

    def __init__(self, case: dict[str, Any], device: torch.device, key: str, dynamic: bool) -> None:
        self.compile = partial(as_in_the_job, case, device, dynamic=dynamic)
        self.graph: Any = None
        self._key = key
        self._compiled: Function | None = None

    def __call__(self, *args: Any, **graphs: Any) -> Any:
        nodes, outputs = self.graph = graphs[self._key]
        print(f"the {self._key} graph has {len(nodes):,} nodes")
        if self._compiled is None:
            self._compiled = self.compile(build(nodes, len(args), list(range(len(args))), outputs))
        return self._compiled(*args)


def attempts(case: dict[str, Any], device: torch.device, find: Function) -> list[Function]:
    """Return the ways to run the call, from the smallest. A fault may need what surrounds it."""
    if "backend" not in case:  # One kernel of a replayed graph.
        return [partial(replayed, find(case["operator"]), device)]
    keys = ["smallest"] + ["whole"] * (case["kwargs"]["whole"] != case["kwargs"]["smallest"])
    found: list[Function] = [Attempt(case, device, key, False) for key in keys]
    has_sizes = any(type(value) is int for value in case["args"])
    return found + [Attempt(case, device, "whole", True)] * has_sizes


def shrink(case: dict[str, Any], attempt: Attempt, run: Callable[[Function], Any]) -> None:
    """Print the shortest stretch of nodes that gives other results than its own operators do."""
    check, first = case["check"], len(case["args"])
    if check["kind"] == "form":
        print("it cannot be shrunk: its fault is not in the output's values")
        return
    gap = (check["recorded"] - check["expected"]).abs().max() / check["expected"].abs().max()
    limit = max(min(float(gap.nan_to_num(1, 1)), 1.0) / 4, check["rounding"])
    nodes, outputs = attempt.graph

    def stretch(start: int, end: int) -> tuple[Any, list[int]]:
        inputs = sorted(number for number in reads(nodes[start:end]) if number < first + start)
        later = [(n,) for n in sorted(reads([nodes[end:], outputs])) if start <= n - first < end]
        return build(nodes[start:end], first + start, inputs, later), inputs

    def results(start: int, end: int, make: Function, *args: Any, **graphs: Any) -> Any:
        module, inputs = stretch(start, end)
        given = build(nodes[:start], first, list(range(first)), [(n,) for n in inputs])(*args)
        return [make(module)(*given), given]

    def fails(start: int, end: int) -> bool:
        with suppress(Exception):
            ways = (lambda module: module), attempt.compile
            right, found = (run(partial(results, start, end, way))["result"] for way in ways)
            return any(differ(a, b, limit) for a, b in zip(right, found, strict=True))
        return False

    if not fails(0, len(nodes)):
        print("it cannot be shrunk: its operators give the same when they run one by one")
        return
    end = nearest(len(nodes), 0, partial(fails, 0))
    start = nearest(0, end, lambda start: fails(start, end))
    print(f"{end - start:,} of its {len(nodes):,} nodes are enough:{stretch(start, end)[0].code}")


def differ(right: Any, found: Any, limit: float) -> bool:
    if not torch.is_tensor(right) or not right.numel():
        return False
    right, found = (side.detach().cpu().to(torch.complex128) for side in (right, found))
    allowed = float(right.abs().nan_to_num(0, 0).max()) * limit
    return not torch.allclose(found, right, 0, allowed, equal_nan=True)


def nearest(failing: int, passing: int, fails: Callable[[int], bool]) -> int:
    while abs(failing - passing) > 1:
        middle = (failing + passing) // 2
        failing, passing = (middle, passing) if fails(middle) else (failing, middle)
    return failing
