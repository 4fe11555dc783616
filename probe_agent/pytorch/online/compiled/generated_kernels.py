"""Sends each kernel that Inductor generated as a call of the few nodes that it computes.

For a run that is looked at, the kernels in the generated module are replaced by wrappers that copy
their arguments. The code itself runs as it is, so a replayed device graph reaches no wrapper.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch

from probe_agent.online.gaps import ReadFailed, Unreadable
from probe_agent.pytorch import graph_captures
from probe_agent.pytorch.hooks.labels import Place
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.compiled import compiler
from probe_agent.pytorch.online.compiled.checks import Checks, operator, too_large
from probe_agent.pytorch.online.compiled.copies import Copies
from probe_agent.pytorch.online.compiled.deduction import deduce
from probe_agent.pytorch.online.compiled.launches import Launch, Launches
from probe_agent.pytorch.online.compiled.lowered_graph import (
    LoweredGraph,
    Symbols,
    count_of,
    evaluate,
)
from probe_agent.pytorch.online.compiled.places import Alignment, Spot, locate, split_line
from probe_agent.pytorch.online.compiled.subgraphs import Stored, Subgraph, subgraph_of
from probe_proto.call import Call, Site, Value
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import dtype_name

_UNMATCHED = "the generated code does not tell which nodes of the graph some of its results are"


class Plan:
    """How to check the kernels of one of Inductor's graphs."""

    def __init__(self, graph: Any, inputs: Sequence[Any], alignment: Alignment | None) -> None:
        """Raises whatever generated code of an unknown form leads to."""
        text, source = compiler.texts(graph)
        origins, modules = compiler.notes(graph)
        self.scope = compiler.generated_globals(graph)
        self.is_backward = compiler.is_backward(graph)
        self.lowered = LoweredGraph(text, inputs)
        symbols = self.lowered.symbols(inputs)
        code = Launches(source, self.lowered, origins, symbols)
        self.obstacle = f"it calls {code.unknown[0]}, of unknown meaning" if code.unknown else ""
        self.names = {launch.name for launch in code.launches}
        for launch in code.launches:
            deduce(launch, symbols)
        spots = self._spots(inputs, alignment, modules)
        self.library_calls = {at: spots[node.name] for at, node in code.library_calls.items()}
        found = {launch: subgraph_of(launch, spots, symbols) for launch in code.launches}
        subgraphs = [subgraph for subgraph in found.values() if subgraph is not None]
        covered = {other for each in subgraphs for other in (each.launch, *each.includes)}
        self.beginning: dict[int, list[Subgraph]] = defaultdict(list)  # By line.
        for subgraph in subgraphs:
            self.beginning[subgraph.first_line].append(subgraph)
        self.unmatched = {e.line: e for e in code.launches if e not in covered or _loses_results(e)}

    def _spots(
        self, inputs: Sequence[Any], alignment: Alignment | None, modules: dict[str, str]
    ) -> dict[str, Spot]:
        nodes = self.lowered.nodes
        aligned: dict[str, Spot] = {}
        if alignment is not None:
            given = dict(zip(self.lowered.inputs, inputs, strict=True))
            data = {v.name for v, t in given.items() if not isinstance(t, torch.nn.Parameter)}
            listed = [
                (name, node.line, [operand.name for operand in node.operands])
                for name, node in nodes.items()
                if node not in given
            ]
            aligned = alignment.find(listed, data, self.is_backward)
            modules = {name: path for name, path in modules.items() if alignment.admits(path)}
        spots = {name: Spot(source=split_line(n.line)[0]) for name, n in nodes.items()} | aligned
        return {n: spot._replace(module=modules.get(n, spot.module)) for n, spot in spots.items()}


def _loses_results(launch: Launch) -> bool:
    return any(write.content.is_result and not write.content.nodes for write in launch.writes)


@dataclass(eq=False)
class _Open:
    """A call that was taken, until its kernel has run."""

    subgraph: Subgraph
    site: Site
    copies: Copies
    args: dict[int, Value] = field(default_factory=dict)


class KernelRun:
    """One run of a graph whose kernels are looked at, on one thread."""

    _lock = threading.Lock()

    def __init__(
        self, checks: Checks, plan: Plan, inputs: Sequence[Any], place: Place, early: bool
    ) -> None:
        """With `early`, the first launch of each kernel needs no window."""
        self._checks, self._plan, self._place = checks, plan, place
        self._symbols: Symbols = plan.lowered.symbols(inputs)
        self._new = set(plan.names) if early else set()
        self._open: list[_Open] = []
        self._thread = threading.get_ident()
        self._outer: Any = None
        self._wrappers: dict[str, _Wrapper] = {}

    def install(self) -> None:
        """Leave out the kernels that another thread's run has wrapped."""
        scope, thread = self._plan.scope, current.thread
        self._outer, thread.place_in_graph = thread.place_in_graph, self._library_place
        with self._lock:
            for name in self._plan.names:
                if not isinstance(kernel := scope[name], _Wrapper):
                    scope[name] = self._wrappers[name] = _Wrapper(kernel, self._launch)

    def remove(self) -> None:
        scope, current.thread.place_in_graph = self._plan.scope, self._outer
        while self._wrappers:
            name, wrapper = self._wrappers.popitem()
            if scope[name] is wrapper:
                scope[name] = wrapper.kernel

    def _library_place(self) -> tuple[bool, Place]:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_globals is not self._plan.scope:
            frame = frame.f_back
        spot = self._plan.library_calls.get(frame.f_lineno if frame else 0, Spot())
        return self._plan.is_backward, self._place_of(spot)

    def _place_of(self, spot: Spot) -> Place:
        module, source = locate(spot.module, spot.source, self._place)
        return self._place._replace(module=module, source=source)

    def _launch(self, line: int, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or graph_captures.under_way():
            return kernel(*args, **kwargs)
        self._checks.contain(partial(self._before, line, args))
        result = kernel(*args, **kwargs)
        if self._open:
            self._checks.contain(partial(self._after, line, args))
        return result

    def _before(self, line: int, args: Sequence[Any]) -> None:
        checks, plan = self._checks, self._plan
        for subgraph in plan.beginning.get(line, ()):
            self._begin(subgraph)
        unmatched = plan.unmatched.get(line)
        if unmatched and (site := self._take(unmatched.name, self._place, line)):
            checks.skip(unmatched.name, site, _UNMATCHED)
        self._read_inputs(line, args, written=False)

    def _read_inputs(self, line: int, args: Sequence[Any], written: bool) -> None:
        for call in list(self._open):
            for at, stored in enumerate(call.subgraph.inputs):
                if isinstance(stored, str) or call not in self._open:
                    continue
                if stored.line == line and stored.is_written == written:
                    call.args[at] = self._read(call, stored, args)

    def _begin(self, subgraph: Subgraph) -> None:
        name, symbols = subgraph.launch.name, self._symbols
        tensors = [
            each for each in (*subgraph.inputs, *subgraph.outputs) if isinstance(each, Stored)
        ]
        counts = tuple([count_of(each.node.shape or (), symbols) for each in tensors])
        if (site := self._take(name, self._place_of(subgraph.spot), counts)) is None:
            return
        sizes = [getattr(torch, each.node.dtypes[0]).itemsize for each in tensors]
        limit = self._checks.limit()
        if None in counts:
            self._checks.skip(name, site, "its sizes depend on values")
        elif sum((n or 0) * size for n, size in zip(counts, sizes, strict=True)) > limit.sent:
            self._checks.skip(name, site, too_large(limit, self._checks.task.checks_all))
        else:
            self._open.append(_Open(subgraph, site, Copies(self._checks)))

    def _take(self, name: str, place: Place, signature: Any) -> Site | None:
        early = name in self._new
        self._new.discard(name)
        if not (early or self._checks.task.wanted):
            return None
        return self._checks.take(name, place, self._plan.is_backward, signature, early)

    def _after(self, line: int, args: Sequence[Any]) -> None:
        self._read_inputs(line, args, written=True)
        for call in [call for call in self._open if call.subgraph.launch.line == line]:
            subgraph = call.subgraph
            result = [self._read(call, s, args) for s in subgraph.outputs if call in self._open]
            if call in self._open:
                self._open.remove(call)
                device_type = args[subgraph.outputs[0].position].device.type
                values = tuple(
                    evaluate(each, self._symbols) if isinstance(each, str) else call.args[at]
                    for at, each in enumerate(subgraph.inputs)
                )
                made = partial(
                    Call,
                    operator(subgraph.launch.name),
                    args=values,
                    kwargs=subgraph.graph.keywords(self._place),
                    result=result,
                    precision=precision_flags(device_type),
                )
                call.copies.send(call.site, made)

    def _read(self, call: _Open, stored: Stored, args: Sequence[Any]) -> Value:
        """If it cannot be read, the call is skipped and no longer open."""
        try:
            return call.copies.read(self._node_in(args[stored.position], stored))
        except Unreadable as error:
            reason = str(error)
        except (RuntimeError, TypeError) as error:
            self._checks.task.note_unreadable(failure := ReadFailed(error))
            reason = str(failure)
        self._open.remove(call)
        self._checks.skip(call.subgraph.launch.name, call.site, reason)
        return None

    def _node_in(self, argument: torch.Tensor, stored: Stored) -> torch.Tensor:
        size = partial(evaluate, symbols=self._symbols)
        tensor = argument.detach()
        if (view := stored.view) is not None:
            start = tensor.storage_offset() - size(
                stored.argument.offset if stored.argument else "0"
            )
            sizes, strides = list(map(size, view.sizes)), list(map(size, view.strides))
            tensor = tensor.as_strided(sizes, strides, start + size(view.offset))
        node = stored.node
        if [dtype_name(tensor.dtype), *tensor.shape] != [
            *node.dtypes,
            *map(size, node.shape or ()),
        ]:
            raise Unreadable(_UNMATCHED)
        return tensor


class _Wrapper:
    """Stands for a C++ kernel, which is called, or for a Triton kernel, which is `run`."""

    def __init__(self, kernel: Any, launch: Callable[[int, Any, Any, Any], Any]) -> None:
        self.kernel, self._launch = kernel, launch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._launch(sys._getframe(1).f_lineno, self.kernel, args, kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._launch(sys._getframe(1).f_lineno, self.kernel.run, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernel, name)
