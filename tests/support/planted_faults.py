"""Kinds of kernel fault, planted in a recorded call.

Each of `FAULTS` takes an honest call and its main output, and returns a faulty call: or None
if it does not apply, or `DROPPED` if it changes too little to count. That is decided here, from
the tensors alone, and never by the verdict. `SIZED` has those whose size the caller chooses.
"""

from dataclasses import replace

import torch

from probe_agent.pytorch import operators
from probe_proto.call import Symbol, Tensor, leaves, map_leaves
from probe_proto.torch_values import from_symbol, read_elements, to_torch
from probe_server.replay import permitted, schemas
from tests.support.recorder import status_of

FAULTS = {}
# These have no size, so finding them says nothing of how tight the allowances are.
STRUCTURAL = ("input_overwritten", "nan_made", "nan_swallowed", "wrong_dtype", "wrong_shape")
DROPPED = False  # Like None, it is no call.


def fault(function):
    FAULTS[function.__name__] = function
    return function


def _packed(tensor):
    tensor = tensor.contiguous()
    name = str(tensor.dtype).removeprefix("torch.")
    return Tensor(name, tuple(tensor.shape), tensor.stride(), read_elements(tensor))


def _slot(call):
    """Return the position of the first written argument, or None for a new result."""
    declared = operators.describe(permitted.resolve(call.operator)).written
    return min(call.writes) if declared and call.writes else None


def main_output(call):
    """Return the first output, if it is a floating tensor."""
    slot = _slot(call)
    results = [value for value in leaves(call.result) if isinstance(value, Tensor)]
    found = call.writes[slot] if slot is not None else next(iter(results), None)
    tensor = found and to_torch(found)
    return tensor if found and tensor.is_floating_point() and tensor.numel() else None


def _with_output(call, tensor):
    if (slot := _slot(call)) is not None:
        return replace(call, writes={**call.writes, slot: _packed(tensor)})
    first = next(value for value in leaves(call.result) if isinstance(value, Tensor))
    return replace(
        call, result=map_leaves(lambda v: _packed(tensor) if v is first else v, call.result)
    )


def _unit(tensor):
    return torch.finfo(tensor.dtype).eps / 2


def _same(honest, faulty):
    return bool(honest.double().isclose(faulty.double(), 0, 0, equal_nan=True).all())


def _if_visible(call, honest, faulty, share=0.0):
    """Keep a fault that moves more than `share` of the elements by many roundings.

    Many is 64 in float32 and 16 in 16 bits, of the element's size plus the median size.
    """
    if faulty is None or faulty.shape != honest.shape or _same(honest, faulty):
        return None
    size = honest.double().abs().nan_to_num(0, 0, 0)
    units = 64 if honest.dtype == torch.float32 else 16
    bound = (size + size.median()) * units * _unit(honest) + torch.finfo(
        honest.dtype
    ).smallest_normal
    moved = (faulty.double() - honest.double()).abs() > bound
    return _with_output(call, faulty.to(honest.dtype)) if moved.double().mean() > share else DROPPED


def rerun(call, *args, **kwargs):
    return rerun_all(call, *args, **kwargs)[0]


def rerun_all(call, change=lambda tensor, record: tensor, **replaced):
    """Run the call again on changed inputs, and return its outputs."""
    operator = permitted.resolve(call.operator)
    if "workspace" in call.schema:  # It fits only the inputs that it was made for.
        return [main_output(call)]

    def value(leaf):
        if isinstance(leaf, Tensor):
            tensor = to_torch(leaf)
            return change(tensor, leaf) if tensor.is_floating_point() else tensor
        return from_symbol(leaf) if isinstance(leaf, Symbol) else leaf

    kwargs = {key: map_leaves(value, item) for key, item in call.kwargs.items()}
    arguments = schemas.bind(operator, map_leaves(value, call.args), kwargs).replaced(**replaced)
    result = schemas.invoke(operator, arguments)
    if schemas.written(operator):
        result = arguments[schemas.written(operator)[0]]
    return [leaf for leaf in leaves(result) if leaf is not None]


def _normal(honest):
    return honest.isfinite() & (honest.abs() > 4 * torch.finfo(honest.dtype).smallest_normal)


def targets(calls):
    """Yield each signature's first call, with its main output or else why it takes no fault."""
    seen = set()
    for call in calls:
        signature = (call.operator, *((t.dtype, t.shape, t.strides) for t in call.inputs))
        if signature in seen or call.unreadable:
            continue
        seen.add(signature)
        seeded = torch.Tag.nondeterministic_seeded in permitted.resolve(call.operator).tags
        if seeded and "attention" not in call.operator:
            yield call, None, "random"
        elif (honest := main_output(call)) is None:
            yield call, None, "no floating output"
        elif status_of(call) != "pass":
            yield call, None, "does not pass as it is"
        else:
            yield call, honest, ""


def _median_element(honest):
    sizes = honest.double().abs().masked_fill(~_normal(honest), torch.nan).flatten()
    chosen = torch.zeros(honest.numel(), dtype=torch.bool)
    chosen[sizes.nanmedian(0).indices] = True
    return chosen.view(honest.shape)


def _last_column(honest):
    chosen = torch.zeros(honest.shape, dtype=torch.bool)
    if honest.dim() >= 2 and honest.shape[-1] >= 2:
        chosen[..., -1] = True
    return chosen


# Which elements each kind makes too large.
SIZED = {
    "throughout": lambda honest: torch.ones(honest.shape, dtype=torch.bool),
    "last column": _last_column,
    "one element": _median_element,
}


def sized(call, honest, kind, size):
    """Make some elements too large by the fraction `size`. It is dropped only if it rounds away."""
    chosen = SIZED[kind](honest)
    if not (chosen & _normal(honest)).any():
        return None
    faulty = torch.where(chosen, (honest.double() * (1 + size)).to(honest.dtype), honest)
    return DROPPED if _same(honest, faulty) else _with_output(call, faulty)


@fault
def scale(call, honest):
    """0.05% in float32, 0.5% in float16 and 3% in bfloat16."""
    factor = {torch.float16: 1.005, torch.bfloat16: 1.03}.get(honest.dtype, 1.0005)
    if not _normal(honest).any():
        return None
    if honest.dtype != torch.float32 and honest[_normal(honest)].unique().numel() < 64:
        return DROPPED  # A few values cannot show an error of a few roundings.
    return _with_output(call, (honest.double() * factor).to(honest.dtype))


@fault
def tile_edge(call, honest):
    if honest.dim() < 2 or honest.shape[-1] < 2:
        return None
    faulty = honest.clone()
    faulty[..., -1] = honest[..., -2]
    return _if_visible(call, honest, faulty)


@fault
def one_element(call, honest):
    """An element of the median size is doubled, however large the others are."""
    return sized(call, honest, "one element", 1.0)


@fault
def strides_misread(call, honest):
    def as_stored(tensor, record):
        if record.elements_stored != tensor.numel() or not tensor.numel():
            return tensor
        return torch.frombuffer(bytearray(record.data), dtype=tensor.dtype).reshape(tensor.shape)

    return _if_visible(call, honest, rerun(call, as_stored))


@fault
def argument_ignored(call, honest):
    neutral = {"alpha": 1, "value": 1, "scale": 1.0, "is_causal": False, "bias": None, "eps": 0.0}
    neutral |= {"weight_decay": 0.0, "attn_mask": None, "approximate": "none"}
    names = [p.name for p in permitted.resolve(call.operator)._schema.arguments]
    outcome = None
    for name in sorted(neutral.keys() & names):
        if name == "value" and "addc" not in call.operator:
            continue
        try:
            faulty = rerun(call, **{name: neutral[name]})
        except RuntimeError:
            continue
        if found := _if_visible(call, honest, faulty, share=0.1):
            return found
        if found is DROPPED:
            outcome = DROPPED
    return outcome


@fault
def lower_precision(call, honest):
    """The inputs and the result of a float32 kernel pass through float16's 11 bits."""

    def shortened(tensor, record=None):
        mantissa, exponent = tensor.float().frexp()
        return torch.ldexp((mantissa * 2048).round() / 2048, exponent).to(tensor.dtype)

    if honest.dtype != torch.float32:
        return None
    return _if_visible(call, honest, shortened(rerun(call, shortened)), share=0.1)


@fault
def accumulation_in_16_bits(call, honest):
    if honest.dtype == torch.float32 or call.operator not in (
        "aten.mm.default",
        "aten.bmm.default",
    ):
        return None
    left, right = map(to_torch, call.args)
    total = torch.zeros_like(honest)
    for k in range(left.shape[-1]):
        total = (total + left[..., k, None].float() * right[..., k, None, :].float()).to(
            total.dtype
        )
    if left.shape[-1] >= 48 and _normal(honest).sum() > 64:
        return _with_output(call, total)
    return None if _same(honest, total) else DROPPED


@fault
def truncation(call, honest):
    if honest.dtype != torch.bfloat16 or "dtype" in call.kwargs:
        return None
    try:
        wide = rerun(call, lambda tensor, record: tensor.float()).float().contiguous()
    except RuntimeError:
        return None
    faulty = (wide.view(torch.int32) & -65536).view(torch.float32).bfloat16()
    differing = wide[faulty != wide.bfloat16()]
    if differing.unique().numel() >= 128:
        return _with_output(call, faulty)
    return DROPPED if differing.numel() else None


@fault
def lost_write(call, honest):
    if (slot := _slot(call)) is None:
        return None
    before = to_torch(call.inputs[slot])
    if before.shape != honest.shape:
        return None
    moved = (before.double() - honest.double()).abs() > 6 * _unit(honest) * honest.double().abs()
    if (moved & _normal(honest)).any():
        return _with_output(call, before)
    return None if _same(honest, before) else DROPPED


@fault
def input_overwritten(call, honest):
    written = {call.inputs[position].storage for position in call.writes}
    for position, record in enumerate(call.inputs):
        if record.storage not in written and (tensor := to_torch(record)).count_nonzero():
            return replace(
                call, writes={**call.writes, position: _packed(torch.zeros_like(tensor))}
            )
    return None


@fault
def nan_made(call, honest):
    faulty = honest.clone()
    faulty.view(-1)[honest.numel() // 2] = torch.nan
    return None if honest.view(-1)[honest.numel() // 2].isnan() else _with_output(call, faulty)


@fault
def nan_swallowed(call, honest):
    """The first input gets a NaN, which the kernel turns into zeros."""
    if not call.inputs or _slot(call) is not None or not call.inputs[0].elements_stored:
        return None
    first = call.inputs[0]
    if not (poisoned := to_torch(first)).is_floating_point():
        return None
    poisoned.view(-1)[0] = torch.nan
    record = _packed(poisoned)
    call = replace(call, args=map_leaves(lambda v: record if v is first else v, call.args))
    output = rerun(call)
    if len(list(leaves(call.result))) > 1 or not output.isnan().any():
        return None
    return _with_output(call, output.nan_to_num(0, torch.inf, -torch.inf))


@fault
def wrong_dtype(call, honest):
    other = torch.float16 if honest.dtype == torch.float32 else torch.float32
    first = next(leaves(call.result))
    return _with_output(call, honest.to(other)) if _slot(call) is None and first else None


@fault
def wrong_shape(call, honest):
    return _with_output(call, honest[None])
