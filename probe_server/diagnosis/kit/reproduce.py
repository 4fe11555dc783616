"""Runs one call that npu-probe found wrong. It needs only torch, and torch_npu on an NPU.

    python reproduce.py [--device npu:0] [--repeat N] [--shrink]

The exit status is 1 if the fault is there, 0 if it is not, and 2 if the call cannot run here.
call.pt holds the inputs with their strides, and the right values of the elements that were wrong.
Of a very large tensor it holds only some rows. That is built at its real size, with NaN elsewhere.
A graph is compiled again, or replayed, by subgraph.py: first only what its wrong output needs.
A prepare.py beside this script is run first, to load kernels that torch does not have by itself.
"""

import argparse
import importlib
import importlib.util
import io
import runpy
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

try:
    import torch
except Exception as error:  # Python's own exit status would say that the fault is there.
    print(f"it cannot run here: importing torch failed: {error}", file=sys.stderr)
    sys.exit(2)

HERE = Path(__file__).resolve().parent
PREPARE = HERE / "prepare.py"
SUBGRAPH = HERE / "subgraph.py"
FORMAT = 1
MARGIN = 4096  # Bytes on each side of the inputs, where a stray write would land.
FILLER = 0x3F  # About 0.75 in most floating formats.
ABSENT = 0xFF  # NaN, for the rows that were not sent.


def flat(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flat(item)]
    return [value]


def view(memory: torch.Tensor, spec: dict[str, Any]) -> torch.Tensor:
    """Return the elements that `spec` stores. Those of a broadcast axis are stored once."""
    values = spec["values"]
    start = MARGIN // values.element_size() + spec["offset"]
    shape = spec["shape"] if "kept" in spec else values.shape
    return memory.view(values.dtype).as_strided(shape, spec["strides"], start)


def pieces(whole: torch.Tensor, part: torch.Tensor, kept: dict[int, Any]) -> list[tuple[Any, Any]]:
    """Pair views of a large tensor with those of its excerpt. No indexing kernel is trusted."""
    pairs = [(whole, part)]
    for axis, indices in kept.items():
        starts = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist()]
        runs = list(zip(starts, [*starts[1:], len(indices)], strict=True))
        pairs = [
            (large.narrow(axis, int(indices[at]), end - at), small.narrow(axis, at, end - at))
            for large, small in pairs
            for at, end in runs
        ]
    return pairs


def excerpt(whole: torch.Tensor, kept: dict[int, Any]) -> torch.Tensor:
    shape = [len(kept[axis]) if axis in kept else size for axis, size in enumerate(whole.shape)]
    part = torch.empty(shape, dtype=whole.dtype)
    for large, small in pieces(whole.detach().cpu(), part, kept):
        small.copy_(large)
    return part


def lay_out(case: dict[str, Any], device: torch.device) -> tuple[list[Any], dict[int, Any]]:
    """Return the tensors with their strides and their shared memory, and that memory as bytes."""
    memories = {}
    for storage in {spec["storage"] for spec in case["tensors"]}:
        specs = [spec for spec in case["tensors"] if spec["storage"] == storage]
        size = 0
        for spec in specs:
            steps = zip(spec["shape"], spec["strides"], strict=True)
            last = spec["offset"] + sum(max(count - 1, 0) * step for count, step in steps)
            size = max(size, (last + 1) * spec["values"].element_size())
        filler = ABSENT if "kept" in specs[0] else FILLER
        memory = torch.full((-(-size // 16) * 16 + 2 * MARGIN,), filler, dtype=torch.uint8)
        for spec in specs:
            for place, values in pieces(view(memory, spec), spec["values"], spec.get("kept", {})):
                place.copy_(values)
        memories[storage] = memory if specs[0]["on_host"] else memory.to(device)
    tensors = []
    for spec in case["tensors"]:
        tensor = view(memories[spec["storage"]], spec).expand(spec["shape"]).detach()
        tensors.append(tensor.requires_grad_(spec["requires_grad"]))
    return tensors, memories


def find_function(name: str) -> Any:
    family, *path = name.removeprefix("graph.").split(".")
    if len(path) > 3 or any(part.startswith("__") for part in path[1:]):
        raise ValueError(f"{name!r} is not the name of an operator")
    owners = {"Functional": torch.nn.functional, "Tensor": torch.Tensor, "Torch": torch}
    function = {**owners, "VF": torch}.get(family) or getattr(torch.ops, family.lower())
    for part in path:
        function = getattr(function, part)
    return function


def functions_for(case: dict[str, Any], device: torch.device, asked: str | None) -> list[Any]:
    """Return what to try, until the fault shows."""
    if asked:
        module, _, name = asked.partition(":")
        return [getattr(importlib.import_module(module), name)]
    if case["operator"].startswith(("compiled.", "graph.")):
        return list(runpy.run_path(str(SUBGRAPH))["attempts"](case, device, find_function))
    return [find_function(case["operator"])]


def run(case: dict[str, Any], device: torch.device, function: Any) -> dict[str, list[Any]]:
    """Return the results, the inputs as they are afterwards, and any gradients or stray bytes."""
    tensors, memories = lay_out(case, device)
    watched = memories if case["check"]["kind"] == "stray" else {}
    before = {storage: memory.cpu().clone() for storage, memory in watched.items()}

    def restore(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(restore, value))
        if not isinstance(value, dict):
            return value
        makers: dict[str, Callable[[Any], Any]] = {
            "tensor": lambda at: tensors[at].clone() if case["clones"] and not at else tensors[at],
            "constant": lambda name: vars(torch)[name],
            "device": lambda on_host: torch.device("cpu") if on_host else device,
            "complex": lambda parts: complex(*parts),
            "slice": lambda bounds: slice(*bounds),
            "ellipsis": lambda _: ...,
        }
        ((kind, content),) = value.items()
        return makers[kind](content)

    lowered = case["precision"].get("autocast")
    autocast = torch.autocast(device.type, getattr(torch, lowered)) if lowered else nullcontext()
    with torch.set_grad_enabled(case["incoming"] is not None), autocast:
        args = restore(case["args"])
        result = function(*args, **{key: restore(v) for key, v in case["kwargs"].items()})
    found = {"result": flat(result), "input": tensors, "stray": []}
    if case["incoming"] is not None:
        outputs = [t for t in flat(args[0] if result is None else result) if torch.is_tensor(t)]
        grads = restore(case["incoming"])
        pairs = [(o, g) for o, g in zip(outputs, grads, strict=True) if g is not None]
        torch.autograd.backward([o for o, _ in pairs], [g.to(o) for o, g in pairs])
        found["gradient"] = [tensor.grad for tensor in tensors]
    for storage, memory in watched.items():
        outside = torch.ones_like(before[storage])
        for spec in case["tensors"]:
            if spec["storage"] == storage:
                view(outside, spec).zero_()
        found["stray"].append(int(((memory.cpu() != before[storage]) & outside.bool()).sum()))
    return found


def wide(value: Any) -> torch.Tensor:
    tensor = torch.as_tensor(value).detach().cpu()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def moments(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([values.mean(), (values - values.mean()).abs().square().mean().sqrt()])


def is_faulty(check: dict[str, Any], found: dict[str, list[Any]]) -> bool:
    """Print the difference. An element is wrong if it is half as far off as it was, or more."""
    if check["kind"] == "stray":
        print(f"{sum(found['stray']):,} bytes changed outside the tensors that it was given")
        return any(found["stray"])
    output = found[check["place"]][check["position"]]
    if output is None:
        print("the output is missing")
        return True
    output = torch.as_tensor(output)
    print(f"{check['place']} {check['position']}: {output.dtype}{list(output.shape)}")
    if part := check.get("excerpt"):
        if list(output.shape) != part["shape"]:
            print(f"it should have the shape {part['shape']}")
            return True
        output = excerpt(output, part["kept"])
        print(f"what follows is of the part that was sent: {list(output.shape)}")
    if list(output.shape) != check["shape"] or check["dtype"] not in (None, str(output.dtype)):
        print(f"it should be {check['dtype'] or output.dtype}{check['shape']}")
        return True
    if check["kind"] == "form":
        other = found["input"][check["apart_from"]] if "apart_from" in check else None
        return other is not None and shares_memory(output, other)
    values = moments(wide(output)) if check["kind"] == "moments" else wide(output).flatten()
    values, expected = values[check["indices"]], check["expected"]
    error, recorded = distance(values, expected), distance(check["recorded"], expected)
    wrong = error >= recorded / 2
    noun = "of its mean and deviation" if check["kind"] == "moments" else "elements"
    print(f"{int(wrong.sum()):,} of the {len(wrong):,} {noun} that were wrong are wrong here")
    for at in range(min(len(wrong), 5)):
        now, right, then = (side[at].item() for side in (values, expected, check["recorded"]))
        index = int(check["indices"][at])
        print(f"  flat index {index}: here {now:.9g}, expected {right:.9g}, recorded {then:.9g}")
    return bool(wrong.double().mean() >= 0.5) or is_wrong_elsewhere(check, output)


def shares_memory(output: torch.Tensor, given: torch.Tensor) -> bool:
    shares = output.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()
    print(f"it {'shares' if shares else 'does not share'} the memory of the input that changed")
    return bool(shares)


def is_wrong_elsewhere(check: dict[str, Any], output: torch.Tensor) -> bool:
    """A fault that comes and goes may hit other elements each time."""
    if not (limits := check.get("elsewhere")):
        return False
    expected = wide(limits["expected"])
    allowed = expected.abs().nan_to_num(0, 0, 0) * limits["share"] + limits["floor"]
    places = (distance(wide(output), expected) > allowed).flatten().nonzero().flatten()
    if len(places):
        print(f"{len(places):,} elements are far off here, first at flat index {int(places[0])}")
    return bool(len(places))


def shows_fault(case: dict[str, Any], device: torch.device, function: Any, runs: int) -> bool:
    """Run the call until it is wrong, and print what the last run gave."""
    for number in range(1, runs + 1):
        with redirect_stdout(io.StringIO()) as said:
            faulty = is_faulty(case["check"], run(case, device, function))
        if faulty or number == runs:
            print(said.getvalue(), end="")
            break
    if runs > 1:
        print(f"run {number:,} was wrong" if faulty else f"all {runs:,} runs were right")
    elif not faulty:
        print("that was one run; for a fault that comes and goes, add --repeat 100")
    return faulty


def choose_device(asked: str | None, recorded: str) -> torch.device:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    kind, _, number = recorded.partition(":")
    for name in (kind, "npu", "cuda"):
        if not asked and hasattr(torch, name) and getattr(torch, name).is_available():
            if name != kind or not number or name == "cpu":
                return torch.device(name)
            if int(number) < getattr(torch, name).device_count():
                return torch.device(recorded)
            print(f"it was found on {recorded}, which is not here; --device chooses another")
            return torch.device(name)
    return torch.device(asked or "cpu")


def set_precision(flags: dict[str, str], device: torch.device) -> None:
    matmul, conv = (flags.get(f"{unit}_fp32", "ieee") != "ieee" for unit in ("matmul", "conv"))
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, conv
    if device.type == "npu":
        npu = vars(torch)["npu"]
        npu.matmul.allow_hf32, npu.conv.allow_hf32 = matmul, conv
        with suppress(AttributeError, KeyError):
            npu.set_compile_mode(jit_compile=flags["jit_compile"] == "true")
        with suppress(AttributeError, KeyError):
            npu.use_compatible_impl(flags["compatible_impl"] == "true")
        if flags.get("chip", "?") not in ("?", here := npu.get_device_name(device)):
            print(f"it was found on {flags['chip']}; {here} may rightly compute it in another form")
    with suppress(KeyError):
        torch.set_default_dtype(getattr(torch, flags["default_dtype"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", help="default: the one that it was found on, if that is here")
    parser.add_argument("--repeat", type=int, default=1, help="for a fault that comes and goes")
    parser.add_argument("--shrink", action="store_true", help="look for a smaller failing input")
    parser.add_argument("--file", default=HERE / "call.pt", help="such as the shrunk.pt it writes")
    parser.add_argument("--function", metavar="MODULE:NAME", help="for a kernel of your own")
    flags, others = parser.parse_known_args()  # Other words may be those of a wrapper script.
    if unknown := [word for word in others if word.startswith("--")]:
        parser.error(f"there is no flag {unknown[0]}")
    try:
        case = torch.load(flags.file, weights_only=True)
        if case["format"] != FORMAT:
            raise ValueError(f"{flags.file} belongs to another reproducer")
        device = choose_device(flags.device, case["found_on"])
        # A `torch.library.Library` takes its kernels back once nothing refers to it.
        _prepared = runpy.run_path(str(PREPARE), run_name="__main__") if PREPARE.exists() else {}
        set_precision(case["precision"], device)
        print(f"{case['operator']} on {device}, torch {torch.__version__}\nfound: {case['found']}")
        for function in functions_for(case, device, flags.function):
            if faulty := shows_fault(case, device, function, max(flags.repeat, 1)):
                break
    except Exception as error:
        print(f"it cannot run here: {error}", file=sys.stderr)
        print("use the machine that it was found on, or --device or --function", file=sys.stderr)
        return 2
    print("the fault is here" if faulty else "the fault is not here")
    if case["operator"].startswith("compiled.") and not faulty:
        print("a fault that arises while the job's own code is traced does not show in its graph")
    if faulty and flags.shrink and "backend" in case:
        runpy.run_path(str(SUBGRAPH))["shrink"](case, function, lambda way: run(case, device, way))
    elif faulty and flags.shrink:
        if "excerpt" in case["check"] or any("kept" in spec for spec in case["tensors"]):
            print("it cannot be shrunk: only a part of its large tensor was sent")
            return 1
        shrink = runpy.run_path(str(HERE / "shrink.py"))["shrink"]
        shrink(case, lambda smaller: run(smaller, device, function))
    return int(faulty)


if __name__ == "__main__":
    sys.exit(main())
