"""The tables and functions that stand in for a newer torch's must agree with it."""

import pytest
import torch

from probe_proto.formats import FORMATS
from probe_proto.torch_operators import _REDUCTIONS, is_reduction
from probe_server.replay import formats

aten = torch.ops.aten


def test_the_list_of_reductions_has_all_that_torch_tags():
    tagged = set()
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and not packet.startswith("__"):
            operator = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.reduction in operator.tags:
                tagged.add(packet)
    assert tagged == _REDUCTIONS
    assert not is_reduction(aten.max.other)


@pytest.mark.parametrize("shape", [(5,), (2, 1, 3), (4, 3, 2, 2)])
def test_unravel_index(shape):
    indices = torch.arange(torch.Size(shape).numel())
    expected = torch.unravel_index(indices, shape)
    torch.testing.assert_close(formats.unravel_index(indices, shape), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_what_its_dtype_holds(name):
    number, dtype = FORMATS[name], getattr(torch, name)
    info = torch.finfo(dtype)
    assert (number.smallest_normal, number.largest) == (info.smallest_normal, info.max)
    if not dtype.is_complex:  # By its bits, since `finfo` has too small an `eps` for one of them.
        bits = torch.ones(1).to(dtype).view(getattr(torch, f"int{8 * dtype.itemsize}"))
        assert (bits + 1).view(dtype).item() == 1 + 2 * number.unit
