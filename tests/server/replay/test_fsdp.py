"""The references of FSDP2's copies, against PyTorch's own operators."""

import pytest
import torch
import torch.distributed.fsdp._fully_shard  # It defines the operators.

from tests.server.replay.calls import altered, check

FSDP = torch.ops.fsdp
# As in torch 2.4 to 2.7.
ALLOCATING = (
    "fsdp::all_gather_copy_in(Tensor[] all_gather_inputs, SymInt[] inp_split_sizes, SymInt "
    "all_gather_input_numel, SymInt world_size, SymInt rank, ScalarType dtype, Device device) "
    "-> (Tensor, Tensor)"
)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])


def values(*shape, dtype=torch.float32):
    return (torch.rand(shape) * 100 + 1).to(dtype)


def unwritten(*shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else 255, dtype=dtype)


def copy_in(dtype):
    inputs = [values(size, dtype=torch.float32 if dtype.itemsize > 1 else dtype) for size in (6, 3)]
    return FSDP.all_gather_copy_in, (inputs, unwritten(27, dtype=dtype), [6, 3], 9, 1), {}


def copy_out(dtype):
    out = [unwritten(3, size, dtype=dtype) for size in (6, 0, 3)]
    return FSDP.split_with_sizes_copy, (values(3, 9, dtype=dtype), [6, 0, 3], 1), {"out": out}


def chunk_cat(dtype):
    tensors = [values(4, 2, dtype=dtype), values(2, dtype=dtype), values(3, 3, dtype=dtype).T]
    wider = torch.float32 if dtype.is_floating_point else dtype
    return FSDP.chunk_cat, (tensors, 0, 3), {"out": unwritten(3, 8, dtype=wider)}


def copy(dtype):
    return FSDP.copy_, (unwritten(4, 5, dtype=dtype), values(4, 5)), {}


@each_dtype
@pytest.mark.parametrize("case", [copy_in, copy_out, chunk_cat, copy])
@pytest.mark.parametrize("status", ["pass", "error"])
def test_one_wrong_bit_is_found(case, dtype, status):
    operator, args, kwargs = case(dtype)

    def kernel(*args, **kwargs):
        result = operator(*args, **kwargs)
        written = result or kwargs.get("out", args)
        if status == "error":
            written[0].view(-1).view(torch.uint8)[-written[0].itemsize] ^= 1
        return result

    found, message = check(str(operator.default._schema), kernel, *args, **kwargs)
    assert found == status and bool(message) == (status == "error")


@pytest.mark.parametrize(("moved", "status"), [(0, "pass"), (9, "error")])
def test_only_its_own_shard_of_the_buffer_is_judged(moved, status):
    def kernel(inputs, sizes, count, ranks, rank, dtype, device):
        buffer = torch.randn(count * ranks).to(dtype)
        return FSDP.all_gather_copy_in(inputs, buffer, sizes, count, rank)

    args = [values(6), values(3)], [6, 3], 9, 3, 1, torch.bfloat16, torch.device("cpu")
    assert check(ALLOCATING, altered(kernel, 1, lambda y: y.roll(moved)), *args)[0] == status


def test_padding_must_be_cleared():
    def kernel(tensors, dim, chunks, out):
        out.view(-1)[:3] = tensors[0]

    schema, out = str(FSDP.chunk_cat.default._schema), unwritten(2, 2, dtype=torch.float32)
    assert check(schema, kernel, [values(3)], 0, 2, out=out)[0] == "error"
