"""The scorecard's units of work, each of which runs in a process of the pool."""

import itertools
import warnings
from collections import Counter
from functools import partial

import torch

from benchmarks.scorecard import confirmation, opinfo
from tests.support import models, planted_faults
from tests.support.recorder import record, record_apis, rows_of, status_of
from tests.support.second_device import second_device

# How a piece of work is run and recorded.
DEVICES = {"cpu": record, "second": partial(record, device=second_device), "api": record_apis}
# From about one rounding to far beyond any allowance.
SIZES = {
    "float32": (1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1),
    "float16": (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0),
    "bfloat16": (3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0),
}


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


def _outcome(faulty):
    return status_of(faulty) if faulty else "dropped"


def faulty(task):
    """Return the outcome of each kind of fault in each signature, and why some had none."""
    outcomes, left_out = [], Counter()
    for call, honest, reason in planted_faults.targets(_third_step(*task)):
        left_out[reason] += 1
        if reason:
            continue
        for kind, plant in planted_faults.FAULTS.items():
            if (planted := plant(call, honest)) is not None:
                where = f"{' '.join(task)} {honest.dtype}{tuple(honest.shape)}"
                outcomes.append((kind, _outcome(planted), call.operator, where))
    return outcomes, left_out


def by_size(task):
    """Count the outcomes by dtype, kind and size, in every `stride`th signature."""
    name, precision, stride = task
    outcomes, left_out = Counter(), Counter()
    targets = list(planted_faults.targets(_third_step(name, precision)))
    for call, honest, reason in targets[::stride]:
        left_out[reason] += 1
        if reason:
            continue
        dtype = str(honest.dtype).removeprefix("torch.")
        for kind, size in itertools.product(planted_faults.SIZED, SIZES.get(dtype, ())):
            if (planted := planted_faults.sized(call, honest, kind, size)) is not None:
                outcomes[dtype, kind, size, _outcome(planted)] += 1
    return outcomes, left_out


def prepare():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
