"""The scorecard's units of work, each of which runs in a process of the pool."""

import warnings

import torch

from benchmarks.scorecard import confirmation, faults, models, opinfo
from benchmarks.scorecard.recorder import cpu, record, rows_of, status_of
from benchmarks.scorecard.second_device import second_device
from probe_server.replay import permitted

DEVICES = {"cpu": cpu, "second": second_device}


def _third_step(name, precision, device=cpu):
    step = models.trainer(name, precision)
    try:
        step()
        step()
    except (RuntimeError, NotImplementedError) as error:
        print(f"(the CPU cannot train {name} in {precision}: {str(error)[:60]})")
        return []
    return record(step, device)


def _judged(calls, where):
    found = []
    for call in calls:
        for row in rows_of(call):
            status, text = row.status.value, f"{where} {row.device_dtype}{row.shape} {row.message}"
            if status == "error":
                status = (
                    "true error" if confirmation.excess(call) >= confirmation.FACTOR else status
                )
            found.append((call.operator, status, text))
    return found


def clean(task):
    name, precision, device = task
    return _judged(_third_step(name, precision, DEVICES[device]), f"{name} {precision}")


def opinfo_entry(task):
    index, most, dtypes, device = task
    entry, rows = opinfo.entries()[index], []
    for dtype in dtypes:
        for run in opinfo.runs(entry, dtype, most):
            rows += _judged(record(run, DEVICES[device]), entry.full_name)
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
