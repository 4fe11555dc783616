"""The narrow number formats, against torch's casts and the stand-in's own tables."""

import pytest
import torch

from probe_server.replay import codes
from probe_server.replay.codes import Quantised
from tests.cann import narrow

CODES = [codes.INT8, codes.UINT8, codes.INT4, codes.E4M3, codes.E5M2, codes.E2M1, codes.E1M2]
CODES += [codes.E8M0, codes.HIFLOAT8]
each_code = pytest.mark.parametrize("code", CODES, ids=lambda code: code.name)


def values_for(code):
    """Seeded values around and between all its steps, and beyond both ends."""
    torch.manual_seed(0)
    return code.steps.repeat(16) * (torch.rand(16 * len(code.steps), dtype=torch.float64) + 0.6)


@pytest.mark.parametrize("code", CODES[2:], ids=lambda code: code.name)
def test_a_table_agrees_with_one_that_is_built_in_another_way(code):
    other = narrow.NUMBERS["e8m0" if code is codes.E8M0 else code.name]
    expected = torch.from_numpy(other)
    torch.testing.assert_close(code.table.double(), expected, rtol=0, atol=0, equal_nan=True)


@each_code
def test_numbers_come_back_from_their_encoding(code):
    torch.manual_seed(0)
    numbers = code.steps[torch.randint(len(code.steps), (3, 5, 64))]
    stored = code.encode(numbers)
    assert (stored.dtype, stored.shape) == (code.dtype, (3, 5, 64 // code.per_element))
    assert torch.equal(code.decode(stored).double(), numbers)
    assert torch.equal(code.decode(stored.mT, -2).double(), numbers.mT)


def test_the_lowest_bits_come_first():
    assert codes.INT4.decode(torch.tensor([0x0000F821]).int()).tolist() == [1, 2, -8, -1, *[0] * 4]


@pytest.mark.parametrize("code", [codes.E4M3, codes.E5M2], ids=lambda code: code.name)
def test_rounding_is_torchs_own(code):
    values = values_for(code).float().clamp(-code.largest, code.largest)
    assert torch.equal(Quantised(code).nearest(values.double()), values.to(code.dtype).double())


@pytest.mark.parametrize("rounding", ["rint", "floor", "ceil", "trunc"])
def test_each_mode_of_rounding_is_that_of_whole_numbers(rounding):
    values, function = values_for(codes.INT8), getattr(torch, rounding.replace("rint", "round"))
    expected = function(values).clamp(-128, 127)
    assert torch.equal(Quantised(codes.INT8, rounding).nearest(values), expected)


@each_code
def test_only_the_nearest_step_is_at_no_distance(code):
    form, values = Quantised(code), values_for(code)
    nearest = form.nearest(values)
    assert not form.distance(nearest, values).any()
    at = torch.bucketize(nearest, code.steps)
    for other in (at + 1) % len(code.steps), at - 1:
        assert form.distance(code.steps[other], values).all()


def test_an_overflow_may_saturate_or_not_and_an_unspecified_value_may_be_anything():
    actual = torch.tensor([448, torch.nan, torch.nan, 3, torch.nan, -torch.inf])
    values = torch.tensor([500, 500, 400, torch.nan, torch.nan, 500], dtype=torch.float64)
    wrong = Quantised(codes.E4M3).distance(actual, values) > 0
    assert wrong.tolist() == [False, False, True, False, False, True]
