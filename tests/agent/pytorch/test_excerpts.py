"""Calls on a part of a large tensor. The thresholds are lowered, so that small tensors are cut."""

import functools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from probe_agent.pytorch import operators
from probe_agent.pytorch.online import excerpt_choice, excerpt_reader, excerpts, row_gather
from probe_agent.pytorch.online.excerpt_rules import INDEXING, RANDOM_FILLS
from probe_agent.pytorch.online.snapshot import Snapshot
from probe_proto import codec
from probe_proto.call import Site
from probe_proto.errors import WireError
from probe_proto.torch_values import read_elements, to_torch
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.diagnosis.kit import reproduce
from probe_server.verdict.outcome import Method
from tests.server.replay.calls import schemas
from tests.support.recorder import cpu, rows_of, status_of

aten, F = torch.ops.aten, torch.nn.functional


@pytest.fixture(autouse=True, scope="module")
def _small_is_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(excerpts, "LARGE_TABLE_BYTES", 1)
        patch.setattr(excerpts, "LARGE_FILL_ELEMENTS", 1 << 18)
        patch.setattr(excerpt_choice, "_BYTES_PER_INDEX", 0)
        patch.setattr(excerpt_choice, "_LARGEST_SHARE", 0.99)
        patch.setattr(excerpt_reader, "_STRETCH_BYTES_ON_HOST", 0)
        yield


class HostDownload:
    """Lets the CPU take a device's way, on which kernels gather the rows."""

    read = staticmethod(read_elements)

    def compute(self, task, kernels=1):
        return task()

    def mark(self):
        pass


class Cutting(TorchDispatchMode):
    """Collects the calls that are cut, as the server gets them."""

    def __init__(self, device, download):
        super().__init__()
        self.device, self.download, self.calls = device, download, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator, kwargs = operators.describe(func), kwargs or {}
        listed = operator.name in INDEXING or operator.name in RANDOM_FILLS
        if not (
            listed and (cut := excerpts.ExcerptedCall.of(operator, args, kwargs, self.download))
        ):
            return func(*args, **kwargs)
        snapshot = Snapshot(operator, *cut.rest, "cpu", set())
        result = self.device(func, args, kwargs)
        header, buffers = codec.encode(cut.amend(snapshot.finish(Site(), cut.finish(result))))
        self.calls.append(codec.decode(header, b"".join(buffers)))
        return result


def cut(function, device=cpu, download=None):
    with Cutting(device, download) as mode:
        function()
    return mode.calls


def table(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 1


ROWS = torch.tensor([7, 90, 7, 31, 0, 99])
DISTINCT = torch.tensor([7, 90, 31])
SIGNED = torch.tensor([-1, 40, -100, -60])
BAGS = torch.tensor([0, 2, 2])
WIDE = DISTINCT[None, :, None].expand(2, 3, 4)
CASES = {
    "embedding": lambda: F.embedding(ROWS.view(2, 3).int(), table(100, 4), padding_idx=50),
    "transposed": lambda: F.embedding(ROWS, table(4, 100).t()),
    "gaps": lambda: F.embedding(ROWS, table(202, 9)[1::2, 2:6]),
    "renorm": lambda: aten.embedding_renorm_(table(100, 4), ROWS, 0.5, 2.0),
    "bag": lambda: F.embedding_bag(ROWS, table(100, 4), BAGS, padding_idx=31),
    "bag_max": lambda: F.embedding_bag(ROWS, table(100, 4).requires_grad_(), BAGS, mode="max"),
    "bag_weighted": lambda: F.embedding_bag(
        ROWS, table(100, 4), BAGS, mode="sum", per_sample_weights=table(6), padding_idx=55
    ),
    "index_select": lambda: table(3, 100, 4).index_select(-2, ROWS),
    "gather": lambda: table(2, 100, 4).gather(1, WIDE),
    "index": lambda: table(100, 4)[SIGNED],
    "two_indices": lambda: table(100, 2, 100, 3)[SIGNED[:, None], :, ROWS],
    "same_index_twice": lambda: table(100, 130)[SIGNED, SIGNED],
    "after_a_mask": lambda: table(2, 2, 100)[torch.eye(2).bool(), DISTINCT[:, None]],
    "unsafe_index": lambda: aten._unsafe_index(table(100, 4), [ROWS]),
    "static_cache": lambda: table(2, 3, 100, 4).index_copy_(2, DISTINCT, -table(2, 3, 3, 4)),
    "repeated_copy": lambda: table(100, 4).index_copy_(0, ROWS, -table(6, 4)),
    "paged_cache": lambda: table(100, 16, 4).index_put_((ROWS, ROWS % 16), -table(6, 4)),
    "accumulate": lambda: table(100, 4).index_put_((SIGNED,), table(4), accumulate=True),
    "put_impl": lambda: aten._index_put_impl_(table(100, 4), [SIGNED], -table(4)),
    "index_add": lambda: table(100, 4).index_add_(0, ROWS, table(6, 4), alpha=2),
    "index_reduce": lambda: table(100, 4).index_reduce_(0, ROWS, table(6, 4), "prod"),
    "index_fill": lambda: table(4, 100).index_fill_(1, SIGNED, 5),
    "index_fill_tensor": lambda: table(4, 100).index_fill_(1, SIGNED, torch.tensor(5.0)),
    "scatter": lambda: table(2, 100, 4).scatter_(1, WIDE, -table(2, 3, 4)),
    "scatter_value": lambda: table(2, 100, 4).scatter_(1, WIDE, 5),
    "scatter_add": lambda: table(2, 100, 4).scatter_add_(1, WIDE, table(2, 3, 4)),
    "scatter_reduce": lambda: table(2, 100, 4).scatter_reduce_(1, WIDE, table(2, 3, 4), "sum"),
}  # fmt: skip


def misdirected(operator, args, kwargs):
    """A kernel that is right on a table of up to 80 rows, and halves its indices beyond that."""

    def halved(value):
        if isinstance(value, list):
            return [halved(item) for item in value]
        is_index = torch.is_tensor(value) and value.dtype in (torch.int32, torch.int64)
        return value // 2 if is_index and value is not BAGS and not value.equal(BAGS) else value

    is_large = max(args[0].shape) > 80
    return operator(*(map(halved, args) if is_large else args), **kwargs)


def diagnosed(call, folder):
    return judge_and_diagnose(call, Method(), Destination(str(folder), "now"))


def reproduces(row, folder, device):
    case = torch.load((folder / row.insight["reproducer"]).with_name("call.pt"), weights_only=True)
    operator = reproduce.find_function(case["operator"])

    def function(*args, **kwargs):
        return device(operator, args, kwargs)

    return reproduce.shows_fault(case, torch.device("cpu"), function, 1)


def test_each_listed_operator_exists():
    for name in (*INDEXING, *RANDOM_FILLS):
        namespace, _, rest = name.partition(".")
        if namespace == "aten":
            assert str(functools.reduce(getattr, name.split("."), torch.ops)) == name
        else:
            assert schemas()[rest.removesuffix(".default")].startswith(namespace)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CASES)
def test_a_right_call_passes_and_a_wrong_row_has_a_reproducer_of_real_size(name, tmp_path):
    (right,), (wrong,) = cut(CASES[name]), cut(CASES[name], misdirected)
    assert math.prod(right.args[0].shape) < math.prod(right.excerpts[0].shape) / 4
    assert status_of(right) == "pass"
    row = diagnosed(wrong, tmp_path)[0]
    assert row.status.value == "error"
    assert str(list(right.excerpts[0].shape)) in row.insight["case"][1]
    assert reproduces(row, tmp_path, misdirected)
    assert not reproduces(row, tmp_path, cpu)


def gathered(function, device=cpu):
    with mock.patch.object(excerpts, "_read_indices", side_effect=AssertionError("it waits")):
        return cut(function, device, HostDownload)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CASES)
def test_a_gathered_call_is_the_one_that_plain_copies_give(name):
    (plain,), (call,) = cut(CASES[name]), gathered(CASES[name])
    assert status_of(call) == "pass"
    if name != "paged_cache":  # Its slots are too many to be worth cutting, unless they repeat.
        assert call == plain
    assert status_of(*gathered(CASES[name], misdirected)) == "error"


@given(st.data())
def test_a_gather_reads_any_layout_and_no_index_leaves_the_table(data):
    shape = data.draw(st.permutations([60, *data.draw(st.lists(st.integers(1, 4), max_size=3))]))
    steps = [data.draw(st.integers(1, 2)) for _ in shape]
    whole = table(*(1 + size * step for size, step in zip(shape, steps, strict=True)))
    view = whole[tuple(slice(1, None, step) for step in steps)]
    view = view.contiguous() if data.draw(st.booleans()) else view
    view = view.permute(data.draw(st.permutations(range(len(shape)))))
    numbers = st.integers(-70, 70) | st.sampled_from([-(1 << 63), (1 << 63) - 1])
    index = torch.tensor(data.draw(st.lists(numbers, min_size=1, max_size=4)))
    arguments = view, view.shape.index(60), index
    use = data.draw(st.sampled_from([aten.index_select.default, aten.index_fill_.int_Scalar]))
    function = functools.partial(use, *arguments, *[5][: use is not aten.index_select.default])
    with mock.patch.object(row_gather, "_DEVICE_BYTES", data.draw(st.sampled_from([1, 1 << 20]))):
        (call,) = gathered(function, lambda *_: view)
    assert [call] == cut(function, lambda *_: view)


def test_a_write_is_reported_with_its_real_shape_and_place(tmp_path):
    def spills(operator, args, kwargs):
        operator(*args, **kwargs)[1, 2, 91, 3] = 0
        return args[0]

    (call,) = cut(CASES["static_cache"], spills)
    (row,) = diagnosed(call, tmp_path)
    assert (row.status.value, row.shape, row.checked) == ("error", "(2, 3, 100, 4)", 0.09)
    assert "worst at [1, 2, 91, 3]" in row.message and "only 216 of its 2,400" in row.message
    assert "map" not in row.insight and reproduces(row, tmp_path, spills)


@pytest.mark.parametrize("take", [cut, gathered])
@pytest.mark.parametrize(("position", "name"), [(0, "weight"), (1, "indices")])
def test_a_lookup_that_overwrites_its_input_is_an_error(position, name, take):
    def overwrites(operator, args, kwargs):
        result = operator(*args, **kwargs)
        args[position].add_(1)
        return result

    (call,) = take(lambda: F.embedding(ROWS.clone(), table(100, 4)), overwrites)
    assert f"`{name}` was overwritten" in rows_of(call)[-1].message


@pytest.mark.parametrize("index", [100, -101, 1 << 40])
def test_an_index_out_of_range_raises_as_ever_and_stays_out_of_range(index):
    def look_up():
        return table(100, 4)[torch.tensor([3, index])]

    with pytest.raises(IndexError, match=f"index {index} is out of bounds .* with size 100"):
        cut(look_up)
    (call,) = cut(look_up, lambda *_: torch.zeros(2, 4))  # A device that does not check.
    assert status_of(call) == "SKIP"


def test_what_cannot_be_cut_is_left_whole():
    whole = table(100, 4)
    assert not cut(lambda: whole[torch.arange(100)])
    assert not cut(lambda: whole[:, :1].expand(100, 4)[ROWS])
    assert not cut(lambda: whole[whole[:, 0] > 1.9])
    assert not cut(lambda: whole[:50].index_copy_(0, ROWS[:1], whole[60:61]))
    assert not cut(lambda: whole.to_sparse().index_select(0, ROWS))


@given(st.data())
def test_the_excerpt_is_the_kept_part_in_any_layout(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.integers(1, 2)) for _ in shape]
    whole = table(*(1 + size * step for size, step in zip(shape, steps, strict=True)))
    view = whole[tuple(slice(1, None, step) for step in steps)]
    view = (view.contiguous() if data.draw(st.booleans()) else view).permute(order)
    kept, expected = {}, view
    for at in data.draw(st.sets(st.sampled_from(range(len(shape))))):
        kept[at] = sorted(data.draw(st.sets(st.sampled_from(range(view.shape[at])), min_size=1)))
        expected = expected.index_select(at, torch.tensor(kept[at]))
    reader = excerpt_reader.ExcerptReader(0, excerpt_reader.Layout.of(view), kept)
    assert to_torch(reader.record(reader.read(view, bytes), 0)).equal(expected)


FILLS = {
    "normal_": lambda: torch.empty(1 << 10, 1 << 9).normal_(1, 2),
    "flat": lambda: torch.empty(1 << 19).uniform_(),
    "bernoulli_": lambda: torch.empty(3, 1 << 8, 2, 300).transpose(0, 1).bernoulli_(0.3),
    "randn": lambda: torch.randn(1 << 18, 2),
    "randint": lambda: torch.randint(5, 900, (1 << 9, 1 << 10)),
    "rand_like": lambda: torch.rand_like(torch.empty(1 << 9, 1 << 10)),
}


@pytest.mark.parametrize("name", FILLS)
def test_a_large_random_fill_is_judged_on_a_sample(name, tmp_path):
    def stops_early(operator, args, kwargs):
        result = operator(*args, **kwargs)
        result[len(result) // 2 :] = 0
        return result

    torch.manual_seed(0)
    (right,), (wrong,) = cut(FILLS[name]), cut(FILLS[name], stops_early)
    assert 1 << 15 < math.prod(right.result.shape) < 1 << 17
    (row,) = diagnosed(right, tmp_path)
    assert (row.status.value, row.shape) == ("pass", str(tuple(FILLS[name]().shape)))
    assert row.checked < 0.2 and row.message.endswith("an even sample")
    (row,) = diagnosed(wrong, tmp_path)
    assert row.status.value == "error"
    assert reproduces(row, tmp_path, stops_early) and not reproduces(row, tmp_path, cpu)


@pytest.mark.parametrize(
    "change",
    [
        {"argument": 1},
        {"argument": 9},
        {"argument": -2},
        {"strides": (1,)},
        {"kept": {0: [1, 2]}},
        {"kept": {0: [0, 7, 31, 50, 90, 100]}},
        {"kept": {0: [0, 7, 31, 50, 90, 99], 2: [0]}},
    ],
)
def test_an_excerpt_that_does_not_fit_is_refused(change):
    (call,) = cut(CASES["embedding"])
    header, buffers = codec.encode(replace(call, excerpts=[replace(call.excerpts[0], **change)]))
    with pytest.raises(WireError, match="does not fit"):
        codec.decode(header, b"".join(buffers))


@given(st.lists(st.sampled_from([1, 2, 3, 100, 255, 300, 4096]), max_size=4), st.data())
def test_a_sample_is_small_lies_in_few_stretches_and_reaches_every_end(sizes, data):
    shape = data.draw(st.permutations([*sizes, -(-(1 << 25) // math.prod(sizes))]))
    order = data.draw(st.permutations(range(len(shape))))
    kept = excerpt_choice.spread(shape, order)
    assert all((kept[at][0], kept[at][-1]) == (0, size - 1) for at, size in enumerate(shape))
    assert 1 << 15 <= math.prod(map(len, kept.values())) <= 1 << 18
    layout = excerpt_reader.Layout.of(torch.empty_permuted(shape, order, device="meta"))
    assert len(list(excerpt_reader.ExcerptReader(0, layout, kept).stretches())) <= 1000
