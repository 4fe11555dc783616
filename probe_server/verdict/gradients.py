"""The verdict on the backward of a whole API, which does not trust PyTorch's derivative."""

import math
from collections.abc import Callable

import torch

from probe_proto.torch_operators import base_name
from probe_server.replay import formats
from probe_server.replay.api import surrogates
from probe_server.replay.api.backward import BackwardReplay
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged, suppress_unless_out_of_memory
from probe_server.verdict import finite_differences
from probe_server.verdict.finite_differences import Unsettled, Witness
from probe_server.verdict.outcome import Row, Status
from probe_server.verdict.output_checker import describe
from probe_server.verdict.output_pair import Decision
from probe_server.verdict.output_verdict import Fault, OutputVerdict

# It judges the gradients against the server's autograd.
ByAutograd = Callable[[], list[OutputVerdict]]

_WRONG_FORMULA = "PyTorch's formula for this derivative is wrong, in float64 on the server too"
_OVERFLOW = "a value overflows inside its forward, though the result fits, and spoils the gradient"
_UNSETTLED = "no finite difference could be trusted at its inputs"
_SWALLOWED = "a row's scores are so large that rounding swallows them, as under a full mask"
# A gradient this many roundings or this share from the reference, in norm, has the right formula.
_CLOSE_UNITS, _CLOSE_SHARE = 8, 1e-3
_LARGE_SCORE = 1e3
_OUT_OF_DOMAIN = (RuntimeError, ValueError, IndexError, AssertionError)


def of_whole_call(replay: BackwardReplay, by_autograd: ByAutograd) -> list[OutputVerdict]:
    """Judge it under `--unit api`, where autograd stands unless a finite difference refutes it."""
    refuted = {i: v for i, v in _against_differences(replay).items() if not isinstance(v, str)}
    verdicts = by_autograd()
    if len(verdicts) != len(replay.outputs):  # One has the wrong form.
        return verdicts
    return [refuted.get(index, verdict) for index, verdict in enumerate(verdicts)]


def beside_kernels(replay: BackwardReplay, by_autograd: ByAutograd) -> list[OutputVerdict]:
    """Judge only its formula, since its kernels have verdicts of their own. Raises NotJudged."""
    actual = [output.actual for output in replay.outputs if output.actual is not None]
    if not all(formats.converted(gradient).isfinite().all() for gradient in actual):
        raise NotJudged("a gradient holds a NaN or infinity")
    found = _against_differences(replay)
    if refuted := [verdict for verdict in found.values() if not isinstance(verdict, str)]:
        return refuted
    pairs = zip(actual, replay.gradients, strict=True)
    if not all(_is_close(*pair, replay.working_dtype) for pair in pairs):
        if _has_large_scores(replay):
            raise NotJudged(_SWALLOWED)
        verdicts = by_autograd()
        if errors := [verdict for verdict in verdicts if verdict.row.status is Status.ERROR]:
            return _attributed(replay, errors)
        if skips := [verdict for verdict in verdicts if verdict.row.status is Status.SKIP]:
            return skips
    if found:
        raise NotJudged(next(iter(found.values())))
    return [OutputVerdict(Row(Status.PASS), None, None)]


def _is_close(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    if actual.shape != expected.shape:
        return False
    error = (formats.converted(actual) - expected).norm()
    share = max(_CLOSE_UNITS * formats.number_format(dtype).unit, _CLOSE_SHARE)
    return bool(error <= share * expected.norm())


def _has_large_scores(replay: BackwardReplay) -> bool:
    """Whether it normalises a row of scores whose greatest is huge, though finite."""
    names = ("amax", "_softmax") if "attention" in replay.name else ("logsumexp",)
    for kernel in replay.forward_kernels:
        if base_name(kernel.operator) in names and kernel.arguments.self.numel():
            peaks = kernel.arguments.self.detach().amax(kernel.arguments.dim).abs()
            if ((peaks > _LARGE_SCORE) & peaks.isfinite()).any():
                return True
    return False


def _attributed(replay: BackwardReplay, errors: list[OutputVerdict]) -> list[OutputVerdict]:
    """The device's formula may be wrong, or a kernel, or the range of its numbers too small."""
    wide = replay.forward(replay.wide_arguments())
    finite = [output.isfinite() for output in wide]
    held = (output.to(given.dtype) for output, given in zip(wide, replay.incoming, strict=True))
    if _overflows(finite, [formats.converted(output) for output in held]):
        raise NotJudged("its forward's result does not fit its dtype")
    single = replay.arguments.mapped(lambda leaf: formats.converted(leaf, torch.float32))
    overflows = _overflows(finite, replay.forward(single))
    for at, (row, _, fault) in enumerate(errors):
        row.may_be_a_kernels = not overflows
        if overflows and fault is not None:
            row.message = f"{_OVERFLOW}: {row.message}"
            named = fault._replace(decision=fault.decision._replace(pattern=_OVERFLOW))
            errors[at] = errors[at]._replace(fault=named)
    return errors


def _overflows(finite: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    return any(
        (due & ~output.isfinite()).any() for due, output in zip(finite, outputs, strict=True)
    )


def _against_differences(replay: BackwardReplay) -> dict[int, OutputVerdict | str]:
    """Return a verdict for each gradient whose formula is wrong, and a reason if that is open."""
    found: dict[int, OutputVerdict | str] = {}
    if excuse := surrogates.reason(replay.name, replay.forward_kernels):
        excuse = f"its gradient is meant to differ from its derivative: {excuse}"
    elif _has_large_scores(replay):
        excuse = _SWALLOWED
    for index, source in enumerate(replay.sources(arguments := replay.wide_arguments())):
        witness: Witness | str | None = excuse or _UNSETTLED
        with suppress_unless_out_of_memory(Unsettled, *_OUT_OF_DOMAIN):
            function = _function(replay, arguments, index, source)
            x, gradient = _flat(source), _flat(replay.gradients[index])
            if not excuse:
                witness = finite_differences.find_witness(function, x, gradient)
            elif finite_differences.agrees(function, x, gradient):
                witness = None
        if isinstance(witness, Witness):
            found[index] = _verdict(replay, index, witness)
        elif witness is not None:
            found[index] = witness
    return found


def _function(
    replay: BackwardReplay, arguments: Arguments, index: int, source: torch.Tensor
) -> finite_differences.Function:
    def at(x: torch.Tensor) -> Arguments:
        value = torch.view_as_complex(x.view(-1, 2)) if source.is_complex() else x
        return replay.with_source(arguments, index, value.view(source.shape))

    factors = surrogates.factors(source, replay.forward_kernels)
    return finite_differences.Function(
        outputs=lambda x: list(map(_flat, replay.forward(at(x)))),
        weights=list(map(_flat, formats.converted(replay.incoming))),
        gradient=lambda x: _flat(replay.evaluate(at(x))[index]),
        factors=1.0 if factors is None else _flat(factors),
    )


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)


def _verdict(replay: BackwardReplay, index: int, witness: Witness) -> OutputVerdict | str:
    """Judge the device's gradient at the element where the server's is wrong."""
    output, (position, derivative, servers) = replay.outputs[index], witness
    if output.actual is None or output.actual.shape != replay.gradients[index].shape:
        return _UNSETTLED
    expected = formats.converted(output.actual).contiguous().clone()
    actual, number = float(_flat(expected)[position]), formats.number_format(replay.working_dtype)
    allowed = 2 * _CLOSE_UNITS * number.unit * abs(derivative) + number.smallest_normal
    if abs(servers - derivative) <= allowed:
        return _UNSETTLED
    if not abs(actual - servers) < abs(actual - derivative) > allowed:
        reason = "the server's formula for this derivative is wrong, and the device has another"
        return OutputVerdict(Row(Status.SKIP, reason), None, None)
    _flat(expected)[position] = derivative
    element = position // 2 if expected.is_complex() else position
    place = [int(i) for i in formats.unravel_index(torch.tensor(element), expected.shape)]
    message = (
        f"the gradient is not the derivative of its forward; at {place}: actual {actual:.9g}, "
        f"finite difference {derivative:.6g}"
    )
    decision = Decision(Status.ERROR, math.inf, message, torch.tensor([element]), _WRONG_FORMULA)
    row = describe(output.actual, expected, decision)
    return OutputVerdict(row, None, Fault(row, decision, replay, output, expected, index))
