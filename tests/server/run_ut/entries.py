"""Writes dumps as msprobe does, from calls that are made here."""

import json
from dataclasses import replace

import torch

from probe_server.dumps.dump import read_dump
from probe_server.report.api_filter import ApiFilter
from probe_server.run_ut import check, tasks
from probe_server.verdict.outcome import worst
from probe_server.workers.protocol import to_json

OWNERS = {
    "Functional": torch.nn.functional,
    "Tensor": torch.Tensor,
    "Torch": torch,
    "VF": torch._VF,
    "Aten": torch.ops.aten,
}


def check_here(path, device_name, drop_repeats=False):
    """Check a dump in this process, and return each answer with its task."""
    dump = read_dump(path)
    setup = tasks.Setup.of(dump, dump.path.parent, "0", False)
    handler = check.DumpHandler(to_json(replace(setup, device=device_name)).decode(), lambda: None)
    plan = tasks.make_plan(dump, ApiFilter(), drop_repeats, ())
    return [(task, answer) for task in plan.tasks for answer in handler.answers(task)]


class Writer:
    def __init__(self, folder, tensors=True, old=False):
        self.folder, self.tensors, self.old = folder, tensors, old
        self.data, self.files = {}, 0
        (folder / "dump_tensor_data").mkdir(parents=True)

    def element(self, value):
        if isinstance(value, list | tuple):
            return [self.element(item) for item in value]
        if isinstance(value, slice):
            return {"type": "slice", "value": [value.start, value.stop, value.step]}
        if isinstance(value, torch.dtype):
            return {}
        if not isinstance(value, torch.Tensor):
            return None if value is None else {"type": type(value).__name__, "value": value}
        record = {"type": "torch.Tensor", "dtype": str(value.dtype), "shape": list(value.shape)}
        record |= {"Max": value.max().item(), "Min": value.min().item()}
        record["requires_grad"] = value.requires_grad
        if self.tensors:
            self.files += 1
            record["data_name"] = name = f"{self.files}.pt"
            torch.save(value.detach().contiguous(), self.folder / "dump_tensor_data" / name)
        return record

    def call(self, operator, *args, run=None, spoil=None, spoil_backward=None, **kwargs):
        """`run` stands in for the API. `spoil` changes what is recorded as its first output."""
        kind, _, bare = operator.partition(".")
        name = f"{operator}.{len(self.data)}"
        entry = {"input_args": self.element(args)}
        entry["input_kwargs"] = {key: self.element(value) for key, value in kwargs.items()}
        result = (run or getattr(OWNERS[kind], bare))(*args, **kwargs)
        first, *others = result if isinstance(result, tuple | list) else [result]
        if self.old:
            entry["input_args"] = self.element(args)
        entry["output"] = self.element([spoil(first) if spoil else first, *others])
        self.data[f"{name}.forward"] = entry

        def record(leaving, arriving):
            leaving = [spoil_backward(leaving[0]), *leaving[1:]] if spoil_backward else leaving
            sides = {"input": self.element(arriving), "output": self.element(leaving)}
            self.data[f"{name}.backward"] = sides

        if getattr(first, "grad_fn", None):
            first.grad_fn.register_hook(record)
            first.backward(torch.randn_like(first))
        return self

    def write(self):
        header = {"task": "tensor"} | ({} if self.old else {"framework": "pytorch"})
        (path := self.folder / "dump.json").write_text(json.dumps({**header, "data": self.data}))
        return path

    def answers(self):
        return [answer for _, answer in check_here(self.write(), "cpu")]

    def verdicts(self):
        """For each direction of each call, the status by origin."""
        return [
            {
                part.origin: worst(row.status for row in part.rows).value
                for part in a.parts
                if part.rows
            }
            for a in self.answers()
        ]
