"""What a statistics dump's own figures show of the job's forward outputs.

They can show a fault but never that there is none, so a call that they do not accuse gets no row.
"""

import math
from collections.abc import Callable

import torch

from probe_proto.call import Call, leaves
from probe_server.dumps.dump import Entry
from probe_server.dumps.elements import Element, TensorRecord, tensors_in, walk
from probe_server.replay.operands import Recorded
from probe_server.run_ut.execution import TensorReader
from probe_server.run_ut.generation import dtype_of, is_finite
from probe_server.verdict.outcome import Row, Status

# Their outputs are elements of their tensor arguments.
_SELECTIONS = frozenset({
    "__getitem__", "cat", "concat", "stack", "clone", "contiguous", "reshape", "flatten",
    "embedding", "gather", "index_select", "max_pool1d", "max_pool2d", "max_pool3d", "flip", "roll",
    "repeat", "repeat_interleave",
})  # fmt: skip
# Least and largest outputs, for any finite input.
_RANGES = {
    **dict.fromkeys(("softmax", "softmin", "sigmoid", "hardsigmoid"), (0.0, 1.0)),
    **dict.fromkeys(("tanh", "sin", "cos", "erf"), (-1.0, 1.0)),
    **dict.fromkeys(("relu", "abs"), (0.0, math.inf)),
    "log_softmax": (-math.inf, 0.0),
}
# Of one tensor and scalars, and monotonic: the ends of the input give those of the output.
_RISING = "sigmoid tanh relu exp expm1 erf atan sqrt log log1p log2"
_MONOTONIC = frozenset(
    f"{_RISING} rsqrt neg __neg__ add __add__ __radd__ __iadd__ sub __sub__ __rsub__ __isub__ mul "
    "__mul__ __rmul__ __imul__ div __truediv__ __itruediv__".split()
)
# These rise from zero on, and are not positive below it.
_RISING_ABOVE_ZERO = frozenset({"gelu", "silu", "mish", "hardswish"})
# No value inside them exceeds the product of the arguments' sizes and largest magnitudes.
_PRODUCTS = frozenset({
    "linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "conv3d",
    "sum", "mean", "add", "__add__", "sub", "__sub__", "mul", "__mul__", "neg", "__neg__", "gelu",
    "silu",
})  # fmt: skip


def suspicions(
    operator: str, entry: Entry, replay_is_finite: bool, judge: Callable[[Call], list[Row]]
) -> list[Row]:
    bare = operator.rpartition(".")[2]
    bare = bare if bare.endswith("__") else bare.removesuffix("_")
    inputs, outputs = tensors_in([entry.args, entry.kwargs]), tensors_in(entry.output)
    numbers = [leaf for _, leaf in walk([entry.args, entry.kwargs]) if type(leaf) in (int, float)]
    # An empty tensor has no figures, and so accuses nothing: its mean is rightly a NaN.
    given = [*numbers, *(end for t in inputs for end in (t.min, t.max))]
    if not outputs or not inputs or not all(map(is_finite, given)):
        return []
    output = outputs[0]
    if output.max is None or output.min is None or "complex" in output.dtype:
        return []
    if not (math.isfinite(output.max) and math.isfinite(output.min)):
        return _not_finite(bare, inputs, numbers, output, replay_is_finite)
    if (bounds := _bounds(bare, inputs, output)) is not None:
        # A quotient or a library function may pass its bound by a few roundings.
        slack = 0 if bare in _SELECTIONS else 8 * torch.finfo(dtype_of(output)).eps
        if output.min < bounds[0] - slack or output.max > bounds[1] + slack:
            found = f"runs from {output.min:.7g} to {output.max:.7g}"
            wanted = f"{bounds[0]:.7g} to {bounds[1]:.7g}"
            return [_row(Status.ERROR, output, f"the output {found}, outside {wanted}")]
    if len(inputs) == 1 and entry.args and entry.args[0] is inputs[0]:
        return _ends(operator, bare, entry, judge)
    return []


def _not_finite(
    bare: str,
    inputs: list[TensorRecord],
    numbers: list[Element],
    output: TensorRecord,
    replay_is_finite: bool,
) -> list[Row]:
    nan = math.isnan(output.max or 0.0) or math.isnan(output.min or 0.0)
    cause = f"{'a NaN' if nan else 'an infinity'} came of finite inputs"
    peaks = [max(abs(t.min or 0.0), abs(t.max or 0.0)) for t in inputs]
    largest = torch.finfo(dtype_of(output)).max if "float" in output.dtype else 0.0
    if max(peaks) > largest / 4:  # Such as a mask of the least finite value.
        return []
    bound = math.prod(max(peak, 2.0) for peak in peaks) * max(t.size for t in inputs)
    bound *= math.prod(max(abs(n), 1.0) for n in numbers if isinstance(n, int | float))
    safe = bare in _SELECTIONS or bare in _RANGES
    if safe or (bare in _PRODUCTS and bound < largest):
        return [_row(Status.ERROR, output, f"{cause}, and none in their range can give one")]
    if not replay_is_finite:
        return []
    advice = "generated ones in their range give none; dump its tensors to be sure"
    return [_row(Status.WARNING, output, f"{cause}, though {advice}")]


def _bounds(
    bare: str, inputs: list[TensorRecord], output: TensorRecord
) -> tuple[float, float] | None:
    if "float" not in output.dtype:
        return None
    sources = [t for t in inputs if "float" in t.dtype and t.size]
    if bare not in _SELECTIONS:
        return _RANGES.get(bare) if sources else None
    # An index is no source, but what `cat` promotes is. `embedding` may rescale its table.
    promotes = bare in ("cat", "concat", "stack") and len({t.dtype for t in inputs}) > 1
    if not sources or promotes or any(t.dtype != output.dtype for t in sources):
        return None
    low, high = min(t.min or 0.0 for t in sources), max(t.max or 0.0 for t in sources)
    return (min(low, 0.0), max(high, 0.0)) if bare == "embedding" else (low, high)


def _ends(operator: str, bare: str, entry: Entry, judge: Callable[[Call], list[Row]]) -> list[Row]:
    """Judge the call on the input's two ends, with the output's two ends as its result."""
    assert entry.args is not None
    (source,), output = tensors_in(entry.args), tensors_in(entry.output)[0]
    rest = [*entry.args[1:], *entry.kwargs.values()]
    plain = all(value is None or isinstance(value, int | float | str) for value in leaves(rest))
    floats = source.plain_dtype in ("float16", "bfloat16", "float32")
    if not plain or not floats or source.dtype != output.dtype or "rounding_mode" in entry.kwargs:
        return []
    if bare in _RISING_ABOVE_ZERO and (source.max or 0) > 0:
        ends, orders = [source.max], [[output.max]]
    elif bare in _MONOTONIC:
        ends = [source.min, source.max]
        orders = [[output.min, output.max], [output.max, output.min]]
    else:
        return []
    reader, dtype, verdicts = TensorReader(), dtype_of(source), []
    tensor = torch.tensor(ends, dtype=dtype)
    args, kwargs = reader.arguments([tensor, *entry.args[1:]], entry.kwargs)
    for order in orders:
        result = reader.tensor(torch.tensor(order, dtype=dtype))
        rows = judge(Recorded(operator, args=args, kwargs=kwargs, result=result))
        if not (wrong := [row for row in rows if row.status is Status.ERROR]):
            return []
        verdicts.append(wrong[0])
    nearest = min(verdicts, key=lambda row: row.error_to_allowed or 0.0)
    row = _row(
        Status.ERROR, output, f"its extremes do not follow from the input's: {nearest.message}"
    )
    row.error_to_allowed = nearest.error_to_allowed
    return [row]


def _row(status: Status, output: TensorRecord, message: str) -> Row:
    return Row(status, message, device_dtype=output.dtype, shape=str(output.shape))
