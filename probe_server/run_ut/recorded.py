"""The calls that the job itself made, as far as the dump holds their values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from probe_proto import torch_values
from probe_proto.call import Call, Site, Tensor, Value, leaves, map_leaves
from probe_server.dumps.dump import Entry
from probe_server.dumps.elements import Element, TensorRecord, tensors_in, walk
from probe_server.replay.api.trace import address
from probe_server.replay.operands import Recorded
from probe_server.replay.skip_reasons import NotJudged
from probe_server.run_ut.arguments import Inputs, Tensors
from probe_server.run_ut.execution import Run, TensorReader, as_backward
from probe_server.run_ut.functions import Function
from probe_server.run_ut.tasks import Setup

ONLY_STATISTICS = "the dump holds only statistics"
_DROPOUTS = ("Functional.dropout", "Torch.dropout", "Torch.dropout_", "VF.dropout", "VF.dropout_")
_PLAIN_TYPES = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.Parameter")
_BY_KERNELS = "it is judged by its kernels, which a dump does not show"
_LAST_NODE = "msprobe records only the last step of this call's backward"


class Recording:
    """Makes calls from an entry's recorded inputs and outputs, or raises NotJudged."""

    def __init__(self, entry: Entry, inputs: Inputs, tensors: Tensors, setup: Setup) -> None:
        self._entry, self._inputs, self._tensors = entry, inputs, tensors
        self._inputs_after, self._ours = setup.inputs_after, setup.ours
        self._reader = TensorReader()
        self._kept: list[torch.Tensor] = []  # So that no storage's address is used twice.

    def outputs(self) -> list[Any]:
        if self._entry.output is None:
            raise NotJudged("the dump lacks its outputs")
        self._require_inputs()
        return self._loaded([leaf for _, leaf in walk(self._entry.output)])

    def forward(self, function: Function, run: Run | None) -> Call:
        outputs = self.outputs()
        if function.operator in _DROPOUTS:
            return self._dropout(outputs)
        if run is not None and not run.function.whole:
            return self._kernel(run, outputs)
        if not function.whole:
            raise NotJudged(_BY_KERNELS)
        return self._whole(function, run, outputs)

    def backward(self, function: Function, run: Run | None, entry: Entry) -> Call:
        if entry.output is None or entry.args is None:
            raise NotJudged("the dump lacks its outputs")
        self._require_inputs()
        incoming, leaving = self._loaded(entry.args), self._loaded(entry.output)
        if function.operator in _DROPOUTS:
            return self._dropout_backward(incoming, leaving)
        if not (run.function if run else function).whole:
            raise NotJudged(_BY_KERNELS)
        fused = function.operator.startswith("NPU.")
        forward = self._whole(function, run, self.outputs() if fused else [])
        if not self._ours:
            leaving = self._by_input(run, forward.inputs, incoming, leaving)
        if len(leaving) != len(forward.inputs):
            raise NotJudged("the dump does not list a gradient for each input")
        gradients = self._reader.value([[] if g is None else [g] for g in leaving])
        return as_backward(forward, list(map(self._reader.value, incoming)), gradients)

    def _require_inputs(self) -> None:
        if any(r.fields.get("type") not in _PLAIN_TYPES for r in self._inputs.records.values()):
            raise NotJudged("its tensors are of a subclass such as DTensor, with rules of its own")
        if not self._inputs.known:
            raise NotJudged(ONLY_STATISTICS)

    def _loaded(self, elements: Sequence[Element]) -> list[Any]:
        if not all(map(self._tensors.known, tensors_in(list(elements)))):
            raise NotJudged(ONLY_STATISTICS)
        values = [self._tensors.get(e) if isinstance(e, TensorRecord) else e for e in elements]
        self._kept += [value for value in values if isinstance(value, torch.Tensor)]
        return values

    def _whole(self, function: Function, run: Run | None, outputs: list[Any]) -> Call:
        def wanted(tensor: Any) -> Any:
            if not isinstance(tensor, torch.Tensor):
                return self._reader.value(tensor)
            requires_grad = bool(self._inputs.records[id(tensor)].requires_grad)
            return replace(self._reader.tensor(tensor), requires_grad=requires_grad)

        fused = function.operator.startswith("NPU.")
        # An operator of torch_npu returns each tensor that it is given in `out`.
        out = torch_values.tensors_in(self._inputs.kwargs.get("out")) if fused else []
        given = torch_values.tensors_in(self._inputs.args, list(self._inputs.kwargs.values()))
        places = [next(at for at, t in enumerate(given) if t is target) for target in out]
        hidden = run is not None and run.call.writes.keys() - set(places)
        if fused and (hidden or (out and (self._inputs_after or len(out) != len(outputs)))):
            raise NotJudged("the dump does not hold the arguments that it writes")
        return Recorded(
            function.operator,
            schema=run.call.schema if run else "",
            args=tuple(map_leaves(wanted, self._inputs.args)),
            kwargs={key: map_leaves(wanted, v) for key, v in self._inputs.kwargs.items()},
            result=self._reader.value(outputs[0] if len(outputs) == 1 else outputs),
            writes=dict(zip(places, map(self._reader.tensor, outputs), strict=False)),
            inputs_after=self._inputs_after,
        )

    def _kernel(self, run: Run, outputs: list[Any]) -> Call:
        """Where the API is one kernel that returns its outputs, the recorded ones stand in."""
        kernel = run.recorder.kernels[0] if len(run.recorder.kernels) == 1 else None
        shown = [output for output in outputs if isinstance(output, torch.Tensor)]
        if kernel is None or kernel.call is None or len(shown) != len(run.outputs):
            raise NotJudged(_BY_KERNELS)
        call = kernel.call
        if any(parameter.is_out for parameter in kernel.operator._schema.arguments):
            raise NotJudged(_BY_KERNELS)
        if run.in_place and len(shown) == 1 and not self._inputs_after:
            return replace(call, writes={0: self._reader.tensor(shown[0])})
        made = [(address(t), t.shape) for t in kernel.results]
        returned = [(address(t), t.shape) for t in run.outputs]
        if run.in_place or call.writes or made != returned:
            raise NotJudged("the dump does not hold the arguments that it writes")
        recorded = map(self._reader.tensor, shown)
        result = map_leaves(lambda v: next(recorded) if isinstance(v, Tensor) else v, call.result)
        return replace(call, result=result)

    def _dropout(self, outputs: list[Any]) -> Call:
        """The output shows the mask. Where the input is zero any mask will do."""
        source, chance = self._dropout_arguments()
        mask = self._mask(outputs[0], source, chance)
        args = (self._reader.tensor(source), chance, True)
        result = self._reader.value((outputs[0], mask))
        return Call("aten.native_dropout.default", args=args, result=result)

    def _dropout_backward(self, incoming: list[Any], leaving: list[Any]) -> Call:
        source, chance = self._dropout_arguments()
        arrived, left = (next(leaves(gradients), None) for gradients in (incoming, leaving))
        if not all(
            isinstance(g, torch.Tensor) and g.shape == source.shape for g in (arrived, left)
        ):
            raise NotJudged(_LAST_NODE)
        mask = torch.where((source != 0) & source.isfinite(), self.outputs()[0] != 0, left != 0)
        scale = 1 / (1 - chance) if chance < 1 else 0.0
        args: tuple[Value, ...] = (*map(self._reader.value, (arrived, mask)), scale)
        operator = "aten.native_dropout_backward.default"
        return Call(operator, Site(backward=True), args=args, result=self._reader.value(left))

    def _dropout_arguments(self) -> tuple[torch.Tensor, float]:
        given = dict(zip(("input", "p", "training", "inplace"), self._inputs.args, strict=False))
        given |= self._inputs.kwargs
        if self._inputs_after and given.get("inplace"):
            raise NotJudged("this release of msprobe may have recorded its inputs after the call")
        return given["input"], float(given.get("p", 0.5))

    def _mask(self, output: torch.Tensor, source: torch.Tensor, chance: float) -> torch.Tensor:
        if output.shape != source.shape:
            return torch.ones_like(source, dtype=torch.bool)
        drawn = torch.rand(source.shape, generator=self._tensors.random) >= chance
        mask = torch.where(source == 0, drawn, output != 0)
        return torch.where(
            source.isinf(), output.isinf(), mask & ~source.isnan() | drawn & output.isnan()
        )

    def _by_input(
        self, run: Run | None, inputs: list[Tensor], incoming: list[Any], leaving: list[Any]
    ) -> list[Any]:
        """msprobe gives the gradients of the call's last autograd node.

        They are the call's if that is its only node here, and all of them fit.
        """
        places = run.last_node_inputs() if run and not run.autocast else None
        if run is None or places is None or len(places) != len(leaving):
            raise NotJudged(_LAST_NODE)
        shapes = [None if g is None else g.shape for g in incoming]
        if any(s is not None and s != o.shape for s, o in zip(shapes, run.outputs, strict=False)):
            raise NotJudged(_LAST_NODE)
        gradients: list[Any] = [None] * len(inputs)
        for place, gradient in zip(places, leaving, strict=True):
            if gradient is None:
                continue
            if place is None or gradients[place] is not None:
                raise NotJudged(_LAST_NODE)
            seen = tuple(gradient.shape), str(gradient.dtype)
            if seen != (inputs[place].shape, f"torch.{inputs[place].dtype}"):
                raise NotJudged(_LAST_NODE)
            gradients[place] = gradient
        # If it wrote into a view in the job, the last node was the view's, which passes all on.
        first = next((g for g in gradients if g is not None), None)
        if run.in_place and len(leaving) == 1 and first is not None and first.equal(incoming[0]):
            raise NotJudged(_LAST_NODE)
        return gradients
