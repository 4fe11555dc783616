"""Where in an output the wrong elements are."""

from typing import Any

import torch

from probe_server.inquiry.diagnosis import located
from probe_server.verdict.fault import Fault

_MOST_CELLS = 32


def draw(fault: Fault) -> dict[str, Any] | None:
    """Return the share of wrong elements in each cell. The last axis makes the columns."""
    actual, off = fault.output.actual, fault.decision.off
    if actual is None or off is None or not actual.numel() or not located(fault):
        return None
    if fault.whole and fault.whole.checked < 1:  # What was not checked would look right.
        return None
    actual = fault.whole.actual if fault.whole else actual
    width = actual.shape[-1] if actual.dim() else 1
    height = actual.numel() // width
    rows, columns = _bin_sizes(height), _bin_sizes(width)
    wrong = torch.zeros(len(rows) * len(columns), dtype=torch.long)
    for some in fault.whole.wrong_indices() if fault.whole else [off]:
        row, column = some // width * len(rows) // height, some % width * len(columns) // width
        wrong += torch.bincount(row * len(columns) + column, minlength=len(wrong))
    shares = wrong.view(len(rows), len(columns)) / rows.outer(columns)
    cells = [[float(f"{share:.2g}") for share in line] for line in shares.tolist()]
    return {"shape": list(actual.shape), "cells": cells}


def _bin_sizes(size: int) -> torch.Tensor:
    count = min(size, _MOST_CELLS)
    return (-(-torch.arange(count + 1) * size // count)).diff()
