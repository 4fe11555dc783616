"""Calls of MindSpore's APIs, as plain data. A primitive's keywords go to its constructor."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tests.server.mindspore.drawn import Dtype, T, below, fraction, positive, scalar, state


class Case(NamedTuple):
    operator: str
    args: tuple
    kwargs: dict


CASES = []
ALL, BOTH = "Mint|Functional|Tensor", "MintFunctional|Functional"


def case(names, /, *args, **kwargs):
    for families, _, apis in (word.partition(".") for word in names.split()):
        for family, name in itertools.product(families.split("|"), apis.split("|")):
            CASES.append(Case(f"{family}.{name}", args, kwargs))


X, ROW, CUBE, IMAGE, MASK = T(6, 8), T(8), T(2, 5, 8), T(2, 4, 7, 8), T(6, 8, dtype="bool")
# It has ties, zeros, and values at the corners of the activations.
TIED = T(values=[[0, 0, 1, 1, -3, 3, 6, -1], [2, 2, 0, -1, -1, 0.5, 2, 0.25]] * 3)
WHOLE = T(6, 8, low=1, high=9, dtype="int32")

# Arithmetic
case(f"{ALL}.abs|atan|asinh|ceil|cos|cosh|erf|erfc|exp|expm1|floor|frac|neg|negative|round", X)
case(f"{ALL}.sign|sin|sinc|sinh|square|trunc|isfinite|isinf|isnan|isneginf|tanh|sigmoid", X)
case("Primitive.Abs|Atan|Asinh|Ceil|Cos|Cosh|Erf|Erfc|Exp|Expm1|Floor|Neg|Round|Sign|Sin|Sinh", X)
case("Primitive.Square|Trunc|IsFinite|IsInf|IsNan|Tanh|Sigmoid Mint|Functional.exp2", X)
case("Tensor.__abs__|__neg__|absolute Functional.absolute MintFunctional.tanh|sigmoid", X)
case(f"{ALL}.acos|asin|atanh|erfinv|tan Primitive.ACos|Asin|Atanh|Erfinv|Tan", fraction(6, 8))
case(f"{ALL}.log|log10|log1p|log2|reciprocal|rsqrt|sqrt", positive(6, 8))
case("Primitive.Log|Log1p|Reciprocal|Rsqrt|Sqrt", positive(6, 8))
case(f"{ALL}.acosh Primitive.Acosh", T(6, 8, low=1.5, high=5))
case(f"{ALL}.abs Primitive.Abs", TIED)
case(f"{ALL}.logical_not Tensor.__invert__ Primitive.LogicalNot", MASK)
case(f"{ALL}.logical_and|logical_or|logical_xor Tensor.__and__|__or__|__xor__", MASK, MASK)
case("Primitive.LogicalAnd|LogicalOr|LogicalXor", MASK, MASK)
case(f"{ALL}.bitwise_and|bitwise_or|bitwise_xor Tensor.__and__|__or__|__xor__", WHOLE, WHOLE)
case("Primitive.BitwiseAnd|BitwiseOr|BitwiseXor", WHOLE, WHOLE)
case("Mint|Tensor.bitwise_not", WHOLE)
case(f"{ALL}.atan2|logaddexp|xlogy Primitive.Atan2", X, positive(6, 8))
for other in (positive(8), 1.5):
    case(f"{ALL}.add|sub|mul|div|divide|maximum|minimum|remainder|fmod", X, other)
    case("Functional|Tensor.subtract|multiply|true_divide Functional.floor_div|floor_mod", X, other)
    case("Tensor.__add__|__sub__|__mul__|__truediv__|__floordiv__|__mod__", X, other)
    case("Tensor.__radd__|__rsub__|__rmul__|__rtruediv__|__rpow__", positive(6, 8), other)
    case("Tensor.add_|sub_|mul_|div_|__iadd__|__isub__|__imul__|__itruediv__", X, other)
    case("Mint|Tensor.floor_divide", X, other)
    case("Primitive.Add|Sub|Mul|Div|RealDiv|FloorDiv|FloorMod|Maximum|Minimum", X, other)
    case(f"{ALL}.pow Tensor.__pow__ Primitive.Pow", positive(6, 8), other)
for other in (TIED, 1):
    case(f"{ALL}.eq|ne|not_equal|gt|greater|ge|greater_equal|lt|less|le|less_equal", TIED, other)
    case("Functional|Tensor.equal Tensor.__eq__|__ne__|__gt__|__ge__|__lt__|__le__", TIED, other)
    case("Primitive.Equal|NotEqual|Greater|GreaterEqual|Less|LessEqual", TIED, other)
    case(f"{ALL}.maximum|minimum", TIED, other)
case("Functional.add|sub|mul|div|pow", 2.0, positive(6, 8))
case("Tensor.__add__|__mul__|__truediv__|__floordiv__|__mod__ Functional.div", WHOLE, 3)
case("Tensor.__add__|__mul__|__truediv__ Mint.mul", WHOLE, 0.3)
case("Tensor.__add__|__mul__|__rsub__", MASK, 0.3)
case("Tensor.__mul__|__add__|__gt__ Functional.maximum", X, T(8, dtype="float32"))
case("Tensor.__mul__", X, MASK)
case("Mint|Tensor.add|sub", X, ROW, alpha=0.3)
case(f"{ALL}.div", X, positive(8), rounding_mode="floor")
case(f"{ALL}.addcmul|addcdiv", X, X, positive(6, 8), value=0.5)
case(f"{ALL}.lerp", X, X, 0.3)
case("Functional.addn Primitive.AddN", [X, X, X])
for value in (X, TIED):
    case(f"{ALL}.clamp|clip Tensor.clamp_ Functional.clip_by_value", value, -1.0, 0.7)
    case(f"{ALL}.clamp", value, min=0)
case("Functional.cast Primitive.Cast Tensor.astype|to|type", X, Dtype("float16"))
case("Functional.cast Tensor.astype", X, Dtype("int32"))
case("Functional.cast", 0.3, Dtype("float16"))
case("Primitive.MixedPrecisionCast", Dtype("float16"), X)
case("Tensor.float|half|bfloat16|double|int|long|bool", X)
case("Tensor.type_as", X, T(2, dtype="float16"))

# Activations
for value in (X, TIED):
    case(f"{BOTH}.relu|relu6|silu|gelu|leaky_relu|elu|selu|mish|softplus|logsigmoid|glu", value)
    case(f"{BOTH}.hardswish|hardsigmoid|hardtanh Functional.fast_gelu|celu|softsign", value)
    case("Primitive.ReLU|ReLU6|SiLU|GeLU|FastGeLU|Elu|CeLU|SeLU|Mish|Softplus|Softsign", value)
    case("Primitive.HSwish|HSigmoid Functional.swiglu Primitive.Swiglu MintFunctional.relu_", value)
    case(f"{BOTH}.prelu Primitive.PReLU", value, fraction(8))
case(f"{BOTH}.gelu", X, approximate="tanh")
case(f"{BOTH}.leaky_relu", X, 0.1)
case(f"{BOTH}.softplus", X, 2, 3)
case(f"{BOTH}.relu", X, inplace=True)
case("Functional.softmax|log_softmax Primitive.Softmax|LogSoftmax", CUBE)
case("MintFunctional.softmax|log_softmax Primitive.LogSoftmaxExt", X)
case(f"{BOTH}.softmax|log_softmax Mint|Tensor.softmax", CUBE, 1)
case("Primitive.Softmax|LogSoftmax Functional.softmax|log_softmax", CUBE, axis=1)
case("Functional.softmax", T(values=[[0.5, -math.inf, 1], [-1e4, 2, 3]]), -1)

# Reductions
for value in (CUBE, TIED):
    case(f"{ALL}.sum|mean|var|std|max|min|amax|amin|argmax|argmin", value)
    case(f"{ALL}.sum|mean|var|std|max|min|amax|amin|argmax|argmin|logsumexp|cumsum", value, 1)
    case(f"{ALL}.sum|mean|max|min|amax|amin|argmax|argmin|logsumexp", value, -1, True)
    case("Primitive.ReduceSum|ReduceMean|ReduceMax|ReduceMin", value)
    case("Primitive.ReduceSum|ReduceMean|ReduceMax|ReduceMin", value, (0, 1), keep_dims=True)
    case("Primitive.ArgMaxWithValue|ArgMinWithValue|Argmax|Argmin", value, axis=1)
    case(f"{ALL}.topk Primitive.TopK", value, 3)
    case(f"{ALL}.sort|argsort", value)
    case(f"{ALL}.sort|argsort", value, descending=True)
case(f"{ALL}.topk", CUBE, 2, 1, False)
case(f"{ALL}.prod|cumprod Primitive.ReduceProd", positive(4, 5), 1)
case("Primitive.CumSum", CUBE, 1)
case(f"{ALL}.all|any Primitive.ReduceAll|ReduceAny", T(40, 2, dtype="bool"), 1)
case(f"{ALL}.sum", MASK)
case(f"{ALL}.sum", WHOLE, 1)
case("Mint|Tensor.sum|mean|var|std|max|min|argmax Functional.sum", CUBE, dim=1, keepdim=True)
case("Tensor.sum|max|min|var|std|argmax Functional.max|var|std|amax", CUBE, axis=1, keepdims=True)
case("Functional|Tensor.mean", CUBE, axis=(0, 2), keep_dims=True)
case("Tensor.sum", CUBE, 1, Dtype("float32"))
case("Tensor.cumsum", CUBE)
case("Functional|Tensor.var|std", CUBE, 1, 1, True)
case("Mint|Tensor.var|std", CUBE, 1, correction=0)
case("Tensor.var|std", CUBE, 1, keepdim=True)
case("Mint|Functional.var_mean|std_mean", CUBE, 1)
case("Mint.max|min", X, X)
case(f"{ALL}.norm", X)
case(f"{ALL}.norm", CUBE, 2, -1, True)
case(f"{ALL}.norm", ROW, 1)

# Products
case(f"{ALL}.matmul|mm Tensor.__matmul__ Primitive.MatMul|MatMulExt", X, T(8, 8))
case(f"{ALL}.matmul Tensor.__matmul__", IMAGE, T(8, 3))
case("Tensor.__rmatmul__", T(8, 8), X)
case(f"{ALL}.bmm Primitive.BatchMatMul|BatchMatMulExt", CUBE, T(2, 8, 4))
case("Primitive.MatMul", X, T(8, 8), transpose_b=True)
case("Primitive.BatchMatMul", CUBE, T(2, 5, 4), transpose_a=True)
case("MintFunctional.linear Functional.dense Primitive.Dense", CUBE, T(8, 8), ROW)
case("MintFunctional.linear Functional.dense Primitive.Dense", X, T(3, 8))
case("Functional.bias_add Primitive.BiasAdd", T(2, 8, 3, 8), ROW)
case("Primitive.BiasAdd", X, ROW)
case("Primitive.BiasAdd", T(2, 8, 3, 8), ROW, data_format="NHWC")
case(f"{ALL}.addmm", X, X, T(8, 8), beta=0.5, alpha=2.0)
case(f"{ALL}.baddbmm", CUBE, CUBE, T(2, 8, 8), beta=0.5, alpha=2.0)
case(f"{ALL}.outer Mint.dot", ROW, ROW)
case("Functional|Tensor.dot", CUBE, T(3, 8, 4))
case("Mint|Functional.mv", X, ROW)
case("Mint|Functional.einsum", "bij,bkj->bik", CUBE, CUBE)

# Windows
KERNEL, VOLUME = T(6, 4, 3, 2), T(1, 2, 5, 6, 7)
for options in (
    {}, {"pad_mode": "same", "stride": 2}, {"pad_mode": "same", "dilation": 2},
    {"pad_mode": "pad", "pad": (1, 2, 0, 1), "stride": (2, 1)},
):  # fmt: skip
    case("Primitive.Conv2D", IMAGE, KERNEL, out_channel=6, kernel_size=(3, 2), **options)
case("Primitive.Conv2D", IMAGE, T(6, 2, 3, 3), out_channel=6, kernel_size=3, group=2)
case("Primitive.Conv3D", VOLUME, T(3, 2, 2, 2, 2), out_channel=3, kernel_size=2, pad_mode="same")
for shape, options in (
    ((2, 6, 15, 16), {}), ((2, 6, 14, 16), {"pad_mode": "same"}),
    ((2, 6, 13, 14), {"pad_mode": "pad", "pad": 1}),
):  # fmt: skip
    case(
        "Primitive.Conv2DTranspose|Conv2DBackpropInput", IMAGE, T(4, 6, 3, 2), shape,
        out_channel=4, kernel_size=(3, 2), stride=2, **options,
    )  # fmt: skip
case("MintFunctional.conv_transpose2d", IMAGE, T(4, 6, 3, 2), T(6), 2, 1, 1)
case(f"{BOTH}.conv2d", IMAGE, KERNEL, T(6), 2)
case("Functional.conv2d", IMAGE, KERNEL, None, 1, "pad", (1, 2))
case("MintFunctional.conv2d", IMAGE, KERNEL, None, 1, (1, 2), 2)
for count, value in enumerate((T(2, 4, 8), IMAGE, T(1, 4, 5, 6, 7)), 1):
    case(f"Primitive.Conv{count}DExt", value, T(6, 4, *[3] * count), T(6), (2,) * count)
    case(f"Primitive.Conv{count}DPadding", value, T(6, 4, *[3] * count), None, (1,) * count, "same")
case("Primitive.AvgPool2D", IMAGE, 2, 2, 0, False, True, None)
case("Primitive.UpsampleNearest2D", IMAGE, None, (2.0, 2.0))
case("Primitive.MirrorPad", X, T(values=[[1, 2], [3, 0]], dtype="int64"))
case(f"{BOTH}.conv1d", CUBE, T(4, 5, 3), T(4))
case("Functional.conv1d", CUBE, T(4, 5, 3), None, 2, "pad", 1)
case(f"{BOTH}.conv3d", VOLUME, T(3, 2, 2, 2, 2))
for value in (IMAGE, T(2, 4, 7, 8, low=0, high=3, dtype="float32")):
    case("Primitive.MaxPool|AvgPool", value, kernel_size=2, strides=2)
    case("Primitive.MaxPool|AvgPool", value, kernel_size=3, strides=2, pad_mode="same")
    case(f"{BOTH}.max_pool2d|avg_pool2d", value, 2)
    case(f"{BOTH}.max_pool2d|avg_pool2d", value, 3, 2, 1)
case("Functional.max_pool2d", IMAGE, 3, 2, 0, 1, True, True)
case("Functional.avg_pool2d", IMAGE, 3, 2, (0, 1, 1, 0), False, False)
case("Functional.avg_pool2d", IMAGE, 3, 2, 1, True)
case(f"{BOTH}.avg_pool1d", CUBE, 3, 2, 1)
case(f"{BOTH}.avg_pool3d Functional.max_pool3d", VOLUME, 2, 2)
case("Primitive.AvgPool3D", VOLUME, kernel_size=(1, 3, 3), pad_mode="pad", pad=(0, 0, 1, 1, 1, 1))
case("Primitive.MaxPool3DWithArgmax", VOLUME, ksize=(1, 3, 3), strides=(1, 2, 2), pads=(0, 1, 1))
case("Primitive.MaxPoolWithArgmaxV2", IMAGE, kernel_size=3, strides=2, pads=1)
case(f"{BOTH}.adaptive_avg_pool1d", CUBE, 2)
case(f"{BOTH}.adaptive_avg_pool2d", IMAGE, (3, 2))
case(f"{BOTH}.adaptive_avg_pool3d", VOLUME, 2)
case("Primitive.AdaptiveAvgPool2D", IMAGE, output_size=1)
case("Primitive.AdaptiveAvgPool3D", VOLUME, output_size=2)
case(f"{BOTH}.pad", IMAGE, (1, 2, 0, 1), value=0.5)
case(f"{BOTH}.pad", IMAGE, (1, 2, 0, 1), "reflect")
for mode in ("reflect", "edge"):
    case("Primitive.PadV3", IMAGE, T(values=[1, 2, 0, 3], dtype="int64"), mode=mode)
case("Primitive.MaxPool3D", T(1, 2, 5, 5, 6), kernel_size=3, strides=2, pad_mode="same")
case("Functional.adaptive_max_pool2d", IMAGE, (3, 2))
case("Primitive.Pad", X, paddings=((1, 2), (0, 3)))
case(f"{BOTH}.interpolate", IMAGE, (14, 16))
case(f"{BOTH}.interpolate", IMAGE, (9, 11), mode="bilinear")
case(f"{BOTH}.interpolate", IMAGE, (9, 11), mode="bilinear", align_corners=True)
case(f"{BOTH}.pixel_shuffle", IMAGE, 2)

# Norms
case(f"{BOTH}.layer_norm", CUBE, (8,), ROW, ROW)
case("Primitive.LayerNorm", CUBE, ROW, ROW, begin_norm_axis=-1, begin_params_axis=-1)
case("Primitive.LayerNorm", CUBE, ROW, ROW, begin_norm_axis=1, begin_params_axis=2, epsilon=0.1)
case(f"{BOTH}.group_norm", IMAGE, 2, T(4), T(4))
SINGLE = T(4, low=1, high=4, dtype="float32", parameter=True)
for training in (False, True):
    case("Primitive.BatchNorm", IMAGE, *[SINGLE] * 4, is_training=training)
    case(f"{BOTH}.batch_norm", IMAGE, *[SINGLE] * 4, training, 0.3)
case("Primitive.BatchNorm", T(9, 4), *[SINGLE] * 4, is_training=True)
case("Functional.rms_norm Primitive.RmsNorm", CUBE, ROW)
case("MintFunctional.normalize", CUBE)
case("Primitive.L2Normalize", CUBE, axis=2)

# Losses
CLASSES = T(values=[1, 7, -100, 0, 3, 3], dtype="int32")
for reduction in ("mean", "sum", "none"):
    case(f"{BOTH}.cross_entropy Functional.nll_loss", X, CLASSES, reduction=reduction)
    # The CPU's kernel does not write the loss of an ignored label, so its verdict would vary.
    case("MintFunctional.nll_loss", X, below(8, 6), reduction=reduction)
    case(f"{BOTH}.mse_loss|l1_loss|smooth_l1_loss Functional.huber_loss", X, X, reduction=reduction)
    case(f"{BOTH}.kl_div|binary_cross_entropy_with_logits", X, fraction(6, 8), reduction=reduction)
case(f"{BOTH}.cross_entropy", X, below(8, 6), positive(8), 3, label_smoothing=0.1)
case(f"{BOTH}.cross_entropy", IMAGE, below(4, 2, 7, 8))
case(f"{BOTH}.cross_entropy", CUBE, below(5, 2, 8))
case(f"{BOTH}.cross_entropy", X, fraction(6, 8))
case(f"{BOTH}.smooth_l1_loss Primitive.SmoothL1Loss", X, X)
case(f"{BOTH}.binary_cross_entropy", fraction(6, 8), fraction(6, 8), positive(6, 8))
case(f"{BOTH}.binary_cross_entropy_with_logits", X, fraction(6, 8), pos_weight=positive(8))
case("Primitive.L1LossExt", X, X, "sum")
case("Primitive.BCEWithLogitsLoss", X, fraction(6, 8), None, positive(8), reduction="sum")
case("Primitive.NLLLoss", X, below(8, 6), positive(8), ignore_index=3)
case("Primitive.SigmoidCrossEntropyWithLogits", X, fraction(6, 8))
case("Primitive.SoftmaxCrossEntropyWithLogits", X, T(values=np.eye(6, 8)))
case("Primitive.SparseSoftmaxCrossEntropyWithLogits", X, below(8, 6))

# Layout
case(f"{ALL}.reshape Tensor.view Primitive.Reshape", X, (4, -1))
case("Tensor.reshape|view", X, 4, -1)
case("Tensor.view_as|reshape_as", X, T(4, 12))
case(f"Mint|Tensor.transpose {ALL}.swapaxes", CUBE, 0, 2)
case("Tensor.transpose", X, 0, 1)
case("Tensor.transpose", X, 1, 0)
case(f"{ALL}.permute Functional|Tensor.transpose Primitive.Transpose", CUBE, (1, 2, 0))
case("Tensor.permute|transpose", CUBE, 1, 2, 0)
case(f"Tensor.transpose|copy|contiguous Mint|Tensor.clone {ALL}.t", X)
case(f"{ALL}.squeeze", T(1, 6, 1, 8), 2)
case("Functional|Tensor.squeeze Primitive.Squeeze", T(1, 6, 1, 8))
case(f"{ALL}.unsqueeze Functional|Tensor.expand_dims Primitive.ExpandDims", X, 1)
case(f"{ALL}.flatten Primitive.Flatten", IMAGE)
case(f"{ALL}.flatten", IMAGE, start_dim=2)
case("Mint|Tensor.flatten", IMAGE, 1, 2)
case(f"{ALL}.broadcast_to Tensor.expand", T(1, 8), (3, 2, -1))
case("Primitive.BroadcastTo", T(1, 8), shape=(3, 8))
case("Tensor.expand_as", ROW, X)
case(f"{ALL}.tile Tensor.repeat Primitive.Tile", X, (2, 1, 3))
case(f"{ALL}.repeat_interleave", X, 2, 1)
case("Mint|Functional.cat|concat|stack Primitive.Concat|Stack", [X, X])
case("Functional.cat|stack Primitive.Concat|Stack", (X, X), axis=1)
case(f"{ALL}.split|chunk", X, 3, 1)
case(f"{ALL}.split", X, [2, 4])
case("Primitive.Split", X, axis=1, output_num=2)
case(f"{ALL}.unbind Functional.unstack", CUBE)
case(f"{ALL}.narrow", X, 1, 2, 3)
case(f"{ALL}.flip Functional.reverse", X, (1,))
case("Primitive.ReverseV2", CUBE, axis=[0, 2])
case("Functional.reverse_sequence", CUBE, T(values=[3, 5], dtype="int32"), 1)
case("Primitive.ReverseSequence", CUBE, T(5, low=1, high=3, dtype="int32"), seq_dim=0, batch_dim=1)
case("Functional.gather_nd Primitive.GatherNd", CUBE, below(2, 3, 2))
case(f"{ALL}.roll", X, 2, 1)
case(f"{ALL}.tril|triu Primitive.Tril|Triu", X, diagonal=1)
case("Functional.slice Primitive.Slice", X, (1, 2), (3, 4))
case("Functional.strided_slice Primitive.StridedSlice", X, (1, 0), (5, -1), (2, 3))
for index in (1, slice(1, 4), (..., slice(None, None, 2)), (None, 0), below(6, 9), MASK, [0, 2]):
    case("Tensor.__getitem__", X, index)
case("Tensor.__setitem__", X, (slice(None), 2), 0.3)
case("Tensor.__setitem__", X, 1, ROW)
case("Mint|Tensor.gather Functional.gather_d Primitive.GatherD", X, 1, below(8, 6, 3))
case("Functional|Tensor.gather_elements", X, 1, below(8, 6, 3))
case("Functional|Tensor.gather Primitive.Gather", CUBE, below(5, 3, 4), 1)
case(f"{ALL}.index_select", X, 1, below(8, 5))
PLACES = T(values=[[0, 3], [1, 2], [7, 6], [4, 0], [2, 5], [3, 1]], dtype="int64")
case(f"{ALL}.scatter Tensor.scatter_ Mint|Tensor.scatter_add", X, 1, PLACES, T(6, 2))
case(f"{BOTH}.embedding Primitive.Embedding", below(6, 3, 4), T(6, 8, parameter=True), 2)
case("Functional.one_hot MintFunctional.one_hot", below(5, 3, 4, dtype="int64"), 5)
case("Primitive.OneHot", below(5, 3, 4), 5, scalar(0.9), scalar(0.1), axis=1)
case("Mint|Functional.where Functional.select Primitive.Select", MASK, X, X)
case("Mint|Functional.where", MASK, X, 0.3)
case("Tensor.where", X, MASK, X)
case("Functional|Tensor.masked_fill Tensor.masked_fill_", CUBE, T(5, 8, dtype="bool"), -1e4)
case("Primitive.MaskedFill", X, MASK, scalar(-math.inf))
case(f"{ALL}.masked_select", X, MASK)
ROWS = T(values=[[4], [1], [2]], dtype="int32")
case("Primitive.TensorScatterUpdate", X, ROWS, T(3, 8))
case("Functional.tensor_scatter_add Primitive.TensorScatterAdd", X, below(3, 5, 1), T(5, 8))
case("Functional.tensor_scatter_elements", X, PLACES, T(6, 2), 1)
case("Functional.tensor_scatter_elements", X, below(8, 6, 4), T(6, 4), 1, "add")
case("Functional.unsorted_segment_sum Primitive.UnsortedSegmentSum", X, below(3, 6), 4)
case(f"{ALL}.nonzero", MASK)
case("Tensor.new_zeros|new_ones", X, (2, 3))
case("Functional.fill", Dtype("float32"), (2, 3), 0.3)
case("Mint|Functional.eye", 3, 4)
case("Tensor.copy_", X, X)
case("Mint|Functional.zeros|ones", (2, 3))
case("Mint|Functional.full", (2, 3), 0.3, dtype=Dtype("float32"))
case("Mint|Functional.zeros_like|ones_like Primitive.ZerosLike|OnesLike", X)
case("Mint|Functional.full_like", X, 0.3)
case("Mint|Functional.arange", 7)
case("Mint|Functional.arange", 0, 16, 2, dtype=Dtype("float32"))

case(f"{BOTH}.hardshrink|softshrink Primitive.HShrink|SoftShrink Functional.tanhshrink", X)
case("Functional.threshold", X, 0.3, -1.0)

# Updates
WEIGHT, MOMENT, RATE = T(6, 8, parameter=True), state(6, 8), scalar(0.1)
BETAS = scalar(0.9), scalar(0.99)
for nesterov in (False, True):
    case("Primitive.Adam", WEIGHT, WEIGHT, MOMENT, *BETAS, RATE, *BETAS, scalar(1e-3), X,
         use_nesterov=nesterov)  # fmt: skip
    case("Primitive.ApplyMomentum", WEIGHT, WEIGHT, RATE, X, BETAS[0], use_nesterov=nesterov)
    for first in (0, 1):
        case("Primitive.SGD", WEIGHT, X, RATE, WEIGHT, BETAS[0],
             T(values=np.full((6, 8), first), parameter=True), weight_decay=0.1,
             nesterov=nesterov, dampening=0.0 if nesterov else 0.2)  # fmt: skip
case("Primitive.SGD", WEIGHT, X, RATE, WEIGHT, scalar(0.0), state(6, 8))
case("Primitive.AdamWeightDecay", WEIGHT, WEIGHT, MOMENT, 0.1, 0.9, 0.99, 1e-3, 0.05, X)
case("Functional.assign|assign_add|assign_sub Primitive.Assign|AssignAdd|AssignSub", WEIGHT, X)

case("Primitive.AdamW", WEIGHT, WEIGHT, MOMENT, MOMENT, X, T(values=[2]), 0.1, 0.9, 0.99, 0.1, 1e-3)
for limit in (0.5, 100.0):
    case("Functional.clip_by_global_norm|clip_by_norm", (X, ROW), limit)

# Dropout and attention
case("Primitive.FuncDropoutExt", T(40, 50), 0.3, True, False, *[below(9, dtype="int64")] * 2)
case(f"{BOTH}.dropout", T(40, 50), 0.3)
case("Functional.dropout", TIED, 0.3)
case(f"{BOTH}.dropout", X, 0.3, False)
case("Primitive.Dropout", T(40, 50), keep_prob=0.8)
case("Functional.dropout1d", T(8, 20, 3), 0.3)
for count in (2, 3):
    case(f"Functional.dropout{count}d", T(8, 20, *[2] * count), 0.3)
    case(f"Primitive.Dropout{count}D", T(8, 20, *[2] * count), keep_prob=0.8)
case("Primitive.LSTM", CUBE, T(1, 5, 3), T(1, 5, 3), T(144, 1, 1, low=-0.5, high=0.5), input_size=8,
     hidden_size=3, num_layers=1, has_bias=True, bidirectional=False, dropout=0.0)  # fmt: skip
case("Functional.flash_attention_score", CUBE, CUBE, CUBE, 2, scalar_value=0.5)
case("Primitive.FlashAttentionScore", CUBE, CUBE, CUBE, head_num=2)
ANGLES = T(1, 1, 7, 8)
case(
    "Functional.rotary_position_embedding Primitive.RotaryPositionEmbedding", IMAGE, ANGLES, ANGLES
)

# Inputs on which the CPU's kernels are known to be wrong
case("Mint.tanh", T(values=[5.0]))
