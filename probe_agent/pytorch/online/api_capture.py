"""`--unit api`: sends an API call as a whole, forward and backward, in place of its kernels.

A call is taken at its first kernel, so one that computes nothing costs no copy. Whatever cannot go
as a whole is left to be checked kernel by kernel.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from probe_agent.dump.function_traits import writes_first_argument
from probe_agent.online.checker import Checker
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.online.excerpt_rules import INDEXING
from probe_agent.pytorch.online.whole_backward import WholeBackward
from probe_agent.pytorch.operators import Operator
from probe_proto import torch_apis
from probe_proto.call import Call
from probe_proto.torch_values import PLAIN_TYPES, dtype_name, stored_bytes, tensors_in

# Forward's inputs wait in the job's memory for backward.
_MOST_HELD_BYTES = 2 << 30
_DROPOUT_POSITIONS = {
    "Functional.scaled_dot_product_attention": 4,
    "Functional.multi_head_attention_forward": 10,
}


class Finish(NamedTuple):
    """The rest of a call that was taken."""

    bare: Call  # With no values.
    # It takes what has the last word on the call, once its values have arrived, and its result.
    send: Callable[[Callable[[Call], Call], object], None]


# It returns None for a call that is not chosen, and raises `Unreadable`.
Take = Callable[[Operator, Sequence[Any], Mapping[str, Any]], Finish | None]


@dataclass
class _Open:
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    first_node: int
    under_autocast: bool
    whole: bool | None = None  # None until its first kernel.
    finish: Finish | None = None
    autocast: torch.dtype | None = None  # Set if a kernel really ran in it.
    given: Sequence[torch.Tensor] = ()  # The job's tensors, where `args` are the kernel's.


class _Thread(threading.local):
    call: _Open | None = None


class ApiCapture:
    """The API call that is open on each thread. `Capture` and `Kernels` call it."""

    def __init__(self, checker: Checker, contain: gradients.Contain) -> None:
        self._checker = checker
        self._contain = contain
        self._thread = _Thread()
        self._covered = gradients.Covered()
        self._held = 0

    def enter(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        known = name.startswith("NPU.") or torch_apis.is_whole(name)
        if known and not compat.in_functorch_transform():
            first_node = compat.next_node_number()
            autocast = compat.is_any_autocast_enabled()
            self._thread.call = _Open(name, args, kwargs, first_node, autocast)

    def absorbs(
        self, kernel: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], take: Take
    ) -> bool:
        """Return whether a computing kernel is part of a whole call."""
        if (call := self._thread.call) is None:
            return bool(self._covered)
        if call.whole is None:
            call.whole = False  # It stays so if the call is unreadable.
            if (operator := _as_operator(call, kernel)) is None:
                return False
            if operator.schema:
                call.given = tensors_in(call.args, *call.kwargs.values())
                call.args, call.kwargs = args, kwargs
            call.finish, call.whole = take(operator, call.args, call.kwargs), True
        if call.under_autocast and call.autocast is None:
            call.autocast = _narrow_dtype(tensors_in(args))
        return call.whole

    def leave(self) -> Callable[[object], None] | None:
        """Return what to call with the result, if the call was taken."""
        call, self._thread.call = self._thread.call, None
        return partial(self._send, call, call.finish) if call and call.finish else None

    def _send(self, call: _Open, finish: Finish, result: object) -> None:
        inputs = [_as_given(t, call.given) for t in tensors_in(call.args, *call.kwargs.values())]
        outputs = inputs[:1] if result is None else tensors_in(result)
        span = backward_span(inputs, outputs, call.first_node)
        # Only the references of fused operators look at what forward gave.
        held = [*inputs, *(tensors_in(result) if finish.bare.schema else ())] if span else []
        size = sum(stored_bytes(t) for t in held if t.layout is torch.strided and not t.is_nested)
        if span is None or self._held + size > _MOST_HELD_BYTES:
            finish.send(partial(as_run, call.autocast), result)
            return
        backward = WholeBackward(self._checker, finish.bare, len(inputs), len(outputs), size)
        autocast = call.autocast  # A pending call must not keep the job's tensors.
        finish.send(lambda forward: backward.keep(as_run(autocast, forward)), result)
        if not backward.lacks_forward:
            self._held += size
            weakref.finalize(backward, self._release, size)
            gradients.GradientWatch(
                span, self._covered, backward.read, backward.send, self._contain
            )

    def _release(self, size: int) -> None:
        self._held -= size


def backward_span(
    inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], first_node: int
) -> gradients.Span | None:
    """Return the call's part of the graph, if its backward can go as a whole."""
    if not torch.is_grad_enabled() or _saved_by_the_job():
        return None
    if compat.has_compiled_a_backward():  # Other hooks on its nodes have it compiled anew.
        return None
    written = [at for at, tensor in enumerate(inputs) if any(tensor is o for o in outputs)]
    numbers = range(first_node, compat.next_node_number())
    return gradients.find_span(inputs, outputs, written, numbers)


def as_run(autocast: torch.dtype | None, forward: Call) -> Call:
    if autocast is None:
        return forward
    return replace(forward, precision={**forward.precision, "autocast": dtype_name(autocast)})


def _as_operator(call: _Open, first: Operator) -> Operator | None:
    """Describe the call for its snapshot, or return None if its kernels are to go instead."""
    tensors = tensors_in(call.args, *call.kwargs.values())
    if not tensors or any(type(tensor) not in PLAIN_TYPES for tensor in tensors):
        return None
    if first.random or drops_out(
        call.name, call.args, call.kwargs
    ):  # A draw can be followed only by its mask.
        return None
    if call.name.startswith("NPU."):  # It goes with its kernel's schema and arguments.
        is_whole = first.api == call.name and first.name not in INDEXING  # Or a cache would be too.
        return replace(first, name=call.name) if is_whole else None
    in_place = writes_first_argument(call.name.rpartition(".")[2])
    written: set[int | str] = {0, "out"} if in_place else {"out"}
    return replace(first, name=call.name, schema="", written=frozenset(written))


def _as_given(tensor: torch.Tensor, given: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the job's tensor that a kernel's input is an alias of, or else the input itself.

    The backward then covers what a wrapper has put between the two.
    """

    def memory(t: torch.Tensor) -> object:
        return t.layout is torch.strided and (t.data_ptr(), t.dtype, t.shape, t.stride())

    if any(tensor is t for t in given):
        return tensor
    same = [t for t in given if memory(t) and memory(t) == memory(tensor)]
    return same[0] if len(same) == 1 else tensor


def _saved_by_the_job() -> bool:
    """Whether the job's own hooks may save other values for backward than forward was given."""
    hooks = compat.saved_tensor_hooks()
    return hooks is not None and not str(getattr(hooks[0], "__module__", "")).startswith("torch.")


def drops_out(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the API draws a dropout mask inside a kernel that has no mark of being random."""
    if name.startswith("VF."):  # Its chance is its only float, and `train` comes next.
        return any(type(a) is float and a > 0 and b for a, b in pairwise(args))
    if (at := _DROPOUT_POSITIONS.get(name)) is None:
        return False
    chance = args[at] if at < len(args) else kwargs.get("dropout_p")
    return bool(chance and kwargs.get("training", True))


def _narrow_dtype(tensors: Sequence[torch.Tensor]) -> torch.dtype | None:
    narrow = (t.dtype for t in tensors if t.dtype in (torch.float16, torch.bfloat16))
    return next(narrow, None)
