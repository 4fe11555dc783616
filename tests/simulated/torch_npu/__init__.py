"""A simulated Ascend NPU, standing in for torch_npu. docs/devices.md says what it imitates.

Put `tests/simulated` on a job's path and `import torch_npu`. That registers the device `npu` for
the rest of the process, so do it in a job and never in pytest's own process.

A fault is planted by `SIMULATED_NPU_FAULT=NAME`, or for a block by `with torch_npu.planted(NAME)`:

    npu.npu_rms_norm        This kernel's first output is 10% too large. Any operator can be named,
                            without its overload: `aten.matmul_backward`, `aten.silu`.
    inverted_mask           Every kernel is right, but the wrapper that turns
                            `scaled_dot_product_attention` into `npu_fusion_attention` hides
                            the keys that should be seen, whether by `attn_mask` or `is_causal`.
    derivative:aten.matmul  Every kernel is right, but this operator's derivative formula halves
                            the gradient of its first input. Any operator in `derivatives.py` can
                            be named. A linear layer without a bias goes through `matmul`.
    crash:aten.exp          This kernel fails, which the job hears at its next synchronisation.

`SIMULATED_NPU_SATURATES=1` turns saturation mode on. A Python exception during backward aborts
the process, as it does with any device that is written in Python.
"""

import warnings

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import _C, autocast, derivatives, dispatch, fused, npu, pinned, wrappers
from torch_npu.faults import planted

__all__ = ["_C", "npu", "planted"]
__version__ = "simulated"

_setup_privateuseone_for_python_backend("npu", backend_module=npu)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # That kernels are overridden.
    for _part in (dispatch, pinned, fused, derivatives, wrappers, autocast):
        _part.install()


def __getattr__(name):
    """Each of `torch.ops.npu` is `torch_npu`'s too."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(torch.ops.npu, name)
