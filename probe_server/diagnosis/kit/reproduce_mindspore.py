"""Runs one call that npu-probe found wrong. It needs only MindSpore.

    python reproduce.py [--device Ascend:0] [--repeat N]

The exit status is 1 if the fault is there, 0 if it is not, and 2 if the call cannot run here.
call.npz holds the inputs, and the right values of the elements that were wrong.
"""

import argparse
import importlib
import inspect
import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

FORMAT = 1
# These refuse a plain tensor, as do the operators that write one.
NEED_PARAMETERS = ("embedding", "batchnorm", "batch_norm")


def flat(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flat(item)]
    return [value]


def run_primitive(primitive: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """MindSpore's own layers may pass a primitive's attributes after its inputs."""
    names = list(inspect.signature(primitive.__init__).parameters)[1:]
    attributes = {key: kwargs.pop(key) for key in names if key in kwargs}
    inputs = inspect.signature(primitive.__call__).parameters
    if not attributes and "args" not in inputs:
        attributes = dict(zip(names, args[len(inputs) - 1 :], strict=False))
        args = args[: len(inputs) - 1]
    return primitive(**attributes)(*args, **kwargs)


class Case:
    def __init__(self, path: Path) -> None:
        self.np, self.ms = map(importlib.import_module, ("numpy", "mindspore"))
        self.arrays = self.np.load(path, allow_pickle=False)
        self.facts = json.loads(self.arrays["case"].tobytes())
        if self.facts["format"] != FORMAT:
            raise ValueError(f"{path} belongs to another reproducer")

    def dtype(self, name: str) -> Any:
        return getattr(self.ms, "bool_" if name == "bool" else name)

    def tensor(self, spec: dict[str, Any]) -> Any:
        values = self.np.broadcast_to(self.arrays[spec["values"]["array"]], spec["shape"])
        tensor = self.ms.Tensor(values.copy(), self.dtype(spec["values"]["dtype"]))
        operator = self.facts["operator"].lower()
        held = self.facts["writes"] or any(word in operator for word in NEED_PARAMETERS)
        return self.ms.Parameter(tensor) if held and "float" in spec["values"]["dtype"] else tensor

    def restore(self, value: Any, tensors: list[Any]) -> Any:
        if isinstance(value, list):
            return [self.restore(item, tensors) for item in value]
        if not isinstance(value, dict):
            return value
        makers: dict[str, Callable[[Any], Any]] = {
            "tensor": lambda at: (
                tensors[at] * 1 if self.facts["clones"] and not at else tensors[at]
            ),
            "tuple": lambda items: tuple(self.restore(items, tensors)),
            "constant": self.dtype,
            "complex": lambda parts: complex(*parts),
            "slice": lambda bounds: slice(*bounds),
            "ellipsis": lambda _: ...,
        }
        ((kind, content),) = value.items()
        return makers[kind](content)

    def forward(self, tensors: list[Any]) -> list[Any]:
        ms, (family, name) = self.ms, self.facts["operator"].split(".")
        args = self.restore(self.facts["args"], tensors)
        kwargs = {key: self.restore(value, tensors) for key, value in self.facts["kwargs"].items()}
        if family != "Primitive":
            owners = {"Mint": ms.mint, "MintFunctional": ms.mint.nn.functional, "Tensor": ms.Tensor}
            result = getattr(owners.get(family, ms.ops), name)(*args, **kwargs)
        else:
            inner = ms.ops.operations
            homes = (ms.ops, ms.ops.auto_generate, inner.nn_ops, inner._inner_ops)
            primitive = next(getattr(home, name) for home in homes if hasattr(home, name))
            result = run_primitive(primitive, args, kwargs)
        return flat(args[0] if result is None else result)

    def run(self) -> Any:
        """Return the output that was wrong."""
        tensors, check = [self.tensor(spec) for spec in self.facts["tensors"]], self.facts["check"]
        if check["place"] != "gradient":
            results = self.forward(tensors)
            return (tensors if check["place"] == "input" else results)[check["position"]]
        incoming, at = self.restore(self.facts["incoming"], tensors), check["position"]

        def differentiated(source: Any) -> tuple[Any, ...]:
            results = self.forward([*tensors[:at], source, *tensors[at + 1 :]])
            outputs = [result for result in results if isinstance(result, self.ms.Tensor)]
            return tuple(o for o, grad in zip(outputs, incoming, strict=True) if grad is not None)

        gradient = self.ms.ops.GradOperation(sens_param=True)(differentiated)
        return gradient(tensors[at], tuple(grad for grad in incoming if grad is not None))

    def distance(self, first: Any, second: Any) -> Any:
        np = self.np
        with np.errstate(invalid="ignore"):
            gap = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
        return np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, gap)

    def is_faulty(self) -> bool:
        """Print the difference. An element is wrong if it is half as far off as it was, or more."""
        check, output = self.facts["check"], self.run()
        if output is None:
            print("the output is missing")
            return True
        print(f"{check['place']} {check['position']}: {output.dtype}{list(output.shape)}")
        if list(output.shape) != check["shape"]:
            print(f"its shape should be {check['shape']}")
            return True
        if check["kind"] == "form":
            return False
        indices, expected, recorded = (
            self.arrays[check[key]["array"]] for key in ("indices", "expected", "recorded")
        )
        output = output.float() if output.dtype == self.ms.bfloat16 else output
        values = output.asnumpy().reshape(-1)[indices].astype(expected.dtype)
        wrong = self.distance(values, expected) >= self.distance(recorded, expected) / 2
        print(f"{wrong.sum():,} of the {len(wrong):,} elements that were wrong are wrong here")
        for index, now, right, then in zip(indices[:5], values, expected, recorded, strict=False):
            print(
                f"  flat index {index}: here {now:.9g}, expected {right:.9g}, recorded {then:.9g}"
            )
        return bool(wrong.mean() >= 0.5) or self.is_wrong_elsewhere(output.asnumpy())

    def is_wrong_elsewhere(self, values: Any) -> bool:
        """A fault that comes and goes may hit other elements each time."""
        if not (limits := self.facts["check"].get("elsewhere")):
            return False
        np, expected = self.np, self.arrays[limits["expected"]["array"]]
        size = np.nan_to_num(np.abs(expected), posinf=0)
        places = np.flatnonzero(
            self.distance(values, expected) > size * limits["share"] + limits["floor"]
        )
        if len(places):
            print(f"{len(places):,} elements are far off here, first at flat index {places[0]}")
        return bool(len(places))

    def shows_fault(self, runs: int) -> bool:
        """Run the call until it is wrong, and print what the last run gave."""
        for number in range(1, runs + 1):
            with redirect_stdout(io.StringIO()) as said:
                faulty = self.is_faulty()
            if faulty or number == runs:
                print(said.getvalue(), end="")
                break
        if runs > 1:
            print(f"run {number:,} was wrong" if faulty else f"all {runs:,} runs were right")
        return faulty


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", help="such as CPU or Ascend:3; default: MindSpore's choice")
    parser.add_argument("--repeat", type=int, default=1, help="for a fault that comes and goes")
    flags = parser.parse_args()
    try:
        case = Case(Path(__file__).resolve().with_name("call.npz"))
        ms = case.ms
        if flags.device:
            kind, _, number = flags.device.upper().partition(":")
            kind = "Ascend" if kind in ("ASCEND", "NPU") else kind
            ms.set_device(kind, int(number) if number else None)
        ms.Tensor([1.0]) + ms.Tensor([1.0])  # Under NumPy 2 some other first operators fail.
        device = ms.get_context("device_target")
        print(f"{case.facts['operator']} on {device}, MindSpore {ms.__version__}")
        print(f"found: {case.facts['found']}")
        if (place := case.facts["found_on"]).startswith("npu:") and not flags.device:
            print(f"it was found on {place}; to be sure of running there, add --device {place}")
        faulty = case.shows_fault(max(flags.repeat, 1))
    except Exception as error:
        print(f"it cannot run here: {error}", file=sys.stderr)
        print("use the machine that it was found on, or --device", file=sys.stderr)
        return 2
    print("the fault is here" if faulty else "the fault is not here")
    return int(faulty)


if __name__ == "__main__":
    sys.exit(main())
