"""An entry's arguments as PyTorch takes them, on the host: loaded, or else generated."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from probe_proto.call import READ_FAILED, Symbol
from probe_proto.host import usable_memory
from probe_proto.torch_values import from_symbol
from probe_server.dumps.dump import Entry
from probe_server.dumps.elements import BadEntry, Element, Opaque, TensorRecord, tensors_in
from probe_server.dumps.tensor_files import load_tensor
from probe_server.replay.skip_reasons import GapError, NotJudged
from probe_server.run_ut import generation, input_constraints

# The reference, the comparison and the trials each hold a tensor in float64.
_BYTES_PER_ELEMENT = 32


class Tensors:
    """The source of one call's tensors."""

    def __init__(self, folder: Path, call: str) -> None:
        self.random = torch.Generator().manual_seed(zlib.crc32(call.encode(errors="replace")))
        self._folder = folder

    @staticmethod
    def known(record: TensorRecord) -> bool:
        """Whether the dump gives its very values."""
        return record.file is not None or generation.is_constant(record)

    def get(self, record: TensorRecord) -> torch.Tensor:
        if record.fields.get("unread") in ("sparse", "nested", "quantized"):
            raise NotJudged("sparse, nested and quantized tensors are not in the dump")
        if (unread := str(record.fields.get("unread"))).startswith(READ_FAILED):
            raise GapError(f"a tensor is not in the dump, since {unread}")
        if record.size > (1 << 24) and record.size * _BYTES_PER_ELEMENT > usable_memory():
            raise GapError("a tensor is too large to replay in this machine's memory")
        if record.file is None:
            return generation.generate(record, self.random)
        tensor = load_tensor(self._folder, record)
        if record.dtype == "BFloat16" and tensor.dtype == torch.float32:  # NumPy lacks it.
            tensor = tensor.bfloat16()
        if tensor.dtype != generation.dtype_of(record):
            raise BadEntry(f"the tensor file {record.file} does not hold {record.dtype}")
        return tensor.contiguous()


@dataclass(frozen=True)
class Inputs:
    """A call's arguments, on the host."""

    args: list[Any]
    kwargs: dict[str, Any]
    records: dict[int, TensorRecord]  # By the `id` of each tensor.
    known: bool  # Whether they are the job's own values.


def build(operator: str, entry: Entry, tensors: Tensors) -> Inputs:
    if entry.args is None:
        raise NotJudged("the dump lacks its inputs; dump them too, with `data_mode`")
    outputs = tensors_in(entry.output)
    records: dict[int, TensorRecord] = {}

    def convert(element: Element) -> Any:
        if isinstance(element, TensorRecord):
            records[id(tensor := tensors.get(element))] = element
            return tensor
        if isinstance(element, Symbol):
            return from_symbol(element)
        if isinstance(element, Opaque):
            return _guess(element, outputs)
        if isinstance(element, dict):
            raise NotJudged("one of its arguments is a dictionary")
        return element

    made: list[torch.Tensor] = []
    args = list(rebuilt(entry, entry.args, "input", convert, made))
    kwargs = {k: rebuilt(entry, v, f"kwargs.{k}", convert, made) for k, v in entry.kwargs.items()}
    shape = outputs[0].shape if outputs else None
    if operator in ("Tensor.to", "Tensor.type") and args:
        args, kwargs = _cast(args, kwargs, outputs)
    if operator.endswith("etitem__") and len(args) > 1 and "context" not in entry.fields:
        args[1] = _index(args[0], args[1], shape if operator.endswith("getitem__") else None)
    generated = {key for key, record in records.items() if not tensors.known(record)}
    input_constraints.repair(
        operator, input_constraints.Draft(args, kwargs, generated, shape, tensors.random)
    )
    return Inputs(args, kwargs, records, known=not generated)


def rebuilt(
    entry: Entry, element: Element, path: str, convert: Callable[[Element], Any], made: list[Any]
) -> Any:
    """Convert the leaves of the element at `path`, and restore its tuples and repeated tensors."""
    if isinstance(element, list):
        items = [rebuilt(entry, v, f"{path}.{at}", convert, made) for at, v in enumerate(element)]
        return tuple(items) if path in context(entry).get("tuples", ()) else items
    if not isinstance(element, TensorRecord):
        return convert(element)
    first = element.fields.get("same_as")
    made.append(made[first] if type(first) is int and 0 <= first < len(made) else convert(element))
    return made[-1]


def context(entry: Entry) -> Mapping[str, Any]:
    """What our own dump adds to an entry."""
    found = entry.fields.get("context")
    return found if isinstance(found, dict) else {}


def _guess(lost: Opaque, outputs: list[TensorRecord]) -> torch.dtype | None:
    """msprobe loses a dtype that is passed by position. The output has it."""
    if lost.kind == "unknown":  # A generator, nearly always; the default one will do.
        return None
    if lost.kind or not outputs:
        raise NotJudged(f"the dump does not hold its argument of the type {lost.kind or 'dtype'}")
    return generation.dtype_of(outputs[0])


def _cast(
    args: list[Any], kwargs: dict[str, Any], outputs: list[TensorRecord]
) -> tuple[list[Any], dict[str, Any]]:
    """Keep the dtype alone. A device is the job's, and `type` would import what a text names."""
    asked = [v for v in (*args[1:], *kwargs.values()) if isinstance(v, torch.dtype | torch.Tensor)]
    dtype = getattr(asked[-1], "dtype", asked[-1]) if asked else args[0].dtype
    return [args[0], generation.dtype_of(outputs[0]) if outputs else dtype], {}


def _index(source: torch.Tensor, index: Any, result: tuple[int, ...] | None) -> Any:
    """msprobe writes `x[0, 1]` and `x[[0, 1]]` alike. Only the first drops dimensions."""
    if not isinstance(index, list):
        return index
    if not all(isinstance(item, int) for item in index):
        return tuple(index)
    if result is not None:
        return index if len(result) == source.dim() and index else tuple(index)
    fits = len(index) <= source.dim() and not any(isinstance(item, bool) for item in index)
    fits = fits and all(-n <= i < n for i, n in zip(index, source.shape, strict=False))
    return tuple(index) if fits else index
