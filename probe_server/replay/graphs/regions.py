"""The parts of a graph that can be judged apart, since they share only what the device stored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from probe_proto.call import Call, Tensor, leaves
from probe_proto.errors import WireError
from probe_proto.graph import GLUE, Argument
from probe_proto.torch_values import to_torch
from probe_server.replay.graphs.kernels import Kernel
from probe_server.replay.graphs.program import Program
from probe_server.replay.graphs.steps import Step, Value, steps_for
from probe_server.replay.replay import Output

_MOST_NAMED = 12
_BYTES_PER_ELEMENT = 200  # Of an output, while its allowance is estimated.


@dataclass(frozen=True, eq=False, kw_only=True)
class GraphOutput(Output):
    """A graph's result or changed input, with the value that it should be."""

    value: Value
    position: int  # Among the call's rows.
    aliases: int | None = None  # A changed input that it should not share memory with, but does.

    def origin(self) -> str:
        """Name the operators between it and the stored values before it, and where they are."""
        kernels = [step for step in steps_for([self.value]) if isinstance(step, Kernel)]
        kernels = [k for k in kernels if not k.node.name.startswith(GLUE)] or kernels
        if not kernels:
            return "copy of an input"
        names = list(dict.fromkeys(kernel.title for kernel in kernels))
        if len(names) > _MOST_NAMED:
            last = list(dict.fromkeys(kernel.title for kernel in reversed(kernels)))[:_MOST_NAMED]
            names = [f"{len(kernels):,} operators that end in {last[-1]}", *last[-2::-1]]
        nodes = [kernel.node for kernel in reversed(kernels)]
        node = next((node for node in nodes if node.module or node.source), nodes[0])
        place = [f" in {node.module}" * bool(node.module), f" at {node.source}" * bool(node.source)]
        return ", ".join(names) + "".join(place)


def outputs_of(call: Call, program: Program) -> list[GraphOutput]:
    """Return what is to be judged, and note in each value what the device stored for it."""
    due, results = program.outputs(), list(leaves(call.result or []))
    if len(due) != len(results):
        raise WireError("the call and its graph have different numbers of outputs")
    found: list[GraphOutput] = []
    for held, value, result in zip(program.graph.outputs, due, results, strict=True):
        if isinstance(value, Value) and isinstance(result, Tensor):
            actual, aliases = to_torch(result, borrow=True), _aliased(call, program, held, result)
            output = GraphOutput(actual, None, result, value=value, position=len(found))
            found.append(replace(output, aliases=aliases))
    listed = {output.value for output in found}
    for at, (record, value) in enumerate(program.inputs()):
        if at in call.writes or (value.step and value not in listed):
            before = to_torch(record, borrow=True)
            after = to_torch(call.writes[at], borrow=True) if at in call.writes else before
            found.append(GraphOutput(after, before, record, value=value, position=len(found)))
    for output in reversed(found):
        if output.value.step and getattr(output.actual, "dtype", None) == output.value.dtype:
            output.value.stored = output.actual
    return found


def _aliased(call: Call, program: Program, output: Argument, result: Tensor) -> int | None:
    """Once a job writes to such a result, its input is wrong too. A backward reuses its inputs."""
    if call.writes and program.graph.fused and not call.site.backward:
        for at, (record, _) in enumerate(program.inputs()):
            is_shared = at in call.writes and record.storage == result.storage
            if is_shared and not program.shares_memory(output, record):
                return at
    return None


def regions(outputs: list[GraphOutput]) -> Iterator[list[GraphOutput]]:
    """Yield the outputs in groups that share no computing, each in the order of its making."""
    leader: dict[Step, Step] = {}

    def leader_of(step: Step) -> Step:
        while leader[step] is not step:
            leader[step] = step = leader[leader[step]]
        return step

    computed: set[Step] = set()  # A view of an input costs nothing to take twice.
    for step in steps_for(output.value for output in outputs):
        leader[step] = step
        before = [v.step for v in step.reads if v.stored is None and v.step in computed]
        if before or isinstance(step, Kernel):
            computed.add(step)
        for earlier in filter(None, before):
            leader[leader_of(earlier)] = leader_of(step)
    groups: dict[Step | None, list[GraphOutput]] = {}
    for output in sorted(outputs, key=lambda o: o.value.step.order if o.value.step else 0):
        groups.setdefault(output.value.step and leader_of(output.value.step), []).append(output)
    yield from groups.values()


def blocks(region: list[GraphOutput], memory: int) -> Iterator[list[GraphOutput]]:
    """Yield a region's outputs as they fit in `memory`. Each block runs again what they share."""
    block, size = list[GraphOutput](), 0
    for output in region:
        count = output.actual.numel() if output.actual is not None else 0
        if block and (size + count) * _BYTES_PER_ELEMENT > memory:
            yield block
            block, size = [], 0
        block.append(output)
        size += count
    yield block
