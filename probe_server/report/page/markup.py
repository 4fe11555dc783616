"""HTML built so that text is escaped unless it was made here."""

import re
from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    """Markup, as opposed to text."""


def join(*children: str | None) -> Html:
    return Html("".join(c if isinstance(c, Html) else escape(c) for c in children if c))


def tag(name: str, /, *children: str | None, **attributes: object) -> Html:
    """`name` may end in classes, as in "p.note". An attribute's underscores become hyphens."""
    name, *classes = name.split(".")
    attributes["class"] = " ".join(classes) or None
    written = "".join(
        f' {key.replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{join(*children)}</{name}>")


def code(text: str) -> Html:
    """A name, which may be broken after a dot or a slash."""
    parts = re.split(r"(?<=[./])", text)
    return tag("code", Html("<wbr>".join(map(escape, parts))))


def note(*children: str | None) -> Html:
    return tag("p.note", *children)


def facts(pairs: Iterable[tuple[str, str | None]]) -> Html:
    """Terms and their values. A term without one is left out."""
    return tag("dl", *(join(tag("dt", term), tag("dd", value)) for term, value in pairs if value))


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], figures: int) -> Html:
    """The last `figures` columns hold numbers. On a phone, each has its header beside it."""
    texts = len(headers) - figures

    def line(cells: Sequence[str]) -> Html:
        labelled = zip(headers[texts:], cells[texts:], strict=True)
        return tag(
            "tr",
            *(tag("td", cell) for cell in cells[:texts]),
            *(tag("td.figure", cell, data_label=header) for header, cell in labelled),
        )

    head = tag("tr", *(tag("th" if i < texts else "th.figure", h) for i, h in enumerate(headers)))
    return tag("table.listing", tag("thead", head), tag("tbody", *map(line, rows)))


def folded(title: str, *children: str | None) -> Html:
    return tag("details", tag("summary", title), *children)


def sentence(text: str) -> str:
    """Only a plain word gets a capital: `addcdiv_` and `bfloat16` keep their spelling."""
    first = text.partition(" ")[0].rstrip(",:")
    text = text[0].upper() + text[1:] if first.isalpha() and first.islower() else text
    return text if text.endswith(".") else f"{text}."
