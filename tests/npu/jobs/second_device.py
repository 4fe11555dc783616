"""Computes on the second NPU."""

import torch
import torch_npu  # noqa: F401

if __name__ == "__main__":
    torch.npu.set_device(1)
    print(torch.linspace(0, 1, 64).to("npu:1").exp().cpu()[0])
