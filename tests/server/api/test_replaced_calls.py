"""A function that the job has put in place of an API is judged by what that API means."""

import sys

import pytest
import torch
from torch.nn import functional

from tests.support.recorder import record_apis, rows_of, status_of

ATTENTION = functional.scaled_dot_product_attention
NAME = "Functional.scaled_dot_product_attention"


def inverts(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    return ATTENTION(q, k, v, ~attn_mask, scale=scale)


def drops_the_mask(query, key, value, **options):
    return ATTENTION(query, key, value, scale=options["scale"])


def drops_the_scale(q, k, v, attn_mask=None, *, scale=None, backend="any"):
    return ATTENTION(q, k, v, attn_mask)


def passes_on(*args, **kwargs):
    return ATTENTION(*args, **kwargs)


def by_hand(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    attn_mask = attn_mask.logical_not()
    return (q @ k.mT * scale).masked_fill(attn_mask, -torch.inf).softmax(-1) @ v


def changes_its_arguments_first(*args, **kwargs):
    scale = kwargs.pop("scale")
    return ATTENTION(*args, scale=scale, **kwargs)


def attend(monkeypatch, replacement):
    q, k, v = torch.randn(3, 1, 2, 16, 8)
    seen = (torch.arange(16) < 10).expand(16, 16)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", replacement)
    calls = record_apis(
        lambda: functional.scaled_dot_product_attention(q, k, v, attn_mask=seen, scale=0.1)
    )
    monkeypatch.undo()
    assert sys.getprofile() is None
    return calls


@pytest.mark.parametrize(
    ("replacement", "status"),
    [
        (inverts, "error"),
        (drops_the_mask, "error"),
        (drops_the_scale, "error"),
        (passes_on, "pass"),
        (by_hand, "pass"),
        (changes_its_arguments_first, "SKIP"),
    ],
)
def test_its_result_is_judged_and_what_it_calls_is_not_blamed(monkeypatch, replacement, status):
    *inner, outer = attend(monkeypatch, replacement)
    assert (outer.operator, status_of(outer)) == (NAME, status), rows_of(outer)
    assert set(map(status_of, inner)) == {"pass"}


def test_one_that_raises_leaves_nothing_behind(monkeypatch):
    def raises(q, k, v, **options):
        raise KeyError(q.shape)

    with pytest.raises(KeyError):
        attend(monkeypatch, raises)
    assert sys.getprofile() is None


def test_the_jobs_profiler_stays(monkeypatch):
    def profile(frame, event, value):
        pass

    x = torch.randn(8)
    monkeypatch.setattr(functional, "silu", lambda x: x.sigmoid())
    sys.setprofile(profile)
    try:
        calls = record_apis(lambda: functional.silu(x))
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
    assert [call.operator for call in calls] == ["Tensor.sigmoid"]
