"""APIs that move, pick, scatter or make elements."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from probe_proto.call import leaves, map_leaves
from probe_server.replay.mindspore.spec import (
    ALL,
    Only,
    Reference,
    also_in_place,
    api,
    as_tensor,
    by_name,
    in_order,
    plain,
)
from probe_server.replay.rule import takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_ONE = takes("input")
_UNMASKED = "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"
_UPDATES = takes("input indices updates")
_TWICE = "it writes one place twice, and either value may stay"


def _listed(value: Any) -> list[int]:
    """A shape may come as numbers, as one sequence or as a tensor."""
    return list(leaves(map_leaves(plain, value)))


def _with_list(function: Callable[..., Any]) -> Reference:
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


def _one_hot(a: Arguments) -> Any:
    hot = a.indices[..., None] == torch.arange(plain(a.depth))
    return torch.where(hot, as_tensor(a.on_value), as_tensor(a.off_value)).movedim(-1, a.axis)


def _strided_slice(a: Arguments) -> Any:
    steps = zip(*(_listed(a[key]) for key in ("begin", "end", "strides")), strict=True)
    return a.input[_index(Arguments(index=tuple(slice(*step) for step in steps)))]


def _slice(a: Arguments) -> Any:
    stretches = zip(_listed(a.begin), _listed(a.size), strict=True)
    return a.input[tuple(slice(at, None if n == -1 else at + n) for at, n in stretches)]


def _along(function: Callable[..., Any]) -> Reference:
    """For functions of an axis and an index, which may be 32 bits wide."""
    return lambda a: function(*a.replaced(index=a.index.long()).values())


def _filled(value: Any) -> Reference:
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
_HOT: dict[str, Any] = {"reference": _one_hot, "constants": ("on_value", "off_value")}


def _places(a: Arguments) -> tuple[torch.Tensor, ...]:
    return tuple(a.indices.long().unbind(-1))


def _update(a: Arguments) -> Any:
    rows = a.indices.reshape(-1, a.indices.shape[-1])
    if len(rows.unique(dim=0)) < len(rows):
        raise NotJudged(_TWICE)
    return a.input.index_put(_places(a), a.updates)


def _scatter_elements(a: Arguments) -> Any:
    places = a.indices.long() % a.input.shape[a.dim]
    if a.reduction == "add":
        return a.input.scatter_add(a.dim, places, a.updates)
    if (places.sort(a.dim).values.diff(dim=a.dim) == 0).any():
        raise NotJudged(_TWICE)
    return a.input.scatter(a.dim, places, a.updates)


def _sum_segments(a: Arguments) -> Any:
    """A negative id drops its row."""
    ids = a.segment_ids.long().flatten()
    rows = a.input.reshape(len(ids), *a.input.shape[a.segment_ids.dim() :])
    empty = rows.new_zeros(plain(a.num_segments), *rows.shape[1:])
    return empty.index_add(0, ids[ids >= 0], rows[ids >= 0])


def _reverse_sequences(a: Arguments) -> Any:
    """Only the first `seq_lengths` steps of each sequence are reversed."""
    value = a.input.movedim((a.batch_dim, a.seq_dim), (0, 1))
    steps, lengths = torch.arange(value.shape[1]), a.seq_lengths.long()[:, None]
    places = torch.where(steps < lengths, lengths - 1 - steps, steps)
    turned = value[torch.arange(len(value))[:, None], places]
    return turned.movedim((0, 1), (a.batch_dim, a.seq_dim))


SPECS = [
    *api(
        f"{ALL}.reshape Tensor.view Primitive.Reshape",
        takes("input shape"),
        _with_list(torch.reshape),
        applies=lambda a: not any(isinstance(size, torch.dtype) for size in leaves(a.shape)),
        variadic=True,
    ),
    *api("Tensor.view_as|reshape_as", takes("input other"), in_order(torch.Tensor.reshape_as)),
    *api(
        "Mint|Tensor.transpose",
        takes("input dim0 dim1"),
        in_order(torch.transpose),
        # MindSpore too takes two numbers as a swap, even for a matrix.
        applies=lambda a: isinstance(a.dim1, int),
    ),
    *api(f"{ALL}.swapaxes", takes("input axis0 axis1"), in_order(torch.transpose)),
    *api(
        f"{ALL}.permute Functional|Tensor.transpose Primitive.Transpose",
        takes("input", dims=()),
        _permute,
        variadic=True,
    ),
    *api(f"{ALL}.t", _ONE, in_order(torch.t)),
    *api(f"{ALL}.squeeze", takes("input", dim=None), _squeeze, variadic=True),
    *api("Primitive.Squeeze", takes("input dim"), _squeeze),
    *api(
        f"{ALL}.unsqueeze Functional|Tensor.expand_dims Primitive.ExpandDims",
        takes("input dim"),
        lambda a: a.input.unsqueeze(plain(a.dim)),
    ),
    *api(
        "Mint|Tensor.flatten",
        takes("input", start_dim=0, end_dim=-1),
        _flatten,
        applies=lambda a: isinstance(a.start_dim, int),
    ),
    *api("Tensor.flatten", takes("input", **_FLATTENING), _flatten),
    *api("Functional.flatten", takes("input", **_FLATTENING | {"start_dim": 1}), _flatten),
    *api("Primitive.Flatten", _ONE, lambda a: a.input.reshape(len(a.input), -1)),
    *api(
        f"{ALL}.broadcast_to Tensor.expand Primitive.BroadcastTo",
        takes("input shape"),
        _with_list(torch.Tensor.expand),
        variadic=True,
    ),
    *api("Tensor.expand_as", takes("input other"), in_order(torch.Tensor.expand_as)),
    *api("Mint|Tensor.clone Tensor.copy|contiguous", _ONE, in_order(torch.clone)),
    *api(
        f"{ALL}.tile Tensor.repeat Primitive.Tile",
        takes("input dims"),
        _with_list(torch.tile),
        variadic=True,
    ),
    *api(
        f"{ALL}.repeat_interleave",
        takes("input repeats", dim=None, output_size=None),
        by_name(torch.repeat_interleave),
        applies=lambda a: not isinstance(a.repeats, tuple | list),
    ),
    *api("Mint|Functional.cat|concat", takes("tensors", dim=0), in_order(torch.cat)),
    *api("Primitive.Concat", takes("tensors dim"), in_order(torch.cat)),
    *api("Mint|Functional.stack", takes("tensors", dim=0), in_order(torch.stack)),
    *api("Primitive.Stack", takes("tensors dim"), in_order(torch.stack)),
    *api(f"{ALL}.split", takes("input split_size_or_sections", dim=0), in_order(torch.split)),
    *api(f"{ALL}.chunk", takes("input chunks", dim=0), in_order(torch.chunk)),
    *api(
        "Primitive.Split",
        takes("input dim output_num"),
        lambda a: a.input.chunk(a.output_num, a.dim),
    ),
    *api(f"{ALL}.unbind Functional.unstack", takes("input", dim=0), in_order(torch.unbind)),
    *api(f"{ALL}.narrow", takes("input dim start length"), in_order(torch.narrow)),
    *api(f"{ALL}.flip", takes("input dims"), _with_list(torch.flip)),
    *api("Functional.reverse Primitive.ReverseV2", takes("input dim"), _with_list(torch.flip)),
    *api(
        f"{ALL}.roll",
        takes("input shifts", dims=None),
        lambda a: a.input.roll(a.shifts, () if a.dims is None else a.dims),
    ),
    *api(f"{ALL}.tril", takes("input", diagonal=0), in_order(torch.tril)),
    *api(f"{ALL}.triu", takes("input", diagonal=0), in_order(torch.triu)),
    *api("Primitive.Tril", takes("input diagonal"), in_order(torch.tril)),
    *api("Primitive.Triu", takes("input diagonal"), in_order(torch.triu)),
    *api("Functional.slice Primitive.Slice", takes("input begin size"), _slice),
    *api(
        "Functional.strided_slice",
        takes("input begin end strides", **dict.fromkeys(_UNMASKED.split(), Only(0))),
        _strided_slice,
    ),
    *api(
        "Primitive.StridedSlice",
        takes(f"input begin end strides {_UNMASKED}"),
        _strided_slice,
        applies=lambda a: not any(a[mask] for mask in _UNMASKED.split()),
    ),
    *api("Tensor.__getitem__", takes("input index"), lambda a: a.input[_index(a)]),
    *api("Tensor.__setitem__", takes("input index value"), _set_item, in_place=True),
    *api(
        "Mint|Tensor.gather Functional.gather_d Functional|Tensor.gather_elements"
        " Primitive.GatherD",
        _AT,
        _along(torch.gather),
        applies=lambda a: isinstance(a.dim, int),
    ),
    *api("Functional|Tensor.gather", _ROWS, _take_rows),
    *api(
        "Primitive.Gather",
        takes("input input_indices dim batch_dims"),
        _take_rows,
        applies=lambda a: not a.batch_dims,
    ),
    *api(f"{ALL}.index_select", _AT, _along(torch.index_select)),
    *also_in_place(
        "Tensor.scatter_", api(f"{ALL}.scatter", _AT | takes("src"), _along(torch.scatter))
    ),
    *api("Mint|Tensor.scatter_add", _AT | takes("src"), _along(torch.scatter_add)),
    *api(
        "MintFunctional|Functional.embedding Primitive.Embedding",
        takes(
            "input weight",
            padding_idx=None,
            max_norm=Only(None),
            norm_type=2.0,
            scale_grad_by_freq=Only(False),
        ),
        lambda a: functional.embedding(a.input.long(), a.weight, a.padding_idx),
    ),
    *api("Functional.one_hot", takes("indices depth", on_value=1, off_value=0, axis=-1), **_HOT),
    *api("Primitive.OneHot", takes("indices depth on_value off_value axis"), **_HOT),
    *api(
        "MintFunctional.one_hot",
        takes("tensor", num_classes=-1),
        lambda a: functional.one_hot(a.tensor.long(), a.num_classes),
    ),
    *api(
        "Mint|Functional.where Functional.select Primitive.Select",
        takes("condition input other"),
        in_order(torch.where),
    ),
    *api(
        "Tensor.where",
        takes("input condition other"),
        lambda a: torch.where(a.condition, a.input, a.other),
    ),
    *also_in_place(
        "Tensor.masked_fill_",
        api(
            "Functional|Tensor.masked_fill Primitive.MaskedFill",
            takes("input mask value"),
            lambda a: torch.where(a.mask, as_tensor(a.value).to(a.input.dtype), a.input),
        ),
    ),
    *api(f"{ALL}.masked_select", takes("input mask"), in_order(torch.masked_select)),
    *api(
        "Tensor.copy_",
        takes("input src", non_blocking=Only(False)),
        lambda a: a.src.to(a.input.dtype).expand_as(a.input),
        constants=("input",),
        in_place=True,
    ),
    *api("Mint|Functional.zeros", takes("size", dtype=None), _filled(0.0)),
    *api("Mint|Functional.ones", takes("size", dtype=None), _filled(1.0)),
    *api("Mint|Functional.full", takes("size fill_value", dtype=None), _filled(None)),
    *api("Mint|Functional.zeros_like Primitive.ZerosLike", _LIKE, _filled(0), **_FIXED),
    *api("Mint|Functional.ones_like Primitive.OnesLike", _LIKE, _filled(1), **_FIXED),
    *api(
        "Mint|Functional.full_like", takes("input fill_value", dtype=None), _filled(None), **_FIXED
    ),
    *api("Tensor.new_zeros", _NEW, lambda a: a.input.new_zeros(a.size, dtype=a.dtype), **_FIXED),
    *api("Tensor.new_ones", _NEW, lambda a: a.input.new_ones(a.size, dtype=a.dtype), **_FIXED),
    *api(
        "Functional.fill",
        takes("type shape value"),
        lambda a: torch.full(plain(a.shape), plain(a.value), dtype=a.type),
    ),
    *api(
        "Mint|Functional.eye",
        takes("n", m=None, dtype=None),
        lambda a: torch.eye(a.n, a.n if a.m is None else a.m, dtype=a.dtype),
    ),
    *api("Mint|Functional.arange", takes("", start=0, end=None, step=1, dtype=None), _arange),
    *api(
        "Functional.gather_nd Primitive.GatherNd",
        takes("input indices"),
        lambda a: a.input[_places(a)],
    ),
    *api(
        "Functional.tensor_scatter_add Primitive.TensorScatterAdd",
        _UPDATES,
        lambda a: a.input.index_put(_places(a), a.updates, accumulate=True),
    ),
    *api("Primitive.TensorScatterUpdate", _UPDATES, _update),
    *api(
        "Functional.tensor_scatter_elements",
        _UPDATES | {"dim": 0, "reduction": "none"},
        _scatter_elements,
        applies=lambda a: a.reduction in ("none", "add"),
    ),
    *api(
        "Functional.unsorted_segment_sum Primitive.UnsortedSegmentSum",
        takes("input segment_ids num_segments"),
        _sum_segments,
    ),
    *api(
        "Functional.reverse_sequence Primitive.ReverseSequence",
        takes("input seq_lengths seq_dim", batch_dim=0),
        _reverse_sequences,
    ),
    *api(f"{ALL}.nonzero", takes("input", as_tuple=Only(False)), lambda a: a.input.nonzero()),
]
