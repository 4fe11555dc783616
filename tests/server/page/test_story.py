"""The page's event, its curves and trail, its suspect devices and each finding's blame."""

import random
import re

import pytest

from tests.server.page.results import Report, details, finding, row, save, summary, written
from tests.server.page.test_reading import probe_report
from tests.support.stories import event, suspect, trail, watch

BROKEN = watch(2, bad=150, loss="nan", gradient_norm="inf")


def drawn(report, kind):
    return [found for _, found in report.elements if kind in found.get("class", "").split()]


def points(path):
    return [(float(x), float(y)) for x, y in re.findall(r"([^M ,]+),([^M ,hz]+)", path["d"])]


def test_the_story_comes_first_and_changes_no_answer(tmp_path):
    report = written(tmp_path, summary(events=[event(rank=1)], watch=BROKEN))
    order = (
        "A NaN at step 150, in model.layers.4", "--steps 150", "Loss", "Gradient norm",
        "Through the model step 150 on rank 1", "output of model.layers.4 first non-finiteNaN7",
        "10 calls were checked",
    )  # fmt: skip
    places = [report.text.index(words) for words in order]
    assert places == sorted(places) and report.answer == "clean"
    loss = BROKEN["ranks"]["0"]["loss"][150]
    assert f"step 150\N{EN DASH}151 · rank 0: {loss:.3g}, NaN · rank 1: NaN" in report.text
    assert [mark["x1"] for mark in drawn(report, "event")[:2]] == ["75.25%"] * 2
    ends = [points(line)[-1][0] for line in drawn(report, "hue0") if "d" in line]
    assert len(ends) == 2 and all(740 < x < 750 for x in ends)


def test_a_nan_leads_though_a_spike_came_before_it(tmp_path):
    events = [event(kind="spike", step=step, message=f"spike {step}") for step in range(30)]
    text = written(tmp_path, summary(events=[*events, event()], watch=BROKEN)).text
    assert text.index("A NaN at step 150") < text.index("30 other events, from step 0")
    assert "Spike 19." in text and "10 more are left out" in text


@pytest.mark.parametrize(
    ("cause", "words"),
    [("kernel", "A kernel was wrong: aten.mm"), ("input", "held it."), ("new", "is not known.")],
)
def test_a_call_is_named_as_the_cause_only_if_it_made_the_value(tmp_path, cause, words):
    bare = {"kind": "non_finite", "step": 3, "cause": cause, "operator": "aten.mm"}
    assert words in written(tmp_path, summary(events=[bare])).text


def test_a_healthy_job_has_its_curves_lower_down_and_says_what_was_not_watched(tmp_path):
    read = watch()
    read["ranks"]["0"]["unwatched"] = {"the budget": 7}
    report = written(tmp_path, summary(watch=read))
    assert report.text.index("7 steps not watched: the budget") < report.text.index("Loss")
    assert not drawn(report, "event") and "NaN, ∞" not in report.text


def test_one_spike_in_a_million_steps_of_a_thousand_ranks_is_drawn(tmp_path):
    read = watch(1000, range(0, 10**6, 62_500))
    read["ranks"]["617"]["loss"][9] = 1e6
    read["ranks"]["618"]["gradient_norm"][3] = "-inf"
    report = written(tmp_path, summary(watch=read))
    assert "to 1e6" in report.text and "not finite on rank 618" in report.text
    band, middle = drawn(report, "band")[0], drawn(report, "middle")
    line = next(found for found in middle if "d" in found)
    assert min(y for _, y in points(band)) < 30 < min(y for _, y in points(line))
    assert "median of 1,000 ranks" in report.text and len(report.html) < 150_000


@pytest.mark.parametrize("seed", range(60))
def test_any_numbers_are_drawn_inside_their_chart(tmp_path, seed):
    dice = random.Random(seed)
    every = [0.0, 1.0, 1 + 1e-15, -3.0, 5e-324, 1e-40, 65504.0, 1.7e308, -1.7e308, "nan", "-inf"]
    some = dice.sample(every, dice.randint(1, 3))
    steps = sorted(dice.sample(range(dice.choice([9, 2**53])), dice.choice([1, 2, 9])))
    read = watch(dice.choice([1, 7]), steps)
    for rank in read["ranks"].values():
        rank["loss"] = [dice.choice([*some, None]) for _ in steps]
    places = [{**p, "value": dice.choice(some), "usual": dice.choice(some)} for p in trail()]
    told = event(step=steps[0], trail=places, trail_first=dice.choice([None, 0, 17, 99]))
    report = written(tmp_path, summary(events=[told], watch=read))
    for name, found in report.elements:
        if name == "path":
            assert all(0 <= x <= 1000 and 0 <= y <= 140 for x, y in points(found))
        elif name == "circle":
            assert 0 <= float(found["cx"][:-1]) <= 100 and 0 <= float(found["cy"]) <= 140


def test_a_long_trail_is_cut_around_its_first_wrong_place(tmp_path):
    told = event(trail=trail(1000, first=901), trail_first=901)
    text = written(tmp_path, summary(events=[told])).text
    assert "model.layers.900 first non-finite" in text and "1,602 more places" in text


def test_a_suspect_has_its_evidence_and_a_finding_its_blame(tmp_path):
    blamed = finding(blame="device", blame_message="blame the device: rank 1 alone")
    report = written(tmp_path, summary(blamed, suspect_devices=[suspect()]))
    for words in "Rank 1: npu:3 on node7", "device: 9 wrong of 900 (1%)", "peers: 0 wrong of 2,700":
        assert report.text.index(words) < report.text.index("Blame the device: rank 1 alone.")
    assert report.text.count("rank 1 alone") == 1 and report.attributes(href="#finding-1")


def test_a_rebuilt_page_keeps_the_story(tmp_path, capsys):
    details(tmp_path, row())
    save(tmp_path, summary(events=[event()], watch=BROKEN, suspect_devices=[suspect()]))
    assert probe_report(tmp_path) == 0
    assert capsys.readouterr().out.startswith("event: a NaN began at step 150")
    for words in "A NaN at step 150", "Gradient norm", "npu:3 on node7":
        assert words in Report(tmp_path).text


def test_the_table_has_a_groups_largest_magnitude_and_count_of_non_finite_values(tmp_path):
    details(tmp_path, *[row()] * 4, magnitudes=[b"2.5,0", b'65504,"1,024"', b" , ", b"7,3"])
    assert written(tmp_path).rows[0][-4:-1] == ["65,504", "1,027", "4"]
    details(tmp_path, row())
    assert written(tmp_path).rows[0][-4:-1] == ["", "", "1"]
