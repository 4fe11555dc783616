"""Made-up jobs that nest PyTorch's guards and modes. As a program it needs nothing but torch."""

import random
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import checkpoint

from probe_agent.pytorch.hooks.modes import Modes

C = torch._C
Key = C.DispatchKey


class Functions(TorchFunctionMode):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.sin:
            self.job.log.append("function mode")
            self.job.maybe_switch()
        return func(*args, **(kwargs or {}))


class Kernels(TorchDispatchMode):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.sin.default:
            self.job.log.append("dispatch mode")
            self.job.maybe_switch()
        return func(*args, **(kwargs or {}))


def same_keys():
    keys = C._dispatch_tls_local_include_set(), C._dispatch_tls_local_exclude_set()
    return C._ForceDispatchKeyGuard(*keys)


GUARDS = {
    "inference": torch.inference_mode,
    "not inference": partial(torch.inference_mode, False),
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "autocast": partial(torch.autocast, "cpu"),
    "no functions": C.DisableTorchFunction,
    "no subclasses": C.DisableTorchFunctionSubclass,
    "no dispatch": C._DisableTorchDispatch,
    "no modes": _disable_current_modes,
    "below autograd": C._AutoDispatchBelowAutograd,
    "exclude": lambda: C._ExcludeDispatchKeyGuard(C.DispatchKeySet(Key.AutocastCPU)),
    "no autocast": C._DisableAutocast,
    "device": partial(torch.device, "cpu"),
    "meta": partial(torch.device, "meta"),
    "default device": partial(DeviceContext, "cpu"),
    "fake": partial(FakeTensorMode, allow_non_fake_inputs=True),
}
if hasattr(C, "_PreserveDispatchKeyGuard"):
    GUARDS["preserve"] = C._PreserveDispatchKeyGuard
    GUARDS["force"] = same_keys
    GUARDS["include"] = partial(C._IncludeDispatchKeyGuard, Key.BackendSelect)
    GUARDS["pre-dispatch"] = C._EnablePreDispatch
CALLERS = (
    "functions", "kernels", "checkpoint", "reentrant", "vmap", "backward hook", "raise", "compiled",
)  # fmt: skip
DEVICES = {"device", "meta", "default device"}
NEED_AUTOGRAD = {"checkpoint", "reentrant", "backward hook"}
WITHOUT_AUTOGRAD = {"inference", "no_grad", "below autograd", "fake", "meta", "vmap", "no dispatch"}


class Leave(Exception):
    pass


class Job:
    """`switch` is called with True or False at random points, which change nothing else."""

    def __init__(self, seed, switch):
        self.seed, self.switch, self.log = seed, switch, []
        self.points = random.Random(seed)
        self.x = torch.linspace(0, 1, 4).view(2, 2)

    def run(self):
        self.block(self.seed, ())
        self.compute()
        return self.log

    def maybe_switch(self):
        if self.points.random() < 0.5:
            self.switch(self.points.random() < 0.5)

    def compute(self):
        y = torch.sin(self.x) @ self.x
        real = type(y) is torch.Tensor
        made = torch.ones(1)
        with C._DisableTorchDispatch(), C._DisableFuncTorch():
            self.log.append((y.dtype, real and y.tolist(), made.device.type, type(made)))

    def block(self, seed, around):
        dice = random.Random(seed)
        for _ in range(dice.randint(1, 3)):
            self.maybe_switch()
            self.compute()
            kind, inner = dice.choice([*GUARDS, *CALLERS, "inference"]), dice.random()
            if len(around) < 4 and can_nest(kind, around):
                self.enter(kind, partial(self.block, inner, (*around, kind)))
        self.maybe_switch()

    def enter(self, kind, inside):
        def through(tensor):
            inside()
            return tensor * tensor

        if kind in GUARDS:
            with GUARDS[kind]():
                inside()
        elif kind in ("functions", "kernels"):
            with (Functions if kind == "functions" else Kernels)(self):
                inside()
        elif kind == "vmap":
            torch.vmap(through)(self.x)
        elif kind == "compiled":
            torch._dynamo.run(lambda: inside())()  # The guards of `torch.compile`, and no compiler.
        elif kind == "raise":
            try:
                with torch.inference_mode():
                    inside()
                    raise Leave
            except Leave:
                pass
        else:
            leaf = self.x.clone().requires_grad_()
            if kind == "backward hook":
                out = leaf * 2
                out.register_hook(through)
            else:
                out = checkpoint(through, leaf, use_reentrant=kind == "reentrant")
            out.sum().backward()
            self.log.append(leaf.grad.tolist())


def can_nest(kind, nesting):
    """PyTorch itself fails on the rest, or leaves its stacks in disorder."""
    around = set(nesting)
    if kind == "checkpoint" and "no functions" in around and around & DEVICES:
        return False
    if kind == "default device" and not hasattr(DeviceContext("cpu"), "prev_mode"):
        return not around & DEVICES
    if kind in NEED_AUTOGRAD:
        return not around & (WITHOUT_AUTOGRAD | NEED_AUTOGRAD | {"raise"})
    if kind == "fake":
        return not around & {"fake", "vmap", "no dispatch"}
    if kind in ("vmap", "no dispatch", "no modes"):
        return not around & {"fake", "checkpoint"}
    devices = [outer for outer in nesting if outer in DEVICES]
    return kind not in DEVICES or (len(devices) < 2 and "default device" not in devices)


def state():
    included = [
        C._dispatch_tls_is_dispatch_key_included(k) for k in (Key.Python, Key.PythonTLSSnapshot)
    ]
    return C._len_torch_dispatch_stack(), C._len_torch_function_stack(), included


def check(seeds, switch, sees):
    """`sees` runs a call with the hooks in, and tells whether they saw it once."""
    for seed in seeds:
        switch(False)
        before, bare = state(), Job(seed, lambda on: None).run()
        switch(seed % 2 == 0)
        assert Job(seed, switch).run() == bare, seed
        switch(True)
        assert sees(), seed
        switch(False)
        assert state() == before, seed


def check_the_modes(seeds):
    seen, x = [], torch.ones(1)
    observer = SimpleNamespace(
        active=True,
        between_calls=lambda function: None,
        before_api=lambda function, args: seen.append("api"),
        enter_api=lambda *call: False,
        backward=nullcontext,
        before_kernel=lambda *call: seen.append("kernel"),
    )

    def sees():
        seen.clear()
        torch.cos(x)
        return seen == ["api", "kernel"]

    check(seeds, Modes(observer, observer).set, sees)


if __name__ == "__main__":
    check_the_modes(range(int(sys.argv[1])))
