"""Live values to those of a call."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from probe_proto.call import Tensor, Value, leaves, map_leaves
from probe_proto.torch_values import read_elements, to_symbol
from probe_server.replay.api.trace import address
from probe_server.replay.failure import NotJudged


class Reader:
    """Numbers the storages that it meets, so that a call shows which tensors share one."""

    def __init__(self) -> None:
        self._storages: dict[Hashable, int] = {}

    def tensor(self, live: torch.Tensor) -> Tensor:
        if live.layout != torch.strided or live.is_nested or live.is_quantized:
            raise NotJudged("sparse, nested and quantized tensors cannot be judged")
        storage = self._storages.setdefault(address(live), len(self._storages))
        name, offset = str(live.dtype).removeprefix("torch."), int(live.storage_offset())
        layout = tuple(live.shape), live.stride()
        data = read_elements(live.detach())
        return Tensor(name, *layout, data, storage, offset, str(live.device), live.requires_grad)

    def value(self, live: Any) -> Value:
        converted: Value = map_leaves(self._leaf, live)
        return converted

    def arguments(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Value, ...], dict[str, Value]]:
        return tuple(map(self.value, args)), {key: self.value(v) for key, v in kwargs.items()}

    def writes(self, live: list[torch.Tensor], before: list[Tensor]) -> dict[int, Tensor]:
        after = enumerate(map(self.tensor, live))
        return {
            at: now
            for at, now in after
            if (now.data, now.shape) != (before[at].data, before[at].shape)
        }

    def _leaf(self, live: Any) -> Value:
        if isinstance(live, torch.Tensor):
            return self.tensor(live)
        if live is None or isinstance(live, bool | int | float | complex | str):
            return live
        if (symbol := to_symbol(live)) is None:
            raise NotJudged(f"a value of the type {type(live).__name__} cannot be judged")
        return symbol


def tensors_among(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, torch.Tensor)]
