"""Compiled graphs on a device that lags.

Triton cannot run on the stand-in, so `GENERATED` has the form of Inductor's code for a device, and
each of its kernels is a few of the device's own, which pass no hook.
"""

import types
from unittest import mock

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import _disable_current_modes

from probe_agent.online.task import current_task
from probe_agent.pytorch.online.compiled import tables
from tests.cann import control
from tests.npu.jobs import decoder
from tests.npu.jobs.lagging import deliver, first_copies, stalled
from tests.npu.jobs.stage import perform
from tests.npu.jobs.ways import randn

LOWERED = """class <lambda>(torch.nn.Module):
    def forward(self, arg0_1: "Sym(s0)", arg1_1: "f32[s0, 4, 3, 3][36, 9, 3, 1]npu:0", \
arg2_1: "f32[2, 4, 1, 1][4, 1, 1, 1]npu:0", arg3_1: "f32[2][1]npu:0"):
        # File: /job/model.py:7 in forward, code: y = self.conv(x)
        convolution: "f32[s0, 2, 3, 3][18, 9, 3, 1]npu:0" = torch.ops.aten.convolution.default(\
arg1_1, arg2_1, arg3_1, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)

        # File: /job/model.py:8 in forward, code: return y.sin().flatten()
        sin: "f32[s0, 2, 3, 3][18, 9, 3, 1]npu:0" = torch.ops.aten.sin.default(convolution)
        mul: "Sym(18 * s0)" = arg0_1 * 18
        view: "f32[18*s0][1]npu:0" = torch.ops.aten.reshape.default(sin, [mul]);  sin = mul = None
        return (view,)
"""
GENERATED = """
triton_poi_fused_convolution_sin_0 = async_compile.triton('triton_poi_fused_convolution_sin_0', '''
@triton.jit
def triton_poi_fused_convolution_sin_0(in_out_ptr0, in_ptr0, xnumel, XBLOCK : tl.constexpr):
''', device_str='npu')

def call(args):
    arg0_1, arg1_1, arg2_1, arg3_1 = args
    args.clear()
    s0 = arg0_1
    with torch.npu.device(0):
        buf0 = extern_kernels.convolution(arg1_1, arg2_1, stride=(1, 1), bias=None)
        assert_size_stride(buf0, (s0, 2, 3, 3), (18, 9, 3, 1))
        buf1 = buf0; del buf0  # reuse
        xnumel = 18*s0
        triton_poi_fused_convolution_sin_0.run(buf1, arg3_1, xnumel, stream=0)
    return (reinterpret_tensor(buf1, (18*s0, ), (1, ), 0), )
"""


def _unseen(function):
    def run(*args, **kwargs):
        with _disable_current_modes():
            return function(*args, **kwargs)

    return run


def _inductors_graph():
    from torch._inductor.compile_fx import CompiledFxGraph

    @_unseen
    def add_and_sin(data, bias, count, stream):
        data.copy_(torch.sin(data + bias.view(2, 1, 1)))

    def convolution(x, weight, **options):
        return torch.matmul(weight.view(2, 4), x.flatten(2)).view(-1, 2, 3, 3)

    kernel = types.SimpleNamespace(run=add_and_sin)
    scope = {
        "__file__": "/cache/key.py",
        "torch": torch,
        "async_compile": types.SimpleNamespace(triton=lambda *args, **options: kernel),
        "extern_kernels": types.SimpleNamespace(convolution=convolution),
        "assert_size_stride": torch._C._dynamo.guards.assert_size_stride,
        "reinterpret_tensor": torch.as_strided,
    }
    exec(GENERATED, scope)
    graph = object.__new__(CompiledFxGraph)
    graph.current_callable, graph.cache_key, graph.compiled_fn_runner = scope["call"], "key", None
    graph.source_code, graph.inductor_post_grad_graph_str = GENERATED, LOWERED
    return graph


def _launches(*faults):
    graph, weight, bias = _inductors_graph(), randn(2, 4, 1, 1), randn(2)
    inputs = [[count, randn(count, 4, 3, 3), weight, bias] for count in (5, 8)]
    deliver()
    with stalled() as blocked, control.planted(*faults):
        for given in inputs:
            graph(given)
    return blocked


def _training(*faults, dropout=0.0):
    def compiler(graph, inputs):
        return _unseen(graph)

    function = torch.compile(
        lambda x, weight: F.silu(F.dropout(x @ weight, dropout)),
        backend=aot_autograd(fw_compiler=compiler),
    )
    x, weight, incoming = randn(6, 8), randn(8, 8).requires_grad_(), randn(6, 8)
    function(x, weight).backward(incoming)
    deliver()
    with stalled() as blocked, control.planted(*faults):
        function(x, weight).backward(incoming)
    return blocked


def _decoding(*faults):
    """Return how many bytes a step sends, as a share of the caches."""
    with decoder.unchecked():
        (model := decoder.Decoder()).prefill()
        model.caches = [each.cpu().nan_to_num(0.5).npu() for each in model.caches]
    step = torch.compile(model.logits, backend=lambda graph, inputs: _unseen(graph), dynamic=False)
    deliver()
    sidecar, words = current_task().sidecar, decoder.ints([3, 4], torch.int64)
    before = sidecar.written
    with (
        mock.patch.object(tables, "LARGE_TABLE_BYTES", decoder.CACHE_BYTES),
        control.planted(*faults),
    ):
        step(words, [1, 1], *model.advance([1, 1]))
    deliver()
    return (sidecar.written - before) / (2 * decoder.CACHE_BYTES)


if __name__ == "__main__":
    perform(
        {
            "first_copies": first_copies,
            "launches": _launches,
            "wrong_launches": lambda: _launches("aclnnSin"),
            "training": _training,
            "wrong_training": lambda: _training("aclnnSiluBackward"),
            "packed_mask": lambda: _training(dropout=0.25),
            "decoding": _decoding,
            "wrong_slot": lambda: _decoding("aclnnScatterPaKvCache:misindex"),
        }
    )
