"""A picture of where an output is wrong."""

import math

from probe_server.report.page.markup import Html, code, tag
from probe_server.report.page.summary import Map
from probe_server.report.page.wording import cut

_SHADES = 4
_FAINTEST = 0.55  # One wrong element among a million must still catch the eye.
_WIDTH = 224
_TALLEST = 160
_LARGEST_CELL = 28


def render(wrong: Map) -> Html:
    rows, columns = len(wrong.cells), len(wrong.cells[0])
    shapes: dict[int, list[str]] = {}
    for y, row in enumerate(wrong.cells):
        for x, share in enumerate(row):
            if share > 0:
                shade = math.ceil(min(share, 1) * _SHADES)
                shapes.setdefault(shade, []).append(f"M{x} {y}h1v1h-1z")
    marked = sum(map(len, shapes.values()))
    lines = [f"M{x} 0v{rows}" for x in range(1, columns)]
    lines += [f"M0 {y}h{columns}" for y in range(1, rows)]
    picture = tag(
        "svg",
        tag("rect.right", width=columns, height=rows),
        *(
            tag("path.wrong", d="".join(cells), fill_opacity=_opacity(shade))
            for shade, cells in shapes.items()
        ),
        tag("path.mesh", d="".join(lines)),
        viewBox=f"0 0 {columns} {rows}",
        preserveAspectRatio="none",
        width=columns * min(_WIDTH // columns, _LARGEST_CELL),
        height=rows * min(_TALLEST // rows, _LARGEST_CELL),
        role="img",
        aria_label=f"{marked} of {rows} by {columns} cells hold wrong elements",
    )
    axes = ": last axis across, the others down" if len(wrong.shape) > 1 else ""
    caption = tag(
        "figcaption",
        "Share of wrong elements in the first failing output, ",
        code(cut(str(wrong.shape))),
        f"{axes}.",
    )
    return tag("figure.map", picture, caption)


def _opacity(shade: int) -> str:
    return f"{_FAINTEST + (1 - _FAINTEST) * (shade - 1) / (_SHADES - 1):.2f}"
