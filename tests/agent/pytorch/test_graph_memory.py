"""The way by which a CUDA graph's tensors are remembered, which the host's memory can take too."""

import torch

from probe_agent.pytorch.online.device_graphs.memory import Memory


def test_a_view_reads_the_jobs_memory_and_does_not_keep_it():
    tensor = torch.zeros(4, 6)
    view = Memory("cpu", {}).view_of(tensor[1:, 2:].t())
    tensor.copy_(torch.arange(24).view(4, 6))
    assert torch.equal(view.alias, tensor[1:, 2:].t()) and not view.buffer.was_freed
    torch.utils.swap_tensors(tensor, torch.ones(1))  # It refuses a tensor with any reference.
    assert view.buffer.was_freed
