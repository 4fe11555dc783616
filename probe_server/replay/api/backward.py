"""The backward of a whole API: autograd through the reference of its forward.

So the device's derivative formula is judged too, and not only the kernels that it calls.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from probe_proto.call import Call, Tensor, leaves
from probe_proto.torch_values import to_torch
from probe_server.replay import formats, operands
from probe_server.replay.api import forward
from probe_server.replay.api.functions import Function
from probe_server.replay.api.trace import Trace, TracedKernel
from probe_server.replay.operands import Operand, values
from probe_server.replay.replay import Output, Replay, default_dtype
from probe_server.replay.rule import Rule
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError, NotJudged

_INCOMING = "#incoming"


@dataclass(frozen=True, kw_only=True)
class BackwardReplay(Replay):
    """A replay whose outputs are gradients. It can run its forward too, for finite differences."""

    gradients: list[torch.Tensor]  # By autograd, in float64.
    forward_kernels: list[TracedKernel]
    run_forward: Callable[[Arguments], list[Any]]
    # The input that each output is the gradient of, and the arguments with another in its place.
    sources: Callable[[Arguments], list[torch.Tensor]]
    with_source: Callable[[Arguments, int, torch.Tensor], Arguments]

    @property
    def incoming(self) -> list[torch.Tensor]:
        return [gradient for gradient in self.arguments[_INCOMING] if gradient is not None]

    def forward(self, arguments: Arguments) -> list[torch.Tensor]:
        """Return the outputs that `incoming` belongs to."""
        with default_dtype(torch.float64):
            pairs = zip(self.run_forward(arguments), arguments[_INCOMING], strict=False)
            return [output for output, gradient in pairs if gradient is not None]


def replay(call: Call, function: Function, given: Arguments) -> BackwardReplay:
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

    forward_kernels: list[TracedKernel] = []

    def sources(arguments: Arguments) -> list[torch.Tensor]:
        found = dict(zip(keys, leaves([arguments[key] for key in given]), strict=True))
        return [found[key] for key in parts]

    def with_sources(arguments: Arguments, others: dict[Hashable, torch.Tensor]) -> Arguments:
        remaining = iter(keys)
        inputs = arguments.only(given).mapped(lambda value: others.get(next(remaining), value))
        return arguments.replaced(**inputs)

    def run_forward(arguments: Arguments, trace: Trace | None = None) -> list[Any]:
        inputs = arguments.only(given).cloned()
        result = function(forward.lowered(call, inputs))
        outputs = inputs.tensors()[:1] if result is None else list(leaves(result))
        if trace is not None:
            forward_kernels.extend(trace.kernels)
            _refuse_free_outputs(trace, outputs)
            if any(output is tensor for output in outputs for tensor in inputs.tensors()):
                operands.require_inputs(call)
        return outputs

    def differentiate(arguments: Arguments, trace: Trace | None = None) -> list[Any]:
        wanted = [source.detach().requires_grad_() for source in sources(arguments)]
        with torch.enable_grad():
            inputs = with_sources(arguments, dict(zip(parts, wanted, strict=True)))
            return _gradients(run_forward(inputs, trace), arguments[_INCOMING], wanted)

    with default_dtype(torch.float64), Trace() as trace:
        wide_gradients = differentiate(arguments.mapped(formats.converted), trace)
    chooses = any(kernel.chooses for kernel in trace.kernels)
    exact = all(kernel.exact for kernel in trace.kernels) and not chooses

    def among_equals(arguments: Arguments, gradients: list[Any]) -> list[Any]:
        return list(map(_shared_among_equals, sources(arguments), gradients))

    records = {_identity(source): source for source in call.inputs}
    totals = map(_total, parts.values(), sources(arguments))
    return BackwardReplay(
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
        working_dtype=formats.coarsest([*arguments.tensors(), _of_autocast(call)]),
        precision=call.precision,
        dtypes="unknown",  # Autograd casts each gradient itself.
        gradients=wide_gradients,
        forward_kernels=forward_kernels,
        run_forward=run_forward,
        sources=sources,
        with_source=lambda others, at, value: with_sources(others, {list(parts)[at]: value}),
    )


def _of_autocast(call: Call) -> torch.Tensor | None:
    dtype = forward.autocast_dtype(call)
    return None if dtype is None else torch.empty(0, dtype=dtype)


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
