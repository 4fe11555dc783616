"""A call, or one slot of a foreach call, made ready to run on the server."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from probe_proto.call import Tensor, leaves
from probe_server.replay import formats
from probe_server.replay.rule import Rule
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import (
    CpuFallback,
    GapError,
    NotJudged,
    suppress_unless_out_of_memory,
)

_CANNOT_RUN = (NotJudged, RuntimeError, TypeError, ValueError, IndexError, AssertionError)
# By ATen's convention, a backward's argument of such a name says which gradients it computes.
_OUTPUT_MASKS = ("output_mask", "grad_input_mask")


@dataclass(frozen=True)
class Output:
    """A result or a written argument, as the device left it."""

    actual: torch.Tensor | None
    before: torch.Tensor | None = None  # What a written argument held.
    record: Tensor | None = None  # The result or argument that it is, or is the gradient of.


@dataclass
class GpuUse:
    """The GPU that one call's replays are meant for. `judge` makes one for each call."""

    device: torch.device
    cpu_fallbacks: list[CpuFallback] = field(default_factory=list)


@dataclass(frozen=True)
class Replay:
    """A runnable call. The methods return one value for each of `outputs`."""

    name: str
    rule: Rule
    kernel: Callable[[Arguments], Any]  # The server's own implementation. It changes no argument.
    arguments: Arguments  # Dense, at the call's own precision.
    outputs: list[Output]
    working_dtype: torch.dtype  # The coarsest that an honest kernel may hold intermediates in.
    precision: Mapping[str, str] = field(default_factory=dict)
    elementwise: bool = False
    # What the server knows of the outputs' dtypes: nothing, what `kernel` gives where devices do
    # not commonly differ, or exactly what it gives.
    dtypes: Literal["unknown", "usual", "exact"] = "usual"
    overwritten: list[tuple[str, Output]] = field(default_factory=list)  # Inputs that changed.
    kernel_can_run: bool = True  # False for a block that the server's own kernel would get wrong.

    def prepared(self) -> "Replay":
        """Return the replay with what its rule adds to the arguments. Raises NotJudged."""
        if self.rule.prepare is None:
            return self
        observed = [output.actual for output in self.outputs]
        return replace(self, arguments=self.rule.prepare(self.arguments, observed))

    def is_wanted(self, index: int) -> bool:
        """Tell whether output `index` was asked for, and holds something to judge."""
        arguments, rule = self.arguments, self.rule
        asked: list[bool] = next((arguments[key] for key in _OUTPUT_MASKS if key in arguments), [])
        if index < len(asked) and not asked[index]:
            return False
        return not (rule.unjudged and index in rule.unjudged(arguments))

    def wide_arguments(self) -> Arguments:
        return self.arguments.mapped(formats.converted)

    def evaluate(self, arguments: Arguments, real: torch.dtype = torch.float64) -> list[Any]:
        """Run the reference."""
        with default_dtype(real):
            return self._aligned((self.rule.reference or self.kernel)(arguments))

    def expected(self, gpu: GpuUse | None = None) -> list[Any]:
        """Run the reference in float64, on `gpu` if it can be."""
        arguments = self.wide_arguments()
        if gpu and self.rule.reference:
            gpu.cpu_fallbacks.append(CpuFallback.WRITTEN_REFERENCE)
        elif gpu and (outputs := self._on_gpu(gpu, self.evaluate, arguments)):
            return outputs
        return self.evaluate(arguments)

    def same_precision_result(
        self, gpu: GpuUse | None = None, shapes_only: bool = False
    ) -> list[Any] | None:
        """Run the server's kernel at the call's own precision. None if it cannot."""

        def run(arguments: Arguments) -> list[Any]:
            return self._aligned(self.kernel(arguments))

        with suppress_unless_out_of_memory(*_CANNOT_RUN), default_dtype(self._job_default_dtype()):
            if gpu and (outputs := self._on_gpu(gpu, run, self.arguments)):
                return outputs
            return self._on(torch.device("meta" if shapes_only else "cpu"), run, self.arguments)
        return None

    def float32_result(self) -> list[Any] | None:
        """Run the reference in float32. None if it cannot."""
        arguments = self.arguments.mapped(lambda leaf: formats.converted(leaf, torch.float32))
        with suppress_unless_out_of_memory(*_CANNOT_RUN):
            return self.evaluate(arguments, torch.float32)
        return None

    def comparable(self, outputs: list[Any], arguments: Arguments | None = None) -> list[Any]:
        """Return `outputs` widened, in the form in which they are unique for `arguments`."""
        wide: list[Any] = formats.converted(outputs)
        invariant = self.rule.invariant
        return invariant(arguments or self.wide_arguments(), wide) if invariant else wide

    def _on_gpu(
        self, gpu: GpuUse, run: Callable[[Arguments], list[Any]], arguments: Arguments
    ) -> list[Any] | None:
        """Return the outputs, or None if the replay must fall back to the CPU."""
        try:
            return self._on(gpu.device, run, arguments)
        except _CANNOT_RUN as error:
            is_full = "out of memory" in str(error) or "ALLOC_FAILED" in str(error)
            gpu.cpu_fallbacks.append(CpuFallback.DID_NOT_FIT if is_full else CpuFallback.NO_KERNEL)
        return None

    def _on(
        self, device: torch.device, run: Callable[[Arguments], list[Any]], arguments: Arguments
    ) -> list[Any]:
        def move(leaf: Any, to: torch.device) -> Any:
            if isinstance(leaf, torch.device):
                return to
            return leaf.to(to) if isinstance(leaf, torch.Tensor) else leaf

        outputs = run(arguments.mapped(lambda leaf: move(leaf, device)))
        home = device if device.type == "meta" else torch.device("cpu")
        return [move(output, home) for output in outputs]

    def _aligned(self, result: Any) -> list[Any]:
        values = [
            torch.tensor(v) if isinstance(v, bool | int | float) else v for v in leaves(result)
        ]
        if len(values) != len(self.outputs):
            raise GapError(f"it gave {len(self.outputs)} outputs, and the replay {len(values)}")
        return values

    def _job_default_dtype(self) -> torch.dtype:
        names = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float64": torch.float64}
        return names.get(self.precision.get("default_dtype", ""), torch.float32)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set the whole process's default dtype, which is one reason why workers are processes."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
