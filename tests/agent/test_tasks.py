import importlib.util
import pkgutil
from pathlib import Path

import pytest

from probe_agent import tasks
from probe_proto import config


@pytest.mark.parametrize("task", tasks.Task)
def test_the_table_names_what_exists(task):
    has_mindspore = importlib.util.find_spec("mindspore") is not None
    for name in filter(None, task.value):
        if has_mindspore or not name.startswith("mindspore"):
            assert callable(pkgutil.resolve_name(f"probe_agent.{name}"))


@pytest.mark.parametrize(
    ("values", "task"),
    [
        ({}, tasks.Task.DUMP),
        ({"task": "tensor"}, tasks.Task.DUMP),
        ({"task": "overflow_check"}, tasks.Task.DUMP),
        ({"task": "tensor", "level": "L2"}, tasks.Task.KERNEL_DUMP),
        ({"task": "tensor", "tensor": {"online_run_ut": True}}, tasks.Task.ONLINE),
        ({"task": "free_benchmark"}, tasks.Task.FREE_BENCHMARK),
    ],
)
def test_the_file_chooses_the_task(values, task):
    assert tasks.chosen(config.Section(Path("config.json"), "", values)) is task
