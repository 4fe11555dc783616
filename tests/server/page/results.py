"""Results folders made by hand, in the server's own format."""

import codecs
import csv
import io
import json
import re
from html import unescape
from html.parser import HTMLParser

from probe_server.report import tables
from probe_server.report.page import Page
from probe_server.report.summary import Summary

STAMP = "20260101120000"
MM = "aten.mm.default"
HEADER = codecs.BOM_UTF8 + ",".join(tables.DETAILS).encode() + b"\r\n"


def row(status="pass", operator=MM, step=0, ratio=0.25, module="layers.0", message=None, **more):
    cells = {
        "API Name": "Functional.linear.0.forward.output.0",
        "DEVICE Dtype": "torch.float32",
        "Shape": "[2, 32]",
        "Status": status,
        "Message": message,
        "Step": step,
        "Module": module,
        "Source": "train.py:7",
        "Error/Allowed": ratio,
        "Operator": operator,
        **more,
    }
    text = io.StringIO()
    csv.writer(text).writerow(tables.cell(cells.get(name)) for name in tables.DETAILS)
    return text.getvalue().encode()


def details(folder, *rows, rank=0, stamp=STAMP, magnitudes=()):
    """`magnitudes` are each row's last two cells, which an earlier release's files lack."""
    suffix = "" if rank is None else f"_rank{rank}"
    path = folder / f"accuracy_checking_details_{stamp}{suffix}.csv"
    folder.mkdir(exist_ok=True)
    lines = [HEADER, *rows]
    if magnitudes:
        ends = [",".join(tables.MAGNITUDES).encode(), *magnitudes]
        lines = [b"%s,%s\r\n" % (line[:-2], end) for line, end in zip(lines, ends, strict=True)]
    path.write_bytes(b"".join(lines))
    return path


def finding(**changes):
    return {
        "operator": MM,
        "status": "error",
        "count": 3,
        "ranks": [0],
        "first_step": 1,
        "module": "layers.0",
        "source": "train.py:7",
        "api": "Functional.linear.0.forward",
        "message": "64 of 2,048 elements are off",
        **changes,
    }


def summary(*findings, counts=(), ranks=(0,), **changes):
    failed = {
        status: sum(f["count"] for f in findings if f["status"] == status)
        for status in ("error", "warning")
    }
    return {
        "format": 1,
        "job": "job",
        "counts": {"pass": 10, **failed, **dict(counts)},
        "findings": list(findings),
        "ranks": [{"rank": r, "framework": "torch 2.13", "steps_sampled": [[0, 2]]} for r in ranks],
        "gaps": [],
        **changes,
    }


def save(folder, values):
    (folder / "summary.json").write_text(json.dumps(values))


def written(folder, values=None, page=None):
    """`values` are a ledger's own summary, or the keys of a summary.json."""
    known = values if isinstance(values, Summary) else Summary.from_json(values or summary())
    (page or Page(folder, known.stamp)).refresh(known)
    return Report(folder)


class Report(HTMLParser):
    """A page as it reads without its script."""

    def __init__(self, folder):
        super().__init__()
        self.html = (folder / "report.html").read_text(encoding="utf-8")
        self.text, self.elements, self.rows = "", [], []
        self._inside = None
        self.feed(self.html)
        self.answer = self.attributes(id="answer")[0]["class"].split()[-1]

    def attributes(self, **wanted):
        return [found for _, found in self.elements if wanted.items() <= found.items()]

    @property
    def command(self):
        """The first finding's, for its reproducer."""
        return unescape(re.search("<pre[^>]*>(.*?)</pre>", self.html)[1])

    @property
    def outputs(self):
        return sum(int(cells[-2].replace(",", "")) for cells in self.rows)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))
        self._inside = dict(attributes).get("id") if name == "script" and attributes else name

    def handle_data(self, text):
        if self._inside == "data" and text.strip():
            data = json.loads(text)
            self.rows = [[data["texts"][index] for index in cells] for cells in data["rows"]]
        elif self._inside not in ("script", "style"):
            self.text += text
