"""The scorecard's units of work, each of which runs in a process of the pool."""

import warnings
from functools import partial

import torch

from benchmarks.scorecard import confirmation, faults, models, opinfo
from benchmarks.scorecard.recorder import record, record_apis, rows_of, status_of
from benchmarks.scorecard.second_device import second_device
from probe_server.replay import permitted

# How a piece of work is run and recorded.
DEVICES = {"cpu": record, "second": partial(record, device=second_device), "api": record_apis}


def _third_step(name, precision, recorder=record):
    step = models.trainer(name, precision)
    try:
        step()
        step()
    except (RuntimeError, NotImplementedError) as error:
        print(f"(the CPU cannot train {name} in {precision}: {str(error)[:60]})")
        return []
    return recorder(step)


def _judged(calls, where):
    found = []
    for call in calls:
        for row in rows_of(call):
            status, text = row.status.value, f"{where} {row.device_dtype}{row.shape} {row.message}"
            if status == "error" and call.operator.startswith("aten."):
                status = (
                    "true error" if confirmation.excess(call) >= confirmation.FACTOR else status
                )
            found.append((call.operator + " backward" * call.site.backward, status, text))
    return found


def clean(task):
    name, precision, device = task
    return _judged(_third_step(name, precision, DEVICES[device]), f"{name} {precision}")


def opinfo_entry(task):
    index, most, dtypes, device = task
    entry, rows = opinfo.entries()[index], []
    for dtype in dtypes:
        for run in opinfo.runs(entry, dtype, most):
            rows += _judged(DEVICES[device](run), entry.full_name)
    return rows


def faulty(task):
    """Plant each kind of fault in the first call of each signature that passes without one."""
    outcomes, seen = [], set()
    for call in _third_step(*task):
        signature = (call.operator, *((t.dtype, t.shape, t.strides) for t in call.inputs))
        if signature in seen or call.unreadable:
            continue
        seen.add(signature)
        operator = permitted.resolve(call.operator)
        random = (
            torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in call.operator
        )
        if random or (honest := faults.main_output(call)) is None or status_of(call) != "pass":
            continue
        for kind, plant in faults.FAULTS.items():
            if (faulty := plant(call, honest)) is not None:
                where = f"{' '.join(task)} {honest.dtype}{tuple(honest.shape)}"
                outcomes.append((kind, status_of(faulty), call.operator, where))
    return outcomes


def prepare():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
