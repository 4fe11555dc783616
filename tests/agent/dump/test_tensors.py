import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from native import build
from probe_agent.dump import native_statistics
from probe_agent.dump.elements import NO_STATISTICS
from probe_agent.pytorch.dump import statistics


@pytest.fixture(scope="module", params=["native", "torch"])
def way(request, tmp_path_factory):
    library = None
    if request.param == "native":
        try:
            build.find_compiler()
        except build.BuildError as error:
            pytest.skip(str(error))
        library = native_statistics.Library(
            build.build(build.STATISTICS, tmp_path_factory.mktemp("built"))
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_statistics, "library", lambda: library)
        yield request.param


def figures(tensor):
    exact = (tensor.abs() if tensor.is_complex() else tensor).double()
    values = {"Max": exact.max(), "Min": exact.min(), "Mean": exact.mean(), "Norm": exact.norm()}
    return pytest.approx({key: float(value) for key, value in values.items()}, rel=1e-5, abs=0)


RAMP = torch.linspace(-1, 3, 300_000)
TENSORS = [
    RAMP.view(500, 600).t(),
    RAMP.bfloat16().view(500, 600)[:, :7],
    RAMP[:1031].bfloat16(),
    RAMP[5:16],
    RAMP[:1].expand(9),
    torch._neg_view(RAMP[:9]),
    torch._efficientzerotensor(9),
    torch.tensor(2.5),
    torch.full([1000], 6e4, dtype=torch.float16),
    torch.tensor([torch.finfo(torch.float32).min] * 9 + [0.0]),
    torch.tensor([1e-30, 3e-30]).expand(2, 2),
    torch.tensor([0.5, -2.0]).to(torch.float8_e4m3fn),
    torch.tensor([3 + 4j, 1j]).conj(),
]


def test_figures_agree_with_float64_and_files_hold_the_values(dumps, way):
    model = torch.nn.Sequential(torch.nn.Identity())
    data = dumps.run(lambda: model(TENSORS), "tensor", level="L0")
    entry = data["Module.0.Identity.forward.0"]
    for elements in (entry["input_args"][0], entry["output"]):  # The second reuses file headers.
        for tensor, element in zip(TENSORS, elements, strict=True):
            assert {key: element[key] for key in NO_STATISTICS} == figures(tensor)
            saved = dumps.tensor(element)
            assert saved.dtype == tensor.dtype
            assert torch.equal(saved.to(torch.complex128), tensor.to(torch.complex128))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float64, torch.uint16])
def test_files_of_one_shape_keep_their_own_values(dumps, dtype):
    tensors = [torch.tensor(values).to(dtype) for values in ([0, 1], [1, 0], [], [])]
    data = dumps.run(lambda: [t.clone() for t in tensors], "tensor", risk_level="ALL")
    saved = [dumps.tensor(entry["output"][0]) for entry in data.values()]
    assert [(t.dtype, t.tolist()) for t in saved] == [(dtype, t.tolist()) for t in tensors]


def test_measuring_on_a_device_does_not_keep_the_tensor():
    tensor = torch.ones(4)
    held = weakref.ref(tensor)
    assert statistics._on_device(tensor, 4) == figures(tensor)
    del tensor
    assert held() is None


@given(
    size=st.integers(1, 2100),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    odd=st.lists(
        st.tuples(st.integers(0), st.sampled_from([math.nan, math.inf, -math.inf])), min_size=1
    ),
)
def test_what_is_not_finite_is_counted_beside_the_finite_range(way, size, dtype, odd):
    tensor = torch.arange(size).sin().to(dtype)
    for at, value in odd:
        tensor[at % size] = value
    found = statistics.measure_in_place(tensor, (size,), (1,)) or statistics.measure(tensor)
    counts = [int(kind.sum()) for kind in (tensor.isnan(), tensor.isposinf(), tensor.isneginf())]
    finite = tensor[tensor.isfinite()].tolist()
    assert [found.get(key, 0) for key in ("nan", "posinf", "neginf")] == counts
    assert found["Min_except_inf_nan"] == min(finite, default=None)
    assert found["Max_except_inf_nan"] == max(finite, default=None)
    assert repr((found["Min"], found["Max"])) == repr((tensor.min().item(), tensor.max().item()))
