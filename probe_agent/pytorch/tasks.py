"""Begins the task that config.json names."""

from probe_agent import settings
from probe_agent.debugger import Running
from probe_agent.dump import settings as dump_settings
from probe_agent.pytorch.dump.capture import DumpCapture
from probe_agent.pytorch.free_benchmark import task
from probe_agent.pytorch.online.capture import Capture
from probe_agent.runtime import tasks
from probe_proto import config


def begin(file: config.Section, launched: bool) -> Running:
    """Under the launcher, or with `enable_dataloader`, the task starts and counts by itself."""
    by_batches = file.flag("enable_dataloader")
    manual = not (launched or by_batches)
    if tasks.is_online(file):
        return Capture.begin(settings.resolve({"config": file}), launched=launched, manual=manual)
    if tasks.chosen(file) == "free_benchmark":
        return task.begin(file, launched, manual)
    if not launched:  # The launcher has spoken for all its processes.
        tasks.remark_on_dump(file)
    chosen = dump_settings.read(file)
    return DumpCapture.begin(chosen, launched=launched, manual=manual, by_batches=by_batches)
