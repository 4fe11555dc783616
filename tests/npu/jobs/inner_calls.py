"""Kernels that call other operators, and so notice which dispatch keys are on.

Run it bare and under the agent: it prints the same. It needs only torch, from 2.1 on.
"""

import json
import warnings
from functools import cache, partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

ops = torch.ops.vendor


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, grad):
        return grad * 2


class JobsOwnMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def _scale_in_place(x):
    return x.mul_(3)


@cache
def register():
    """None of them has an autograd kernel. The library is returned to keep it alive."""
    library = torch.library.Library("vendor", "FRAGMENT")
    for schema, kernel, key in [
        ("wrapper(Tensor x) -> Tensor", lambda x: x.sin() * 2, "CPU"),
        ("anywhere(Tensor x) -> Tensor", lambda x: x.sin() * 2, "CompositeExplicitAutograd"),
        ("falls_through(Tensor x) -> Tensor", lambda x: x.sin() * 2, "CPU"),
        ("function(Tensor x) -> Tensor", Twice.apply, "CPU"),
        ("opaque(Tensor x) -> Tensor", lambda x: x.detach() * 2, "CPU"),
        ("same(Tensor x) -> Tensor", lambda x: x, "CPU"),
        ("view(Tensor(a) x) -> Tensor(a)", lambda x: x.t(), "CPU"),
        ("scale_(Tensor(a!) x) -> Tensor(a!)", _scale_in_place, "CPU"),
        ("product(Tensor x) -> Tensor", lambda x: x @ x.t(), "CPU"),
        ("conjugate(Tensor x) -> Tensor", lambda x: torch.complex(x, x).conj().exp().imag, "CPU"),
        ("joined(Tensor[] x) -> Tensor", lambda x: torch.cat(x), "CPU"),
    ]:
        library.define(schema)
        library.impl(schema.partition("(")[0], kernel, key)
    library.impl("falls_through", torch.library.fallthrough_kernel, "Autograd")
    return library


def _under_the_jobs_mode(x):
    with JobsOwnMode():
        return ops.product(x)


def _of_complex(function):
    return lambda x: torch.view_as_real(function(torch.complex(x, x.flip(0))))


CALLS = {
    **{
        name: lambda x, name=name: getattr(ops, name)(x)
        for name in (
            *("wrapper", "anywhere", "falls_through", "function", "opaque", "same", "view"),
            *("scale_", "product", "conjugate"),
        )
    },
    "joined": lambda x: ops.joined([x, x]),
    "under the job's own mode": _under_the_jobs_mode,
    "einsum": lambda x: torch.einsum("ij,kj->ik", x, x),
    "cdist": lambda x: torch.cdist(x, x + 1, compute_mode="use_mm_for_euclid_dist"),
    "complex pinverse": _of_complex(torch.pinverse),
    "complex vecdot": _of_complex(lambda z: torch.linalg.vecdot(z, z + 1)),
    "hfft": lambda x: torch.fft.hfft(torch.complex(x, x)),
}
SETTINGS = {
    "grad": (torch.enable_grad, False),
    "autocast": (torch.enable_grad, True),
    "no_grad": (torch.no_grad, False),
    "inference": (torch.inference_mode, False),
    "inference with autocast": (torch.inference_mode, True),
}


def observe(call, grad_mode, autocast, device="cpu"):
    """Return all that a job can tell of one call."""
    leaf = torch.randn(4, 6, generator=torch.Generator().manual_seed(0)).to(device)
    leaf.requires_grad_()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with grad_mode(), torch.autocast(device, torch.bfloat16, enabled=autocast):
            x = leaf * 1
            result = call(x)
        if result.requires_grad:
            result.float().square().sum().backward()
    return {
        "values": result.tolist(),
        "dtype": str(result.dtype),
        "node": result.grad_fn and result.grad_fn.name(),
        "view": result._is_view(),
        "version": None if x.is_inference() else x._version,
        "gradient": None if leaf.grad is None else leaf.grad.tolist(),
        "warnings": len(warned),
    }


def observe_all(calls=CALLS, device="cpu"):
    register()
    runs = {name: partial(observe, call, device=device) for name, call in calls.items()}
    return {
        f"{name}, {setting}": run(*modes)
        for name, run in runs.items()
        for setting, modes in SETTINGS.items()
    }


if __name__ == "__main__":
    print(json.dumps(observe_all()))
