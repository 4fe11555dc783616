"""Runs the job's kernel from inside a dispatch mode as it would run with no mode.

PyTorch calls a mode with every dispatch key above `Python` switched off, and they stay off for all
that the kernel calls in turn. Without them a kernel loses:

- its gradient, if it has no autograd kernel of its own and gets one from what it calls
- the casts of autocast
- the sign of what it conjugates or negates lazily
- `vmap` and the like, if it is written in Python

So those keys are put back as they were when the job made its call.
"""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from probe_agent.pytorch import compat, operators
from probe_agent.pytorch.hooks.mode_stacks import DISPATCH_MODES, PYTHON_KEYS, is_ours
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto.call import leaves

_LAZY_VALUES = ("Conjugate", "Negative", "ZeroTensor")
_AUTOGRAD = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_AUTOCAST = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastPrivateUse1")
_TRANSFORMS = (
    "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchBatched",
    "FuncTorchVmapMode", "FuncTorchGradWrapper", "Functionalize",
)  # fmt: skip
_BACKEND_KEYS = compat.keys_after(compat.DispatchKey.BackendSelect)
_ALIASES = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)


class _Route(NamedTuple):
    """How to run an operator on one backend."""

    still_off: Any  # A `DispatchKeySet`.
    kernel_key: Any = None  # Where to start, if the dispatcher's way would pass autograd again.
    like_bare: bool = False  # Whether autograd or autocast is put back.


def run_kernel(func: Any, types: Sequence[type], args: Any, kwargs: Mapping[str, Any]) -> Any:
    """From inside a mode, run the job's call."""
    if types or DISPATCH_MODES.length() or not isinstance(func, compat.OpOverload):
        return func(*args, **kwargs)  # Another handler comes next.
    if (route := _route(func, args, kwargs)) is None:
        return func(*args, **kwargs)
    with compat.RestorePythonTLSSnapshot(), _excluding(route, func):
        for key in PYTHON_KEYS:  # They were on for the mode, which has been set aside since.
            compat.set_key_included(key, False)
        if route.kernel_key is None:
            return func(*args, **kwargs)
        return func._op_dk(route.kernel_key, *args, **kwargs)


def run_in_parts(
    mode: compat.TorchDispatchMode, func: Any, args: Any, kwargs: Mapping[str, Any]
) -> Any:
    """From inside `mode`, run a composite so that `mode` sees the kernels that it calls."""
    below = (DISPATCH_MODES.at(index) for index in range(DISPATCH_MODES.length()))
    alone = all(is_ours(type(other).__module__) for other in below) and not in_jobs_handler()
    still_off = _all_but(*_LAZY_VALUES, *(_autocast_inside(func) if alone else ()))
    with compat.RestorePythonTLSSnapshot(), compat.ExcludeDispatchKeyGuard(still_off):
        DISPATCH_MODES.push(mode)
        try:
            return func._op_dk(compat.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            DISPATCH_MODES.pop()


def run_with_modes_inside(
    modes: Sequence[object], func: Any, types: Sequence[type], args: Any, kwargs: Mapping[str, Any]
) -> Any:
    """From inside a mode, run a library's operator so that `modes` see the kernels it calls."""
    if types or DISPATCH_MODES.length() or (key := _own_kernel(func, args, kwargs)) is None:
        return run_kernel(func, types, args, kwargs)
    route = _route(func, args, kwargs) or _Route(_all_but(*_LAZY_VALUES))
    with compat.RestorePythonTLSSnapshot(), _excluding(route, func):
        for mode in modes:
            DISPATCH_MODES.push(mode)
        try:
            return func._op_dk(key, *args, **kwargs)
        finally:
            for _ in modes:
                DISPATCH_MODES.pop()


def leans_on_autograd(func: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether the call can get a gradient only from the operators that its kernel calls."""
    route = _route(func, args, kwargs)
    return route is not None and route.kernel_key is not None


def _excluding(route: _Route, func: Any) -> Any:
    """Return the guard for a kernel, once the keys are as they were at the job's call."""
    keys = route.still_off
    if func.namespace != "aten":
        transforms, each = _transform_keys()
        if not any(map(compat.is_key_included, each)):  # Or the call has come through them.
            keys = keys - transforms
    return compat.ExcludeDispatchKeyGuard(keys)


@cache
def _transform_keys() -> tuple[Any, list[Any]]:
    return _all_but() - _all_but(*_TRANSFORMS), [*map(compat.parse_key, _TRANSFORMS)]


def _route(func: Any, args: Any, kwargs: Mapping[str, Any]) -> _Route | None:
    """Return None if the keys may stay as they are."""
    try:
        if _calls_nothing(func):
            return None
        route = _route_on(func, None if _has_autograd_everywhere(func) else _backend(args, kwargs))
    except Exception as error:  # The job's call has to run, whatever a release makes of these.
        pass_on_if_the_jobs(error)
        return None
    return _Route(_all_but(*_LAZY_VALUES)) if route.like_bare and in_jobs_handler() else route


@cache
def _route_on(func: Any, backend: Any) -> _Route:
    # ATen's kernels are mostly reached through an operator that has cast their inputs and switched
    # autocast off, which cannot be told from here.
    is_atens_kernel = func.namespace == "aten" and not operators.describe(func).composite
    autocast = () if is_atens_kernel else _autocast_inside(func)
    if backend is None or (key := _kernel_without_autograd(func, backend)) is None:
        return _Route(_all_but(*_LAZY_VALUES, *autocast), None, bool(autocast))
    return _Route(_all_but(*_LAZY_VALUES, *autocast, *_AUTOGRAD), key, True)


@cache
def _calls_nothing(func: Any) -> bool:
    """Whether the kernel calls no other operator. Most do not, and need no keys switched."""
    simple = not operators.describe(func).computes or torch.Tag.pointwise in func.tags
    return func.namespace == "aten" and simple and _has_autograd_everywhere(func)


@cache
def _has_autograd_everywhere(func: Any) -> bool:
    return _is_registered(func, "Autograd") and "AutogradCPU" in _kernels(func)


def _kernel_without_autograd(func: Any, backend: Any) -> Any:
    """Return the key of the backend's kernel, unless an autograd kernel has run before it."""
    return (
        None if f"Autograd{compat.key_name(backend)}" in _kernels(func) else _key_on(func, backend)
    )


def _own_kernel(func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    try:
        backend = _backend(args, kwargs)
        return None if backend is None else _key_on(func, backend)
    except Exception as error:
        pass_on_if_the_jobs(error)
        return None


@cache
def _key_on(func: Any, backend: Any) -> Any:
    """Return the key under which the backend's kernel is registered, if that is what runs next."""
    if "BackendSelect" in _kernels(func):
        return None
    for key in (compat.key_name(backend), *_ALIASES):
        if _is_registered(func, key):
            parsed = compat.parse_key(key)
            return parsed if compat.is_key_in_alias(backend, parsed) else None
    return None


def _autocast_inside(func: Any) -> tuple[str, ...]:
    """Return the keys that stay on. An operator that autocast has a rule for runs without it."""
    return tuple(key for key in _AUTOCAST if key not in _kernels(func))


@cache
def _kernels(func: Any) -> frozenset[str]:
    """Return the keys at which the operator has a kernel, rather than a fallback or nothing."""
    # Only this text tells a fallthrough from a kernel in every release.
    rows = (row.partition(": ") for row in compat.dispatch_table(func.name()).splitlines())
    return frozenset(
        key
        for key, _, what in rows
        if what and not (what.startswith("fallthrough") or "[backend fallback]" in what)
    )


def _is_registered(func: Any, key: str) -> bool:
    name = func.name()
    return bool(compat.has_kernel(name) and compat.has_kernel_for_key(name, key))


@cache
def _all_but(*names: str) -> Any:
    """Return the keys that PyTorch switches off for a mode, without these."""
    keys = compat.all_keys() - compat.keys_after(compat.DispatchKey.Python)
    for key in (*PYTHON_KEYS, *map(compat.parse_key, names)):
        keys = keys - compat.DispatchKeySet(key)
    return keys


def _backend(args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Return the key of the backend that the tensors choose, or None if there is no tensor."""
    found = None
    for value in leaves([args, list(kwargs.values())]):
        if isinstance(value, torch.Tensor):
            keys = compat.dispatch_keys(value)
            found = keys if found is None else found | keys
    return None if found is None else (found & _BACKEND_KEYS).highestPriorityTypeId()


def in_jobs_handler() -> bool:
    """Whether a mode or a subclass of the job's made the call. The keys are then off without us."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_handler = frame.f_code.co_name == "__torch_dispatch__"
        if is_handler and not is_ours(frame.f_globals.get("__name__", "")):
            return True
        frame = frame.f_back
    return False
