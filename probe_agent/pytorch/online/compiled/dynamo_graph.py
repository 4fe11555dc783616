"""A graph as Dynamo traced it from the job's code, before any backend has changed it."""

import weakref
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.online.compiled.places import Spot, spot_of
from probe_proto.call import leaves
from probe_proto.graph import Ref
from probe_proto.torch_values import tensors_in

# Any other function was let into the graph by the job, and may do more than call operators.
_PACKAGES = ("torch", "torch_npu", "_operator", "math", "builtins", "einops")


class _Statement(NamedTuple):
    target: Any  # A function, or the name of a method.
    args: Any
    kwargs: Any
    spot: Spot


class DynamoGraph:
    """A copy that can be run again. It keeps none of the compiler's example tensors."""

    def __init__(self, module: Any, name: str = "", backend: str = "") -> None:
        self.name, self.backend = name, backend
        self.obstacle = ""  # Why it cannot be run.
        self.spots: list[Spot] = []
        # The positions of the arguments that are numbers, or tensors that stand for one.
        self.scalars: list[int] = []
        self._statements: list[_Statement] = []
        self._returned: Any = ()
        held = {
            node: reduce(getattr, node.target.split("."), module)
            for node in module.graph.nodes
            if node.op == "get_attr"
        }
        tensors = {node: value for node, value in held.items() if isinstance(value, torch.Tensor)}
        self._attributes = list(map(weakref.ref, tensors.values()))
        nodes = sorted(module.graph.nodes, key=lambda n: (n.op != "placeholder", n not in tensors))
        refs: dict[Any, Any] = {node: Ref(at) for at, node in enumerate(nodes)}
        for at, node in enumerate(nodes):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), refs.__getitem__)
            if node.op == "placeholder":
                if _is_scalar(node):
                    self.scalars.append(at)
            elif node.op == "output":
                self._returned = args[0]
            elif node.op == "get_attr":
                if node not in tensors:
                    value = self._attribute(node, held[node])
                    self._statements.append(_Statement(_same, (value,), {}, Spot()))
            else:
                self.spots.append(spot := spot_of(node))
                self._statements.append(_Statement(self._target(node), args, kwargs, spot))

    def inputs(self, args: Sequence[Any]) -> list[Any]:
        """Add the tensors that it holds, as under freezing. A trace must not reach real ones."""
        return [*args, *(attribute() for attribute in self._attributes)]

    def run(self, args: Sequence[Any], enter: Callable[[Spot], None]) -> Any:
        """Run it on its `inputs`. `enter` is told where each statement is. Raises Unreadable."""
        if self.obstacle:
            raise Unreadable(self.obstacle)
        values, failures = list(args), list[Exception]()

        def look_up(value: Any) -> Any:
            return values[value.node] if isinstance(value, Ref) else value

        for target, *arguments, spot in self._statements:
            given, keywords = torch.fx.node.map_aggregate(tuple(arguments), look_up)
            enter(spot)
            try:
                values.append(_call(target, given, keywords, enter))
            except Exception as error:  # A later statement may put back a setting of the process.
                failures.append(error)
                values.append(None)
        if failures:
            raise failures[0]
        return torch.fx.node.map_aggregate(self._returned, look_up)

    def _attribute(self, node: Any, value: Any) -> Any:
        if not isinstance(value, torch.fx.GraphModule):
            return value
        body = DynamoGraph(value)
        self.spots += body.spots
        self.obstacle = self.obstacle or body.obstacle
        if body._attributes:
            self.obstacle = "a graph inside it holds tensors"
        return body if all(_runner_of(user.target) for user in node.users) else value

    def _target(self, node: Any) -> Any:
        target, name = node.target, getattr(node.target, "__name__", node.target)
        if (runner := _runner_of(target)) is not None:
            return runner
        if node.op == "call_module":
            self.obstacle = "this release of PyTorch leaves modules whole in a graph"
        elif compiler.is_higher_order(target):
            if name != compiler.CUSTOM_FUNCTION:
                self.obstacle = f"it holds {name}, which is no plain operator"
        elif "resize_storage" in str(name):
            self.obstacle = "it frees and allocates the memory of its inputs"
        elif node.op == "call_function" and not _only_calls_operators(target):
            self.obstacle = f"it calls {name}, which Dynamo has not traced"
        return target


def _call(target: Any, args: Any, kwargs: Any, enter: Callable[[Spot], None]) -> Any:
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(enter, *args) if target in _RUNNERS.values() else target(*args, **kwargs)


def _run_body(enter: Callable[[Spot], None], body: DynamoGraph, *args: Any) -> Any:
    return body.run(args, enter)


def _run_region(enter: Callable[[Spot], None], body: DynamoGraph, _: str, *args: Any) -> Any:
    return body.run(args, enter)


def _run_branches(
    enter: Callable[[Spot], None], choice: Any, first: DynamoGraph, second: DynamoGraph, args: Any
) -> Any:
    """Run both, and choose between their results. No gradient comes back through the other."""
    if not isinstance(choice, torch.Tensor):
        return (first if choice else second).run(args, enter)

    def run(body: DynamoGraph, taken: torch.Tensor) -> list[Any]:
        given = [
            torch.where(taken, x, x.detach()) if getattr(x, "requires_grad", False) else x
            for x in args
        ]
        versions = [tensor._version for tensor in tensors_in(given)]
        results = list(leaves(body.run(given, enter)))
        if versions != [tensor._version for tensor in tensors_in(given)]:
            raise Unreadable("a branch of it changes a tensor")
        return results

    choice = choice.reshape(()).bool()
    pairs = list(zip(run(first, choice), run(second, ~choice), strict=True))
    if any(one.shape != other.shape for one, other in pairs):
        raise Unreadable("its branches give different shapes")
    return tuple(torch.where(choice, one, other) for one, other in pairs)


# What stands for each higher-order operator whose graphs can be traced as part of their caller.
_RUNNERS: dict[str, Callable[..., Any]] = {
    compiler.NESTED_REGION: _run_region,
    compiler.BRANCH: _run_branches,
    **dict[str, Any].fromkeys(compiler.WRAPPERS, _run_body),
}


def _same(value: Any) -> Any:
    return value


def _runner_of(target: Any) -> Callable[..., Any] | None:
    return _RUNNERS.get(target.__name__) if compiler.is_higher_order(target) else None


def _only_calls_operators(function: Any) -> bool:
    owner = getattr(function, "__objclass__", function)
    package = str(getattr(owner, "__module__", "")).partition(".")[0]
    return package in _PACKAGES


def _is_scalar(node: Any) -> bool:
    """Dynamo passes a float that changes as a tensor on the host, and the graph takes its item."""
    example = node.meta.get("example_value")
    if not isinstance(example, torch.Tensor):
        return isinstance(example, torch.SymInt | torch.SymFloat | int | float)
    return (
        example.dim() == 0
        and example.device.type == "cpu"
        and any(user.target == "item" for user in node.users)
    )
