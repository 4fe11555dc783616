import pytest

from tests.server.page.results import MM, details, finding, row, summary, written
from tests.support.stories import event, suspect, trail, watch

browsers = pytest.importorskip("benchmarks.browser", reason="these tests need playwright")
NAMES = ["<script>", "</script>", "=1+1", "<!--<script>", '"><img src=x>', "$style &amp;"]
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
SILU = "aten.silu.default"
FIRST = "64 of 2,048 elements are off; worst at [8, 64]"


@pytest.fixture(scope="module")
def browser():
    if not browsers.find():
        pytest.skip(browsers.MISSING)
    with browsers.chromium() as started:
        yield started


@pytest.fixture
def visit(browser, tmp_path):
    """Open the page. It must ask for nothing but itself, and log no complaint."""
    tabs, events = [], []
    address = (tmp_path / "report.html").as_uri()

    def open_tab(**options):
        tabs.append(tab := browser.new_page(**options))
        tab.on("request", lambda request: events.append(request.url))
        tab.on("console", lambda message: events.append(message.text))
        tab.on("pageerror", lambda error: events.append(error.message))
        tab.goto(address)
        return tab

    yield open_tab
    for tab in tabs:
        tab.close()
    assert set(events) == {address}


def everywhere(name):
    case = {"dtypes": name, "shapes": name, "layout": name, "pass": 1, "fail": 1}
    texts = ("operator", "module", "source", "api", "message", "diagnosis", "reproducer")
    wrong = {"shape": [32, 32], "cells": [[1] * 32] * 32}
    return finding(**dict.fromkeys(texts, name), cases=[case], map=wrong)


def test_names_stay_text(tmp_path, visit):
    details(tmp_path, *(row("error", name, module=name, message=name) for name in NAMES))
    reasons = {"skip": dict.fromkeys(NAMES, 1)}
    values = summary(*map(everywhere, NAMES), counts={"skip": 6}, reasons=reasons, gaps=NAMES)
    written(tmp_path, {**values, "job": "</title><script>"})
    tab = visit()
    assert tab.title() == "6 faulty operators · </title><script> · npu-probe"
    assert tab.locator(".finding h3").all_inner_texts() == NAMES
    assert tab.locator("#rows .operator + code").all_inner_texts() == NAMES
    assert (tab.locator("script").count(), tab.locator("img").count()) == (2, 0)
    assert "'=1+1" not in tab.inner_text("body")


def told_everywhere(name):
    """The keys of a summary for events and devices, with `name` in each text."""
    places = [{**p, **dict.fromkeys(("phase", "module", "quantity"), name)} for p in trail()]
    texts = dict.fromkeys(("message", "host"), name)
    told = dict.fromkeys(("phase", "module", "operator", "source", "command"), name)
    read = watch(9, bad=150, loss="nan")
    read["ranks"]["0"]["unwatched"] = {name: 1}
    return {
        "events": [event(**texts, **told, cause="kernel", trail=places)] * 2,
        "watch": read,
        "suspect_devices": [suspect(**texts, device=name, operators=[name])],
    }


@pytest.mark.parametrize("name", ["</title></svg><img src=x>$style &amp;", "x" * 90])
def test_the_story_stays_text_and_fits_a_phone(tmp_path, visit, name):
    written(tmp_path, summary(finding(blame_message=name), **told_everywhere(name)))
    tab = visit(**PHONE, color_scheme="dark")
    tab.evaluate("document.querySelectorAll('details').forEach((d) => (d.open = true))")
    assert tab.inner_text(".story h1") == f"A NaN at step 150, in {name}"
    assert tab.locator("img").count() == 0 and tab.inner_text(".story pre") == name
    assert tab.evaluate("document.documentElement.scrollWidth") == 360


def test_a_tap_on_a_curve_gives_the_figures_of_that_step(tmp_path, visit):
    read = watch(2, range(3), bad=2, loss="inf")
    read["ranks"]["0"]["loss"][2] = 2.09
    written(tmp_path, summary(events=[event(step=2)], watch=read))
    tab = visit(**PHONE)
    tab.locator(".curve").first.locator(".column").last.tap()
    assert tab.locator(".reading").first.inner_text() == "step 2 · rank 0: 2.09 · rank 1: ∞"


def test_search_filter_and_more(tmp_path, visit):
    passes = [row(operator="aten.silu", module=f"layers.{n}.MLP") for n in range(150)]
    details(tmp_path, *passes, row("error", ratio=7.0))
    written(tmp_path, summary(finding()))
    tab = visit()
    rows = tab.locator("#rows tbody")
    assert "aten.mm" in rows.first.inner_text()
    tab.click("#more")
    assert (rows.count(), tab.inner_text("#shown")) == (110, "Showing 110 of 151")
    tab.fill("#search", "silu 149.mlp")
    assert "layers.149.MLP" in rows.inner_text()
    assert tab.is_hidden("#more")
    tab.select_option("#only", "error")
    assert tab.inner_text("#shown") == "Nothing matches."
    tab.fill("#search", "")
    assert rows.count() == 1


def test_the_answer_and_findings_need_no_script(tmp_path, visit):
    details(tmp_path, row("error"))
    written(tmp_path, summary(everywhere("aten.mm.default")))
    tab = visit(java_script_enabled=False)
    assert tab.inner_text("h1") == "1 faulty operator"
    assert tab.is_visible(".diagnosis") and tab.is_visible(".map .wrong")
    assert tab.is_hidden("#search")


def test_long_names_fit_a_phone_in_the_dark(tmp_path, visit):
    name = "x" * 300
    for rank in (0, 1):
        details(tmp_path, row("error", name, module=name), row(step=123_456), rank=rank)
    written(tmp_path, summary(everywhere(name), finding(), job=name, gaps=[name]))
    tab = visit(viewport={"width": 360, "height": 700}, color_scheme="dark")
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 21, 23)"


def test_the_table_stays_in_its_panel_at_any_width(tmp_path, visit):
    rows = [row("error", step=step, ratio=12_345.0) for step in (100_000, 100_001)]
    details(tmp_path, *rows, magnitudes=[b"0.00123,1000000"] * 2)
    written(tmp_path, summary(finding()))
    tab = visit()
    for width in 360, 705, 820, 961, 1400:
        tab.set_viewport_size({"width": width, "height": 700})
        table, room = (
            tab.locator(name).bounding_box()["width"] for name in ("#rows", "#interactive")
        )
        assert table <= room + 1 and "2,000,000" in tab.inner_text("#rows")


def test_the_policy_allows_no_outside_resource(tmp_path):
    (meta,) = written(tmp_path).attributes(**{"http-equiv": "Content-Security-Policy"})
    assert meta["content"].startswith("default-src 'none';")
    assert "unsafe" not in meta["content"]


def output(status, operator, module, api, shape, step, source="train.py:7", dtype="float32"):
    cells = {"API Name": f"{api}.forward.output.0", "Shape": tuple(shape), "Source": source}
    cells["DEVICE Dtype"] = f"torch.{dtype}"
    ratio, message = (7.0, "9 of 512 elements are off") if status == "error" else (0.25, None)
    return row(status, operator, step, ratio, module, message, **cells)


def case(shapes, outputs, failed):
    known = {"dtypes": "float32", "layout": "strided" if failed else "contiguous"}
    return {**known, "shapes": shapes, "outputs": outputs, "pass": 1 - failed, "fail": failed}


def write_lookalikes(folder):
    """Each row has a module of its own, and some neighbour with a name or number much like it."""
    details(
        folder,
        output("pass", SILU, "norm", "Functional.silu.0", [18, 64], 0, dtype="bfloat16"),
        output("pass", SILU, "norm", "Functional.silu.7", [5], 4, dtype="bfloat16"),
        output("pass", SILU, "post_norm", "Functional.silu.1", [8, 64, 2], 3, dtype="float16"),
        output("pass", MM, "head", "Functional.linear.2", [64, 8], 12, "pretrain.py:12"),
        output("pass", SILU, "layers.1.act", "Functional.silu.2", [], 0),
    )
    first = output("error", MM, "layers.1", "Functional.linear.1", [8, 64], 2, "train.py:12")
    tenth = output("error", MM, "layers.10", "Functional.linear.10", [8, 640], 20, "train.py:120")
    details(folder, first, rank=1)
    details(folder, first, tenth, rank=10)
    cases = [
        case("[8, 32], [32, 64]", ["(8, 64)"], failed=1),
        case("[8, 32], [32, 640]", ["(8, 640)"], failed=1),
        case("[64, 32], [32, 8]", ["(64, 8)"], failed=0),
    ]
    card = finding(
        module="layers.1", source="train.py:12", api="Functional.linear.1.forward", first_step=2,
        ranks=[1, 10], modules=["layers.1", "layers.10"], cases=cases, message=FIRST,
        diagnosis="only the last 4 columns", map={"shape": [8, 64], "cells": [[0, 1]]},
        reproducer="it's <b>.py",
    )  # fmt: skip
    written(folder, summary(card, ranks=(0, 1, 10)))


def modules_shown(tab):
    return " ".join(sorted(tab.locator("#rows .operator + code").all_inner_texts()))


def found(tab, query):
    tab.fill("#search", query)
    return modules_shown(tab)


def test_a_search_tells_lookalikes_apart(tmp_path, visit):
    write_lookalikes(tmp_path)
    tab = visit()
    expected = {
        "rank 1": "layers.1",
        "Rank1": "layers.1",
        "rank 10": "layers.1 layers.10",  # Though the worst of layers.1 is on rank 1.
        "rank 5": "",
        "ranks 1-9": "layers.1",
        "step 2": "layers.1",  # Not norm, which has steps 0 and 4.
        "step=4": "norm",
        "step 2, rank 1": "layers.1",
        "step 20, rank 1": "",
        "(step 2, [8, 64], layers.1, train.py:12):": "layers.1",
        "layers.1": "layers.1 layers.1.act",
        "layers.1 mm": "layers.1",
        "layers.1*": "layers.1 layers.1.act layers.10",
        "Functional.linear.1": "layers.1",
        "Functional.silu.7": "norm",
        "train.py:12": "layers.1",
        "py:12": "head layers.1",
        "norm": "norm",
        "nor": "norm post_norm",
        "float16": "post_norm",
        "torch.bfloat16 [18, 64]": "norm",
        "[8,64]": "layers.1",
        "torch.Size([8, 64])": "layers.1",
        "(8, 64)": "layers.1",
        "(5,)": "norm",
        "[5]": "norm",
        "[]": "layers.1.act",
        "[8, 64": "layers.1 post_norm",
        "[32, 640]": "layers.10",
        "LINEA lay": "layers.1 layers.10",
        "( [ \\ .* $": "",
    }
    assert {query: found(tab, query) for query in expected} == expected


def test_a_row_says_why_it_was_found_and_the_table_what_it_left_out(tmp_path, visit):
    write_lookalikes(tmp_path)
    tab = visit()
    tab.fill("#search", "silu.7")
    assert tab.inner_text(".matched") == "also Functional.silu.7.forward.output.0"
    assert tab.inner_text("#rows [data-label=Steps]") == "0, 4"
    assert not tab.inner_text("#longer")
    tab.fill("#search", "layers.1")
    assert tab.inner_text("#longer").startswith("1 other row has this only as part")


def test_what_is_copied_from_a_card_finds_its_rows(tmp_path, visit):
    write_lookalikes(tmp_path)
    tab = visit()
    both = "layers.1 layers.10"
    expected = {
        "h3": f"head {both}",
        ".diagnosis": both,
        ".message": "layers.1",
        "dt:text-is('Since') + dd": "layers.1",
        "dt:text-is('Ranks') + dd": both,
        "dt:text-is('First error') + dd": "layers.1",
        "dt:text-is('Source') + dd": "layers.1",
        "dt:text-is('Also in') + dd": "layers.10",
        "figcaption code": "layers.1",
        "tbody tr:nth-child(1) code": "layers.1",
        "tbody tr:nth-child(2) code": "layers.10",
        "tbody tr:nth-child(3) code": "head",
        "tbody tr:nth-child(1) td:nth-child(3)": both,
    }
    copied = {part: tab.inner_text(f".finding {part}") for part in expected}
    assert {part: found(tab, text) for part, text in copied.items()} == expected
    assert found(tab, "Ranks 1, 10 (2 of 3 ranks) Since step 2 Module layers.1") == "layers.1"
    assert found(tab, tab.inner_text("#rows tbody")) == "layers.1"  # A whole row of the table.


def test_the_filter_outlasts_back_and_a_reload(tmp_path, visit):
    write_lookalikes(tmp_path)
    tab = visit()
    tab.fill("#search", "layers")
    tab.select_option("#only", "pass")

    def leave_and_return():
        tab.goto("about:blank")
        tab.go_back()

    def follow_a_link_and_reload():
        tab.click("nav a")
        tab.wait_for_function("() => history.state")
        tab.reload()

    for move in (leave_and_return, tab.reload, follow_a_link_and_reload, tab.go_back):
        move()
        state = tab.input_value("#search"), tab.input_value("#only"), modules_shown(tab)
        assert state == ("layers", "pass", "layers.1.act"), move


@pytest.mark.parametrize("clipboard_api", [True, False], ids=["file", "as on plain http"])
def test_the_command_is_copied_by_keyboard(tmp_path, visit, clipboard_api):
    write_lookalikes(tmp_path)
    tab = visit()
    if not clipboard_api:
        tab.evaluate("delete Navigator.prototype.clipboard")
    command = tab.locator("pre").first.evaluate(
        "(pre, mark) => (pre.textContent += mark)", f" # {clipboard_api}"
    )
    for _ in range(20):
        tab.keyboard.press("Tab")
        if tab.locator("pre:focus").count():
            break
    assert tab.evaluate("getSelection().toString()").strip() == command
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    tab.wait_for_selector("button:text-is('Copied')")
    tab.press("#search", "ControlOrMeta+V")
    assert tab.input_value("#search") == command
    assert tab.locator("pre").count() == tab.locator("pre + button").count()


def test_every_figure_is_in_sight_on_a_phone(tmp_path, visit):
    name = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
    details(tmp_path, row("error", name, ratio=123456.0))
    written(tmp_path, summary(everywhere(name)))
    tab = visit(**PHONE)
    tab.tap("summary:text-is('Outputs by operator')")
    cells = tab.locator("td.figure:visible").evaluate_all(
        "cells => cells.map(cell =>"
        " [cell.getBoundingClientRect().right, getComputedStyle(cell, '::before').content])"
    )
    assert max(right for right, _ in cells) <= 360
    assert {'"Fail "', '"Skip "', '"Error/Allowed "'} <= {label for _, label in cells}


def test_charts_answer_a_tap_and_the_arrow_keys(tmp_path, visit):
    details(tmp_path, *(row(step=step) for step in range(100)))
    details(tmp_path, *(row(step=s) for s in range(100)), row("error", step=40, ratio=42.0), rank=1)
    written(tmp_path, summary(finding()))
    tab = visit(**PHONE)
    readings = []
    for chart in tab.locator(".chart").all():
        mark = chart.locator(".error")
        mark.scroll_into_view_if_needed()
        box = mark.bounding_box()
        tab.touchscreen.tap(box["x"] + box["width"] + 4, box["y"] + box["height"] / 2)  # A miss.
        readings.append(chart.locator("+ .reading").inner_text())
    wrong = "step 40: error, 42 times the allowance"
    assert readings == [wrong, wrong, f"rank 1, {wrong}"]
    chart.press("ArrowRight")
    assert chart.locator("+ .reading").inner_text().startswith("rank 1, step 41\N{EN DASH}99: pass")


def test_the_map_of_wrong_elements_answers_a_tap(tmp_path, visit):
    details(tmp_path, row("error"))
    wrong = {"shape": [1, 2, 10], "cells": [[0, 0, 0.07, 0], [1, 0, 0, 0]]}
    written(tmp_path, summary({**finding(), "map": wrong}))
    tab = visit(**PHONE)
    picture, reading = tab.locator(".map svg"), tab.locator(".map .reading")
    box = picture.bounding_box()
    picture.tap(position={"x": box["width"] * 0.6, "y": box["height"] * 0.25})
    assert reading.inner_text() == "row 0, columns 5\N{EN DASH}7: 7% wrong"
    picture.press("ArrowRight")
    assert reading.inner_text() == "row 1, columns 0\N{EN DASH}2: 100% wrong"
    assert tab.locator("pre:text-is('--fallback aten.mm.default') + button").is_visible()


def test_the_rank_grids_legend_has_the_grids_colours(tmp_path, visit):
    details(tmp_path, row("error"), row("warning", step=1))
    details(tmp_path, row(ratio=None), rank=1)  # A pass without a figure is no blank.
    written(tmp_path)
    tab = visit()
    keys = tab.locator(".cells .key").all_inner_texts()
    assert keys == ["error", "warning", "pass", "nothing checked"]
    for status in keys[:-1]:
        key = tab.locator(f".cells .{status}").evaluate(
            "e => (s => [s.backgroundColor, s.opacity])(getComputedStyle(e, '::before'))"
        )
        assert key == tab.locator(f".chart rect.{status}").evaluate(
            "e => (s => [s.fill, s.opacity])(getComputedStyle(e))"
        )
