"""Ascend's chips, and the one table of what their kernels do otherwise than the CPU's.

An entry restates a replay as the device means it. Each source is a file in the repository named:
op-plugin at 517f2e7d, or CANN's ops-nn at e5c3fa932 and ops-transformer at c29bc10.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from probe_proto.call import Call, Tensor, leaves
from probe_server.replay import formats, pooling_ties
from probe_server.replay.replay import Replay
from probe_server.replay.rule import ignoring
from probe_server.replay.schemas import Arguments

# A `chip` flag for a record that does not say what kind of device it is from.
MAYBE_NPU = "?"
_SWITCHES = (
    "compatible_impl", "jit_compile", "saturation", "matmul_fp32", "conv_fp32", "deterministic",
)  # fmt: skip
# `Ascend910B` with no digit after it is one of the first 910s, and not a 910B1.
_FIRST_910 = re.compile(r"Ascend910(Premium|Pro)?[AB]")
_BEFORE_950 = re.compile(r"Ascend[39]10")
_INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Chip:
    """The chip that a call ran on, and its switches. What the call does not tell is None."""

    flags: Mapping[str, str]

    @staticmethod
    def of(call: Call) -> "Chip | None":
        """Return the chip of `call`, or None if it did not run on an NPU."""
        if "chip" in call.precision or "jit_compile" in call.precision:
            return Chip(call.precision)
        tensors = (v for v in leaves([call.inputs, call.result]) if isinstance(v, Tensor))
        return Chip(call.precision) if any(t.device.startswith("npu") for t in tensors) else None

    @property
    def is_surely_npu(self) -> bool:
        return self.flags.get("chip") != MAYBE_NPU

    @property
    def name(self) -> str:
        return self.flags.get("chip", "") if self.is_surely_npu else ""

    @property
    def switches(self) -> dict[str, str]:
        return {key: self.flags[key] for key in _SWITCHES if key in self.flags}

    def has(self, switch: str) -> bool:
        return self.flags.get(switch) == "true"

    @property
    def is_surely_first_910(self) -> bool:
        return bool(_FIRST_910.fullmatch(self.name))

    @property
    def is_before_950(self) -> bool | None:
        return bool(_BEFORE_950.match(self.name)) if self.name else None

    @property
    def has_own_forms(self) -> bool | None:
        """Whether torch_npu runs the kernels that its `compatible_impl` switch would replace."""
        # The switch does not reach the kernels that are compiled just in time.
        if self.has("compatible_impl") and not self.has("jit_compile"):
            return False
        return self.is_before_950


@dataclass(frozen=True)
class Habit:
    """A documented way in which some chips compute these operators."""

    operators: str  # Kernels and whole APIs, by their bare names.
    # Whether a chip has it. With None, a call may be in this form or in PyTorch's.
    on: Callable[[Chip], bool | None]
    restate: Callable[[Replay], Replay | None]  # None if it makes no difference to the call.
    source: str
    # For one that changes the user's numbers: what it is, and the way out.
    warning: str = ""


class Reading(NamedTuple):
    """One way in which a call may be right."""

    replay: Replay
    warning: str = ""


def readings(call: Call, replay: Replay) -> list[Reading]:
    """Return the forms that the chip may have used. The first has no warning."""
    found = [Reading(replay)]
    # MindSpore's templates know its own conventions.
    for habit in () if call.framework else _by_operator().get(replay.name.removesuffix("_"), ()):
        chip = Chip.of(call)
        has = habit.on(chip) if chip else habit.on is _any_device
        if has is False:
            continue
        earlier, found = found, []
        for reading in earlier:
            restated = habit.restate(reading.replay)
            # A result that is what the user asked for is right on any chip.
            if restated is None or has is None or habit.warning:
                found.append(reading)
            if restated is not None:
                found.append(Reading(restated, habit.warning or reading.warning))
    return found


def _any_device(chip: Chip) -> bool:
    return True


def _any_npu(chip: Chip) -> bool:
    return True


def _may_have_mask(chip: Chip) -> bool:
    """A call shows whether it has one, so there is no doubt even where the chip is not known."""
    return chip.has_own_forms is not False


def _given(replay: Replay, **arguments: Any) -> Replay:
    return replace(replay, arguments=replay.arguments.replaced(**arguments))


def _ruled(replay: Replay, **rule: Any) -> Replay:
    return replace(replay, rule=replace(replay.rule, **rule))


def _tanh_gelu(replay: Replay) -> Replay | None:
    asks_for_erf = replay.arguments.get("approximate") == "none"
    return _given(replay, approximate="tanh") if asks_for_erf else None


def _product_into_tanh_gelu(replay: Replay) -> Replay | None:
    def kernel(a: Arguments) -> torch.Tensor:
        product = torch.addmm(a.self, a.mat1, a.mat2, beta=a.beta, alpha=a.alpha)
        return torch.nn.functional.gelu(product, approximate="tanh")

    return replace(replay, kernel=kernel) if replay.arguments.get("use_gelu") else None


def _saving_variance(replay: Replay) -> Replay | None:
    def kernel(a: Arguments) -> list[Any]:
        outputs, x = list(leaves(replay.kernel(a))), a.tensors()[0]
        outputs[2] = x.to(outputs[2].dtype).var([0, *range(2, x.dim())], correction=0)
        return outputs

    a = replay.arguments
    is_forward = "#incoming" not in a
    return replace(replay, kernel=kernel) if a.get("training", a.get("#5")) and is_forward else None


def _reading_variance(replay: Replay) -> Replay | None:
    def kernel(a: Arguments) -> Any:
        return replay.kernel(a.replaced(save_invstd=(a.save_invstd + a.eps).rsqrt()))

    a = replay.arguments
    reads = a.get("train") and a.get("save_invstd") is not None
    return replace(replay, kernel=kernel) if reads else None


def _is_mask(indices: torch.Tensor | None, values: torch.Tensor | None) -> bool:
    if indices is None or values is None:
        return False
    return indices.dtype not in _INDEX_DTYPES or indices.shape != values.shape


def _returning_mask(replay: Replay, whole: bool) -> Replay | None:
    outputs = [output.actual for output in replay.outputs]
    if whole == ("self" in replay.arguments) or "#incoming" in replay.arguments:
        return None
    if len(outputs) != 2 or not _is_mask(outputs[1], outputs[0]):
        return None
    return _ruled(replay, invariant=None, unjudged=ignoring(1))


def _reading_mask(replay: Replay) -> Replay | None:
    a, dimensions = replay.arguments, 3 if "3d" in replay.name else 2
    if not _is_mask(a.indices, a.grad_output):
        return None
    return _ruled(
        replay,
        prepare=partial(pooling_ties.with_choices, dimensions),
        reference=partial(pooling_ties.gradient, replay.kernel),
        follows_ties=True,
        sum=None,
    )


def _reading_narrow_indices(replay: Replay) -> Replay | None:
    indices = replay.arguments.get("indices")
    if indices is None or indices.dtype != torch.int32:
        return None
    return _given(replay, indices=indices.long())


def _in_float16(replay: Replay) -> Replay | None:
    if replay.working_dtype != torch.float32:
        return None
    narrowed = replay.arguments.mapped_floats(partial(formats.rounded, dtype=torch.float16))
    return replace(replay, arguments=narrowed, working_dtype=torch.float16)


def _without_unweighted_rows(replay: Replay) -> Replay | None:
    a = replay.arguments
    if a.get("probs") is None or a.permuted_tokens.isfinite().all():
        return None
    rows, named, is_zero = a.permuted_tokens, a.sorted_indices.flatten(), a.probs.flatten() == 0
    unread = named[is_zero & ~torch.isin(named, named[~is_zero])].long()
    return _given(replay, permuted_tokens=rows.index_fill(0, unread[unread < len(rows)], 0))


def _after_overflow(replay: Replay) -> Replay | None:
    """No call shows the device's overflow flag. A kernel compiled just in time adds 1."""
    saturates = replay.precision.get("saturation") == "true"
    if not saturates and all(grad.isfinite().all() for grad in replay.arguments.self):
        return None
    adds = replay.precision.get("jit_compile") == "true"
    return _ruled(replay, reference=lambda a: [a.self, a.found_inf * adds + 1])


def _without_buffer(replay: Replay) -> Replay | None:
    def kernel(a: Arguments) -> Any:
        return replay.kernel(a.replaced(buffer=(-a.self.abs()).exp()))

    return None if replay.arguments.buffer.numel() else replace(replay, kernel=kernel)


def _without_rows(replay: Replay) -> Replay | None:
    is_empty = len(replay.outputs) == 3 and not replay.arguments.tensors()[0].numel()
    return _ruled(replay, unjudged=ignoring(1, 2)) if is_empty else None


def _zeroing_infinite_loss(replay: Replay) -> Replay | None:
    def zeroed(a: Arguments, outputs: list[Any]) -> list[Any]:
        return [outputs[0].masked_fill(outputs[0] == math.inf, 0), outputs[1]]

    return _ruled(replay, invariant=zeroed) if replay.arguments.get("zero_infinity") else None


def _reading_padded_paths(replay: Replay) -> Replay:
    def prepare(a: Arguments, observed: list[Any]) -> Arguments:
        lengths = a.input_lengths, a.target_lengths
        loss, paths = torch._ctc_loss(a.log_probs.double(), a.targets, *lengths, a.blank)
        return a.replaced(
            log_alpha=a.log_alpha[..., : paths.shape[-1]].contiguous(),
            neg_log_likelihood=a.neg_log_likelihood.masked_fill(loss == math.inf, math.inf),
        )

    return _ruled(replay, prepare=prepare)


_POOLS = "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
_POOL_GRADIENTS = " ".join(f"{name}_backward" for name in _POOLS.split())
_SWITCH = "set TORCH_NPU_USE_COMPATIBLE_IMPL=1, where torch_npu has that switch"
_TANH_GELU = (
    "an NPU before the Ascend 950 computes GELU's tanh form where the erf form is asked for; "
    f"for the erf form, call torch_npu.npu_gelu, or {_SWITCH}"
)

HABITS = (
    Habit(
        "gelu gelu_backward",
        lambda chip: chip.has_own_forms,
        _tanh_gelu,
        "op-plugin: GeluOutKernelNpuOpApi.cpp, GeluBackwardKernelNpuOpApi.cpp, "
        "torch_npu-npu_gelu.md",
        warning=_TANH_GELU,
    ),
    Habit(
        "_addmm_activation",
        lambda chip: chip.has_own_forms,
        _product_into_tanh_gelu,
        "op-plugin: AddmmActivationOutKernelNpuOpApi.cpp",
        warning=_TANH_GELU,
    ),
    Habit(
        "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional",
        lambda chip: chip.is_before_950,
        _saving_variance,
        "ops-nn: aclnnBatchNorm.md",
    ),
    Habit(
        "native_batch_norm_backward",
        lambda chip: chip.is_before_950,
        _reading_variance,
        "ops-nn: aclnnBatchNormBackward.md, aclnn_batch_norm_backward.cpp",
    ),
    Habit(
        _POOLS,
        _may_have_mask,
        partial(_returning_mask, whole=False),
        "op-plugin: MaxPool2dWithIndicesKernelNpuOpApi.cpp, AdaptiveMaxPool2dKernelNpu.cpp, "
        "MaxPool3dWithIndicesKernelNpu.cpp",
    ),
    # A whole API has a second output only if the user asked for the indices.
    Habit(
        f"{_POOLS} max_pool1d max_pool2d max_pool3d max_pool1d_with_indices",
        _may_have_mask,
        partial(_returning_mask, whole=True),
        "op-plugin: MaxPool2dWithIndicesKernelNpuOpApi.cpp",
        warning="an NPU before the Ascend 950 returns a mask in place of a max pool's indices; "
        f"for indices, {_SWITCH}",
    ),
    Habit(
        _POOL_GRADIENTS, _may_have_mask, _reading_mask, "ops-nn: aclnnMaxPool2dWithMaskBackward.md"
    ),
    Habit(
        _POOL_GRADIENTS,
        _any_npu,
        _reading_narrow_indices,
        "op-plugin: MaxPool2dWithIndicesKernelNpuOpApi.cpp, "
        "MaxPool3dWithIndicesKernelNpuOpApi.cpp, AdaptiveMaxPool3dKernelNpuOpApi.cpp",
    ),
    # Only a chip that is known to be one gets this: elsewhere it would excuse a real fault.
    Habit(
        "max_pool2d max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d "
        "avg_pool2d_backward",
        lambda chip: chip.is_surely_first_910,
        _in_float16,
        "ops-nn: aclnnMaxPool2dWithMask.md, aclnnMaxPool2dWithMaskBackward.md, aclnnAvgPool2d.md, "
        "aclnnAvgPool2dBackward.md",
        warning="the first Ascend 910 pools float32 in float16; for float32, use a 910B or later",
    ),
    Habit(
        "npu_moe_token_unpermute _npu_moe_token_unpermute",
        lambda chip: None,
        _without_unweighted_rows,
        "ops-transformer: moe_token_unpermute.h",
    ),
    Habit(
        "_amp_foreach_non_finite_check_and_unscale",
        lambda chip: None if chip.has("saturation") or chip.has("jit_compile") else False,
        _after_overflow,
        "op-plugin: AmpForeachNonFiniteCheckAndUnscaleKernelNpuOpApi.cpp, "
        "AmpForeachNonFiniteCheckAndUnscaleKernelNpu.cpp",
    ),
    # A GPU's buffer is empty too.
    Habit(
        "log_sigmoid_backward", _any_device, _without_buffer, "op-plugin: LogSigmoidNpuOpApi.cpp"
    ),
    Habit("native_layer_norm", _any_npu, _without_rows, "op-plugin: LayerNormKernelNpuOpApi.cpp"),
    Habit("_ctc_loss", _any_npu, _zeroing_infinite_loss, "ops-nn: aclnnCtcLoss.md"),
    Habit(
        "_ctc_loss_backward", _any_npu, _reading_padded_paths, "op-plugin: KernelNpuOutputSize.cpp"
    ),
)


@cache
def _by_operator() -> dict[str, list[Habit]]:
    found: dict[str, list[Habit]] = {}
    for habit in HABITS:
        for name in habit.operators.split():
            found.setdefault(name, []).append(habit)
    return found
