"""Begins the task that config.json names."""

from typing import Any

from probe_agent import settings
from probe_agent.dump import settings as dump_settings
from probe_agent.mindspore.dump import kernel_files
from probe_agent.mindspore.dump.capture import DumpCapture
from probe_agent.mindspore.dump.kernels import KernelDump
from probe_agent.mindspore.free_benchmark.task import FreeBenchmark
from probe_agent.mindspore.hooks.lifecycle import TaskObserver
from probe_agent.mindspore.online import Capture
from probe_agent.runtime import log, tasks
from probe_proto import config


def begin(file: config.Section, launched: bool) -> TaskObserver[Any]:
    """Under the launcher, the task starts and counts by itself."""
    manual = not launched
    if file.flag("enable_dataloader") and not launched:
        log.say(f"{file.where('enable_dataloader')} is for PyTorch; steps end at each update")
        manual = False
    if tasks.is_online(file):
        return Capture(settings.resolve({"config": file}), launched, manual)
    if tasks.chosen(file) == "free_benchmark":
        return FreeBenchmark(file, launched, manual)
    if not launched:  # The launcher has spoken for all its processes.
        tasks.remark_on_dump(file)
    if kernel_files.is_asked_for(file):
        return KernelDump(kernel_files.read(file), launched, manual)
    return DumpCapture(dump_settings.read(file), launched, manual)
