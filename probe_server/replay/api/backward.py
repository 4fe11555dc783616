"""The backward of a whole API: autograd through the reference of its forward.

So the device's derivative formula is judged too, and not only the kernels that it calls.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from probe_proto.call import Call, Tensor, leaves
from probe_proto.torch_values import to_torch
from probe_server.replay import formats, operands
from probe_server.replay.api import forward
from probe_server.replay.api.functions import Function
from probe_server.replay.api.trace import Trace
from probe_server.replay.operands import Operand, values
from probe_server.replay.replay import Output, Replay
from probe_server.replay.rule import Rule
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError, NotJudged

_INCOMING = "#incoming"


def replay(call: Call, function: Function, given: Arguments) -> Replay:
    """Return the replay. `function` gives the tensors whose gradients are `call.incoming`."""
    if not isinstance(call.result, list) or len(call.result) != len(call.inputs):
        raise GapError("it does not list a gradient for each input")
    parts: dict[Hashable, list[torch.Tensor]] = defaultdict(list)
    for source, gradients in zip(call.inputs, call.result, strict=True):
        for gradient in leaves(gradients):
            if isinstance(gradient, Tensor):
                parts[_identity(source)].append(to_torch(gradient))
    incoming = [to_torch(g) if isinstance(g, Tensor) else None for g in leaves(call.incoming)]
    if not parts or all(gradient is None for gradient in incoming):
        raise NotJudged("no dense gradient passed through it")
    arguments = values(given).replaced(**{_INCOMING: incoming})
    keys = [
        _identity(leaf.before) if isinstance(leaf, Operand) else None
        for leaf in leaves(list(given.values()))
    ]

    def sources(arguments: Arguments) -> dict[Hashable, torch.Tensor]:
        found = dict(zip(keys, leaves([arguments[key] for key in given]), strict=True))
        return {key: found[key] for key in parts}

    def differentiate(arguments: Arguments, trace: Trace | None = None) -> list[Any]:
        wanted = {key: t.detach().requires_grad_() for key, t in sources(arguments).items()}
        remaining = iter(keys)
        with torch.enable_grad():
            inputs = arguments.only(given).mapped(lambda v: wanted.get(next(remaining), v)).cloned()
            result = function(forward.lowered(call, inputs))
            outputs = inputs.tensors()[:1] if result is None else list(leaves(result))
            if trace is not None:
                _refuse_free_outputs(trace, outputs)
                if any(output is tensor for output in outputs for tensor in inputs.tensors()):
                    operands.require_inputs(call)
            return _gradients(outputs, arguments[_INCOMING], list(wanted.values()))

    with Trace() as trace:
        differentiate(arguments.mapped(formats.converted), trace)
    chooses = any(kernel.chooses for kernel in trace.kernels)
    exact = all(kernel.exact for kernel in trace.kernels) and not chooses

    def among_equals(arguments: Arguments, gradients: list[Any]) -> list[Any]:
        return list(map(_shared_among_equals, sources(arguments).values(), gradients))

    records = {_identity(source): source for source in call.inputs}
    totals = map(_total, parts.values(), sources(arguments).values())
    return Replay(
        name=call.operator.rpartition(".")[2],
        rule=Rule(
            exact=lambda _: exact and all(len(group) == 1 for group in parts.values()),
            jumps=any(kernel.rule.jumps for kernel in trace.kernels),
            invariant=among_equals if chooses else None,
        ),
        kernel=differentiate,
        arguments=arguments,
        outputs=[
            Output(total, None, records[key]) for key, total in zip(parts, totals, strict=True)
        ],
        working_dtype=forward.autocast_dtype(call) or formats.coarsest(arguments.tensors()),
        precision=call.precision,
        dtypes="unknown",  # Autograd casts each gradient itself.
    )


def _identity(tensor: Tensor) -> Hashable:
    """A tensor that is given twice has one gradient."""
    view = (tensor.storage, tensor.offset, tensor.shape, tensor.strides)
    conjugate = "complex" in tensor.dtype and bytes(tensor.data)  # Only its values show that.
    return view, tensor.dtype, tensor.requires_grad, conjugate


def _total(parts: list[torch.Tensor], source: torch.Tensor) -> torch.Tensor:
    total = parts[0]
    if parts[1:]:
        total = torch.stack(formats.converted(parts)).sum(0).to(total.dtype)
    return total.real if total.is_complex() and not source.is_complex() else total


def _gradients(outputs: list[Any], incoming: list[Any], inputs: list[torch.Tensor]) -> list[Any]:
    pairs = [(o, g) for o, g in zip(outputs, incoming, strict=False) if g is not None]
    if any(output is None or not output.requires_grad for output, _ in pairs):
        raise GapError("an output that has a gradient has none on the server")
    return list(
        torch.autograd.grad(
            [output for output, _ in pairs],
            inputs,
            [gradient.to(output.dtype) for output, gradient in pairs],
            materialize_grads=True,
        )
    )


def _refuse_free_outputs(trace: Trace, outputs: list[Any]) -> None:
    for kernel in trace.kernels:
        factorizes = kernel.rule.invariant and not kernel.exact and not kernel.rule.sum
        if factorizes and len(forward.sourced(kernel, outputs)) > 1:
            raise NotJudged("its gradients are those of factors that each device chooses freely")


def _shared_among_equals(source: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Of equal inputs any may be chosen and get the gradient, so they are given their mean."""
    if source.is_complex() or source.shape != gradient.shape:
        return gradient
    _, groups, sizes = source.unique(return_inverse=True, return_counts=True)
    totals = gradient.new_zeros(len(sizes)).index_add(0, groups.flatten(), gradient.flatten())
    return torch.take(totals / sizes, groups)
