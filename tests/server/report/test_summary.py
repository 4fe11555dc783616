"""The one summary that the file, the page and the terminal read."""

import json

from probe_proto.call import Site
from probe_server.report.ledger import Ledger
from probe_server.report.rank_starts import Start
from probe_server.report.summary import Summary
from probe_server.verdict.outcome import Row, Status
from tests.server.page.results import MM, details, row, written


def fail(ledger, rank, step, module):
    start = ledger.starts.setdefault(str(rank), Start(rank, "torch"))
    insight = {
        "case": ["float32", "[2]", "strided"],
        "map": {"shape": [2], "cells": [[0.0, 1.0]]},
        "unsaved": "no room",
        "chip": "Ascend910B1",
        "switches": {},
    }
    verdict = Row(Status.ERROR, "off", shape=f"({step},)", insight=insight)
    ledger.add(start, MM, Site(step, module=module), [verdict])


def test_a_summary_stays_as_it_was_while_the_ledger_goes_on():
    fail(ledger := Ledger(), 0, 0, "head")
    summary = ledger.summary("job")
    before = summary.to_json()
    fail(ledger, 0, 1, "tail")
    fail(ledger, 1, 1, "tail")
    assert summary.to_json() == before != ledger.summary("job").to_json()


def test_the_file_gives_the_same_summary_back():
    fail(ledger := Ledger(), 0, 0, "head")
    summary = ledger.summary("job", "20260101000000")
    assert Summary.from_json(json.loads(summary.to_json())) == summary


def test_the_live_page_and_the_rebuilt_one_show_a_hostile_name_alike(tmp_path):
    fail(ledger := Ledger(), 0, 0, module := "a\x1b\ud800\nb")
    details(tmp_path, row("error", module=module, Source=None))
    summary = ledger.summary(module)
    live, rebuilt = (written(tmp_path, s) for s in (summary, json.loads(summary.to_json())))
    assert "\x1b" not in live.html and live.rows == rebuilt.rows
    assert live.text.count(r"a\x1b\ud800\nb") == rebuilt.text.count(r"a\x1b\ud800\nb") > 0
