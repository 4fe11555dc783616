"""A kernel that bypasses the dispatcher, from its decorator to the plugin's verdict."""

from pathlib import Path

import pytest

from probe_agent import UsageError
from probe_agent.pytorch import checked_kernel
from tests.support import processes

EXAMPLE = Path(__file__).parents[2] / "examples" / "reference_plugin"
JOB = """
    import numpy, torch
    from probe_agent.pytorch import checked_kernel

    @checked_kernel(writes="out")
    def scale_rows(x, out, eps=1e-6):
        rows = x.detach().numpy()
        norms = numpy.linalg.norm(rows, axis=-1, keepdims=True)
        out.numpy()[:] = rows / (norms + eps) * FACTOR
        return torch.from_numpy(norms).clone()

    @checked_kernel(name="unknown")
    def double(grad):
        return grad * 2

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            scale_rows(x, out := torch.zeros_like(x))
            return out

        @staticmethod
        def backward(context, grad):
            return double(grad)

    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 16)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for FACTOR in (1, 1.001):
        Scale.apply(layer(torch.randn(8, 16))).sum().backward()
        optimizer.step()
    print(layer.weight.sum().item())
"""
UNMARKED = """
    import numpy, torch

    def scale_rows(x, out, eps=1e-6):
        norms = numpy.linalg.norm(x.numpy(), axis=-1, keepdims=True)
        out.numpy()[:] = x.numpy() / (norms + eps) * factor
        return torch.from_numpy(norms)

    torch.manual_seed(0)
    for factor in (1, 1.001):
        x = torch.randn(8, 16)
        scale_rows(x, torch.empty(8, 16))
"""


def test_a_fault_in_a_users_kernel(serve, tmp_path, monkeypatch):
    (record := tmp_path / "my_references-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: my-references\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        "[npu_probe.references]\nmine = my_references:REFERENCES\n"
    )
    with monkeypatch.context() as patch:
        path = processes.first_on_path(f"{tmp_path}:{EXAMPLE}")["PYTHONPATH"]
        patch.setitem(processes.ENVIRONMENT, "PYTHONPATH", path)
        server = serve()
    path = processes.script(tmp_path, JOB)
    process, results = server.check(path, "--coverage", "all")
    assert process.stdout == processes.run("python", path).stdout
    rows = [r for r in results.details() if r["Operator"].startswith("custom.")]
    assert [(r["API Name"], r["Status"]) for r in rows if r["Step"] == "1"] == [
        ("Custom.scale_rows.0.forward.output.0", "pass"),
        ("Custom.scale_rows.0.forward.output.1", "error"),
        ("Custom.unknown.0.backward.output.0", "SKIP"),
    ]
    assert [r["Status"] for r in rows if r["Step"] == "0"] == ["pass", "pass", "SKIP"]
    assert results.steps_of("aten.mul.Tensor") == []

    path = processes.script(tmp_path, UNMARKED)
    _, results = server.check(path, "--coverage", "all", "--kernel", "scale_rows:out")
    rows = [r for r in results.details() if r["Operator"] == "custom.scale_rows.main"]
    assert [r["Status"] for r in rows] == ["pass", "pass", "pass", "error"]
    assert not results.summary["gaps"]


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda x: x, {}, "cannot send the name '<lambda>'"),
        (lambda x: x, {"name": "f", "writes": "y"}, "writes has 'y', but f takes x"),
        (lambda **x: x, {"name": "f"}, "name each argument"),
    ],
)
def test_a_function_that_cannot_be_sent_is_refused_at_once(function, options, cause):
    with pytest.raises(UsageError, match=cause):
        checked_kernel(**options)(function)
