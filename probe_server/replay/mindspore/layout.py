"""APIs that move, pick or make elements."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from probe_proto.call import leaves, map_leaves
from probe_server.replay.mindspore.meaning import (
    ALL,
    Compute,
    Only,
    also_in_place,
    as_tensor,
    by_name,
    in_order,
    means,
    plain,
)
from probe_server.replay.reference import takes
from probe_server.replay.rule import NotJudged
from probe_server.replay.schemas import Arguments

_ONE = takes("input")
_UNMASKED = "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"


def _listed(value: Any) -> list[int]:
    """A shape may come as numbers, as one sequence or as a tensor."""
    return list(leaves(map_leaves(plain, value)))


def _with_list(function: Callable[..., Any]) -> Compute:
    return lambda a: function(a.input, _listed(list(a.values())[1]))


def _permute(a: Arguments) -> Any:
    """With no axes it reverses them all."""
    return a.input.permute(_listed(a.dims) or list(range(a.input.dim()))[::-1])


def _squeeze(a: Arguments) -> Any:
    axes = [axis for axis in _listed(a.dim) if axis is not None]
    return a.input.squeeze(axes) if axes else a.input.squeeze()


def _flatten(a: Arguments) -> Any:
    return a.input.flatten(a.start_dim, a.end_dim) if a.input.dim() > 1 else a.input.reshape(-1)


def _index(a: Arguments) -> Any:
    def widened(leaf: Any) -> Any:
        return leaf.long() if torch.is_tensor(leaf) and leaf.dtype != torch.bool else leaf

    if any(isinstance(leaf, slice) and (leaf.step or 1) < 0 for leaf in leaves(a.index)):
        raise NotJudged("the template does not cover a slice that runs backwards")
    return map_leaves(widened, a.index)


def _set_item(a: Arguments) -> Any:
    value = a.value.to(a.input.dtype) if torch.is_tensor(a.value) else a.value
    changed = a.input.clone()
    changed[_index(a)] = value
    return changed


def _take_rows(a: Arguments) -> Any:
    """`ops.gather` is NumPy's `take`, and not PyTorch's `gather`."""
    axis = int(plain(a.dim)) % a.input.dim()
    index = as_tensor(a.input_indices).long()
    if ((index < 0) | (index >= a.input.shape[axis])).any():
        raise NotJudged("an index is out of range, for which no value is specified")
    shape = (*a.input.shape[:axis], *index.shape, *a.input.shape[axis + 1 :])
    return a.input.index_select(axis, index.flatten()).reshape(shape)


def _embed(a: Arguments) -> Any:
    return functional.embedding(a.input.long(), a.weight, a.padding_idx)


def _one_hot(a: Arguments) -> Any:
    hot = a.indices[..., None] == torch.arange(plain(a.depth))
    return torch.where(hot, as_tensor(a.on_value), as_tensor(a.off_value)).movedim(-1, a.axis)


def _strided_slice(a: Arguments) -> Any:
    steps = zip(*(_listed(a[key]) for key in ("begin", "end", "strides")), strict=True)
    return a.input[_index(Arguments(index=tuple(slice(*step) for step in steps)))]


def _slice(a: Arguments) -> Any:
    stretches = zip(_listed(a.begin), _listed(a.size), strict=True)
    return a.input[tuple(slice(at, None if n == -1 else at + n) for at, n in stretches)]


def _along(function: Callable[..., Any]) -> Compute:
    """For functions of an axis and an index, which may be 32 bits wide."""
    return lambda a: function(*a.replaced(index=a.index.long()).values())


def _filled(value: Any) -> Compute:
    def compute(a: Arguments) -> Any:
        filler = plain(a.get("fill_value", value))
        if "input" in a:
            return torch.full_like(a.input, filler, dtype=a.dtype)
        return torch.full(_listed(a.size), filler, dtype=a.dtype)

    return compute


def _arange(a: Arguments) -> Any:
    start, end = (0, a.start) if a.end is None else (a.start, a.end)
    return torch.arange(plain(start), plain(end), plain(a.step), dtype=a.dtype)


_ROWS = takes("input input_indices dim", batch_dims=Only(0))
_AT = takes("input dim index")
_FLATTENING = {"order": Only("C"), "start_dim": 0, "end_dim": -1}
_NEW = takes("input size", dtype=None)
_LIKE = takes("input", dtype=None)
_FIXED = {"constants": ("input",)}
_HOT: dict[str, Any] = {"compute": _one_hot, "constants": ("on_value", "off_value")}

MEANINGS = [
    *means(
        f"{ALL}.reshape Tensor.view Primitive.Reshape",
        takes("input shape"),
        _with_list(torch.reshape),
        applies=lambda a: not any(isinstance(size, torch.dtype) for size in leaves(a.shape)),
        variadic=True,
    ),
    *means("Tensor.view_as|reshape_as", takes("input other"), in_order(torch.Tensor.reshape_as)),
    *means(
        "Mint|Tensor.transpose",
        takes("input dim0 dim1"),
        in_order(torch.transpose),
        # MindSpore too takes two numbers as a swap, even for a matrix.
        applies=lambda a: isinstance(a.dim1, int),
    ),
    *means(f"{ALL}.swapaxes", takes("input axis0 axis1"), in_order(torch.transpose)),
    *means(
        f"{ALL}.permute Functional|Tensor.transpose Primitive.Transpose",
        takes("input", dims=()),
        _permute,
        variadic=True,
    ),
    *means(f"{ALL}.t", _ONE, in_order(torch.t)),
    *means(f"{ALL}.squeeze", takes("input", dim=None), _squeeze, variadic=True),
    *means("Primitive.Squeeze", takes("input dim"), _squeeze),
    *means(
        f"{ALL}.unsqueeze Functional|Tensor.expand_dims Primitive.ExpandDims",
        takes("input dim"),
        lambda a: a.input.unsqueeze(plain(a.dim)),
    ),
    *means(
        "Mint|Tensor.flatten",
        takes("input", start_dim=0, end_dim=-1),
        _flatten,
        applies=lambda a: isinstance(a.start_dim, int),
    ),
    *means("Tensor.flatten", takes("input", **_FLATTENING), _flatten),
    *means("Functional.flatten", takes("input", **_FLATTENING | {"start_dim": 1}), _flatten),
    *means("Primitive.Flatten", _ONE, lambda a: a.input.reshape(len(a.input), -1)),
    *means(
        f"{ALL}.broadcast_to Tensor.expand Primitive.BroadcastTo",
        takes("input shape"),
        _with_list(torch.Tensor.expand),
        variadic=True,
    ),
    *means("Tensor.expand_as", takes("input other"), in_order(torch.Tensor.expand_as)),
    *means("Mint|Tensor.clone Tensor.copy|contiguous", _ONE, in_order(torch.clone)),
    *means(
        f"{ALL}.tile Tensor.repeat Primitive.Tile",
        takes("input dims"),
        _with_list(torch.tile),
        variadic=True,
    ),
    *means(
        f"{ALL}.repeat_interleave",
        takes("input repeats", dim=None, output_size=None),
        by_name(torch.repeat_interleave),
        applies=lambda a: not isinstance(a.repeats, tuple | list),
    ),
    *means("Mint|Functional.cat|concat", takes("tensors", dim=0), in_order(torch.cat)),
    *means("Primitive.Concat", takes("tensors dim"), in_order(torch.cat)),
    *means("Mint|Functional.stack", takes("tensors", dim=0), in_order(torch.stack)),
    *means("Primitive.Stack", takes("tensors dim"), in_order(torch.stack)),
    *means(f"{ALL}.split", takes("input split_size_or_sections", dim=0), in_order(torch.split)),
    *means(f"{ALL}.chunk", takes("input chunks", dim=0), in_order(torch.chunk)),
    *means(
        "Primitive.Split",
        takes("input dim output_num"),
        lambda a: a.input.chunk(a.output_num, a.dim),
    ),
    *means(f"{ALL}.unbind Functional.unstack", takes("input", dim=0), in_order(torch.unbind)),
    *means(f"{ALL}.narrow", takes("input dim start length"), in_order(torch.narrow)),
    *means(f"{ALL}.flip", takes("input dims"), _with_list(torch.flip)),
    *means("Functional.reverse Primitive.ReverseV2", takes("input dim"), _with_list(torch.flip)),
    *means(
        f"{ALL}.roll",
        takes("input shifts", dims=None),
        lambda a: a.input.roll(a.shifts, () if a.dims is None else a.dims),
    ),
    *means(f"{ALL}.tril", takes("input", diagonal=0), in_order(torch.tril)),
    *means(f"{ALL}.triu", takes("input", diagonal=0), in_order(torch.triu)),
    *means("Primitive.Tril", takes("input diagonal"), in_order(torch.tril)),
    *means("Primitive.Triu", takes("input diagonal"), in_order(torch.triu)),
    *means("Functional.slice Primitive.Slice", takes("input begin size"), _slice),
    *means(
        "Functional.strided_slice",
        takes("input begin end strides", **dict.fromkeys(_UNMASKED.split(), Only(0))),
        _strided_slice,
    ),
    *means(
        "Primitive.StridedSlice",
        takes(f"input begin end strides {_UNMASKED}"),
        _strided_slice,
        applies=lambda a: not any(a[mask] for mask in _UNMASKED.split()),
    ),
    *means("Tensor.__getitem__", takes("input index"), lambda a: a.input[_index(a)]),
    *means("Tensor.__setitem__", takes("input index value"), _set_item, in_place=True),
    *means(
        "Mint|Tensor.gather Functional.gather_d Functional|Tensor.gather_elements"
        " Primitive.GatherD",
        _AT,
        _along(torch.gather),
        applies=lambda a: isinstance(a.dim, int),
    ),
    *means("Functional|Tensor.gather", _ROWS, _take_rows),
    *means(
        "Primitive.Gather",
        takes("input input_indices dim batch_dims"),
        _take_rows,
        applies=lambda a: not a.batch_dims,
    ),
    *means(f"{ALL}.index_select", _AT, _along(torch.index_select)),
    *also_in_place(
        "Tensor.scatter_", means(f"{ALL}.scatter", _AT | takes("src"), _along(torch.scatter))
    ),
    *means("Mint|Tensor.scatter_add", _AT | takes("src"), _along(torch.scatter_add)),
    *means(
        "MintFunctional|Functional.embedding Primitive.Embedding",
        takes(
            "input weight",
            padding_idx=None,
            max_norm=Only(None),
            norm_type=2.0,
            scale_grad_by_freq=Only(False),
        ),
        _embed,
    ),
    *means("Functional.one_hot", takes("indices depth", on_value=1, off_value=0, axis=-1), **_HOT),
    *means("Primitive.OneHot", takes("indices depth on_value off_value axis"), **_HOT),
    *means(
        "MintFunctional.one_hot",
        takes("tensor", num_classes=-1),
        lambda a: functional.one_hot(a.tensor.long(), a.num_classes),
    ),
    *means(
        "Mint|Functional.where Functional.select Primitive.Select",
        takes("condition input other"),
        in_order(torch.where),
    ),
    *means(
        "Tensor.where",
        takes("input condition other"),
        lambda a: torch.where(a.condition, a.input, a.other),
    ),
    *also_in_place(
        "Tensor.masked_fill_",
        means(
            "Functional|Tensor.masked_fill Primitive.MaskedFill",
            takes("input mask value"),
            lambda a: torch.where(a.mask, as_tensor(a.value).to(a.input.dtype), a.input),
        ),
    ),
    *means(f"{ALL}.masked_select", takes("input mask"), in_order(torch.masked_select)),
    *means(
        "Tensor.copy_",
        takes("input src", non_blocking=Only(False)),
        lambda a: a.src.to(a.input.dtype).expand_as(a.input),
        constants=("input",),
        in_place=True,
    ),
    *means("Mint|Functional.zeros", takes("size", dtype=None), _filled(0.0)),
    *means("Mint|Functional.ones", takes("size", dtype=None), _filled(1.0)),
    *means("Mint|Functional.full", takes("size fill_value", dtype=None), _filled(None)),
    *means("Mint|Functional.zeros_like Primitive.ZerosLike", _LIKE, _filled(0), **_FIXED),
    *means("Mint|Functional.ones_like Primitive.OnesLike", _LIKE, _filled(1), **_FIXED),
    *means(
        "Mint|Functional.full_like", takes("input fill_value", dtype=None), _filled(None), **_FIXED
    ),
    *means("Tensor.new_zeros", _NEW, lambda a: a.input.new_zeros(a.size, dtype=a.dtype), **_FIXED),
    *means("Tensor.new_ones", _NEW, lambda a: a.input.new_ones(a.size, dtype=a.dtype), **_FIXED),
    *means(
        "Functional.fill",
        takes("type shape value"),
        lambda a: torch.full(plain(a.shape), plain(a.value), dtype=a.type),
    ),
    *means(
        "Mint|Functional.eye",
        takes("n", m=None, dtype=None),
        lambda a: torch.eye(a.n, a.n if a.m is None else a.m, dtype=a.dtype),
    ),
    *means("Mint|Functional.arange", takes("", start=0, end=None, step=1, dtype=None), _arange),
]
