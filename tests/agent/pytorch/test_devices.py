"""What the agent must not ask of a device, and the operators that it must not wait for."""

from types import SimpleNamespace

import pytest
import torch

from probe_agent.pytorch import devices
from probe_proto import torch_operators, torch_precision


def _forbidden():
    raise AssertionError("the job may yet choose its devices")


def test_no_device_is_counted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", _forbidden)
    monkeypatch.setattr(torch.cuda, "is_available", _forbidden)
    devices.has_accelerator()
    backend = SimpleNamespace(device_count=_forbidden, is_available=_forbidden)
    monkeypatch.setattr(torch, torch._C._get_privateuse1_backend_name(), backend, raising=False)
    assert devices.has_accelerator()


def test_a_switch_that_was_ever_off_counts_as_off(monkeypatch):
    answers = iter([True, False, True])
    npu = SimpleNamespace(are_compatible_impl_enabled=lambda: next(answers))
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    read = torch_precision._CompatibleImpl()
    assert [read(), read(), read()] == ["true", "false", "false"]


def is_collective(schema):
    namespace = schema.name.partition("::")[0]
    return torch_operators.is_collective(SimpleNamespace(namespace=namespace, _schema=schema))


def test_no_operator_of_atens_is_taken_for_a_collective():
    schemas = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::"))
    assert [s.name for s in schemas if is_collective(s)] == []


@pytest.mark.parametrize(
    ("schema", "collective"),
    [
        ("mindspeed::npu_mm_all_reduce_add_rms_norm(Tensor x, str hcom) -> Tensor", True),
        ("vllm::all_reduce(Tensor tensor, str group_name) -> Tensor", True),
        ("vllm::maybe_all_gather_and_maybe_unpad(Tensor x, bool label) -> Tensor", True),
        ("vllm::maybe_pad_and_reduce(Tensor x) -> Tensor", True),
        ("vllm::moe_forward(Tensor x, Tensor logits, str layer_name) -> Tensor", True),
        ("_C_ascend::dispatch_prefill(Tensor x, str groupEp) -> Tensor", True),
        ("npu::ffn_worker_scheduler_(Tensor(a!) input) -> Tensor(a!)", True),
        ("npu::npu_attention_worker_combine(Tensor schedule_context) -> Tensor", True),
        ("vllm::unquantized_gemm(Tensor x, Tensor weight) -> Tensor", False),
        ("mindspeed::npu_gmm(Tensor x, int[] group_list, int group) -> Tensor", False),
        ("npu::npu_scatter_reduce(Tensor x, str reduce) -> Tensor", False),
    ],
)
def test_a_librarys_fused_collective_is_known(schema, collective):
    assert is_collective(torch._C.parse_schema(schema)) is collective
