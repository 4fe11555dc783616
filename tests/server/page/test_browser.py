import pytest

from tests.server.page.results import details, finding, row, summary, written

browsers = pytest.importorskip("benchmarks.browser", reason="these tests need playwright")
NAMES = ["<script>", "</script>", "=1+1", "<!--<script>", '"><img src=x>', "$style &amp;"]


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


def test_the_policy_allows_no_outside_resource(tmp_path):
    (meta,) = written(tmp_path).attributes(**{"http-equiv": "Content-Security-Policy"})
    assert meta["content"].startswith("default-src 'none';")
    assert "unsafe" not in meta["content"]
