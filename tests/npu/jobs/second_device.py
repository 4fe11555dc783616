"""Computes on the second NPU."""

import importlib

import torch

if __name__ == "__main__":
    importlib.import_module("torch_npu")
    torch.npu.set_device(1)
    print(torch.linspace(0, 1, 64).to("npu:1").exp().cpu()[0])
