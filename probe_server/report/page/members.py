"""What the outputs of one table row differ in, kept to a bounded size for the search."""

from bisect import bisect_right

from probe_server.report.page import wording
from probe_server.report.page.details import Output

MAX_RANGES = 32
MAX_TEXTS = 16


class Ranges:
    """A set of steps or ranks. Beyond MAX_RANGES, the two nearest ranges are joined."""

    def __init__(self) -> None:
        self.exact = True
        self._bounds: list[int] = []  # Each range's start and stop, in order.

    def add(self, number: int) -> None:
        bounds = self._bounds
        at = bisect_right(bounds, number)
        if at % 2:
            return
        low = at - 1 if at and bounds[at - 1] == number else at
        high = at + 1 if at < len(bounds) and bounds[at] == number + 1 else at
        bounds[low:high] = [number, number + 1][at - low : 2 - (high - at)]
        if len(bounds) > 2 * MAX_RANGES:
            gap = min(range(1, len(bounds) - 1, 2), key=lambda i: bounds[i + 1] - bounds[i])
            del bounds[gap : gap + 2]
            self.exact = False

    def __str__(self) -> str:
        pairs = zip(self._bounds[::2], self._bounds[1::2], strict=True)
        return ", ".join(wording.span(start, stop - 1) for start, stop in pairs)


class Texts:
    """The first MAX_TEXTS different texts, in order."""

    def __init__(self) -> None:
        self.exact = True
        self.kept: list[str] = []

    def add(self, text: str) -> None:
        if text in self.kept:
            return
        if len(self.kept) < MAX_TEXTS:
            self.kept.append(text)
        else:
            self.exact = False


class Members:
    """The steps, ranks, API names, dtypes and shapes among a row's outputs."""

    def __init__(self) -> None:
        self.steps, self.ranks = Ranges(), Ranges()
        self.names, self.dtypes, self.shapes = Texts(), Texts(), Texts()

    def add(self, output: Output) -> None:
        self.steps.add(output.step)
        if output.rank is not None:
            self.ranks.add(output.rank)
        self.names.add(output.name)
        self.dtypes.add(output.dtype)
        self.shapes.add(output.shape)
