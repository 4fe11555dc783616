"""Convolution, pooling, padding and resampling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from probe_proto.call import leaves
from probe_server.replay.mindspore.products import CHANNELS_FIRST
from probe_server.replay.mindspore.spec import Entries, Only, api, by_name, in_order, plain
from probe_server.replay.rule import takes
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_PAD_MODES = {0: "pad", 1: "same", 2: "valid"}  # A primitive may hold the number.
_FORMAT = {"data_format": Only(*CHANNELS_FIRST)}
# The weight's shape says the same.
_IMPLIED = {"out_channel": None, "kernel_size": None, "mode": Only(1), **_FORMAT}


def _per_axis(value: Any, count: int) -> tuple[int, ...]:
    """A primitive may put ones in front, for the batch and the channels."""
    values = tuple(leaves(value))
    return values * count if len(values) == 1 else values[-count:]


def _margins(
    a: Arguments, sizes: Sequence[int], reach: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    """Return each axis's padding before and after. Under `same`, an odd one goes after."""
    mode = str(_PAD_MODES.get(a.pad_mode, a.pad_mode)).lower()
    if mode == "same":
        steps = zip(sizes, reach, strides, strict=True)
        totals = [max((math.ceil(n / step) - 1) * step + span - n, 0) for n, span, step in steps]
        return [(total // 2, total - total // 2) for total in totals]
    if mode not in ("pad", "valid"):
        raise NotJudged("the template does not cover this value of `pad_mode`")
    given = tuple(leaves(a.get("pad", a.get("padding", 0)) if mode == "pad" else 0))
    if len(given) == 2 * len(sizes):
        return list(zip(given[::2], given[1::2], strict=True))
    return [(margin, margin) for margin in _per_axis(given, len(sizes))]


def _padded(value: Tensor, margins: Sequence[tuple[int, int]], filler: float = 0) -> Tensor:
    widths = list(leaves(margins[::-1]))
    return functional.pad(value, widths, value=filler) if any(widths) else value


def _geometry(a: Arguments) -> tuple[tuple[int, ...], tuple[int, ...], list[int]]:
    """Return the strides, the dilations, and how far the kernel reaches along each axis."""
    count = a.weight.dim() - 2
    strides, dilations = _per_axis(a.stride, count), _per_axis(a.dilation, count)
    sizes = zip(a.weight.shape[2:], dilations, strict=True)
    return strides, dilations, [(size - 1) * dilation + 1 for size, dilation in sizes]


def _convolve(a: Arguments) -> Any:
    strides, dilations, reach = _geometry(a)
    value = _padded(a.input, _margins(a, a.input.shape[2:], reach, strides))
    convolve = getattr(functional, f"conv{len(strides)}d")
    groups = a.get("group", a.get("groups"))
    return convolve(value, a.weight, a.get("bias"), strides, 0, dilations, groups)


def _convolve_back(a: Arguments) -> Any:
    """The gradient of a convolution whose input had `input_sizes`."""
    strides, dilations, reach = _geometry(a)
    sizes = plain(a.input_sizes)[2:]
    whole = functional.conv_transpose2d(a.input, a.weight, None, strides, 0, 0, a.group, dilations)
    ends = zip(_margins(a, sizes, reach, strides), sizes, whole.shape[2:], strict=True)
    return _padded(whole, [(-first, size + first - have) for (first, _), size, have in ends])


def _window(a: Arguments) -> tuple[tuple[int, ...], tuple[int, ...], list[tuple[int, int]]]:
    count = a.input.dim() - 2
    window, strides = _per_axis(a.kernel_size, count), _per_axis(a.strides, count)
    return window, strides, _margins(a, a.input.shape[2:], window, strides)


def _pool_maximum(a: Arguments) -> Any:
    window, strides, margins = _window(a)
    pool = getattr(functional, f"max_pool{len(window)}d")
    return pool(_padded(a.input, margins, -math.inf), window, strides)


def _pool_average(a: Arguments) -> Any:
    """`AvgPool` never counts its padding, and `AvgPool3D` does as it is told."""
    window, strides, margins = _window(a)
    pool = getattr(functional, f"avg_pool{len(window)}d")
    divisor, counted = a.get("divisor_override") or None, a.get("count_include_pad", False)
    if all(
        first == last and 2 * first <= n for (first, last), n in zip(margins, window, strict=True)
    ):
        even = [first for first, _ in margins]
        return pool(a.input, window, strides, even, a.get("ceil_mode", False), counted, divisor)
    if a.get("ceil_mode"):
        raise NotJudged("the template does not cover `ceil_mode` with uneven padding")
    average = pool(_padded(a.input, margins), window, strides, divisor_override=divisor)
    if counted or divisor:
        return average
    return average / pool(_padded(torch.ones_like(a.input), margins), window, strides)


def _average_as_primitive(a: Arguments) -> Any:
    """`ops` pools in three dimensions, however few the input has."""
    count = a.input.dim() - 2
    extra = (None,) * (3 - count)
    padding = tuple(leaves(a.padding))
    padding = padding * 2 * count if len(padding) == 1 else padding
    if len(padding) != 2 * count:
        raise NotJudged("the template does not cover this value of `padding`")
    window, strides = (
        (1,) * len(extra) + _per_axis(a[k], count) for k in ("kernel_size", "stride")
    )
    deep = a.replaced(
        input=a.input[(slice(None), slice(None), *extra)],
        kernel_size=window, strides=strides, pad_mode="pad", pad=(0, 0) * len(extra) + padding,
    )  # fmt: skip
    return _pool_average(deep).flatten(1, 1 + len(extra))


def _maximum(a: Arguments) -> Any:
    """The indices are left out, since an NPU returns a mask in their place."""
    count = 3 if a.input.dim() == 5 else 2
    window, strides, padding, dilation = list(a.values())[1:5]
    options = (_per_axis(v, count) for v in (window, strides or window, padding, dilation))
    pooled = getattr(functional, f"max_pool{count}d")(a.input, *options, a.ceil_mode)
    return (pooled, None) if a.get("return_indices", True) else pooled


def _pad(a: Arguments) -> Any:
    _, widths, mode, value = a.values()
    return functional.pad(a.input, plain(widths), mode, plain(value))


def _mirror(a: Arguments) -> Any:
    value = a.input
    for axis, (first, last) in enumerate(plain(a.paddings)):
        end = value.shape[axis] - 1
        places = torch.arange(-first, end + last + 1).abs()
        value = value.index_select(axis, end - (end - places).abs())
    return value


def _resample(a: Arguments) -> Any:
    options = {key: value for key, value in a.items() if key != "input"}
    if a.mode in ("nearest", "area"):
        options["align_corners"] = None
    return functional.interpolate(a.input, **options)


def _by_dimensions(count: int) -> Entries:
    convolve, average, adaptive = (
        getattr(functional, f"{name}{count}d") for name in ("conv", "avg_pool", "adaptive_avg_pool")
    )
    divides = count > 1
    counting = {"padding": 0, "ceil_mode": False, "count_include_pad": True}
    return [
        *api(
            f"MintFunctional.conv{count}d Primitive.Conv{count}DExt|Conv{count}DPadding",
            takes("input weight", bias=None, stride=1, padding=0, dilation=1, groups=1),
            in_order(convolve),
        ),
        *api(
            f"Functional.conv{count}d",
            takes(
                "input weight",
                bias=None, stride=1, pad_mode="valid", padding=0, dilation=1, groups=1,
            ),
            _convolve,
        ),
        *api(
            f"MintFunctional.avg_pool{count}d" + " Primitive.AvgPool2D" * (count == 2),
            takes("input kernel_size", stride=None, **counting)
            | ({"divisor_override": None} if divides else {}),
            lambda a: average(*a.replaced(stride=a.stride or a.kernel_size).values()),
        ),
        *api(
            f"Functional.avg_pool{count}d",
            takes("input", kernel_size=1, stride=1, **counting)
            | ({"divisor_override": 0} if divides else {}),
            _average_as_primitive,
        ),
        *api(
            f"MintFunctional|Functional.adaptive_avg_pool{count}d"
            + f" Primitive.AdaptiveAvgPool{count}D" * divides,
            takes("input output_size"),
            in_order(adaptive),
        ),
    ]  # fmt: skip


_CONVOLUTION = "pad_mode pad stride dilation group"
_POOL = takes("input kernel_size strides pad_mode", **_FORMAT)
_MAXIMUM = takes("input kernel_size", stride=None, padding=0, dilation=1)
_INDEX_TYPE = {"argmax_type": None, **_FORMAT}
_RESAMPLING = takes(
    "input",
    size=None, scale_factor=None, mode="nearest", align_corners=None, recompute_scale_factor=None,
)  # fmt: skip

SPECS = [
    *(entry for count in (1, 2, 3) for entry in _by_dimensions(count)),
    *api("Primitive.Conv2D|Conv3D", takes(f"input weight {_CONVOLUTION}", **_IMPLIED), _convolve),
    *api(
        "Primitive.Conv2DTranspose|Conv2DBackpropInput",
        takes(f"input weight input_sizes {_CONVOLUTION}", pad_list=Only(None), **_IMPLIED),
        _convolve_back,
    ),
    *api(
        "MintFunctional.conv_transpose2d",
        takes(
            "input weight", bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
        ),
        in_order(functional.conv_transpose2d),
    ),
    *api("Primitive.MaxPool", _POOL, _pool_maximum),
    *api(
        "Primitive.MaxPool3D",
        _POOL | takes("pad_list", ceil_mode=Only(None, False)),
        lambda a: _pool_maximum(a.replaced(pad=a.pad_list)),
    ),
    *api(
        "Functional.adaptive_max_pool2d",
        takes("input output_size", return_indices=Only(False)),
        in_order(functional.adaptive_max_pool2d),
    ),
    *api("Primitive.AvgPool", _POOL, _pool_average),
    *api(
        "Primitive.AvgPool3D",
        _POOL | takes("pad ceil_mode count_include_pad divisor_override"),
        _pool_average,
    ),
    *api(
        "MintFunctional.max_pool2d Functional.max_pool3d",
        _MAXIMUM | {"ceil_mode": False, "return_indices": False},
        _maximum,
    ),
    *api(
        "Functional.max_pool2d", _MAXIMUM | {"return_indices": False, "ceil_mode": False}, _maximum
    ),
    *api(
        "Primitive.MaxPool3DWithArgmax",
        takes("input ksize strides pads dilation ceil_mode", **_INDEX_TYPE),
        _maximum,
    ),
    *api(
        "Primitive.MaxPoolWithArgmaxV2",
        takes("input kernel_size strides pads dilation ceil_mode", **_INDEX_TYPE),
        _maximum,
    ),
    *api("MintFunctional.pad", takes("input pad", mode="constant", value=None), _pad),
    *api("Functional.pad", takes("input padding", mode="constant", value=None), _pad),
    *api("Primitive.Pad", takes("input paddings"), lambda a: _padded(a.input, a.paddings)),
    *api(
        "Primitive.PadV3",
        takes("input paddings", constant_value=None)
        | takes("mode", paddings_contiguous=Only(True)),
        lambda a: functional.pad(
            a.input, plain(a.paddings), a.mode.replace("edge", "replicate"), plain(a.constant_value)
        ),
    ),
    *api(
        "Primitive.MirrorPad",
        takes("input paddings mode"),
        _mirror,
        applies=lambda a: a.mode == "REFLECT",
    ),
    *api(
        "Primitive.UpsampleNearest2D",
        takes("input", output_size=None, scales=None),
        in_order(functional.interpolate),
    ),
    *api("MintFunctional.interpolate", _RESAMPLING, _resample),
    # With a factor, or in its other modes, `ops` places its samples differently from PyTorch.
    *api(
        "Functional.interpolate",
        _RESAMPLING,
        _resample,
        applies=lambda a: a.size is not None and a.mode in ("nearest", "bilinear"),
    ),
    *api(
        "MintFunctional|Functional.pixel_shuffle",
        takes("input upscale_factor"),
        by_name(functional.pixel_shuffle),
    ),
]
