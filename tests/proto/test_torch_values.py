import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probe_proto.call import Symbol, Tensor
from probe_proto.errors import WireError
from probe_proto.torch_values import from_symbol, read_elements, to_symbol, to_torch

DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
DTYPES = [d for d in DTYPES if d.is_floating_point or d.is_complex] + [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint32)
]


def sent(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return Tensor(name, tuple(tensor.shape), tensor.stride(), read_elements(tensor))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(dtype):
    raw = torch.arange(24 * dtype.itemsize).remainder(2 if dtype == torch.bool else 251).byte()
    tensor = raw.view(dtype).reshape(4, 6)[:, ::2].t()
    expected = raw.reshape(4, 6, -1)[:, ::2].transpose(0, 1).flatten()
    assert torch.equal(to_torch(sent(tensor)).view(torch.uint8).flatten(), expected)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=4), st.integers(0, 5))
def test_any_layout_arrives_dense(layout, offset):
    shape, strides = [size for size, _ in layout], [stride for _, stride in layout]
    tensor = torch.arange(200.0).as_strided(shape, strides, offset)
    copy = to_torch(sent(tensor))
    assert torch.equal(copy, tensor) and copy.is_contiguous()


def test_a_broadcast_is_stored_once():
    assert len(read_elements(torch.ones(3).expand(1000, 3))) == 12


def test_lazy_values_are_resolved():
    value = torch.tensor([1 + 2j, 3 - 4j])
    for tensor in (value.conj(), value.conj().imag, torch._efficientzerotensor(2, 3)):
        assert to_torch(sent(tensor)).tolist() == tensor.clone().tolist()


@pytest.mark.parametrize("value", [torch.float16, torch.strided, torch.channels_last])
def test_constants_survive(value):
    assert from_symbol(to_symbol(value)) == value


@pytest.mark.parametrize("name", ["load", "hub", "strided", "__class__"])
def test_a_symbol_reaches_nothing_but_a_constant_of_its_kind(name):
    with pytest.raises(WireError):
        from_symbol(Symbol("dtype", name))


def test_a_shape_must_fit_its_bytes():
    with pytest.raises(WireError, match="do not fill"):
        to_torch(Tensor("float32", (2**40,), (1,), b"1234"))
