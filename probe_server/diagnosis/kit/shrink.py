"""`reproduce.py --shrink`: halves the inputs' axes for as long as the call stays as wrong.

The right values come from the CPU in float64, in a fresh process that has no kernel replaced.
"""

import runpy
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import combinations, product
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).resolve().parent
Case = dict[str, Any]
Axes = tuple[tuple[int, int], ...]  # Each is a tensor's number and one of its axes.


def resized(case: Case, axes: Axes | None, old: int, new: int, from_end: bool) -> Case:
    """Cut `axes` from size `old` to `new`. None means each such axis, and lists of sizes too."""

    def sizes(value: Any, listed: bool = False) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(sizes(item, True) for item in value)
        return new if listed and axes is None and type(value) is int and value == old else value

    tensors = []
    for number, spec in enumerate(case["tensors"]):
        values, shape = spec["values"], list(spec["shape"])
        strides, offset = spec["strides"], spec["offset"]
        for axis, size in enumerate(shape):
            if size == old and (axes is None or (number, axis) in axes):
                shape[axis] = new
                if strides[axis]:
                    values = values.narrow(axis, (old - new) * from_end, new)
        if sum(other["storage"] == spec["storage"] for other in case["tensors"]) == 1:
            strides, offset = packed(spec["shape"], strides, shape), 0
        cut = {"values": values.clone(), "shape": shape, "strides": strides, "offset": offset}
        tensors.append({**spec, **cut})
    kwargs = {key: sizes(value) for key, value in case["kwargs"].items()}
    return {**case, "tensors": tensors, "args": list(map(sizes, case["args"])), "kwargs": kwargs}


def packed(shape: list[int], strides: list[int], smaller: list[int]) -> list[int]:
    """Return strides for `smaller`, with the same order of axes, and gaps where there were gaps."""
    result, old_span, new_span = list(strides), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis])):
        if strides[axis]:
            result[axis] = new_span * (2 if strides[axis] > old_span else 1)
            old_span, new_span = strides[axis] * shape[axis], result[axis] * smaller[axis]
    return result


def candidates(case: Case) -> Iterator[Case]:
    """Axes of one size usually belong together. If that fails, they are cut in ones and twos."""
    by_size = defaultdict(list)
    for number, spec in enumerate(case["tensors"]):
        for axis, size in enumerate(spec["shape"]):
            by_size[size].append((number, axis))
    for size, axes in sorted(by_size.items(), reverse=True):
        parts = (
            part for count in (1, 2) if count < len(axes) <= 6 for part in combinations(axes, count)
        )
        for chosen, new, from_end in product(
            [None, *parts], (size // 2, size // 2 + 1), (False, True)
        ):
            if 0 < new < size:
                yield resized(case, chosen, size, new, from_end)


def shrink(case: Case, run: Callable[[Case], dict[str, list[Any]]]) -> None:
    script, check = runpy.run_path(str(HERE / "reproduce.py")), case["check"]
    command = [sys.executable, "-I", str(HERE / "shrink.py")]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cpu,
    ):

        def measure(trial: Case) -> tuple[float, Case]:
            """Return the largest error over the output's size, and the case with its own check."""
            assert cpu.stdin is not None and cpu.stdout is not None
            torch.save(trial, path := Path(folder, "trial.pt"))
            print(path, file=cpu.stdin, flush=True)
            if cpu.stdout.readline() != "done\n":  # First, so that the device gets no bad index.
                return 0.0, trial
            expected, found = torch.load(path, weights_only=True), run(trial)
            if check["kind"] == "stray":
                return float(any(found["stray"])), trial
            output = found[check["place"]][check["position"]]
            if output.shape != expected.shape or not expected.numel():
                return 0.0, trial
            if trial is case and not is_reference(script, check, expected.to(output.dtype)):
                return 0.0, trial
            actual, expected = script["wide"](output), script["wide"](expected.to(output.dtype))
            error = script["distance"](actual, expected).flatten()
            indices = (error >= error.max() / 2).nonzero().flatten()
            taken = {"expected": expected.take(indices), "recorded": actual.take(indices)}
            own = {**check, **taken, "indices": indices, "shape": list(output.shape)}
            own.pop("elsewhere", None)
            size = expected.abs().nan_to_num(0, 0, 0).max().clamp(min=1e-300)
            return min(float(error.max() / size), 1.0), {**trial, "check": own}

        goal = measure(case)[0] / 2 if check["kind"] in ("elements", "stray") else 0.0
        if not goal:
            print("it cannot be shrunk: the CPU gives no reference for this kind of fault")
            return
        goal, smallest = max(goal, check.get("rounding", 0.0)), case
        while better := next(
            (trial for error, trial in map(measure, candidates(smallest)) if error >= goal), None
        ):
            smallest = better
    if smallest is case:
        print("no smaller input fails")
        return
    print(f"it also fails with shapes {[spec['shape'] for spec in smallest['tensors']]}")
    target = HERE / "shrunk.pt"
    torch.save(smallest, target)
    print(f"run that with: python {HERE / 'reproduce.py'} --file {target}")


def is_reference(script: dict[str, Any], check: dict[str, Any], output: torch.Tensor) -> bool:
    """Whether the CPU means by the call what the device does. An NPU's batch norm differs."""
    ours = script["wide"](output).take(check["indices"])
    gap, error = (script["distance"](side, check["expected"]) for side in (ours, check["recorded"]))
    return bool((gap <= error / 4).double().mean() >= 0.5)


def widened(value: Any) -> Any:
    if isinstance(value, dict) and "float" in value.get("constant", ""):
        return {"constant": "float64"}
    return value


def serve_references() -> None:
    """Answer each file that is named with the output that its call should give."""
    script = runpy.run_path(str(HERE / "reproduce.py"))
    for line in sys.stdin:
        case = torch.load(path := line.rstrip("\n"), weights_only=True)
        for number, spec in enumerate(case["tensors"]):
            values = spec["values"].expand(spec["shape"]).contiguous()
            values = values.double() if values.is_floating_point() else values
            spec.update(values=values, strides=list(values.stride()), storage=number, offset=0)
        kwargs = {key: widened(value) for key, value in case["kwargs"].items()}
        case.update(precision={}, args=list(map(widened, case["args"])), kwargs=kwargs)
        try:
            function = script["find_function"](case["operator"])
            found, check = script["run"](case, torch.device("cpu"), function), case["check"]
            output = found[check.get("place", "input")][check.get("position", 0)]
            torch.save(output.detach().clone(), path)
        except Exception:  # The sizes no longer fit together, or the CPU has no such kernel.
            print("failed", flush=True)
        else:
            print("done", flush=True)


if __name__ == "__main__":
    serve_references()
