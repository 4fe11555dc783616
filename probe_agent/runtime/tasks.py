"""The tasks of config.json that need no server: the dumps and the free benchmark."""

from probe_agent.dump import settings
from probe_agent.runtime import log
from probe_proto import config


def is_online(root: config.Section) -> bool:
    task = root.choice("task", config.TASKS, "tensor")
    return task == "tensor" and root.section(task).flag("online_run_ut")


def chosen(root: config.Section) -> str:
    return root.choice("task", (*settings.TASKS, "free_benchmark"), "statistics")


def remark_on_dump(root: config.Section) -> None:
    """Say which keys are unknown, or do not act as in msprobe."""
    section = root.section(chosen(root))
    remarks = [*root.remarks(), *section.remarks()]
    if str(section.get("summary_mode")).strip().lower() == "xor":
        remarks.append(f"{section.where('summary_mode')} is xor, for which md5 stands in")
    at_kernels = str(root.get("level")).strip().upper() == "L2"
    if str(section.get("file_format")).strip().lower() == "bin" and not at_kernels:
        remarks.append(f"{section.where('file_format')} has no effect except at level L2")
    for remark in remarks:
        log.say(remark)
