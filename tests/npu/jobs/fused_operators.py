"""Runs the cases of every family in `fused`, and then their faults."""

import os
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch

from tests.cann import control
from tests.families import families
from tests.npu.jobs.fused.tensors import Maker
from tests.npu.jobs.stage import perform

DTYPES = ("float32", "bfloat16", "float16")
# A fault is hardest to see in bfloat16.
_FAULTY_DTYPES = {"910B": DTYPES, "950": ("bfloat16",)}
_FAMILIES = families("tests.npu.jobs.fused")
TRIED_ELSEWHERE = {name for f in _FAMILIES for name in getattr(f, "TRIED_ELSEWHERE", ())}


def _merged(table):
    pairs = [pair for family in _FAMILIES for pair in getattr(family, table).items()]
    assert len(dict(pairs)) == len(pairs), "two families have a case of one name"
    return dict(pairs)


CASES = _merged("CASES")


class Fault(NamedTuple):
    case: str
    operator: str
    kernels: list
    output: str


def _faults():
    for case, suspects in _merged("SUSPECTS").items():
        for name, places in suspects.items():
            kernels, _, outputs = places.partition("@")
            for output in outputs or "0":
                yield Fault(
                    case, name if "." in name else f"npu.{name}", kernels.split("/"), output
                )


FAULTS = {f"{fault.operator}@{fault.output}": fault for fault in _faults()}


def _planted(fault, backward):
    """Some kernels serve both passes, so a fault is planted only for its own operator's."""
    if fault is None:
        return nullcontext()
    is_gradient = "_backward" in fault.operator or "_grad" in fault.operator
    if backward != is_gradient and fault.case != "older_routing_gradients":
        return nullcontext()
    return control.planted(*(f"{kernel}@{fault.output}" for kernel in fault.kernels))


def run_case(case, dtype, fault=None):
    with _planted(fault, backward=False):
        result = CASES[case](Maker(dtype))
    outputs = result if isinstance(result, tuple | list) else [result]
    outputs = [output for output in outputs if torch.is_tensor(output) and output.requires_grad]
    grads = [torch.randn(output.shape).to(output.dtype).npu() for output in outputs]
    with _planted(fault, backward=True):
        torch.autograd.backward(outputs, grads)


def _runs(case, dtype, chip):
    refused = (getattr(family, "REFUSED", {}).get(chip, ()) for family in _FAMILIES)
    return not any(case in names or f"{case} {dtype}" in names for names in refused)


def cases(chip):
    return [(case, dtype) for case in CASES for dtype in DTYPES if _runs(case, dtype, chip)]


def faults(chip):
    pairs = ((name, dtype) for name in FAULTS for dtype in _FAULTY_DTYPES[chip])
    return [(name, dtype) for name, dtype in pairs if _runs(FAULTS[name].case, dtype, chip)]


if __name__ == "__main__":
    chip = os.environ["FUSED_CHIP"]
    scenes = {f"{case} {d}": partial(run_case, case, d) for case, d in cases(chip)}
    for name, dtype in faults(chip):
        scenes[f"{name} {dtype}"] = partial(run_case, FAULTS[name].case, dtype, FAULTS[name])
    perform(scenes)
