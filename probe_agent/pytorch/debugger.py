"""msprobe's `PrecisionDebugger`, `module_dump` and `module_dump_end`."""

from __future__ import annotations

import torch

from probe_agent.debugger import Debugger, Running
from probe_agent.pytorch import process, tasks
from probe_agent.pytorch.dump_capture import DumpCapture
from probe_proto import config
from probe_proto.errors import UsageError


class PrecisionDebugger(Debugger):
    __doc__ = Debugger.__doc__
    _find_rank = staticmethod(process.find_rank)

    @staticmethod
    def _begin(file: config.Section) -> Running:
        return tasks.begin(file, launched=False)

    def _name_modules(self, model: object) -> None:
        if model is not None and isinstance(self._capture, DumpCapture):
            self._capture.name_modules(model)


def module_dump(module: torch.nn.Module, dump_name: str) -> None:
    """Until `module_dump_end`, dump `module` as `Module.<dump_name>.<Class>`, and nothing else."""
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"module_dump was given a {type(module).__name__}; give a torch.nn.Module")
    if not isinstance(dump_name, str) or not dump_name:
        raise UsageError(f'dump_name is {dump_name!r}; give a name, like "attention"')
    if isinstance(capture := PrecisionDebugger._made()._capture, DumpCapture):
        capture.dump_as_unit((module, dump_name))


def module_dump_end() -> None:
    """Go back to dumping what the level says."""
    if isinstance(capture := PrecisionDebugger._made()._capture, DumpCapture):
        capture.dump_as_unit(None)
