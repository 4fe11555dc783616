"""One task of a MindSpore dump. Only what the job recorded is judged: nothing is run again."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice, permutations, product
from pathlib import Path
from typing import Any

from probe_proto.call import MINDSPORE, Call, Site, Symbol, Tensor, leaves
from probe_proto.torch_values import read_elements
from probe_server.dumps.dump import Entry
from probe_server.dumps.elements import Element, Opaque, TensorRecord
from probe_server.replay.operands import Recorded
from probe_server.replay.skip_reasons import NotJudged
from probe_server.run_ut import arguments, statistics_check
from probe_server.run_ut.entry_judge import EntryJudge
from probe_server.run_ut.tasks import Setup, Task, TaskAnswer
from probe_server.verdict.outcome import Status

ONLY_STATISTICS = "the dump holds only statistics; dump with the task `tensor`"
_NOT_RUN = "the server has no MindSpore"
_MOST_READINGS = 24


class _OnlyStatistics(NotJudged):
    pass


class Check:
    """The check of one MindSpore task."""

    def __init__(
        self, task: Task, entry: Entry, setup: Setup, make_judge: Callable[..., EntryJudge]
    ) -> None:
        self._operator, self._entry, self._setup = task.operator, entry, setup
        self._tensors = arguments.Tensors(Path(setup.tensor_folder), task.name)
        self._storages = count()
        # Ours names each tensor's device, from which the template knows MindSpore's defaults.
        context = {"precision": {}, **arguments.context(entry)}
        stated = replace(entry, fields={"context": context}) if setup.ours else entry
        self._judge = make_judge(task, stated, {})

    def forward(self) -> TaskAnswer:
        try:
            return self._judged([self._forward()], backward=False)
        except _OnlyStatistics:
            entry, family = self._entry, self._operator.partition(".")[0]
            name = f"{family}.{self._operator.rpartition('.')[2].lower()}"
            rows = statistics_check.suspicions(name, entry, False, self._judge_named)
            return self._by_figures(False, rows, [entry.args, entry.kwargs], entry.output)

    def backward(self, entry: Entry) -> TaskAnswer:
        try:
            return self._judged(self._backward(entry), backward=True)
        except _OnlyStatistics:
            given: Element = [self._entry.args, self._entry.kwargs, entry.args]
            return self._by_figures(True, [], given, entry.output)

    def _judge_named(self, call: Call) -> Any:
        named = replace(call, operator=self._operator, framework=MINDSPORE)
        return self._judge.judge_recorded(named)

    def _judged(self, readings: list[Call], backward: bool) -> TaskAnswer:
        part = self._judge.of_record(readings, backward)
        return TaskAnswer(backward, [part], not_replayed=_NOT_RUN)

    def _by_figures(self, backward: bool, rows: Any, given: Element, made: Element) -> TaskAnswer:
        """Answer from statistics, which can show a fault but never that there is none."""
        answer = TaskAnswer(backward, self._judge.of_figures(rows, given, made), _NOT_RUN)
        if all(row.status is Status.PASS for row in answer.rows):
            answer.parts += TaskAnswer.skipped(backward, ONLY_STATISTICS).parts
        return answer

    def _forward(self) -> Call:
        entry = self._entry
        if entry.args is None or entry.output is None:
            raise NotJudged("the dump lacks its inputs or its outputs; see `data_mode`")
        made: list[Tensor] = []
        args = self._value(entry.args, "input", made)
        kwargs = {key: self._value(v, f"kwargs.{key}", made) for key, v in entry.kwargs.items()}
        outputs = self._value(entry.output, "output", [])
        result = outputs[0] if len(outputs) == 1 else outputs
        if not self._setup.ours:
            if "dropout" in self._operator.lower() and outputs[0].data == made[0].data:
                raise NotJudged("it returned its input, which msprobe makes dropout do")
            if self._operator.endswith("MatMul") and not kwargs:
                kwargs = _transposes(made[0], made[1], result)
        return Recorded(
            self._operator,
            args=tuple(args),
            kwargs=kwargs,
            result=result,
            framework=MINDSPORE,
            inputs_after=self._setup.inputs_after,
        )

    def _backward(self, entry: Entry) -> list[Call]:
        """msprobe lists gradients as they arrive, so any order that fits is a reading."""
        if entry.args is None or entry.output is None:
            raise NotJudged("the dump lacks its gradients; see `data_mode`")
        forward = self._forward()
        incoming, leaving = (self._value(side, "", []) for side in (entry.args, entry.output))
        orders: Any = [(incoming, leaving)]
        if not self._setup.ours:
            outputs = [value for value in leaves(forward.result) if isinstance(value, Tensor)]
            orders = product(_placings(incoming, outputs), _placings(leaving, forward.inputs))
        call = replace(forward, site=Site(backward=True), outputs=forward.result)
        readings: list[Call] = [
            replace(call, incoming=arrived, result=[[] if g is None else [g] for g in left])
            for arrived, left in islice(orders, _MOST_READINGS + 1)
        ]
        if not 0 < len(readings) <= _MOST_READINGS:
            raise NotJudged("msprobe does not say which tensor each gradient belongs to")
        return readings

    def _value(self, element: Element, path: str, made: list[Tensor]) -> Any:
        return arguments.rebuilt(self._entry, element, path, self._leaf, made)

    def _leaf(self, element: Element) -> Any:
        if isinstance(element, TensorRecord):
            return self._tensor(element)
        if isinstance(element, Symbol) and element.kind == "dtype":
            return Symbol("dtype", element.name.lower())
        if isinstance(element, Opaque | dict):
            raise NotJudged("the dump does not hold one of its arguments")
        return element

    def _tensor(self, record: TensorRecord) -> Tensor:
        if record.fields.get("unread") == "overwritten":  # Any values will do.
            record = replace(record, max=0, min=0)
        elif record.file is None and record.size:
            raise _OnlyStatistics(ONLY_STATISTICS)
        values, device = self._tensors.get(record), str(record.fields.get("device", "cpu"))
        data, storage = read_elements(values), next(self._storages)
        return Tensor(record.plain_dtype, record.shape, values.stride(), data, storage, 0, device)


def _transposes(left: Tensor, right: Tensor, result: Tensor) -> dict[str, Any]:
    """msprobe leaves out a primitive's attributes. These two follow if no matrix is square."""
    fitting = []
    for flips in product((False, True), repeat=2):
        pairs = zip((left, right), flips, strict=True)
        (rows, inner), (terms, columns) = (t.shape[-2:][:: -1 if flip else 1] for t, flip in pairs)
        if inner == terms and (rows, columns) == result.shape[-2:]:
            fitting.append(dict(zip(("transpose_a", "transpose_b"), flips, strict=True)))
    return fitting[0] if len(fitting) == 1 else {}


def _placings(gradients: list[Any], tensors: list[Tensor]) -> Iterator[list[Tensor | None]]:
    """Yield each way of giving the gradients to tensors of their shapes, the plainest first."""
    given = [gradient for gradient in leaves(gradients) if isinstance(gradient, Tensor)]
    groups = []
    for shape in dict.fromkeys(gradient.shape for gradient in given):
        alike = [gradient for gradient in given if gradient.shape == shape]
        places = [at for at, tensor in enumerate(tensors) if tensor.shape == shape]
        ways = islice(permutations(places, len(alike)), _MOST_READINGS + 1)
        groups.append([dict(zip(way, alike, strict=True)) for way in ways])
    for chosen in islice(product(*groups), _MOST_READINGS + 1):
        placed = {at: gradient for group in chosen for at, gradient in group.items()}
        yield [placed.get(at) for at in range(len(tensors))]
