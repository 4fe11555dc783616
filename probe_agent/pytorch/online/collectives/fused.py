"""What each of torch_npu's fused communication operators computes, as the blocks of a part."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch.online.collectives.checksums import Reader
from probe_agent.pytorch.online.collectives.product_sketches import Place, ProductSketches
from probe_agent.pytorch.online.downloads import launch
from probe_proto.collectives import EVERY_RANK
from probe_proto.fused_communication import Block, Role

_BUCKETS = 32  # Along each side of a result.
_FACTOR_BUCKETS = 16  # Fewer where factors travel, since each bucket is as long as the inner axis.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# Arguments that change no value, or whose effect the results show.
_WITHOUT_EFFECT = {
    "hcom", "world_size", "ep_world_size", "comm_turn", "comm_mode", "output_dtype",
    "gather_output", "permute_out_flag",
}  # fmt: skip


class _Call:
    """One call on one rank. Each method that is named after an operator describes it."""

    def __init__(
        self, sketches: ProductSketches, given: Mapping[str, Any], size: int, index: int
    ) -> None:
        self.unused = {name: v for name, v in given.items() if name not in _WITHOUT_EFFECT}
        self._sketches, self._size, self._index = sketches, size, index

    def npu_mm_all_reduce_base(self, y: Tensor) -> None:
        x, weight = self._take("x1").flatten(0, -2), self._dequantised(self._take("x2"))
        scales = self._take("pertoken_scale"), self._take("dequant_scale")
        place, buckets = (0, EVERY_RANK, 0), (_BUCKETS, _BUCKETS)
        for left, right in _factors(x, weight, self._take("bias"), *scales):
            self._add_term(place, left, right, buckets)
        if (added := self._take("x3")) is not None:
            self._sketches.add_result(place, added.flatten(0, -2), buckets, Role.TERM)
        self._add_results(y.flatten(0, -2), [len(x)], buckets)

    def npu_mm_reduce_scatter_base(self, y: Tensor) -> None:
        scales = self._take("x1_scale"), self._take("x2_scale")
        buckets = _shared(2 * _BUCKETS, self._size), _BUCKETS
        for x, weight in _factors(self._input(), self._take("x2"), self._take("bias"), *scales):
            right = self._sketches.fold(weight, buckets[1])
            for receiver, rows in _pieces(x, [len(x) // self._size] * self._size):
                left = self._sketches.fold(rows.T, buckets[0])
                self._sketches.add_term((0, receiver, 0), left, right)
        self._add_results(y, [len(y)], buckets)

    def npu_all_gather_base_mm(self, y: Tensor, gathered: Tensor | None) -> None:
        sketches, x, buckets = self._sketches, self._input(), (_FACTOR_BUCKETS, _FACTOR_BUCKETS)
        scales, counts = (self._take("x1_scale"), self._take("x2_scale")), [len(x)] * self._size
        bias = self._take("bias") if scales[0] is None else None  # Or it needs the peers' scales.
        (left, right), *biases = _factors(x, self._take("x2"), bias, *scales)
        own = 0, EVERY_RANK, self._index
        sketches.add_factor(own, sketches.fold(left.T, buckets[0]), Role.LEFT)
        sketches.add_factor((0, self._index, 0), sketches.fold(right, buckets[1]), Role.RIGHT)
        sketches.add_checksum((1, EVERY_RANK, self._index), x, Role.SOURCE)
        for ones, row in biases:
            for sender in range(self._size):
                self._add_term((0, self._index, sender), ones, row, buckets)
        self._add_results(y, counts, buckets)
        if gathered is not None and gathered.numel():
            for sender, rows in _pieces(gathered, counts):
                sketches.add_checksum((1, self._index, sender), rows, Role.RESULT)

    def npu_alltoallv_gmm(self, y: Tensor, shared: Tensor | None, permuted: Tensor | None) -> None:
        """Tokens leave ordered by rank and then by expert, and lie in `y` the other way round."""
        sketches, weights = self._sketches, self._weight("gmm")
        experts, received = len(weights), self._take("recv_counts")
        buckets = _shared(_FACTOR_BUCKETS, len(received)), _shared(_FACTOR_BUCKETS, experts)
        for at, rows in _pieces(self._take("gmm_x"), self._take("send_counts")):
            receiver, piece = at // experts, self._index * experts + at % experts
            sketches.add_factor((0, receiver, piece), sketches.fold(rows.T, buckets[0]), Role.LEFT)
            if permuted is not None:
                sketches.add_checksum((2, receiver, piece), rows, Role.SOURCE)
        for expert, weight in enumerate(weights):
            folded = sketches.fold(weight, buckets[1])
            sketches.add_factor((0, self._index, expert), folded, Role.RIGHT)
        self._add_results(y, received, buckets, experts)
        for piece, rows in () if permuted is None else _pieces(permuted, received, experts):
            sketches.add_checksum((2, self._index, piece), rows, Role.RESULT)
        self._add_shared_expert(shared)

    def npu_gmm_alltoallv(self, y: Tensor, shared: Tensor | None) -> None:
        """The way back. The counts are still ordered by rank and then by expert."""
        sketches, sent = self._sketches, self._take("send_counts")
        buckets = _shared(2 * _BUCKETS, len(sent)), _BUCKETS
        rights = [sketches.fold(weight, buckets[1]) for weight in self._weight("gmm")]
        for at, rows in _pieces(self._take("gmm_x"), sent, len(rights)):
            receiver, expert = divmod(at, len(rights))
            place = 0, receiver, self._index * len(rights) + expert
            sketches.add_term(place, sketches.fold(rows.T, buckets[0]), rights[expert])
        self._add_results(y, self._take("recv_counts"), buckets)
        self._add_shared_expert(shared)

    def _take(self, name: str) -> Any:
        value = self.unused.pop(name, None)
        if not isinstance(value, Tensor):
            return value
        if value.dtype not in (_FLOATS if "scale" in name else (*_FLOATS, torch.int8, torch.int32)):
            raise Unreadable(f"the reference does not cover `{name}` in {value.dtype}")
        if not value.numel():
            raise Unreadable(f"its argument `{name}` is empty")
        return self._sketches.plain(value)

    def _input(self) -> Any:
        return self._take("input" if "input" in self.unused else "self")

    def _weight(self, kind: str) -> Any:
        weight = self._take(f"{kind}_weight")
        return weight.mT if self._take(f"trans_{kind}_weight") else weight

    def _dequantised(self, weight: Tensor) -> Tensor:
        if weight.dtype == torch.int32:
            raise Unreadable("the reference does not cover a packed weight")
        rows = self._take("antiquant_group_size")
        for name, apply in ("antiquant_offset", torch.add), ("antiquant_scale", torch.mul):
            if (values := self._take(name)) is not None:
                weight = launch(partial(_applied, apply, weight, values, rows))
        return weight

    def _add_term(self, place: Place, x: Tensor, weight: Tensor, buckets: tuple[int, int]) -> None:
        fold = self._sketches.fold
        self._sketches.add_term(place, fold(x.T, buckets[0]), fold(weight, buckets[1]))

    def _add_results(
        self, y: Tensor, counts: Sequence[int], buckets: tuple[int, int], experts: int = 1
    ) -> None:
        for piece, rows in _pieces(y, counts, experts):
            self._sketches.add_result((0, self._index, piece), rows, buckets, Role.RESULT)

    def _add_shared_expert(self, y: Tensor | None) -> None:
        if y is None:
            self.unused.pop("trans_mm_weight", None)
            return
        place, buckets = (1, self._index, 0), (_BUCKETS, _BUCKETS)
        self._add_term(place, self._take("mm_x"), self._weight("mm"), buckets)
        self._sketches.add_result(place, y, buckets, Role.RESULT)


def begin_blocks(
    reader: Reader, name: str, given: Mapping[str, Any], result: Any, size: int, index: int
) -> Callable[[], tuple[Block, ...]]:
    """Sketch a call that has been launched, inside the reader's `reading`. Raises Unreadable."""
    sketches = ProductSketches(reader)
    call = _Call(sketches, given, size, index)
    results = [result] if isinstance(result, Tensor) else result
    getattr(call, name)(*(None if each is None else sketches.plain(each) for each in results))
    if call.unused:
        raise Unreadable(f"the reference does not cover its argument `{min(call.unused)}`")
    return sketches.finish


def _factors(
    x: Tensor, weight: Tensor, bias: Tensor | None, by_row: Tensor | None, by_column: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the products whose sum is `(x @ weight + bias) * by_row * by_column`."""
    if x.dtype == torch.int32:
        raise Unreadable("the reference does not cover a packed input")
    biases = [] if bias is None else [(launch(partial(x.new_ones, len(x), 1)), bias.view(1, -1))]
    for left, right in [(x, weight), *biases]:
        if by_row is not None:
            left = launch(partial(_applied, torch.mul, left, by_row.view(-1, 1)))
        if by_column is not None:
            right = launch(partial(_applied, torch.mul, right, by_column.view(1, -1)))
        yield left, right


def _applied(apply: Callable[..., Tensor], matrix: Tensor, values: Tensor, rows: int = 0) -> Tensor:
    """Scale or shift in float32. With `rows`, each row of `values` serves so many."""
    if rows:
        values = values[:, None].expand(-1, rows, -1).flatten(0, 1)[: len(matrix)]
    return apply(matrix.float(), values)


def _pieces(rows: Tensor, counts: Sequence[int], experts: int = 1) -> Iterator[tuple[int, Tensor]]:
    """Yield the pieces that have rows, each with the position of its count.

    The counts are ordered by rank and then by one of `experts`, and the rows the other way round.
    """
    order = [at for expert in range(experts) for at in range(expert, len(counts), experts)]
    if sum(counts) > len(rows):
        raise Unreadable("its counts are of more rows than it has")
    for at, end in zip(order, accumulate(counts[at] for at in order), strict=True):
        if counts[at]:
            yield at, rows[end - counts[at] : end]


def _shared(buckets: int, pieces: int) -> int:
    return max(buckets // pieces, 1)
