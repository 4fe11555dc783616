"""What an API asks of its arguments beyond their range. Each entry mends generated tensors.

An entry is named without kind or trailing underscore, and changes the tensors in place.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from probe_proto.call import leaves
from probe_server.run_ut.generation import with_true_count


@dataclass(frozen=True)
class Draft:
    """A call's arguments, before its generated tensors are repaired."""

    args: list[Any]
    kwargs: dict[str, Any]
    generated: set[int]  # By `id`. A recorded tensor is never changed.
    output_shape: tuple[int, ...] | None
    source: torch.Generator

    def value(self, position: int, keyword: str, default: Any = None) -> Any:
        given = position < len(self.args)
        return self.args[position] if given else self.kwargs.get(keyword, default)

    def tensor(self, position: int, keyword: str) -> torch.Tensor | None:
        value = self.value(position, keyword)
        return value if id(value) in self.generated and value.numel() else None


Repair = Callable[[Draft], None]


def repair(operator: str, draft: Draft) -> None:
    bare = operator.rpartition(".")[2]
    mend = _REPAIRS.get(bare if bare.endswith("__") else bare.removesuffix("_"))
    if mend is not None and draft.generated:
        mend(draft)


def _targets(draft: Draft) -> None:
    """The range runs from the ignored index to a class, and what lies between is neither."""
    scores, target = draft.value(0, "input"), draft.tensor(1, "target")
    if target is None or target.is_floating_point():
        return
    classes = scores.shape[min(1, scores.dim() - 1)]
    ignored = draft.value(4, "ignore_index", -100)
    if target.min() == target.max():
        return
    has_ignored = ignored in (int(target.min()), int(target.max()))
    target.copy_(torch.randint(classes, target.shape, generator=draft.source))
    if has_ignored:
        target.view(-1)[1::4] = ignored


def _selection(draft: Draft) -> None:
    """A lone mask selects as many elements as the output, or the assigned values, have."""
    source, index = draft.args[0], list(leaves(draft.value(1, "indices")))
    masks = [i for i in index if isinstance(i, torch.Tensor)]
    if len(masks) != 1 or masks[0].dtype != torch.bool or id(masks[0]) not in draft.generated:
        return
    mask, values = masks[0], draft.value(2, "values")
    if not mask.numel() or not source.numel():
        return
    sizes = values.shape if isinstance(values, torch.Tensor) else draft.output_shape or ()
    for count in (size for size in sizes if size <= mask.numel()):
        mask.copy_(with_true_count(tuple(mask.shape), count, draft.source))
        selected = source[tuple(index)].shape
        if isinstance(values, torch.Tensor):
            if all(a in (1, b) for a, b in zip(values.shape[::-1], selected[::-1], strict=False)):
                return
        elif tuple(selected) == draft.output_shape:
            return


def _masked_scatter(draft: Draft) -> None:
    """It may not select more elements than the source has."""
    if (mask := draft.tensor(1, "mask")) is not None:
        copies = max(draft.args[0].numel() // mask.numel(), 1)
        count = min(int(mask.sum()), draft.value(2, "source").numel() // copies)
        mask.copy_(with_true_count(tuple(mask.shape), count, draft.source))


def _repeats(draft: Draft) -> None:
    """They add up to `output_size`."""
    repeats, total = draft.tensor(1, "repeats"), draft.kwargs.get("output_size")
    if repeats is not None and repeats.numel() > 1 and total is not None:
        places = torch.randint(len(repeats), (total,), generator=draft.source)
        repeats.copy_(places.bincount(minlength=len(repeats)))


def _sorted(position: int, keyword: str, descending: bool = False) -> Repair:
    def mend(draft: Draft) -> None:
        if (tensor := draft.tensor(position, keyword)) is not None:
            tensor.copy_(tensor.sort(descending=descending).values)

    return mend


def _sorted_sequence(draft: Draft) -> None:
    if (sorter := draft.tensor(len(draft.args), "sorter")) is not None:
        sorter.copy_(draft.args[0].argsort())
    else:
        _sorted(0, "sorted_sequence")(draft)


def _divisor(draft: Draft) -> None:
    """An integer division by zero is an error."""
    if (divisor := draft.tensor(1, "other")) is not None and not divisor.is_floating_point():
        divisor.masked_fill_(divisor == 0, 1)


def _definite(draft: Draft) -> None:
    if (matrix := draft.tensor(0, "input")) is not None:
        wide = matrix.to(torch.complex128 if matrix.is_complex() else torch.float64)
        scale = float(wide.abs().max()) or 1.0
        square = wide @ wide.mH / (scale * matrix.shape[-1])
        matrix.copy_((square + scale * torch.eye(matrix.shape[-1])) / 2)


def _visible(position: int, keyword: str, seen: bool) -> Repair:
    """A row that sees no key has no agreed result."""

    def mend(draft: Draft) -> None:
        mask = draft.tensor(position, keyword)
        if mask is not None and mask.dim() and not mask.is_floating_point():
            mask[..., 0] = seen

    return mend


def _fused_attention(draft: Draft) -> None:
    """The kernel may follow the sparse mode or the band in place of the mask, so they agree."""
    if (mask := draft.tensor(7, "atten_mask")) is None or mask.dim() < 2:
        return
    mode, ahead = draft.value(16, "sparse_mode", 0), draft.value(11, "next_tockens", math.inf)
    behind, full = draft.value(10, "pre_tockens", math.inf), torch.ones_like(mask)
    if mode in (2, 3, 4):
        mask.copy_(full.triu(1))
    elif mode == 0 and min(ahead, behind) < max(mask.shape[-2:]):
        size = max(mask.shape[-2:])
        mask.copy_(full.triu(min(ahead, size) + 1) | full.tril(-min(behind, size) - 1))
    else:
        mask[..., 0] = False


def _group_list(draft: Draft) -> None:
    """Cumulative ends by default, and otherwise sizes that add up to no more than the rows."""
    if (groups := draft.tensor(len(draft.args), "group_list")) is None or groups.dim() != 1:
        return
    if draft.kwargs.get("group_list_type"):
        first = next(leaves(draft.args[0]))
        groups.fill_(first.shape[-1 if draft.kwargs.get("group_type") == 2 else 0] // len(groups))
    else:
        groups.copy_(groups.sort().values)


def _each(names: str, mend: Repair) -> dict[str, Repair]:
    return dict.fromkeys(names.split(), mend)


_REPAIRS: dict[str, Repair] = {
    **_each("cross_entropy nll_loss npu_cross_entropy_loss", _targets),
    **_each("__getitem__ __setitem__ index_put", _selection),
    "masked_scatter": _masked_scatter,
    "repeat_interleave": _repeats,
    "searchsorted": _sorted_sequence,
    "bucketize": _sorted(1, "boundaries"),
    "tensor_split": _sorted(1, "tensor_indices_or_sections"),
    "embedding_bag": _sorted(2, "offsets"),
    **_each("grouped_mm _grouped_mm", _sorted(2, "offs")),
    "_pack_padded_sequence": _sorted(1, "lengths", descending=True),
    **_each("div divide floor_divide remainder fmod", _divisor),
    **_each("__floordiv__ __ifloordiv__ __mod__ __imod__", _divisor),
    **_each("cholesky cholesky_ex", _definite),
    "scaled_dot_product_attention": _visible(3, "attn_mask", seen=True),
    "multi_head_attention_forward": _visible(16, "attn_mask", seen=False),
    "npu_scaled_masked_softmax": _visible(1, "mask", seen=False),
    "npu_fusion_attention": _fused_attention,
    "npu_grouped_matmul": _group_list,
}
