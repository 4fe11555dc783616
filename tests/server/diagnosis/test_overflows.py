"""A value that overflows inside a kernel is named as that."""

import pytest
import torch

from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.verdict.outcome import Method
from tests.support.recorder import cpu, record


def in_half(operator, args, kwargs):
    return (args[0] * args[0]).sum(-1).sqrt()


def infinite(operator, args, kwargs):
    return operator(*args, **kwargs) * torch.inf


def norm(x):
    return torch.linalg.vector_norm(x, dim=-1)


def layer_norm(x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:])


@pytest.mark.parametrize(
    ("function", "device", "dtype", "size", "named"),
    [
        (norm, cpu, torch.float32, 1e20, "overflows float32 inside"),
        (layer_norm, cpu, torch.float32, 1e25, "overflows float32 inside"),
        (norm, in_half, torch.float16, 300, "overflows float16 inside"),
        (norm, infinite, torch.float32, 300, "infinite where the result is finite"),
    ],
)
def test_the_diagnosis(tmp_path, function, device, dtype, size, named):
    x = (torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) * size).to(dtype)
    (call,) = record(lambda: function(x), device)
    rows = judge_and_diagnose(
        call, Method(), Destination(str(tmp_path), "0", 0, False), writer=None
    )
    assert named in rows[0].insight["diagnosis"]
