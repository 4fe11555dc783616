"""The Ascend chip that a call ran on, and the switches that change what its kernels do."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from probe_proto.call import Call, Tensor, leaves

# A `chip` flag for a record that does not say what kind of device it is from.
MAYBE_NPU = "?"
_SWITCHES = (
    "compatible_impl", "jit_compile", "saturation", "matmul_fp32", "conv_fp32", "deterministic",
)  # fmt: skip
# `Ascend910B` with no digit after it is one of the first 910s, and not a 910B1.
_FIRST_910 = re.compile(r"Ascend910(Premium|Pro)?[AB]")
_BEFORE_950 = re.compile(r"Ascend[39]10")


@dataclass(frozen=True)
class Chip:
    """Each question gets None where the call does not tell."""

    flags: Mapping[str, str]

    @staticmethod
    def of(call: Call) -> "Chip | None":
        """Return None for a call that did not run on an NPU."""
        if "chip" in call.precision or "jit_compile" in call.precision:
            return Chip(call.precision)
        tensors = (v for v in leaves([call.inputs, call.result]) if isinstance(v, Tensor))
        return Chip(call.precision) if any(t.device.startswith("npu") for t in tensors) else None

    @property
    def is_surely_npu(self) -> bool:
        return self.flags.get("chip") != MAYBE_NPU

    @property
    def name(self) -> str:
        return self.flags.get("chip", "") if self.is_surely_npu else ""

    @property
    def switches(self) -> dict[str, str]:
        return {key: self.flags[key] for key in _SWITCHES if key in self.flags}

    def has(self, switch: str) -> bool:
        return self.flags.get(switch) == "true"

    @property
    def is_first_910(self) -> bool | None:
        return bool(_FIRST_910.fullmatch(self.name)) if self.name else None

    @property
    def is_before_950(self) -> bool | None:
        return bool(_BEFORE_950.match(self.name)) if self.name else None

    @property
    def has_own_forms(self) -> bool | None:
        """Whether torch_npu runs the kernels that its `compatible_impl` switch would replace."""
        # The switch does not reach the kernels that are compiled just in time.
        if self.has("compatible_impl") and not self.has("jit_compile"):
            return False
        return self.is_before_950
