"""The peak memory of checking a 7B model's largest calls: python -m benchmarks.large_calls

Each call is decoded, judged and inquired into as a worker does it, on one thread: as it is, with
one wrong element in its first output, and with all of that output 3% too large. A verdict holds for
the share that the time budget let it check, so one wrong element may well be missed. The peak is
the whole process's, with the call's own bytes. The inputs repeat a few rows or one head, so that
the right outputs are quick to make.
"""

import argparse
import ctypes
import re
import tempfile
import time
import warnings
from pathlib import Path

import numpy
import torch

from probe_proto import codec, host
from probe_proto.call import Call, Tensor, leaves, map_leaves
from probe_proto.torch_values import read_elements, to_torch
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.verdict.outcome import Method, worst
from tests.support.recorder import record

aten = torch.ops.aten
TOKENS, WIDTH, WORDS = 4096, 4096, 32000
LONG, HEADS, HEAD_SIZE = 8192, 32, 128
DISTINCT = 128


def rows(count, width, dtype, scale=1.0):
    return (torch.randn(DISTINCT, width) * scale).to(dtype).repeat(count // DISTINCT, 1)


def given(result, function):
    """Record the one kernel that `function` calls, as if it had returned `result`."""
    return record(function, lambda operator, args, kwargs: result)[0]


def product(left, right):
    result = (left[:DISTINCT].float() @ right.float()).to(left.dtype)
    return given(result.repeat(len(left) // DISTINCT, 1), lambda: left @ right)


def weight_gradient(dtype):
    grad = rows(WORDS, TOKENS, dtype, 1e-4).T.contiguous()
    return product(grad.T, torch.randn(TOKENS, WIDTH).to(dtype))


def logits_call(name):
    """The loss is taken in float32, whatever the model's dtype."""
    logits, target = rows(TOKENS, WORDS, torch.float32, 2), torch.randint(WORDS, (TOKENS,))
    scalars = torch.tensor(1.0), torch.tensor(float(TOKENS))
    if name == "_log_softmax":
        return record(lambda: logits.log_softmax(1))[0]
    logs = logits.log_softmax(1)
    if name == "nll_loss_forward":
        return record(lambda: aten.nll_loss_forward(logs, target, None, 1, -100))[0]
    arguments = scalars[0], logs, target, None, 1, -100, scalars[1]
    if name == "nll_loss_backward":
        return record(lambda: aten.nll_loss_backward(*arguments))[0]
    grad = aten.nll_loss_backward(*arguments)
    return record(lambda: aten._log_softmax_backward_data(grad, logs, 1, logs.dtype))[0]


def attention(dtype, backward, npu=False):
    def every_head(tensors):
        return [torch.cat([tensor] * HEADS, 1) for tensor in tensors]

    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    gradient = aten._scaled_dot_product_flash_attention_for_cpu_backward
    grad, *inputs = torch.randn(4, 1, 1, LONG, HEAD_SIZE).to(dtype).float()
    out, sums = kernel(*inputs, 0.0, True)
    out = out.to(dtype)
    grads = gradient(grad, *inputs, out.float(), sums, 0.0, True) if backward else ()
    grad, *inputs = every_head(x.to(dtype) for x in (grad, *inputs))
    grads, saved = tuple(every_head(x.to(dtype) for x in grads)), tuple(every_head([out, sums]))
    if npu:
        return fusion_attention_backward(grad, inputs, *saved, grads)
    if backward:
        return given(grads, lambda: gradient(grad, *inputs, *saved, 0.0, True))
    return given(saved, lambda: kernel(*inputs, 0.0, True))


def fusion_attention_backward(grad, inputs, out, sums, grads):
    def sent(x):
        name = str(x.dtype).removeprefix("torch.")
        return Tensor(name, tuple(x.shape), x.stride(), read_elements(x))

    peaks = sums[..., None].repeat(1, 1, 1, 8)
    tensors = {"softmax_max": peaks, "softmax_sum": torch.ones_like(peaks), "attention_in": out}
    tensors["atten_mask"] = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    options = {name: sent(x) for name, x in tensors.items()}
    options |= {"scale_value": HEAD_SIZE**-0.5, "sparse_mode": 2}
    args = (*map(sent, (*inputs, grad)), HEADS, "BNSD")
    result = (*map_leaves(sent, grads), None, None)
    return Call("npu.npu_fusion_attention_grad.default", args=args, kwargs=options, result=result)


def update():
    weight, grad, mean = (rows(WORDS, WIDTH, torch.float32, s) for s in (0.02, 1e-3, 1e-3))
    state = [weight], [grad], [mean], [rows(WORDS, WIDTH, torch.float32, 1e-3).square_()], []
    options = {"lr": 1e-4, "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "eps": 1e-8}
    steps, flags = [torch.tensor(9.0)], {"amsgrad": False, "maximize": False}
    return record(lambda: aten._fused_adamw_(*state, steps, **options, **flags))[0]


def norm():
    grad = rows(WORDS, WIDTH, torch.float32, 1e-3)
    return given(grad.double().norm().float() * (1 + 1e-6), lambda: torch.linalg.vector_norm(grad))


CALLS = {
    "logits": lambda d: product(rows(TOKENS, WIDTH, d), rows(WORDS, WIDTH, d, 0.02).T),
    "input-gradient": lambda d: product(rows(TOKENS, WORDS, d, 1e-4), rows(WORDS, WIDTH, d)),
    "weight-gradient": weight_gradient,
    "log-softmax": lambda _: logits_call("_log_softmax"),
    "log-softmax-backward": lambda _: logits_call("_log_softmax_backward_data"),
    "loss": lambda _: logits_call("nll_loss_forward"),
    "loss-backward": lambda _: logits_call("nll_loss_backward"),
    "attention": lambda d: attention(d, backward=False),
    "attention-backward": lambda d: attention(d, backward=True),
    "npu-attention-backward": lambda d: attention(d, backward=True, npu=True),
    "gradient-norm": lambda _: norm(),
    "adamw": lambda _: update(),
}


def received(call):
    header, buffers = codec.encode(call)
    return header, numpy.concatenate([numpy.frombuffer(b, numpy.uint8) for b in buffers]).data


def first_output(call):
    """Return a flat view of its bytes, in which a fault can be planted."""
    output = next(t for t in leaves([list(call.writes.values()), call.result]) if t is not None)
    return torch.frombuffer(output.data, dtype=to_torch(output, borrow=True).dtype)


def check(header, payload, seconds):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        call, method = codec.decode(header, payload), Method(call_seconds=seconds)
        found = judge_and_diagnose(call, method, Destination(folder, "now"))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    status, checked = worst(row.status for row in found), min(row.checked for row in found)
    spent = time.process_time() - start
    return f"{status.value} with {checked:.1%} checked, {peak / 1e9:.1f} GB, {spent:.1f} CPU-s"


def trials(header, payload, seconds):
    yield check(header, payload, seconds)
    output = first_output(codec.decode(header, payload))
    place = torch.randint(len(output), ())
    right = output[place].clone()
    output[place] += max(abs(end) for end in output.aminmax())
    yield check(header, payload, seconds)
    output[place] = right
    output.mul_(1.03)
    yield check(header, payload, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", default=CALLS, help=", ".join(CALLS))
    parser.add_argument("--seconds", type=float, default=1, help="each call's time budget")
    parser.add_argument("--dtype", default="float32", help="of the products and attention")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    host.reuse_freed_memory(8 << 30)
    print(
        f"A budget of {flags.seconds:g} s a call (a server's is {Method().call_seconds:g} s), "
        f"products and attention in {flags.dtype}. Each cell: verdict, peak memory, time.\n"
        "| Call | Its bytes | Honest | One random element off by the largest | All 3% too large |\n"
        "|---|---|---|---|---|"
    )
    for name in flags.calls:
        header, payload = received(CALLS[name](getattr(torch, flags.dtype)))
        cells = " | ".join(trials(header, payload, flags.seconds))
        print(f"| {name} | {len(payload) / 1e9:.1f} GB | {cells} |", flush=True)
        del payload


if __name__ == "__main__":
    main()
