"""Binds a whole API's call to a function that the CPU can run and autograd can differentiate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from probe_proto import torch_apis
from probe_proto.call import Call, Tensor, leaves
from probe_proto.torch_values import to_torch
from probe_server.replay import formats, non_aten, npu, operands
from probe_server.replay.replay import Replay
from probe_server.replay.rules.attention import plain_attention
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

Function = Callable[[Arguments], Any]


def bind(call: Call) -> tuple[Function, Arguments]:
    """Return the function, and its operands. The positional ones are numbered."""
    if (function := torch_apis.resolve(call.operator)) is None:
        raise NotJudged("it is not an API that the server replays")
    if function is torch.nn.functional.scaled_dot_product_attention:
        function = plain_attention
    given = operands.numbered(call)
    if given.get("device") is not None:
        given["device"] = torch.device("cpu")
    if given.get("pin_memory"):
        given["pin_memory"] = False
    if call.operator.endswith(".rms_norm") and given.get("#3", given.get("eps")) is None:
        # With no `eps`, the norm uses that of the precision that it computes in.
        wide = call.inputs[0].dtype == "float64"
        key = "#3" if "#3" in given else "eps"
        given[key] = torch.finfo(torch.float64 if wide else torch.float32).eps
    if call.operator == "Functional.gelu" and "approximate" not in given:
        given["approximate"] = "none"  # So that a device's habit can replace it.
    positions, keywords = list(given)[: len(call.args)], list(given)[len(call.args) :]

    def run(arguments: Arguments) -> Any:
        with _with_plain_attention():
            return function(*arguments.only(positions).values(), **arguments.only(keywords))

    return run, given


@contextmanager
def _with_plain_attention() -> Iterator[None]:
    """Multi-head attention must not reach the CPU's fused kernel either."""
    names, name = vars(torch.nn.functional), "scaled_dot_product_attention"
    fused, names[name] = names[name], plain_attention
    try:
        yield
    finally:
        names[name] = fused


def bind_fused(call: Call) -> tuple[Function, Arguments]:
    """Return the forward reference and the operands of a fused operator's backward `call`."""
    spec, forward_call = npu.spec_for(call), replace(call, result=call.outputs)
    forward = next(non_aten.replays(forward_call, spec)).prepared()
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

    return run, non_aten.named_operands(forward_call, spec)


def _require_specified(forward: Replay, incoming: object) -> None:
    """The forward rule blanks what the operator leaves open, such as rows that see no key."""
    if forward.rule.invariant is None or not isinstance(incoming, Tensor):
        return
    gradient = formats.converted(to_torch(incoming)).nan_to_num()
    others = [output.actual for output in forward.outputs[1:]]
    if not torch.equal(forward.comparable([gradient, *others])[0], gradient):
        raise NotJudged("a gradient enters where its forward's output is not specified")
