"""Runs the fleet's work on one device, and reports each case as a line of JSON.

It is a process of its own, so that its rank can still speak of a device that crashes or hangs.
"""

import hashlib
import json
import math
import os
import platform
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from itertools import cycle
from pathlib import Path
from typing import Any, TextIO

import torch

from probe_agent.cli.doctor.device import cause_of, describe, find_device, is_refusal, is_sound
from probe_agent.cli.doctor.fleet.records import Case
from probe_agent.cli.doctor.fleet.workload import EXERCISES, inputs_of, rounds
from probe_proto.errors import UsageError
from probe_proto.torch_values import read_elements

_VISIBLE_DEVICES = {
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "cuda": "CUDA_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
}
# Each of these picks other kernels for a CPU.
_CPU_VARIABLES = re.compile(r"MKL_(CBWR|ENABLE_INS\w+)|(ONEDNN|DNNL)_\w*(ISA|MATH)\w*|\w+_CORETYPE")
_CPU_MODEL = re.compile(r"^(?:model name|CPU part)\s*: (.*)", re.MULTILINE)
# Another order of a sum moves no element by more than so much of the largest.
_ROUNDING_EPSILONS, _LEAST_ROUNDING = 4, 1e-4

Send = Callable[..., None]


def _choose_device(local_rank: int, send: Send) -> torch.device:
    place = find_device()
    if place.type == "cpu":
        send(device="cpu")
        return place
    module = getattr(torch, place.type)
    index = local_rank % module.device_count()
    listed = os.environ.get(_VISIBLE_DEVICES[place.type], "").replace(" ", "").split(",")
    physical = listed[index] if index < len(listed) and listed[index] else str(index)
    place = torch.device(place.type, index)
    send(
        device=str(place),
        physical_device=f"{place.type}:{physical}",
        visible_devices=module.device_count(),
    )
    module.set_device(place)
    return place


def _kind(place: torch.device) -> dict[str, str]:
    device = describe(place)
    kind = {"type": device.type, "chip": device.chip, "torch": str(torch.__version__)}
    for package in ("npu-probe", "torch-npu"):
        with suppress(metadata.PackageNotFoundError):
            kind[package] = metadata.version(package)
    if place.type == "cpu":
        with suppress(OSError):
            kind["chip"] = "".join(_CPU_MODEL.findall(Path("/proc/cpuinfo").read_text())[:1])
        kind["instructions"] = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        kind["threads"], kind["libc"] = str(torch.get_num_threads()), platform.libc_ver()[1]
        kind.update(item for item in os.environ.items() if _CPU_VARIABLES.fullmatch(item[0]))
    elif place.type == "cuda":
        kind["multiprocessors"] = str(torch.cuda.get_device_properties(place).multi_processor_count)
        kind["cudnn"] = str(torch.backends.cudnn.version())
    return {**kind, **device.versions, **device.switches}


def _digest(outputs: Sequence[torch.Tensor]) -> str:
    """It is made on the host."""
    digest = hashlib.sha256()
    for output in outputs:
        digest.update(read_elements(output))
    return digest.hexdigest()[:12]


def _on_host(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [output.cpu() for output in outputs]


def _repeat(case: Case, place: torch.device) -> dict[str, Any]:
    """Run it at least twice, and for as long again as its copies and its digest took.

    A repeat leaves the device only if it differs there, or the device would be mostly idle.
    """
    began, exercise = time.monotonic(), EXERCISES[case.exercise]
    inputs = [tensor.to(place) for tensor in inputs_of(case)]
    first = exercise.run(inputs)
    digests = Counter([usual := _digest(_on_host(first))])
    deadline, far = 2 * time.monotonic() - began, 0
    while digests.total() < 2 or time.monotonic() < deadline:
        if all(map(torch.equal, outputs := exercise.run(inputs), first)):
            digests[usual] += 1
        else:
            digests[_digest(outputs := _on_host(outputs))] += 1
            far += any(map(partial(_is_beyond_rounding, case), outputs, _on_host(first)))
    # If most are far from the first, that is the odd one.
    return {"digests": digests, "beyond_rounding": min(far, digests.total() - far)}


def _is_beyond_rounding(case: Case, one: torch.Tensor, other: torch.Tensor) -> bool:
    share = max(_ROUNDING_EPSILONS * torch.finfo(getattr(torch, case.dtype)).eps, _LEAST_ROUNDING)
    if read_elements(one) == read_elements(other):
        return False
    one, other = one.float(), other.float()
    return not (one - other).abs().max() <= share * min(one.abs().max(), other.abs().max())


def _measure(case: Case, place: torch.device) -> dict[str, Any]:
    """Run it once, and return each output's largest and mean error against the host's float64."""
    exercise, inputs = EXERCISES[case.exercise], inputs_of(case)
    outputs = _on_host(exercise.run([tensor.to(place) for tensor in inputs]))
    errors, reference = [], []
    for output, exact in zip(outputs, exercise.run([t.double() for t in inputs]), strict=True):
        error = (output.double() - exact).abs().nan_to_num(math.inf, math.inf)
        error, size = error / torch.finfo(output.dtype).eps, exact.abs()
        errors += [float(error.max() / size.max()), float(error.mean() / size.mean())]
        reference += [float(size.max()), float(size.mean()), float(exact.clamp(min=0).mean())]
    return {"measured": _digest(outputs), "errors": errors, "reference": reference}


def _cases_for(seconds: float, device_type: str) -> Iterator[Case]:
    """Yield all the smallest cases, however long they take, and then any until the time is up."""
    deadline = time.monotonic() + seconds
    smallest, *larger = rounds(device_type)
    yield from smallest
    for case in cycle(case for cases in (*larger, smallest) for case in cases):
        if time.monotonic() > deadline:
            return
        yield case


def _work(send: Send, local_rank: int, seconds: float, disputed: Sequence[str]) -> None:
    torch.use_deterministic_algorithms(True, warn_only=True)
    place = _choose_device(local_rank, send)
    send(kind=_kind(place))
    cases = map(Case.parse, disputed) if disputed else _cases_for(seconds, place.type)
    refused = set[Case]()
    for case in (case for case in cases if case not in refused):
        send(case=str(case))
        try:
            send(**(_measure if disputed else _repeat)(case, place))
        except RuntimeError as error:
            if not (is_refusal(error) and is_sound(place)):
                raise
            refused.add(case)
            send(refused=cause_of(error))


def _send(pipe: TextIO, **fields: object) -> None:
    print(json.dumps(fields), file=pipe, flush=True)


def main(descriptor: str, local_rank: str, seconds: str, *disputed: str) -> None:
    with open(int(descriptor), "w") as pipe:
        try:
            _work(partial(_send, pipe), int(local_rank), float(seconds), disputed)
        except UsageError as error:
            _send(pipe, end=f"cannot begin: {error}")
        except Exception as error:
            _send(pipe, failure=cause_of(error))
        else:
            _send(pipe, end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
