"""What stands in for the newer torch's API must agree with it."""

import pytest
import torch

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
