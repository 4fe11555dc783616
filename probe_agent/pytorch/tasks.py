"""Begins the task that config.json names."""

from probe_agent import settings
from probe_agent.debugger import Running
from probe_agent.dump import settings as dump_settings
from probe_agent.dump import tasks
from probe_agent.pytorch import perturbation
from probe_agent.pytorch.capture import Capture
from probe_agent.pytorch.dump_capture import DumpCapture
from probe_proto import config


def begin(file: config.Section, launched: bool) -> Running:
    """Under the launcher, or with `enable_dataloader`, the task starts and counts by itself."""
    by_batches = file.flag("enable_dataloader")
    manual = not (launched or by_batches)
    if tasks.is_online(file):
        return Capture.begin(settings.resolve({"config": file}), launched=launched, manual=manual)
    if tasks.chosen(file) == "free_benchmark":
        return perturbation.begin(file, launched, manual)
    if not launched:  # The launcher has spoken for all its processes.
        tasks.remark_on_dump(file)
    chosen = dump_settings.read(file)
    return DumpCapture.begin(chosen, launched=launched, manual=manual, by_batches=by_batches)
