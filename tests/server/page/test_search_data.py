import random
from dataclasses import replace

import pytest

from probe_proto.call import Site
from probe_server.report import wording
from probe_server.report.history import History
from probe_server.report.page.digest import MAX_RANGES, MAX_TEXTS, Ranges
from probe_server.report.summary import Summary
from probe_server.verdict.outcome import Row, Status
from tests.server.page.results import details, finding, row, summary, written


@pytest.mark.parametrize("size", [5, 20, 1000])
def test_ranges_lose_no_number_and_say_when_they_add_some(size):
    draw, ranges = random.Random(size), Ranges()
    numbers = [draw.randrange(size) for _ in range(size // 2)]
    for number in numbers:
        ranges.add(number)
    spans = [[int(end) for end in text.split("\N{EN DASH}")] for text in str(ranges).split(", ")]
    held = {number for ends in spans for number in range(ends[0], ends[-1] + 1)}
    assert held >= set(numbers) and len(spans) <= MAX_RANGES
    assert ranges.exact == (held == set(numbers)) == (size < 1000)
    assert not ranges.exact or str(ranges) == wording.numbers(numbers)


def test_a_crowded_row_says_so_and_still_knows_its_cards_first_failure(tmp_path):
    names = [f"Torch.mm.{n}.forward" for n in range(MAX_RANGES + 1)]
    details(tmp_path, *(row("error", step=2 * n, **{"API Name": v}) for n, v in enumerate(names)))
    report = written(tmp_path, summary(finding(api=names[-1])))
    assert "In 1 row the steps or ranks are too scattered" in report.text
    assert f"the first {MAX_TEXTS} API names" in report.text
    assert names[-1] in "".join(report.rows[0])


def test_a_case_belongs_to_the_rows_of_its_modules_and_outputs(tmp_path):
    history = History()
    calls = [
        ("layers.0.up", "[8, 2], [2, 4]", "(8, 4)"),
        ("layers.1.up", "[8, 2], [2, 6]", "(8, 6)"),  # The same pattern, but another output.
        ("layers.0.down", "[8, 9], [9, 4]", "(8, 4)"),  # The same output, but another pattern.
    ]
    for module, inputs, shape in calls:
        verdict = Row(Status.ERROR, shape=shape, insight={"case": ["float32", inputs, "strided"]})
        history.note_rows(0, Site(module=module), [verdict])
    details(tmp_path, *(row("error", module=module, Shape=shape) for module, _, shape in calls))
    known = Summary.from_json(summary(finding()))
    report = written(tmp_path, replace(known, findings=[history.explained(*known.findings, "")]))
    for cells, (_, inputs, _) in zip(report.rows, calls, strict=True):
        assert f"{inputs}\nfloat32\nstrided" in cells


def test_a_case_of_an_older_summary_belongs_to_every_failing_row(tmp_path):
    details(tmp_path, row("error"), row("error", module="head"), row())
    case = {"shapes": "[2, 7], [7, 32]", "pass": 0, "fail": 2}
    report = written(tmp_path, summary(finding(cases=[case])))
    assert [case["shapes"] in cells for cells in report.rows] == [True, True, False]
