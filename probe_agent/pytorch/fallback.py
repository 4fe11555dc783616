"""`--fallback`: runs an operator by another way than the device's own kernel.

This changes the job's results, which nothing else in the agent does. It is a hook of its own, so
it holds in every step, thread and rank, and goes on if the check stops.
"""

import atexit
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from probe_agent.pytorch import compat, compiled_fallback, operators
from probe_agent.pytorch.distributed import find_rank
from probe_agent.pytorch.hooks.dispatch_keys import (
    in_jobs_handler,
    leans_on_autograd,
    run_in_parts,
    run_kernel,
    run_with_modes_inside,
)
from probe_agent.pytorch.hooks.mode_stacks import DISPATCH_MODES, follow_key_guards
from probe_agent.pytorch.hooks.modes import unseen, unwraps
from probe_agent.pytorch.hooks.module_hooks import PassHook
from probe_agent.pytorch.hooks.threads import AtThreadEnd, ThreadHook, current
from probe_agent.runtime import log
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto.call import leaves, map_leaves
from probe_proto.graph import COMPILED
from probe_proto.torch_values import PLAIN_TYPES, is_swapped, storage_key, tensors_in

# They round nothing, and would mean something else in another dtype.
_DEPEND_ON_DTYPE = ("eq", "ne", "lt", "le", "gt", "ge", "nan_to_num", "nextafter")
_WIDER = {torch.complex64: torch.complex128}


@contextmanager
def replacing(names: Sequence[str]) -> Iterator[None]:
    """Replace kernels such as `aten.mm.default`, or `aten.addcdiv_` for every overload."""
    compiled = [name for name in names if name.startswith(f"{COMPILED}.")]
    with ExitStack() as undo:
        if compiled:
            undo.enter_context(compiled_fallback.uncompiled(compiled))
        if kernels := [name for name in names if name not in compiled]:
            mode = _Fallback(kernels)
            follow_key_guards()
            undo.callback(mode.report_unused)
            undo.callback(_Threads(mode).end)
        yield


def replace_until_exit(names: Sequence[str]) -> None:
    block = ExitStack()
    block.enter_context(replacing(names))
    atexit.register(block.close)


class _Threads:
    """Keeps the mode on each thread: from its start, or else from its next call of a module."""

    def __init__(self, mode: "_Fallback") -> None:
        self._mode = mode
        self._local = threading.local()
        self._holders: set[int] = set()
        self._starts = ThreadHook(self._follow)
        self._passes = PassHook(self._before_pass, lambda _: self._before_pass())
        self._follow()

    def end(self) -> None:
        self._mode.ended = True
        self._starts.remove()
        self._remove()

    def _before_pass(self, *ignored: object) -> None:
        if (threading.get_ident() in self._holders) == self._mode.ended:
            nested = compat.current_graph_task() != -1 or current.thread.in_kernel
            if not (nested or in_jobs_handler() or compat.in_compiler()):
                self._follow()

    def _follow(self) -> None:
        if self._mode.ended:
            self._remove()
            return
        self._local.at_end = AtThreadEnd(self._remove)
        # Above the check, which thus sees the kernels that really run.
        DISPATCH_MODES.insert_above_ours(self._mode)
        self._holders.add(threading.get_ident())

    def _remove(self) -> None:
        DISPATCH_MODES.remove(self._mode)
        self._holders.discard(threading.get_ident())
        if self._mode.ended and not self._holders:
            self._passes.remove()


class _Fallback(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, names: Sequence[str]) -> None:
        compat.TorchDispatchMode.__init__(self)
        self.ended = False
        self._names = frozenset(names)
        self._used: set[str] = set()
        self._said: set[str] = set()
        self._chosen: dict[Any, bool] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def report_unused(self) -> None:
        if any(operators.describe(f).computes for f in self._chosen):  # A launcher runs none.
            for name in sorted(self._names - self._used):
                self._say(f"--fallback {name} changed nothing: the job ran no such kernel")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(unwraps, types)):
            return NotImplemented  # The subclass runs first, and its local kernels come here.
        if self.ended or not self._replaces(func) or any(cls not in PLAIN_TYPES for cls in types):
            return self._pass_on(func, types, args, kwargs)
        with compat.DisableTorchFunction():
            needs_graph = _needs_the_kernels_graph(func, args, kwargs)
            for way, run in _WAYS if _can_go_round(func, args, kwargs, needs_graph) else ():
                try:
                    result = run(func, args, kwargs)
                except (RuntimeError, TypeError, LookupError, AssertionError) as error:
                    pass_on_if_the_jobs(error)
                else:
                    self._say(f"--fallback runs {func} {way}, which changes the job's results")
                    return _with_graph(result, func, args, kwargs) if needs_graph else result
        result = run_kernel(func, types, args, kwargs)
        self._say(f"--fallback has no other way to run {func}, so the device's kernel runs")
        return result

    def _pass_on(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Run another operator. A composite, or one that is written in Python, may hold ours."""
        operator = isinstance(func, compat.OpOverload) and operators.describe(func)
        if operator and operator.composite:
            return run_in_parts(self, func, args, kwargs)
        if not (operator and operator.has_parts):
            return run_kernel(func, types, args, kwargs)
        thread = current.thread  # If the check lies below, it is the one to enter the operator.
        outer, thread.modes_above = thread.modes_above, (self,)
        try:
            return run_with_modes_inside((self,), func, types, args, kwargs)
        finally:
            thread.modes_above = outer

    def _replaces(self, func: Any) -> bool:
        if not isinstance(func, compat.OpOverload):
            return False
        if func not in self._chosen:
            matches = self._names & {str(func), str(func.overloadpacket)}
            self._used |= matches
            self._chosen[func] = bool(matches) and operators.describe(func).computes
        return self._chosen[func]

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.say(text, find_rank().number)


def _can_go_round(func: Any, args: Any, kwargs: Any, needs_graph: bool) -> bool:
    if needs_graph and operators.describe(func).written:
        return False  # Its kernel has to run as well, and would write a second time.
    # Every way copies the tensors.
    return not any(t.layout == torch.strided and is_swapped(t) for t in _tensors(args, kwargs))


def _needs_the_kernels_graph(func: Any, args: Any, kwargs: Any) -> bool:
    return (
        torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in _tensors(args, kwargs))
        and leans_on_autograd(func, args, kwargs)
    )


def _with_graph(values: Any, func: Any, args: Any, kwargs: Any) -> Any:
    """Run the device's kernel for the graph that it records, and overwrite what it computed."""
    result = run_kernel(func, (), args, kwargs)
    inputs = {storage_key(tensor) for tensor in _tensors(args, kwargs)}
    for tensor, better in zip(leaves(result), leaves(values), strict=True):
        if isinstance(better, torch.Tensor) and storage_key(tensor) not in inputs:
            tensor.detach().copy_(better)
    return result


def _by_decomposition(func: Any, args: Any, kwargs: Any) -> Any:
    """Run the parts, since on a CPU the same kernel in float64 may have the same fault."""
    if any(tensor.device.type != "cpu" for tensor in _tensors(args, kwargs)):
        raise TypeError("the CPU's own kernel is another")
    return _on_the_host(func, args, kwargs, compat.decomposition_table[func])


def _on_the_host(func: Any, args: Any, kwargs: Any, run: Any = None) -> Any:
    widens = str(func).split(".")[1].rstrip("_") not in _DEPEND_ON_DTYPE

    def widened(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.dtype) and widens:
            return torch.float64 if value.is_floating_point else _WIDER.get(value, value)
        if isinstance(value, torch.Tensor):  # To the host first, since an NPU has no float64.
            return value.detach().cpu().to(widened(value.dtype), copy=True)
        return value

    return _converted(func, run or func, widened, args, kwargs)


def _in_float32(func: Any, args: Any, kwargs: Any) -> Any:
    narrow = (torch.float16, torch.bfloat16)
    if not any(tensor.dtype in narrow for tensor in _tensors(args, kwargs)):
        raise TypeError("it has no higher precision")

    def widened(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.float() if value.dtype in narrow else value.clone()

    return _converted(func, func, widened, args, kwargs)


_WAYS: tuple[tuple[str, Callable[[Any, Any, Any], Any]], ...] = (
    ("on the CPU in float64", _by_decomposition),
    ("on the CPU in float64", _on_the_host),
    ("on its device in float32", _in_float32),
)


def _tensors(args: Any, kwargs: Any) -> list[torch.Tensor]:
    return tensors_in(args, *kwargs.values())


def _converted(func: Any, run: Any, convert: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
    """Run on converted copies. Only once that has worked is anything of the job's written."""
    forms = _forms(func, args, kwargs)
    made = {id(tensor): convert(tensor) for tensor in _tensors(args, kwargs)}  # One for each.

    def copy_of(value: Any) -> Any:
        return made[id(value)] if isinstance(value, torch.Tensor) else convert(value)

    copies = map_leaves(copy_of, args), {k: map_leaves(copy_of, v) for k, v in kwargs.items()}
    found = list(leaves(run(*copies[0], **copies[1])))
    pairs = list(zip(_tensors(args, kwargs), _tensors(*copies), strict=True))
    places = [t.device for t, _ in pairs if t.device.type != "cpu"]
    place = kwargs.get("device") or next(iter(places), torch.device("cpu"))
    remaining = iter(found)

    def restore(form: Any) -> Any:
        value = next(remaining)
        if not isinstance(value, torch.Tensor):
            return value
        if (given := next((t for t, copy in pairs if copy is value), None)) is not None:
            return given
        if not isinstance(form, torch.Tensor):
            return None
        if form.shape != value.shape:
            raise TypeError("this way gives other results than the job expects")
        return torch.empty_like(form, device=place).copy_(value.to(form.dtype))

    result = map_leaves(restore, forms)
    written = operators.describe(func).written
    declared = [v for key, v in (*enumerate(args), *kwargs.items()) if key in written]
    updates_statistics = "batch_norm" in str(func)  # Its schema does not say so.
    for tensor, copy in pairs:
        if any(tensor is t for t in leaves(declared)) or (updates_statistics and tensor.dim() == 1):
            (tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(
                copy.to(tensor.dtype)
            )
    return result


def _forms(func: Any, args: Any, kwargs: Any) -> Any:
    """Return results of the shapes, strides and dtypes that the job expects."""

    def hollow(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        return torch.device("meta") if isinstance(value, torch.device) else value

    def copied(value: Any) -> Any:
        return value.clone() if isinstance(value, torch.Tensor) else value

    def call(convert: Callable[[Any], Any]) -> Any:
        keywords = {key: map_leaves(convert, value) for key, value in kwargs.items()}
        return func(*map_leaves(convert, args), **keywords)

    try:
        if len(func._schema.returns) < 2:  # Each device saves other things for its backward.
            return call(hollow)
    except RuntimeError as error:  # They depend on the values, or it has no meta kernel.
        pass_on_if_the_jobs(error)
    with unseen():
        return call(copied)
