"""Dropout whose mask is packed: a bit for each element, lowest bit first, padded to 128 bits.

op-plugin's tests show that order for the masks that the generator makes. Nothing shows how the bits
meet the elements of a tensor in a private format. So an output that could follow the mask in some
other order is a SKIP.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from probe_proto import call as wire
from probe_server.replay import formats
from probe_server.replay.rule import Law, OperatorSpec, Rule, takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged
from probe_server.replay.tiling.plan import untiled

_BLOCK_BYTES = 16
# In a wrong order this many elements would disagree before half as few can be told from chance.
_INFORMATIVE_ELEMENTS = 128


def _bits(packed: Tensor) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8)
    return ((packed.flatten()[:, None] >> places) & 1).bool().flatten()


def _unpacked(a: Arguments, packed: Tensor | None, output: Tensor | None) -> Arguments:
    """Add `kept`, which applies to the first argument."""
    name, values = next(iter(a.items()))
    if packed is None or packed.dtype != torch.uint8 or packed.numel() * 8 < values.numel():
        raise NotJudged("its dropout mask is packed in a way that is not known")
    bits = _bits(packed)
    kept = bits[: values.numel()].reshape(values.shape)
    if output is None or output.shape != values.shape:
        return a.replaced(kept=kept)
    if _fits_only_another_order(values, bits, kept, output != 0):
        raise NotJudged("its output may follow its dropout mask in an order that is not known")
    # A dropped infinity becomes zero or NaN, as the kernel selects or multiplies.
    selected = ~kept & ~values.isfinite() & (output == 0)
    return a.replaced(**{name: values.masked_fill(selected, 0)}, kept=kept)


def _fits_only_another_order(values: Tensor, bits: Tensor, kept: Tensor, seen: Tensor) -> bool:
    smallest = formats.number_format(values.dtype).smallest_normal
    informative = values.isfinite() & (values.abs() >= smallest)
    count, survivors = int(informative.sum()), int((seen & informative).sum())
    disagreeing = int(((seen != kept) & informative).sum())
    ones = int(bits.sum())
    if not disagreeing or survivors > ones or count - survivors > len(bits) - ones:
        return False
    by_chance = 2 * count * (ones / len(bits)) * (1 - ones / len(bits))
    return by_chance < _INFORMATIVE_ELEMENTS or disagreeing > by_chance / 2


def _law(packed: Tensor, kept: Tensor, chance: float, dtype: torch.dtype) -> Law:
    """The law of the mask's bytes, which is the same in any order of bits. Padding is free."""
    # The generator may be given the chance in the input's dtype.
    share = float(kept.double().mean())
    chance = min(chance, torch.tensor(chance).to(dtype).item(), key=lambda c: abs(c - share))
    ones = _bits(torch.arange(256).to(torch.uint8)).reshape(256, 8).sum(1).double()
    below = torch.nn.functional.pad((chance**ones * (1 - chance) ** (8 - ones)).cumsum(0), (1, 0))
    drawn = (torch.arange(packed.numel()) < kept.numel() // 8).reshape(packed.shape)

    def cdf(x: Tensor) -> Tensor:
        return torch.where(drawn, below[(x + 1).clamp(0, 256).long()], (x >= packed).double())

    return Law(cdf, tuple(packed.shape), whole=True)


def _drawing(a: Arguments, observed: list[Any]) -> Arguments:
    output, packed = observed
    a = _unpacked(a, packed, output)
    values = a.tensors()[0]
    return a.replaced(law=_law(packed, a.kept, 1 - a.p, values.dtype) if values.numel() else None)


def _applying(a: Arguments, observed: list[Any]) -> Arguments:
    return _unpacked(a, a.mask, observed[0]).replaced(mask=None)


def _scaled(a: Arguments, values: Tensor) -> Any:
    return values * a.kept * (0.0 if a.p == 1 else 1 / (1 - a.p))


def _is_packed(mask: wire.Value, values: wire.Value) -> bool:
    """A mask of bytes has the shape of its values, as a packed one does only for 16 of them."""
    if not isinstance(mask, wire.Tensor) or not isinstance(values, wire.Tensor):
        return False
    if mask.dtype != "uint8" or len(mask.shape) != 1 or mask.shape[0] % _BLOCK_BYTES:
        return False
    return mask.shape != values.shape or max(bytes(mask.data), default=0) > 1


def _returns_packed(call: wire.Call) -> bool:
    result = call.result
    return isinstance(result, tuple | list) and getattr(result[-1], "dtype", "") == "uint8"


def _rule(prepare: Any, reference: Callable[[Arguments], Any]) -> Rule:
    # Its mask is packed into bits, and so cannot be tiled like the other arguments.
    return Rule(prepare=prepare, reference=reference, elementwise=True, tilings=untiled)


SPECS = {
    "npu._npu_dropout": OperatorSpec(
        takes("self p"),
        ("self", torch.uint8),
        _rule(_drawing, lambda a: (_scaled(a, a.self), a.law)),
    ),
    "aten.native_dropout": OperatorSpec(
        takes("input p train"),
        ("input", torch.uint8),
        _rule(_drawing, lambda a: (_scaled(a, a.input), a.law)),
        applies=_returns_packed,
    ),
    # Its second result is the mask that it was given.
    "npu.npu_dropout_do_mask": OperatorSpec(
        takes("self mask p"),
        ("self", None),
        _rule(_applying, lambda a: (_scaled(a, a.self), None)),
    ),
    "npu.npu_dropout_backward": OperatorSpec(
        takes("grad_output mask p"),
        ("grad_output",),
        _rule(_applying, lambda a: _scaled(a, a.grad_output)),
    ),
    "aten.native_dropout_backward": OperatorSpec(
        takes("grad_output mask scale"),
        ("grad_output",),
        _rule(_applying, lambda a: a.grad_output * a.kept * a.scale),
        applies=lambda call: len(call.args) > 1 and _is_packed(call.args[1], call.args[0]),
    ),
}
