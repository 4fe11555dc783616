"""A worker's check of a dump's call: as the device runs it now, and as the job recorded it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from probe_proto.call import MINDSPORE, Buffer, Call
from probe_proto.errors import WireError
from probe_proto.host import usable_memory
from probe_server.dumps.dump import Entry, parse_entry
from probe_server.dumps.elements import BadEntry, Element, TensorRecord, tensors_in
from probe_server.replay.skip_reasons import (
    GapError,
    NotJudged,
    failed,
    first_line,
    is_failure,
    log_first,
)
from probe_server.run_ut import arguments, functions, mindspore, recorded, statistics_check
from probe_server.run_ut.entry_judge import EntryJudge
from probe_server.run_ut.execution import Device, Run, autocast_flag, select_device
from probe_server.run_ut.functions import Function
from probe_server.run_ut.tasks import RECORDED, Part, Setup, Task, TaskAnswer
from probe_server.verdict.outcome import Status, skipped
from probe_server.workers.main import Replies
from probe_server.workers.protocol import Reply, from_json

MakeJudge = Callable[[Task, Entry, dict[str, str]], EntryJudge]
_NARROW = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class DumpHandler:
    """A `RequestHandler` whose requests are tasks. It replies with each answer as it has it."""

    def __init__(self, text: str, on_progress: Callable[[], None]) -> None:
        self._setup = from_json(Setup, text)
        self._device = select_device(self._setup.device, self._setup.jit_compile)
        self._make_judge = partial(EntryJudge, self._setup, Counter(), on_progress)
        self.device = str(self._device.place)
        # An accelerator's driver maps memory as it goes, and a limit would fail the call for it.
        self.memory_limit = usable_memory() if self._device.is_host else None

    def handle(self, options: bytes, header: bytes, payload: Buffer) -> Replies:
        has_failed = False
        for answer in self.answers(from_json(Task, header)):
            has_failed |= any(not part.origin for part in answer.parts)
            yield Reply.PARTIAL, [answer]
        yield Reply.DEVICE_BROKE if has_failed and not self._device.is_sound() else Reply.DONE, []

    def answers(self, task: Task) -> Iterator[TaskAnswer]:
        """Yield the forward's answer, and then the backward's if the task has one."""
        try:
            check = self._check_for(task, parse_entry(task.name, task.forward))
            forward = check.forward()
        except Exception as error:  # Whatever one entry holds, it costs only its own call.
            yield from (TaskAnswer.skipped(each, _reason(error)) for each in task.directions)
            return
        yield forward
        if task.backward is not None:
            try:
                yield check.backward(parse_entry(task.name, task.backward))
            except Exception as error:
                yield TaskAnswer.skipped(True, _reason(error))

    def _check_for(self, task: Task, entry: Entry) -> "_Check | mindspore.Check":
        if self._setup.framework == MINDSPORE:
            return mindspore.Check(task, entry, self._setup, self._make_judge)
        return _Check(task, entry, self._setup, self._device, self._make_judge)


class _Check:
    """The check of one PyTorch task. The constructor runs the forward on the device."""

    def __init__(
        self, task: Task, entry: Entry, setup: Setup, device: Device, make_judge: MakeJudge
    ) -> None:
        self._task, self._setup, self._device = task, setup, device
        self._entry = entry
        if arguments.context(entry).get("raised"):
            raise NotJudged("it raised an exception in the job")
        if library := arguments.context(entry).get("library"):
            raise NotJudged(f"it is an operator of the library {library!s:.80}, and not of ATen")
        self._readings = functions.readings(task.operator)
        self._tensors = arguments.Tensors(Path(setup.tensor_folder), task.name)
        self._inputs = arguments.build(task.operator, entry, self._tensors)
        self._recording = recorded.Recording(entry, self._inputs, self._tensors, setup)
        self._failure: Exception = NotJudged("this machine has no NPU to run it on")
        device.seed(self._tensors.random.initial_seed())
        self._run = run = self._best_run()
        lowered = run.autocast if run and self._fits(run) else self._autocast_by_dtypes()
        self._judge = make_judge(task, entry, autocast_flag(lowered))

    def forward(self) -> TaskAnswer:
        answer, run = TaskAnswer(backward=False), self._run
        idle = run is not None and not run.recorder.kernels
        if run is not None and idle and self._agrees_with_the_record(run):
            return answer
        if run is not None and not idle:
            answer.parts.append(self._judge.of_device(str(self._device.place), run.calls, False))
        self._add_recorded(answer, lambda function: self._recording.forward(function, run))
        if answer.not_recorded == recorded.ONLY_STATISTICS:
            self._add_figures(answer)
        return answer if idle else self._with_failure(answer)

    def backward(self, entry: Entry) -> TaskAnswer:
        answer, run = TaskAnswer(backward=True), self._run
        if run is not None:
            if not run.recorder.kernels and run.in_place:
                return answer  # It returned its input, so the entry is of the call before.
            try:
                calls = run.backward(self._incoming(run, entry))
            except (RuntimeError, TypeError) as error:
                self._failure = _device_failure(error, self._device)
            else:
                if not calls:
                    return answer
                answer.parts.append(self._judge.of_device(str(self._device.place), calls, True))
        self._add_recorded(answer, lambda function: self._recording.backward(function, run, entry))
        if answer.not_recorded == recorded.ONLY_STATISTICS:
            given: Element = [self._entry.args, self._entry.kwargs, entry.args]
            answer.parts += self._judge.of_figures([], given, entry.output)
        return self._with_failure(answer)

    def _best_run(self) -> Run | None:
        """Return the first way of running it that gives the recorded shapes and dtypes.

        A dump of msprobe's does not say whether autocast was on, and in ours it may have been on
        without touching this call.
        """
        runs, failures = [], []
        ways = [None, *self._narrow_dtypes()]
        for autocast in reversed(ways) if self._was_lowered() else ways:
            for function in self._readings:
                if function.run is None:
                    continue
                try:
                    runs.append(self._start(function, autocast))
                except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
                    failures.append(error)
                    continue
                if self._fits(runs[-1]):
                    return runs[-1]
        if failures:
            self._failure = _device_failure(failures[0], self._device)
        return runs[0] if runs else None

    def _was_lowered(self) -> bool:
        """Whether autocast rounded the inputs. A device may take mixed dtypes without it too."""
        entry, stated = self._entry, arguments.context(self._entry).get("autocast")
        results = {t.plain_dtype for t in tensors_in(entry.output)}
        given = {t.plain_dtype for t in tensors_in([entry.args, entry.kwargs]) if t.shape}
        return list(results) == [stated] and "float32" in given

    def _start(self, function: Function, autocast: torch.dtype | None) -> Run:
        outputs = tensors_in(self._entry.output)
        tracks = self._task.backward is not None or any(t.requires_grad for t in outputs)
        tracks = tracks and self._inputs.kwargs.get("out") is None
        tracks = tracks and not function.operator.startswith("Torch._f")  # Optimizers' kernels.
        run = Run(function, self._inputs, self._device, autocast, tracks)
        if function.whole and run.recorder.draws:
            run = Run(function._replace(whole=False), self._inputs, self._device, autocast, tracks)
        return run

    def _fits(self, run: Run) -> bool:
        """Whether the outputs have the recorded ranks and dtypes. Sizes may depend on values."""
        wanted = [(len(t.shape), t.dtype) for t in tensors_in(self._entry.output)]
        return not wanted or wanted == [(t.dim(), str(t.dtype)) for t in run.outputs]

    def _narrow_dtypes(self) -> list[torch.dtype]:
        entry = self._entry
        names = [t.plain_dtype for t in tensors_in([entry.output, entry.args, entry.kwargs])]
        if self._setup.ours:
            names = [str(arguments.context(entry).get("autocast"))]
        return [_NARROW[name] for name in names if name in _NARROW][:1]

    def _autocast_by_dtypes(self) -> torch.dtype | None:
        """Infer the job's autocast, which may convert what this device's leaves alone."""
        records = tensors_in([self._entry.output, self._entry.args, self._entry.kwargs])
        mixed = len({t.dtype for t in records if "float" in t.dtype}) > 1
        fused = self._task.operator.startswith("NPU.")
        return next(iter(self._narrow_dtypes()), None) if mixed and not fused else None

    def _agrees_with_the_record(self, run: Run) -> bool:
        """Whether a view equals the record. With the job's strides it may have been a copy."""
        if run.in_place:
            return True
        try:
            shown = [t for t in self._recording.outputs() if isinstance(t, torch.Tensor)]
        except NotJudged:
            return True
        pairs = zip(shown, run.outputs, strict=False)
        return all(a.dtype == b.dtype and a.equal(b.detach().cpu()) for a, b in pairs)

    def _incoming(self, run: Run, entry: Entry) -> list[torch.Tensor | None]:
        """Return a gradient or None for each output: the recorded one, or one like it."""
        arrived = entry.args
        if arrived is None:
            arrived = [TensorRecord("float32", (), max=1.0, min=-1.0)]
        records = [(at, r) for at, r in enumerate(arrived) if isinstance(r, TensorRecord)]
        wanted = [at for at, output in enumerate(run.outputs) if output.requires_grad]
        chosen = {at: r for at, r in records if at in wanted}
        if not chosen and records and wanted:
            chosen = {wanted[0]: records[0][1]}

        def fitted(record: TensorRecord, output: torch.Tensor) -> torch.Tensor:
            if record.size != output.numel():
                scale = math.sqrt(output.numel() / max(record.size, 1))
                norm = record.norm and record.norm * scale
                record = replace(record, shape=tuple(output.shape), file=None, norm=norm)
            return self._tensors.get(record).reshape(output.shape)

        return [fitted(chosen[at], o) if at in chosen else None for at, o in enumerate(run.outputs)]

    def _add_recorded(self, answer: TaskAnswer, make: Callable[[Function], Call]) -> None:
        first = [self._run.function] if self._run else []
        others = [f for f in self._readings if not first or f.operator != first[0].operator]
        try:
            part = self._judge.of_record(map(make, (*first, *others)), answer.backward)
        except NotJudged as error:
            if not is_failure(str(error)):
                answer.not_recorded = str(error)
                return
            part = Part(RECORDED, skipped(str(error)))
        except BadEntry as error:
            part = Part(RECORDED, skipped(_reason(error)))
        else:
            if all(r.status is Status.SKIP and not is_failure(r.message) for r in part.rows):
                answer.not_recorded = part.rows[0].message
                return
        answer.parts.append(part)

    def _add_figures(self, answer: TaskAnswer) -> None:
        entry, run = self._entry, self._run
        if self._setup.inputs_after and (run is None or run.in_place):
            return
        finite = run is not None and not answer.parts[0].made if answer.parts else False
        rows = statistics_check.suspicions(
            self._task.operator, entry, finite, self._judge.judge_recorded
        )
        answer.parts += self._judge.of_figures(rows, [entry.args, entry.kwargs], entry.output)

    def _with_failure(self, answer: TaskAnswer) -> TaskAnswer:
        """Add why the call was not run again. A lack of the CPU's says nothing of the device."""
        if any(part.origin != RECORDED for part in answer.parts):
            return answer
        reason = _reason(self._failure)
        if answer.rows and not answer.not_recorded and self._device.is_host:
            answer.not_replayed = reason
        else:
            answer.parts.insert(0, Part("", skipped(reason)))
        return answer


def _device_failure(error: Exception, device: Device) -> NotJudged:
    return GapError(f"it fails when run again on {device.place}: {first_line(error)}")


def _reason(error: Exception) -> str:
    if isinstance(error, NotJudged):
        return str(error)
    if isinstance(error, BadEntry | WireError):
        return failed(f"the entry cannot be used: {error}")
    log_first(error)
    return failed(f"it could not be replayed: {first_line(error)}")
