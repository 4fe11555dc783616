import sys
from pathlib import Path

import pytest
import torch

from probe_proto.call import Call
from probe_proto.capabilities import NO_REFERENCE, Capabilities
from probe_server.replay import plugins, templates
from tests.server.replay.calls import DTYPES, check, honest
from tests.server.replay.npu_cases.training import rms_norm
from tests.support.recorder import rows_of

EXAMPLE = Path(__file__).parents[3] / "examples" / "reference_plugin" / "my_references.py"
SOFT_CAP = "mylib::soft_cap(Tensor x, float cap=30., bool fast=False) -> Tensor"
SCALE_ROWS = "custom::scale_rows(Any x, Tensor(a!) out, Any eps) -> Any"
OWN = "custom::own(Any x) -> Any"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that installs a plugin as pip would."""
    modules = []

    def install(source):
        name = f"plugin_{len(modules)}"
        modules.append(name)
        (tmp_path / f"{name}.py").write_text(source)
        (record := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        entry = f"[npu_probe.references]\n{name} = {name}:REFERENCES\n"
        (record / "entry_points.txt").write_text(entry)
        monkeypatch.syspath_prepend(tmp_path)
        plugins.installed.cache_clear()

    yield install
    plugins.installed.cache_clear()
    for name in modules:
        sys.modules.pop(name, None)


def soft_cap(x, cap=30.0, fast=False):
    return cap * torch.tanh(x * (1 / cap))


def scale_rows(x, out, eps):
    norms = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True)
    out.copy_(x.float() / (norms + eps))
    return norms


@pytest.mark.parametrize(
    "function",
    [
        "lambda self: (self + 1, self * 2)",
        "lambda input, low, high: (input + 1, input * 2)",
        "lambda input, out: (out[0].copy_(input + 1), out[1].copy_(input * 2))",
    ],
)
@pytest.mark.parametrize(("factor", "status"), [(2, "pass"), (3, "error")])
def test_an_operator_of_torch_npu_in_either_form(install, function, factor, status):
    def kernel(x, out):
        return out[0].copy_(x + 1), out[1].copy_(x * factor)

    install(f"REFERENCES = {{'npu.npu_pair': {function}}}")
    schema = "npu::npu_pair.out(Tensor input, *, Tensor[] out) -> (Tensor, Tensor)"
    assert check(schema, kernel, torch.randn(64), out=[*torch.zeros(2, 64)])[0] == status


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_custom_operator(install, dtype):
    x = (torch.randn(500) * 20).to(dtype)
    assert check(SOFT_CAP, soft_cap, x)[0] == "SKIP"
    install(EXAMPLE.read_text())
    assert check(SOFT_CAP, honest(soft_cap, dtype), x) == ("pass", "")
    assert check(SOFT_CAP, lambda x, cap: soft_cap(x), x, 10.0)[0] == "error"
    assert "does not know its argument `fast`" in check(SOFT_CAP, soft_cap, x, fast=True)[1]
    assert "only for a positive cap" in check(SOFT_CAP, soft_cap, x, -1.0)[1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (scale_rows, "pass"),
        (lambda x, out, eps: scale_rows(x, out.clone(), eps), "error"),
        (lambda x, out, eps: scale_rows(x, out, eps) * 1.1, "error"),
        (lambda x, out, eps: (scale_rows(x, out, eps), x.zero_())[0], "error"),
    ],
)
def test_a_captured_function_that_writes_an_argument(install, kernel, status, dtype):
    install(EXAMPLE.read_text())
    x, out = torch.randn(40, 64).to(dtype), torch.full((40, 64), torch.nan, dtype=dtype)
    assert check(SCALE_ROWS, kernel, x=x, out=out, eps=0.1)[0] == status


@pytest.mark.parametrize(
    ("function", "kernel", "status", "message"),
    [
        ("lambda x: (-x, [x * x, None])", lambda x: (-x, [x**2, x.cos()]), "pass", ""),
        ("lambda x: (-x, [x * x, None])", lambda x: (-x, [x**3, x.cos()]), "error", "are off"),
        ("lambda **named: named['x'].mul_(3)", lambda x: x * 3, "pass", ""),
        ("lambda x: x * (x.dtype.itemsize / 8)", torch.clone, "pass", ""),
        ("lambda x: (x, x)", torch.clone, "SKIP", "1 outputs, and the reference 2"),
        ("lambda x: x", lambda x: None, "SKIP", "it returned nothing"),
        ("lambda x: x.numpy()", torch.clone, "SKIP", "returned a ndarray"),
        ("lambda x: 1 / 0", torch.clone, "SKIP", "`plugin_0` (plugin_0:REFERENCES) failed: Zero"),
        ("lambda x: __import__('sys').exit(1)", torch.clone, "SKIP", "failed: SystemExit"),
        ("lambda x, y: x", torch.clone, "SKIP", "needs the argument `y`"),
    ],
)
def test_what_a_function_may_do(install, function, kernel, status, message):
    install(f"REFERENCES = {{'custom.own': {function}}}")
    found = check(OWN, kernel, x=torch.randn(64))
    assert found[0] == status and message in found[1]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("raise SystemExit('no licence')", "no licence"),
        ("OTHER = {}", "AttributeError"),
        ("REFERENCES = [abs]", "must be a mapping"),
        ("REFERENCES = {'own': abs}", "'own' is not a name such as"),
        ("REFERENCES = {'custom.own': 3}", "is not a function"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_nothing_else(install, caplog, source, problem):
    install(source)
    install(EXAMPLE.read_text())
    x = torch.randn(4, 8)
    status, message = check(OWN, torch.clone, x=x)
    assert status == "SKIP" and "`plugin_0`" in message and problem in message
    assert problem in caplog.text
    assert check(SOFT_CAP, soft_cap, x) == ("pass", "")


def test_built_in_references_load_no_plugin(install):
    install("REFERENCES = {'npu.npu_rms_norm': lambda self, gamma: (self, self)}")
    assert check("npu_rms_norm", rms_norm, torch.randn(4, 8), torch.randn(8)) == ("pass", "")
    assert "plugin_0" not in sys.modules


def test_two_plugins_for_one_operator_are_a_skip(install):
    install(EXAMPLE.read_text())
    install(EXAMPLE.read_text())
    status, message = check(SOFT_CAP, soft_cap, torch.randn(8))
    assert status == "SKIP" and "`plugin_0`" in message and "`plugin_1`" in message


def test_agents_are_told_of_plugins_and_a_broken_one_makes_an_unread_call_a_gap(install):
    install("REFERENCES = {'mylib.any': lambda x: x, 'mylib.one.out': lambda x: x}")
    said = Capabilities(frozenset(templates.references()), 0, "")
    known = "aten.mm.out npu.npu_rms_norm.default mylib.any.default mylib.one.out"
    assert all(map(said.has_reference, known.split()))
    assert not any(map(said.has_reference, ["mylib.one.default", "npu.other.default"]))
    unread = Call("mylib.other.default", unreadable=NO_REFERENCE)
    assert not rows_of(unread)[0].failed
    install("raise ImportError('no')")
    (row,) = rows_of(unread)
    assert row.failed and "cannot be loaded" in row.message
