"""Sends checksums of the parameters that are meant to be equal across ranks.

They are read just before an update. By then the forward pass has used them, so an optimizer that
gathers them late has done so. Ranks choose the same updates by counting them.
"""

import itertools
import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.online.ring import SidecarGone
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat, distributed, graph_captures
from probe_agent.pytorch.online import pending_calls
from probe_agent.pytorch.online.collectives.checksums import Reader, own_arithmetic
from probe_agent.pytorch.online.collectives.launches import series_by_group
from probe_agent.pytorch.online.collectives.series import Series
from probe_agent.pytorch.online.replicas import parameters
from probe_agent.pytorch.online.replicas.parameters import Found, Promise
from probe_agent.pytorch.online.watch.tensors import obstacle_on
from probe_agent.runtime import log
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto import replicas
from probe_proto.call import Call, Fate, Site
from probe_proto.collectives import Part, combine
from probe_proto.replicas import Replica

# A comparison costs less than a step. With a budget of 1% it is made once in so many.
_UPDATES_APART = 128
_ANCHORS = 3
_UPDATE_BITS = 20
_WAIVED = "replicas under DDP's join, and embeddings that are sparse or have max_norm, may differ"
_NOT_SUMMED = "DDP did not all-reduce each gradient before an update, so its replicas may differ"
_IN_BACKWARD = "replicas cannot be compared around an optimizer that runs inside backward"
_COMPILED = "replicas cannot be compared around an optimizer that runs in a compiled function"
_NO_GROUPS = "comparing replicas needs torch 2.6, and the process groups of torch.distributed"


@dataclass
class _Updates:
    """What is known of one optimizer's updates. The dictionaries are by the name of a series."""

    summed: dict[str, int]  # The elements that had been all-reduced by the last.
    count: int = 0
    passes: int = 0  # That the job had made by the last.
    # The fewest elements that were all-reduced before any update since the last comparison.
    least: dict[str, int] | None = None
    lapsed: set[str] = field(default_factory=set)  # DDP has let an update go without.
    anchors: dict[str, list[list[int]]] = field(default_factory=dict)  # By a part's `group`.

    def note(self, summed: dict[str, int]) -> None:
        since = {name: total - self.summed.get(name, 0) for name, total in summed.items()}
        if (least := self.least) is not None:
            since = {name: min(count, least.get(name, 0)) for name, count in since.items()}
        self.summed, self.least = summed, since


class Replicas:
    """`Capture` tells it of passes and updates. It holds no model and no parameter."""

    def __init__(self, task: OnlineTask, note_copies: Callable[[], None]) -> None:
        """`note_copies` is called when a call waits for a device."""
        self._task, self._note_copies = task, note_copies
        self._has_failed = False
        self._models: dict[int, weakref.ref[torch.nn.Module]] = {}
        self._passed: set[int] = set()  # The models that have run since the last update.
        self._updates: dict[int, tuple[weakref.ref[torch.optim.Optimizer], _Updates]] = {}
        self._passes = 0
        # What was summed by the first update of the step before, and of this one.
        self._summed: tuple[dict[str, int], dict[str, int]] = {}, {}
        self._updating = 0  # The id of an optimizer, which may call others.
        self._named_steps = {first for first, _ in task.settings.steps.ranges}
        self._numbers = itertools.count()
        self._skipped: set[str] = set()  # The reasons that have had their row.

    def before_pass(self, module: torch.nn.Module) -> None:
        has_parameters = module._modules or module._parameters
        if not (torch.is_grad_enabled() and has_parameters and distributed.has_group()):
            return
        self._passes, self._updating = self._passes + 1, 0
        if (key := id(module)) not in self._models:
            self._models[key] = weakref.ref(module, lambda _: self._forget(key))
        self._passed.add(key)

    def _forget(self, model: int) -> None:
        self._models.pop(model, None)
        self._passed.discard(model)

    def before_update(self, optimizer: torch.optim.Optimizer, is_paused: bool) -> None:
        """An optimizer inside backward has changed some parameters by the time of the others."""
        if self._updating or not distributed.has_group():
            return
        if compat.current_graph_task() != -1:
            if self._is_on(is_paused):
                self._skip(_IN_BACKWARD)
            return
        self._updating = key = id(optimizer)
        passed, self._passed = self._passed, set()
        groups = series_by_group()
        summed = {series.name: series.summed for series in groups.values()}
        if passed:
            self._summed = self._summed[1], summed
        if key not in (known := self._updates):
            reference = weakref.ref(optimizer, lambda _: known.pop(key, None))
            known[key] = reference, _Updates(self._summed[0])
            if not self._passes:  # Its closure may be yet to run the first pass.
                return
        updates = known[key][1]
        if self._passes and self._passes == updates.passes:  # DeepSpeed updates a group at a time.
            return
        updates.note(summed)
        if self._is_on(is_paused) and self._is_due(updates.count) and self._admits(groups):
            began = time.thread_time()
            with self._contained(), compat.hidden():
                self._compare(list(self._updated(optimizer, passed)), updates, groups)
            self._task.spend_on_collectives(time.thread_time() - began)
        updates.count, updates.passes = updates.count + 1, self._passes

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._updating == id(optimizer):
            self._updating = 0

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """A release of a framework that it misreads ends only the comparison of replicas."""
        try:
            yield
        except SidecarGone:
            raise
        except Exception as error:
            pass_on_if_the_jobs(error)
            self._has_failed = True
            log.write_traceback(error)
            cause = f"comparing replicas failed with {type(error).__name__}"
            self._task.note_gap(f"{cause}; the job's log has the traceback")

    def _is_on(self, is_paused: bool) -> bool:
        task = self._task
        is_off = is_paused or self._has_failed or task.is_off or graph_captures.under_way()
        return task.streams and task.in_chosen_step and task.rank.world_size > 1 and not is_off

    def _is_due(self, update: int) -> bool:
        """A rank with a larger budget takes all that one with a smaller does."""
        task, sidecar = self._task, self._task.sidecar
        if sidecar is None or task.checks_all or task.step in self._named_steps:
            return True
        period = 1 << max(math.ceil(math.log2(_UPDATES_APART / sidecar.coverage.budget)), 0)
        return not update % period or update.bit_count() == 1

    def _admits(self, groups: dict[str, Series]) -> bool:
        """Return whether a comparison that is due can be made, and otherwise say why not."""
        if self._task.settings.scope or self._task.settings.names:
            self._task.count(Fate.OUT_OF_SCOPE)
        elif compat.in_compiled_function() or not groups:
            self._skip(_COMPILED if groups else _NO_GROUPS)
        else:
            return True
        return False

    def _skip(self, reason: str) -> None:
        if reason not in self._skipped:
            self._skipped.add(reason)
            with self._task.ordering:
                self._task.send(Call(replicas.OPERATOR, self._new_site(), unreadable=reason))

    def _new_site(self) -> Site:
        return Site(self._task.step, f"Replica.parameters.{next(self._numbers)}")

    def _updated(self, optimizer: torch.optim.Optimizer, passed: set[int]) -> Iterator[Found]:
        """Yield the optimizer's parameters. Copies stand for those of the models `passed`."""
        held = {id(each): each for group in optimizer.param_groups for each in group["params"]}
        if not self._passes:
            yield from parameters.without_model(held.values())
            return
        models = [m for each in list(self._models.values()) if (m := each()) is not None]
        holds_copies = not any(id(p) in held for m in models for p in torch.nn.Module.parameters(m))
        for found in parameters.find(m for m in models if id(m) in passed):
            if holds_copies or found.promise is Promise.ENGINE:
                yield found
        for found in () if holds_copies else parameters.find(models):
            if id(found.parameter) in held and found.promise is not Promise.ENGINE:
                yield found

    def _compare(self, found: list[Found], updates: _Updates, groups: dict[str, Series]) -> None:
        least, updates.least = updates.least or {}, None
        anchors, updates.anchors = updates.anchors, {}
        sets: dict[tuple[str, Promise], list[Found]] = defaultdict(list)
        for each in found:
            for name in groups if each.promise is Promise.NONE else each.groups:
                sets[name, each.promise].append(each)
        for (name, promise), members in sets.items():
            if (series := groups.get(name)) is None or sum(map(len, series.members)) < 2:
                continue
            if promise is Promise.WAIVED:
                self._skip(_WAIVED)
                continue
            were_summed = 0 < _gradient_elements(members, promise) <= least.get(series.name, 0)
            if promise is Promise.DDP and not were_summed:
                updates.lapsed.add(series.name)
                self._skip(_NOT_SUMMED)
            is_ddp = promise is Promise.DDP and series.name not in updates.lapsed
            is_declared = is_ddp or promise in (Promise.PLACEMENT, Promise.ENGINE)
            if is_declared or were_summed:
                part = _part(series, members, updates.count)
                kept = None if is_declared else anchors.get(part.group, [])
                if kept is not None:
                    updates.anchors[part.group] = kept
                self._send(part, members, kept)

    def _send(self, part: Part, members: list[Found], anchors: list[list[int]] | None) -> None:
        task = self._task
        if (sidecar := task.sidecar) is None or not (task.checks_all or sidecar.has_room()):
            task.count(Fate.RING_FULL)
            return
        site = self._new_site()
        place = compat.local_tensor(members[0].parameter).device
        reader = Reader(place, None if place.type == "cpu" else pending_calls.new_download(task))
        try:
            if reader.download is not None and (obstacle := obstacle_on(place.type)):
                raise Unreadable(obstacle)
            with reader.reading():
                replica = _begin_replica(reader, members, anchors)
        except Unreadable as reason:
            task.note_unreadable(reason)
            task.send(Call(replicas.OPERATOR, site, unreadable=str(reason)))
            return

        def call() -> Call:
            with own_arithmetic():
                values = replica()
            why = replicas.NEEDS_PEERS
            return Call(replicas.OPERATOR, site, unreadable=why, part=part, replica=values)

        if reader.download is None:
            task.send(call())
        else:
            pending_calls.send_later(task, reader.download, call, None)
            self._note_copies()
            task.spend_on_collectives(reader.device_seconds)


def _gradient_elements(members: Sequence[Found], promise: Promise) -> int:
    """DDP sums a bucket whole. A loop of the job's own leaves out what has no gradient."""
    parameters = [each.parameter for each in members]
    return sum(p.numel() for p in parameters if promise is Promise.DDP or p.grad is not None)


def _part(series: Series, members: Sequence[Found], update: int) -> Part:
    """Ranks are compared only if they have the same parameters, and agree on both counts."""
    tensors = [(each.name, compat.local_tensor(each.parameter)) for each in members]
    described = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors]
    group = f"replicas {series.name} {sha256(ascii(described).encode()).hexdigest()[:16]}"
    count = series.count << _UPDATE_BITS | update % (1 << _UPDATE_BITS)
    return Part(group, count, series.members, series.index, replicas.KIND)


def _begin_replica(
    reader: Reader, members: Sequence[Found], anchors: list[list[int]] | None
) -> Callable[[], Replica]:
    """Begin the checksums. Parameters that are not declared have `anchors`, which this adds to."""
    tensors = [compat.local_tensor(each.parameter) for each in members]
    names, values = tuple(each.name for each in members), list(map(reader.checksums, tensors))
    adds = anchors is not None and len(anchors) < _ANCHORS
    gradients = [_begin_gradient(reader, tensor.grad) for tensor in tensors] if adds else []

    def replica() -> Replica:
        checksums = tuple(value()[0] for value in values)
        if anchors is not None and gradients and len(anchors) < _ANCHORS:
            pairs = zip(checksums, (gradient() for gradient in gradients), strict=True)
            anchors.append([gradient and combine([value, gradient]) for value, gradient in pairs])
        earlier = tuple(anchor for each in anchors or () for anchor in each)
        return Replica(names, checksums, anchors is None, earlier)

    return replica


def _begin_gradient(reader: Reader, gradient: torch.Tensor | None) -> Callable[[], int]:
    """Begin its checksum, which is 0 for zeros: those are equal with no all-reduce."""
    if gradient is None or gradient.layout is not torch.strided:
        return lambda: 0
    checksum, is_set = reader.checksums(gradient), reader.fetch(partial(_any, gradient))
    return lambda: checksum()[0] if is_set().item() else 0


def _any(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.any().view(1)
