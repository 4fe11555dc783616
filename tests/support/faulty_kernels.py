"""Faults that replace one of the CPU's kernels in this process, so that it plays a bad device.

Each is an operator of `decoder_job.py`, and a function of the right kernel and its arguments.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

aten = torch.ops.aten
FLIP_PERIOD = 25


class Fault(NamedTuple):
    operator: object
    kernel: Callable


def _edited(edit):
    """Return a kernel that computes the right result, and then changes it in place."""

    def kernel(right, *args):
        edit(result := right(*args))
        return result

    return kernel


def _reads_strided_input_as_dense(right, x):
    return right(torch.empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape))


def _uses_input_as_scratch(right, x):
    result = right(x)
    x.numpy()[...] = result.numpy()
    return result


def _last_repeat_wins(right, grad, ids, words, *options):
    table = grad.new_zeros(words, grad.shape[-1])
    table.numpy()[ids.numpy()] = grad.numpy()
    return table


_calls = itertools.count(1)


def _flip_a_bit_now_and_then(result):
    if next(_calls) % FLIP_PERIOD == 0:
        values = result.numpy().reshape(-1)
        values.view("int32")[abs(values).argmax()] ^= 1 << 23


FAULTS = {
    "too_small": Fault(aten.rsqrt.default, lambda right, x: right(x) * 0.9996),
    "last_row": Fault(aten.mm.default, _edited(lambda out: out[-1].copy_(out[0]))),
    "last_column": Fault(aten.addmm.default, _edited(lambda out: out[:, -1].neg_())),
    "one_element": Fault(aten._log_softmax.default, _edited(lambda out: out[5, 7].sub_(1))),
    "flipped_bit": Fault(aten.mm.default, _edited(_flip_a_bit_now_and_then)),
    "in_bfloat16": Fault(aten.silu.default, lambda right, x: right(x.bfloat16()).float()),
    "wrong_derivative": Fault(aten.silu_backward.default, lambda right, grad, x: grad * (x > 0)),
    "lost_sums": Fault(aten.embedding_dense_backward.default, _last_repeat_wins),
    "lost_write": Fault(aten.lerp_.Scalar, lambda right, mean, grad, weight: mean),
    "dense_read": Fault(aten.silu.default, _reads_strided_input_as_dense),
    "value_ignored": Fault(aten.addcdiv_.default, lambda right, *args, value=1: right(*args)),
    "input_as_scratch": Fault(aten.sqrt.default, _uses_input_as_scratch),
    "one_nan": Fault(aten.nll_loss_backward.default, _edited(lambda x: x[2, 3].fill_(torch.nan))),
    "zeros": Fault(aten.neg.default, _edited(lambda out: out.zero_())),
}  # fmt: skip


@contextlib.contextmanager
def planted(fault):
    """`fault` is a `Fault`, or the name of one."""
    operator, kernel = FAULTS.get(fault, fault)
    original = torch.library.get_kernel(operator, "CPU")

    def replacement(keys, *args, **kwargs):
        return kernel(lambda *a, **k: original.call_boxed(keys, *a, **k), *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is overridden.
            library.impl(operator, replacement, "CPU", with_keyset=True)
        yield
