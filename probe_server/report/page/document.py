"""Puts the sections, the style sheet and the scripts into one file."""

import base64
import hashlib
from datetime import datetime
from functools import cache
from importlib import resources
from pathlib import Path
from string import Template

from probe_server.report.answer import Answer
from probe_server.report.page import answer, coverage, findings, history, verdicts
from probe_server.report.page.digest import Digest
from probe_server.report.page.markup import join, tag
from probe_server.report.page.summary import Summary
from probe_server.report.page.wording import cut

_SCRIPTS = ("elements.js", "commands.js", "charts.js", "search.js", "table.js")


def render(
    decided: Answer, summary: Summary, digest: Digest, folder: Path, caveats: list[str]
) -> str:
    sections = {
        "findings": ("Findings", findings.render(summary, digest, folder)),
        "history": ("Steps", history.render(digest)),
        "coverage": ("Coverage", coverage.render(decided, summary, digest)),
        "verdicts": ("Verdicts", verdicts.render(summary, digest)),
    }
    links = [tag("a", title, href=f"#{key}") for key, (title, body) in sections.items() if body]
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    job = cut(summary.job or folder.name)
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'",
        title=join(f"{decided.headline} · {job} · npu-probe"),
        job=join(job),
        links=join(*links),
        answer=answer.render(decided, summary, caveats),
        sections=join(*(body for _, body in sections.values())),
        written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %z}",
        style=style,
        script=script,
    )


@cache
def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
