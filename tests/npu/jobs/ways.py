"""What a device does that the CPU does not. Each scene returns what the job itself saw."""

import contextlib
import functools
import importlib
import threading
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from probe_agent.online.task import current_task
from probe_agent.pytorch.hooks.modes import DISPATCH_MODES
from probe_proto import torch_values
from probe_proto.torch_precision import precision_flags
from tests.cann import control
from tests.npu.jobs.stage import perform

npu = torch.ops.npu
ND, FRACTAL_NZ = 2, 29
SCENES = {}
USUAL_OPTIONS = {
    "ALLOW_CONV_HF32": "enable",
    "ALLOW_MATMUL_HF32": "disable",
    "CUBE_MATH_TYPE": "",
    "ACL_PRECISION_MODE": "must_keep_origin_dtype",
    "ALLOW_INTERNAL_FORMAT": "disable",
}


def scene(function):
    SCENES[function.__name__] = function
    return function


def randn(*shape):
    return torch.randn(shape).npu()


@contextlib.contextmanager
def options(**values):
    extension = importlib.import_module("torch_npu")._C
    extension._npu_setOption(values)
    try:
        yield
    finally:
        extension._npu_setOption({name: USUAL_OPTIONS[name] for name in values})


@contextlib.contextmanager
def outside_the_agent():
    mode = DISPATCH_MODES.pop()
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        DISPATCH_MODES.push(mode)


@scene
@options(ALLOW_INTERNAL_FORMAT="enable")
def private_format():
    host = torch.randn(20, 24).half()
    tiled = npu.npu_format_cast(host.npu(), FRACTAL_NZ)
    as_strided, formats = torch.Tensor.as_strided, set()

    def note(tensor, *args):
        formats.add(npu.get_npu_format(tensor) if tensor.is_npu else ND)
        return as_strided(tensor, *args)

    with mock.patch.object(torch.Tensor, "as_strided", note):
        tiled.T.sin()
        tiled[:1].expand(3, 24).cos()
        tiled[3:9, 2:5].mul_(2)
    host[3:9, 2:5] *= 2
    return {
        "right": torch.equal(tiled.cpu(), host),
        "tiled": npu.get_npu_format(tiled) == FRACTAL_NZ,
        "restrided": FRACTAL_NZ in formats,
    }


@scene
def stray_write():
    x = torch.ones(12).npu()
    with control.planted("aclnnInplaceZero:stray"):
        x[2:7].zero_()


@scene
def lagging():
    """Return whether a copy has arrived, after calls that are not seen and after a wait."""
    x, pinned = torch.ones(64).npu(), torch.zeros(64, pin_memory=True)
    torch.npu.synchronize()
    with outside_the_agent():
        pinned.copy_(x + x, non_blocking=True)
        early = control.counters().pending, pinned.numpy().tolist() == [2] * 64
    x.exp()
    torch.npu.synchronize()
    with outside_the_agent():
        return [early, (control.counters().pending, pinned.numpy().tolist() == [2] * 64)]


@scene
def another_stream_is_not_waited_for():
    x, side = randn(64), torch.npu.Stream()
    with outside_the_agent(), torch.npu.stream(side):
        x.sin()
    x.cos()
    torch.npu.current_stream().synchronize()
    pending = control.counters().pending
    side.synchronize()
    return pending


@scene
def reading():
    """Return whether each view was read right, the kernels that ran, and the longest copy."""
    host = torch.randn(1200, 4000)
    views = [
        lambda x: x, lambda x: x.T, lambda x: x[:, 7], lambda x: x[::400, 1:9:2],
        lambda x: x[5, 3].expand(4, 4), lambda x: x[0].unfold(0, 5, 2), lambda x: x[:9, :7] > 0,
        lambda x: torch.view_as_complex(x[:4, :2]).conj(), lambda x: torch._neg_view(x[1:3, 4:8]),
    ]  # fmt: skip
    right, targets = [], set()
    with outside_the_agent():
        x = host.npu()
        pairs = [(view(x), torch_values.read_elements(view(host))) for view in views]
        before = control.counters()
        for view, expected in pairs:
            right.append(torch_values.read_elements(view) == expected)
            targets.add((after := control.counters()).download_target)
    pinned = after.pinned_downloads - before.pinned_downloads
    return {
        "right": right,
        "kernels": after.kernels - before.kernels,
        "longest": after.longest_download,
        "pinned": pinned == after.downloads - before.downloads,
        "buffers": len(targets),
    }


def _failures_heard(action):
    heard = []
    for step in (action, lambda: randn(4).sin(), torch.npu.synchronize):
        try:
            step()
        except RuntimeError as error:
            heard.append(str(error))
    randn(4).tanh()
    return heard


@scene
def failure_of_a_checked_kernel():
    x = randn(4)
    with control.planted("aclnnExp:crash"):
        return _failures_heard(x.exp)


@scene
def failure_of_an_earlier_kernel():
    x = randn(4)
    with control.planted("aclnnExp:crash"), outside_the_agent():
        x.exp()
    return _failures_heard(x.cos)


@scene
def failure_in_our_query():
    x, heard = randn(4), []
    control.stall()
    with control.planted("aclnnExp:crash"):
        x.exp()
    control.stall(False)
    try:
        while current_task().sidecar.poll():
            pass
    except RuntimeError as error:
        heard.append(str(error))
    return heard + _failures_heard(x.cos)


@scene
def failure_in_our_launch():
    """torch_npu's task queue raises a kernel's failure once, at whichever launch comes next."""
    x, copy, errors = randn(4), torch.Tensor.copy_, [RuntimeError("error code is 507015")]

    def failing_once(*args, **kwargs):
        if errors:
            raise errors.pop()
        return copy(*args, **kwargs)

    with mock.patch.object(torch.Tensor, "copy_", failing_once):
        return _failures_heard(x.cos)


@scene
def failure_of_our_copy():
    x = randn(4)
    copy = torch.Tensor.copy_

    def failing(host, *args, **kwargs):
        if kwargs.get("non_blocking"):
            raise RuntimeError("out of memory")
        return copy(host, *args, **kwargs)

    with mock.patch.object(torch.Tensor, "copy_", failing):
        return _failures_heard(x.cos)


@scene
def waiting_is_forbidden():
    x = randn(4)
    torch.npu.set_sync_debug_mode("error")
    x.cos()
    torch.npu.set_sync_debug_mode("default")


@scene
def float64():
    return str(randn(40).half().double().dtype), str(torch.ones(3).double().npu().dtype)


@scene
def graph():
    x, recording = torch.zeros(4).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(recording):
        y = x.add_(1).mul(3)
    recording.replay()
    recording.replay()
    return y.neg().tolist()


def products():
    functional.conv2d(randn(2, 8, 9, 9), randn(4, 8, 3, 3))
    randn(16, 64) @ randn(64, 16)
    flags = precision_flags("npu")
    return flags["conv_fp32"], flags["matmul_fp32"]


def _products_with(**values):
    with options(**values):
        return products()


# torch_npu's options, and then the formats of convolutions and of matrix products.
PRECISIONS = {
    "default": ({}, "hf32", "ieee"),
    "swapped": ({"ALLOW_CONV_HF32": "disable", "ALLOW_MATMUL_HF32": "enable"}, "ieee", "hf32"),
    "use_fp16": ({"CUBE_MATH_TYPE": "2"}, "hf32", "fp16"),
    "keep_dtype": ({"CUBE_MATH_TYPE": "0", "ALLOW_MATMUL_HF32": "enable"}, "hf32", "ieee"),
    "down": ({"CUBE_MATH_TYPE": "1"}, "hf32", "hf32"),
    "to_fp16": ({"ACL_PRECISION_MODE": "allow_fp32_to_fp16"}, "hf32", "fp16"),
}
for _name, (_values, _, _) in PRECISIONS.items():
    SCENES[f"precision {_name}"] = functools.partial(_products_with, **_values)


@scene
def hf32_against_the_flag():
    with control.planted("aclnnMatmul:hf32"):
        return products()


@scene
def random_state():
    def draw():
        torch.manual_seed(5)
        drawn = functional.dropout(torch.randn(300, device="npu")).cpu()
        return drawn, torch.npu.get_rng_state(), torch.get_rng_state()

    with outside_the_agent():
        expected = draw()
    return all(map(torch.equal, draw(), expected))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 8)

    def forward(self, x):
        return npu.npu_swiglu(self.up(x)).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Mlp(), Mlp())

    def forward(self, x, call):
        return call(self.layers[1], call(self.layers[0], x)).sum()


def _train(call):
    """Return whether backward ran on a thread of its own."""
    threads, x = [], randn(3, 4).requires_grad_()
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    _level_node_numbers()
    Model().npu()(x, call).backward()
    return threads != [threading.get_ident()]


def _level_node_numbers():
    """Make the job's thread and the device's give the same numbers to their next nodes."""
    number, found = torch._C._autograd._get_sequence_nr, []

    def skip_to(target):
        leaf = torch.ones(1, requires_grad=True)
        with torch.enable_grad():
            while number() < target:
                leaf.neg()
        found.append(number())

    with outside_the_agent():
        x = torch.ones(1).npu().requires_grad_()
        x.register_hook(lambda grad: skip_to(ours))
        y = x.neg()
        ours = number()
        y.backward()
        skip_to(found[0])


CALLS = {
    "plain": lambda layer, x: layer(x),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non_reentrant": functools.partial(checkpoint, use_reentrant=False),
}
for _name, _call in CALLS.items():
    SCENES[f"labels {_name}"] = functools.partial(_train, _call)


@scene
def labels_without_the_api_hook():
    """Releases that lack `redispatch_function` run backward with only the kernel hook."""
    with mock.patch.object(torch.overrides, "redispatch_function", None):
        return _train(CALLS["reentrant"])


@scene
def second_derivative():
    x = randn(5).requires_grad_()
    _level_node_numbers()
    (slope,) = torch.autograd.grad(x.exp().sin().sum(), x, create_graph=True)
    slope.sum().backward()


@scene
def transfer_to_npu():
    """It patches PyTorch for good, so it comes last."""
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
    x = torch.randn(16, 64, device="cuda")
    noise = torch.rand(16, 64, generator=torch.Generator())
    functional.conv1d(x[None], noise.cuda()[..., None].mT.reshape(16, 16, 4))
    (x @ noise.to(torch.device("cuda")).T).new_zeros(3)
    return x.is_cuda, x.device.type


if __name__ == "__main__":
    perform(SCENES)
