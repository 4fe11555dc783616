"""The calls that `probe-agent doctor` sends: a little of what training does, on the job's device.

It runs as a process of its own, so that a device that crashes does not take the doctor with it.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from probe_agent.pytorch.capture import Capture
from probe_agent.settings import Settings
from probe_proto.torch_precision import precision_flags

Make = Callable[..., torch.Tensor]  # From a shape to random values on the device.


def _indices(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(like), device=like.device)


def _loss(make: Make) -> torch.Tensor:
    logits = make(16, 100)
    return functional.cross_entropy(logits, _indices(logits))


def _embedding(make: Make) -> torch.Tensor:
    table = make(32, 16)
    return functional.embedding(_indices(table).flip(0), table)


def _update(make: Make) -> None:
    weight = make(33, 17)
    weight.grad = make(33, 17).detach()
    torch.optim.AdamW([weight], lr=0.1, eps=1e-3).step()


def _rotary(make: Make) -> Any:
    angles = make(1, 1, 32, 64).detach()
    return torch.ops.npu.npu_rotary_mul(make(2, 2, 32, 64), angles.cos(), angles.sin())


_GENERAL: dict[str, Callable[[Make], Any]] = {
    "arithmetic": lambda make: (make(33, 17) + make(17, 33).t()) * make(33, 17).sigmoid(),
    "activations": lambda make: functional.gelu(functional.silu(make(33, 17))),
    "reductions": lambda make: make(65, 130).sum(1) * make(130, 65).mean(0),
    "linear": lambda make: functional.linear(make(2, 33, 64), make(48, 64), make(48)),
    "softmax": lambda make: make(33, 130).softmax(-1),
    "layer norm": lambda make: functional.layer_norm(make(2, 256), [256], make(256), make(256)),
    "convolution": lambda make: functional.conv2d(make(1, 4, 12, 12), make(8, 4, 3, 3)),
    "attention": lambda make: functional.scaled_dot_product_attention(
        make(1, 2, 32, 64), make(1, 2, 32, 64), make(1, 2, 32, 64), is_causal=True
    ),
    "dropout": lambda make: functional.dropout(make(64, 64), 0.25),
    "embedding": _embedding,
    "cross entropy": _loss,
    "AdamW": _update,
}
_FUSED: dict[str, Callable[[Make], Any]] = {
    "npu_rms_norm": lambda make: torch.ops.npu.npu_rms_norm(make(16, 64), make(64))[0],
    "npu_swiglu": lambda make: torch.ops.npu.npu_swiglu(make(16, 64)),
    "npu_rotary_mul": _rotary,
}


def _find_device() -> torch.device:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    for name in ("npu", "cuda", "xpu"):
        if hasattr(torch, name) and getattr(torch, name).is_available():
            return torch.device(name)
    return torch.device("cpu")


def _exercise(run: Callable[[Make], Any], device: torch.device, dtype: torch.dtype) -> None:
    def make(*shape: int) -> torch.Tensor:
        return torch.randn(shape).to(device, dtype).requires_grad_()

    if (result := run(make)) is not None:
        result.backward(torch.randn(result.shape).to(result))


def main(settings: Settings) -> None:
    device = _find_device()
    flags = ", ".join(f"{k}={v}" for k, v in precision_flags(device.type).items())
    print(f"ok       device: {device.type} ({flags})", flush=True)
    if device.type == "cpu":
        print("note     no accelerator was found, so the CPU's kernels are checked", flush=True)
    torch.manual_seed(0)
    capture = Capture.begin(settings)
    for name, run in {**_GENERAL, **(_FUSED if device.type == "npu" else {})}.items():
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            try:
                _exercise(run, device, dtype)
            except (RuntimeError, AttributeError) as error:
                cause = str(error).strip().partition("\n")[0][:120]
                print(f"note     the device cannot run {name} in {dtype}: {cause}", flush=True)
    capture.close()


if __name__ == "__main__":
    main(Settings.from_json(sys.argv[1]))
