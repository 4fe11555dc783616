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
    width = actual.shape[-1] if actual.dim() else 1
    row, rows = _bins(off // width, actual.numel() // width)
    column, columns = _bins(off % width, width)
    wrong = torch.bincount(row * len(columns) + column, minlength=len(rows) * len(columns))
    shares = wrong.view(len(rows), len(columns)) / rows.outer(columns)
    cells = [[float(f"{share:.2g}") for share in line] for line in shares.tolist()]
    return {"shape": list(actual.shape), "cells": cells}


def _bins(places: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bin of each place, and the size of each bin."""
    count = min(size, _MOST_CELLS)
    edges = -(-torch.arange(count + 1) * size // count)
    return places * count // size, edges.diff()
