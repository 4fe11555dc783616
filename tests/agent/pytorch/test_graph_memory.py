"""The way by which a CUDA graph's tensors are remembered, which the host's memory can take too."""

import torch

from probe_agent.pytorch import devices
from probe_agent.pytorch.online.device_graphs.memory import Memory
from probe_agent.pytorch.online.device_graphs.pieces import cut
from probe_agent.pytorch.online.device_graphs.recording import Recording, Shared


def test_a_view_reads_the_jobs_memory_and_does_not_keep_it():
    tensor = torch.zeros(4, 6)
    view = Memory("cpu", {}).view_of(tensor[1:, 2:].t())
    tensor.copy_(torch.arange(24).view(4, 6))
    assert torch.equal(view.alias, tensor[1:, 2:].t()) and not view.buffer.was_freed
    torch.utils.swap_tensors(tensor, torch.ones(1))  # It refuses a tensor with any reference.
    assert view.buffer.was_freed


def test_what_follows_a_lost_random_draw_counts_as_unjudged(monkeypatch):
    monkeypatch.setattr(devices, "is_recording_graph", lambda device_type: True)
    errors, x = [], torch.ones(4)
    (recording := Recording("cpu", Shared(False, errors.append))).begin()
    try:
        kept = (torch.rand_like(x).mul_(x), x.exp(), torch.rand_like(x))
    finally:
        recording.stop()
    reasons = [piece.reason for piece in cut(recording.calls, lambda operator: True)]
    assert kept and not errors and reasons[2:] == ["", ""]
    assert "it is random" in reasons[0] and "no reference can compute" in reasons[1]
