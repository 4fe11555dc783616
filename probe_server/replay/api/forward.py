"""The forward of a whole API."""

from collections.abc import Sequence
from typing import Any

import torch

from probe_proto.call import Call, leaves
from probe_proto.torch_operators import is_pointwise, is_reduction
from probe_server.replay import formats, operands
from probe_server.replay.api.functions import Function
from probe_server.replay.api.trace import Trace, TracedKernel, address
from probe_server.replay.replay import Output, Replay
from probe_server.replay.rule import Rule
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError


def replay(call: Call, function: Function, given: Arguments) -> Replay:
    arguments = operands.values(given)
    trial = arguments.mapped(formats.converted).cloned()
    with Trace() as trace:
        trial_results = list(leaves(function(trial)))
    written = [
        key
        for key, value in trial.items()
        if any(isinstance(t, torch.Tensor) and address(t) in trace.written for t in leaves(value))
    ]
    targets = trial.only(written).tensors()
    # A result that is a written argument is judged where it was to land.
    new = [not any(result is target for target in targets) for result in trial_results]
    if len(results := operands.results(call.result)) != len(new):
        raise GapError(f"it gave {len(results)} outputs, and the replay {len(new)}")
    outputs, writes = _kept(results, new), operands.written(given, arguments, written)
    unseen: list[int] = []
    if isinstance(call, operands.Recorded):
        shown = _recorded_writes(call, results, trial_results, targets)
        unseen = [at for at, tensor in enumerate(shown, len(outputs)) if tensor is None]
        pairs = zip(shown, writes, strict=True)
        writes = [write if t is None else Output(t, write.before) for t, write in pairs]
        if trial_results[0] is None:
            outputs[0] = Output(None)
    outputs += writes
    exact = all(kernel.exact for kernel in trace.kernels)

    def run(arguments: Arguments) -> list[Any]:
        arguments = arguments.cloned(written)
        found = function(arguments if exact else lowered(call, arguments, written))
        return _kept(list(leaves(found)), new) + arguments.only(written).tensors()

    return Replay(
        name=call.operator.rpartition(".")[2],
        rule=_rule(trace.kernels, _kept(trial_results, new) + targets, exact, unseen),
        kernel=run,
        arguments=arguments,
        outputs=outputs,
        working_dtype=_working_dtype(call, trace.kernels, arguments, outputs),
        precision=call.precision,
        # Each device's autocast lowers other operators.
        dtypes="unknown" if "autocast" in call.precision else "usual",
        overwritten=operands.overwritten(given, arguments, operands.storages(given, written)),
    )


def lowered(call: Call, arguments: Arguments, written: Sequence[str] = ()) -> Arguments:
    """Return the inputs as autocast rounds them. In a trial, multiplying by one does that."""
    if "autocast" not in call.precision:
        return arguments
    return arguments.mapped_floats(lambda tensor: tensor * 1.0).replaced(**arguments.only(written))


def autocast_dtype(call: Call) -> torch.dtype | None:
    names = {"float16": torch.float16, "bfloat16": torch.bfloat16}
    return names.get(call.precision.get("autocast", ""))


def _kept(values: list[Any], wanted: list[bool]) -> list[Any]:
    return [value for value, keep in zip(values, wanted, strict=True) if keep]


def _working_dtype(
    call: Call, kernels: list[TracedKernel], arguments: Arguments, outputs: list[Output]
) -> torch.dtype:
    """A lone kernel that promotes its inputs computes as finely as its result."""
    tensors = [output.actual for output in outputs]
    inexact = [kernel.operator for kernel in kernels if not kernel.exact]
    promotes = len(inexact) == 1 and (is_pointwise(inexact[0]) or is_reduction(inexact[0]))
    if "out" in arguments or not (promotes or arguments.get("dtype") is not None):
        return autocast_dtype(call) or formats.coarsest([*tensors, *arguments.tensors()])
    return formats.coarsest(tensors)


def _rule(kernels: list[TracedKernel], outputs: list[Any], exact: bool, unseen: list[int]) -> Rule:
    """An output that comes straight from a kernel keeps that kernel's special treatment."""
    sources = [(kernel, places) for kernel in kernels if (places := sourced(kernel, outputs))]
    unjudged = unseen + [
        places[slot]
        for kernel, places in sources
        if kernel.rule.unjudged
        for slot in places.keys() & set(kernel.rule.unjudged(kernel.arguments))
    ]
    ambiguous = [(kernel, places) for kernel, places in sources if kernel.rule.invariant]

    def invariant(_: Arguments, values: list[Any]) -> list[Any]:
        values = list(values)
        for kernel, places in ambiguous:
            assert kernel.rule.invariant is not None
            full = [
                values[places[slot]].reshape(result.shape) if slot in places else result
                for slot, result in enumerate(kernel.results)
            ]
            unique = kernel.rule.invariant(kernel.arguments, full)
            for slot, place in places.items():
                values[place] = unique[slot]
        return values

    return Rule(
        exact=lambda _: exact,
        jumps=any(kernel.rule.jumps for kernel in kernels),
        unjudged=lambda _: unjudged,
        invariant=invariant if ambiguous else None,
    )


def sourced(kernel: TracedKernel, outputs: list[Any]) -> dict[int, int]:
    """Return which of `outputs` each result of `kernel` is, for those that are one."""
    return {
        slot: place
        for slot, result in enumerate(kernel.results)
        for place, output in enumerate(outputs)
        if isinstance(result, torch.Tensor)
        and isinstance(output, torch.Tensor)
        and (address(result), result.numel()) == (address(output), output.numel())
    }


def _recorded_writes(
    call: operands.Recorded, results: list[Output], trial: list[Any], targets: list[torch.Tensor]
) -> list[torch.Tensor | None]:
    """Return what the dump shows of each written argument.

    `trial` is what the server's run returned, and `targets` what it wrote. For a call that returns
    nothing, a dump may hold its first argument.
    """
    returned = targets[:1] if len(trial) == 1 and trial[0] is None else trial
    shown = {id(value): result.actual for value, result in zip(returned, results, strict=False)}
    if any(id(target) in shown for target in targets):
        operands.require_inputs(call)
    return [shown.get(id(target)) for target in targets]
