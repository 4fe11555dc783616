"""The hooks on compiled functions, on each backend's graphs, and on Inductor's.

They go in when the job imports the compiler, and stay for the life of the process, since Dynamo
keeps what it has compiled. They change nothing that the compiler sees.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

from probe_agent.pytorch import compat, graph_captures
from probe_agent.pytorch.hooks.labels import Place
from probe_agent.pytorch.hooks.modes import Modes
from probe_agent.pytorch.online.compiled import compiler, masks
from probe_agent.pytorch.online.compiled.checks import Checks, Result
from probe_agent.pytorch.online.compiled.compiled_graph import CompiledGraph
from probe_agent.pytorch.online.compiled.dynamo_graph import DynamoGraph
from probe_agent.pytorch.online.compiled.generated_kernels import KernelRun, Plan
from probe_agent.pytorch.online.compiled.graph_run import GraphRun
from probe_agent.pytorch.online.compiled.whole_graphs import WholeGraphs
from probe_agent.runtime.after_import import when_imported
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.runtime.patches import Function
from probe_proto.torch_values import tensors_in

_MOST_FORWARDS = 1024
_WRAPPED = "npu_probe_graph"


@dataclass(slots=True)
class _Forward:
    """A run of one of Dynamo's graphs."""

    compiled: CompiledGraph | None  # None if it was compiled before the agent began.
    place: Place | None = None
    by_inductor: bool = False
    taken: GraphRun | None = None  # While it runs.


class _Thread(threading.local):
    forward: _Forward | None = None


_thread = _Thread()


class CompiledGraphs:
    """The check of compiled graphs in one task. Any thread that computes calls it."""

    current: ClassVar[CompiledGraphs | None] = None

    def __init__(self, checks: Checks, modes: Modes) -> None:
        self.checks, self._modes = checks, modes
        self._whole = WholeGraphs(checks)
        self._plans: dict[int, Plan | str] = {}  # Or why there is none, by the graph's id.
        # With the numbers of the nodes that each has made, by which its backward finds it.
        self._forwards: deque[tuple[range, _Forward]] = deque(maxlen=_MOST_FORWARDS)

    def set(self, installed: bool) -> None:
        if installed:
            CompiledGraphs.current = self
            _watch_compiler()
        elif CompiledGraphs.current is self:
            CompiledGraphs.current = None

    def enter_function(self) -> Callable[[], None] | None:
        """Dynamo would trace the API hook, and compile again whenever that came or went."""
        if self._modes.has_api_hook:
            self.checks.host.between_calls(None)
        return self._modes.set_api_hook_aside()

    def run_graph(
        self, compiled: CompiledGraph | None, hides: bool, run: Function, args: Sequence[Any]
    ) -> Any:
        """Run what a backend has made of a graph. It `hides` its kernels from the dispatcher."""
        checks, forward = self.checks, _Forward(compiled)
        try:
            checks.host.before_api(run, args)
            checks.task.note_model_work()
            if checks.apply:
                early = compiled is not None and compiled.is_new(args)
                if early or checks.task.wanted:
                    checks.contain(partial(self._begin, forward, args, early, hides))
        except Exception as error:
            checks.host.fail(error)
        if hides:
            graph_captures.note_hidden_kernels()
        outer, _thread.forward, first = _thread.forward, forward, compat.next_node_number()
        listener = (taken := forward.taken) and taken.listener
        try:
            if listener:
                listener.start()
            result = run(*args)
        finally:
            _thread.forward, forward.taken = outer, None
            if listener:
                listener.stop()
        if forward.place is not None and (end := compat.next_node_number()) != first:
            self._forwards.appendleft((range(first, end), forward))
        is_hidden = hides and not forward.by_inductor
        if compiled is not None:
            compiled.is_hidden |= is_hidden
            compiled.by_inductor = forward.by_inductor
        if taken is not None:
            checks.contain(partial(taken.send_forward, result))
        if is_hidden and (compiled is None or compiled.obstacle):
            checks.note_unseen(
                f"one graph is not checked in full, as {compiled.obstacle}" if compiled else ""
            )
        return result

    def _begin(self, forward: _Forward, args: Sequence[Any], early: bool, hides: bool) -> None:
        forward.place = self.checks.labels.here()
        if forward.compiled is not None:
            forward.taken = self._whole.begin(forward.compiled, args, forward.place, early, hides)

    def run_lowered(self, graph: Any, run: Function, inputs: Any) -> Any:
        """Run one of Inductor's graphs, which takes its inputs out of their list."""
        graph_captures.note_hidden_kernels()
        if (forward := _thread.forward) is not None:
            forward.by_inductor = True
        checks, kernels = self.checks, None
        if checks.apply and ((is_new := id(graph) not in self._plans) or checks.task.wanted):
            kernels = checks.contain(partial(self._look_inside, graph, inputs), not is_new)
        try:
            results = run(graph, inputs)
        finally:
            if kernels is not None:
                kernels.remove()
        if forward is not None and (taken := forward.taken) is not None and taken.wants_masks:
            checks.contain(partial(self._note_masks, taken, graph, results))
        return results

    def _note_masks(self, taken: GraphRun, graph: Any, results: Any) -> None:
        if isinstance(plan := self._plans.get(id(graph)), Plan):
            taken.note_masks(masks.returned_by(plan.lowered, results))

    def _look_inside(self, graph: Any, inputs: Any) -> KernelRun | None:
        checks = self.checks
        if checks.checked_device(tensors_in(*inputs)) is None:
            return None
        forward = _thread.forward or self._forward_of(compat.current_node())
        compiled = forward.compiled if forward else None
        if early := id(graph) not in self._plans:
            self._plans[id(graph)] = _plan(graph, inputs, compiled)
            weakref.finalize(graph, self._plans.pop, id(graph), None).atexit = False
        plan = self._plans[id(graph)]
        obstacle = plan if isinstance(plan, str) else plan.obstacle
        if obstacle and compiled is not None:
            compiled.is_hidden = True
        if obstacle and (compiled is None or compiled.obstacle):
            checks.note_unseen(f"one of Inductor's graphs is not checked, as {obstacle}")
        if isinstance(plan, str):
            return None
        place = (forward and forward.place) or checks.labels.here()
        kernels = KernelRun(checks, plan, inputs, place, early)
        kernels.install()
        return kernels

    def _forward_of(self, node: Any) -> _Forward | None:
        number = -1 if node is None else node._sequence_nr()
        return next((each for numbers, each in list(self._forwards) if number in numbers), None)


def _plan(graph: Any, inputs: Sequence[Any], compiled: CompiledGraph | None) -> Plan | str:
    try:
        return Plan(graph, inputs, compiled.alignment if compiled else None)
    except Exception as error:  # Each release and each device's backend writes other code.
        pass_on_if_the_jobs(error)
        return (
            str(error) if type(error) is LookupError else f"reading its code gave {error!r}"[:200]
        )


def in_graph() -> bool:
    """Whether the caller is part of a graph, forward or backward, that these hooks answer for."""
    return _thread.forward is not None or compiler.is_custom_node(compat.current_node())


def in_checked_graph() -> bool:
    """Whether the caller is part of a graph that is checked whole, or of a compiled backward."""
    if (forward := _thread.forward) is not None:
        return forward.compiled is not None and not forward.compiled.obstacle
    return type(compat.current_node()).__name__ == "CompiledFunctionBackward"


def wrap_unknown(scope: dict[str, Any], name: str) -> bool:
    """Wrap a graph that the hooks did not see compiled. Return whether it hides kernels."""
    if (run := scope.get(name)) is None or hasattr(run, _WRAPPED):
        return False
    scope[name] = _wrapped(None, run)
    return compiler.hides_kernels(run, None)


def _wrapped(compiled: CompiledGraph | None, run: Function) -> Function:
    """Return what Dynamo is to call in place of a backend's result."""
    hides = compiler.hides_kernels(run, compiled.graph.backend if compiled else None)

    def run_graph(*args: Any) -> Any:
        if (graphs := CompiledGraphs.current) is None:
            return run(*args)
        return graphs.run_graph(compiled, hides, run, args)

    wrapper = compiler.without_dynamo(run_graph)
    vars(wrapper)[_WRAPPED] = True
    return wrapper


@cache
def _watch_compiler() -> None:
    on_dynamo = partial(compiler.watch_dynamo, _around_function, _describe, _wrapped_if_possible)
    when_imported(compat.DYNAMO, partial(_contained, on_dynamo))
    on_inductor = partial(compiler.watch_inductor, _around_lowered)
    when_imported(compat.INDUCTOR_GRAPHS, partial(_contained, on_inductor))


def _contained(action: Callable[[], Result]) -> Result | None:
    try:
        return action()
    except Exception as error:
        pass_on_if_the_jobs(error)
        if (graphs := CompiledGraphs.current) is not None:
            graphs.checks.host.fail(error)
    return None


def _around_function() -> Callable[[], None]:
    graphs = CompiledGraphs.current
    return (graphs and _contained(graphs.enter_function)) or _nothing


def _nothing() -> None:
    pass


def _describe(module: Any, number: str, backend: str) -> CompiledGraph | None:
    if CompiledGraphs.current is None:
        return None
    return _contained(lambda: CompiledGraph(DynamoGraph(module, f"graph_{number}", backend)))


def _wrapped_if_possible(compiled: CompiledGraph, run: Function) -> Function:
    return _contained(partial(_wrapped, compiled, run)) or run


def _around_lowered(original: Function) -> Function:
    def run(graph: Any, inputs: Any) -> Any:
        if (graphs := CompiledGraphs.current) is None:
            return original(graph, inputs)
        return graphs.run_lowered(graph, original, inputs)

    return run
