"""An NPU's fused operator as a function that autograd can differentiate: its forward reference."""

from dataclasses import replace
from typing import Any

import torch

from probe_proto.call import Call, Tensor, leaves
from probe_proto.torch_values import to_torch
from probe_server.replay import foreign, formats, npu
from probe_server.replay.api.functions import Function
from probe_server.replay.replay import Replay
from probe_server.replay.rule import NotJudged
from probe_server.replay.schemas import Arguments


def bind(call: Call) -> tuple[Function, Arguments]:
    """`call` is a backward. Return the function, and its operands."""
    reference, forward_call = npu.reference_for(call), replace(call, result=call.outputs)
    forward = next(foreign.replays(forward_call, reference)).prepared()
    _require_specified(forward, next(leaves(call.incoming), None))
    settled = forward.wide_arguments()

    def run(arguments: Arguments) -> list[Any]:
        live = {
            key: value
            for key, value in arguments.items()
            if key in settled and any(map(formats.holds_fractions, leaves(value)))
        }
        pairs = zip(leaves(call.outputs), forward.evaluate(settled.replaced(**live)), strict=False)
        return [value for seen, value in pairs if isinstance(seen, Tensor)]

    return run, foreign.named_operands(forward_call, reference)


def _require_specified(forward: Replay, incoming: object) -> None:
    """The forward rule blanks what the operator leaves open, such as rows that see no key."""
    if forward.rule.invariant is None or not isinstance(incoming, Tensor):
        return
    gradient = formats.converted(to_torch(incoming)).nan_to_num()
    others = [output.actual for output in forward.outputs[1:]]
    if not torch.equal(
        forward.comparable(forward.wide_arguments(), [gradient, *others])[0], gradient
    ):
        raise NotJudged("a gradient enters where its forward's output is not specified")
