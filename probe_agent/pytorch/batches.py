"""msprobe's `enable_dataloader`: each batch that the job takes from a DataLoader begins a step."""

import functools
import threading
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from probe_agent.lifecycle import Lifecycle


class Batches:
    """Fetching a batch is part of no step, and neither is what follows a loader's last."""

    def __init__(self, lifecycle: Lifecycle[Any]) -> None:
        self._lifecycle = lifecycle
        self._thread = threading.get_ident()
        self._fetching = self._began = False
        self._original: Any = _BaseDataLoaderIter.__next__

        @functools.wraps(self._original)
        def fetch(iterator: Any) -> Any:
            return self._fetch(iterator)

        self._replacement: Any = fetch
        _BaseDataLoaderIter.__next__ = self._replacement  # type: ignore[method-assign, assignment]

    def remove(self) -> None:
        if _BaseDataLoaderIter.__next__ is self._replacement:
            _BaseDataLoaderIter.__next__ = self._original  # type: ignore[method-assign]

    def _fetch(self, iterator: Any) -> Any:
        if self._fetching or threading.get_ident() != self._thread:  # A loader inside a dataset.
            return self._original(iterator)
        self._lifecycle.pause()
        self._fetching = True
        try:
            batch = self._original(iterator)
        finally:
            self._fetching = False
        if self._began:
            self._lifecycle.step()
        self._began = True
        self._lifecycle.resume()
        return batch
