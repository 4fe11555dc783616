"""A bar on a terminal, and a line now and then in a log."""

import sys
import time

from tqdm import tqdm

_LINE_SECONDS = 30.0


class Progress:
    def __init__(self, total: int) -> None:
        self._bar = tqdm(total=total, desc="checked", unit=" APIs", disable=None, leave=False)
        self._total, self._done, self._shown = total, 0, time.monotonic()

    def advance(self) -> None:
        self._done += 1
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._shown > _LINE_SECONDS:
            self._shown = time.monotonic()
            print(f"checked {self._done:,} of {self._total:,} APIs", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()
