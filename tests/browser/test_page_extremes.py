"""The page for runs that are empty, tiny, huge, broken, or named to do harm."""

from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import nbmonitor
from nbmonitor import schema
from nbmonitor.records import Entry, Finding
from nbmonitor.view.history import History
from nbmonitor.view.page import document, fragment
from tests.browser.lab_dashboard import Dashboard
from tests.browser.page_runs import (
    click,
    full_run,
    layers,
    model_entry,
    open_dashboard,
    rows_of,
    samples,
)
from tests.view.frames import (
    clock,
    describe,
    described,
    incident,
    layer_norms,
    scalars,
    tensor_stats,
    write_run,
)

TABS = ["Layers", "Model", "System", "Findings", "Overview"]
HOSTILE = "</script><img src=x onerror=alert(1)>"
FORMULA = '=HYPERLINK("x"),1'
ALARM = "#cf2440"


def history_of(records):
    history = History("run")
    for record in described(records):
        history.add(record)
    return history


@pytest.fixture
def show(page):
    def show(records):
        Path("run.html").write_text(document(history_of(records)), encoding="utf-8")
        return open_dashboard(page, Path("run.html"))

    return show


def test_empty_panels_say_which_code_would_fill_them(show):
    dashboard = show([Entry(0, "model", {"class": "Linear"})])
    for tab, code in [
        ("Overview", "monitor.step(loss, outputs=logits, targets=y)"),
        ("Layers", "tensors=["),
        ("Model", "config={"),
        ("System", "monitor.profile_next_step()"),
        ("Findings", "No findings"),
    ]:
        dashboard.open(tab)
        expect(dashboard.root.get_by_role("tabpanel")).to_contain_text(code)


def test_charts_follow_the_schema_in_a_run_and_in_a_comparison(page, monkeypatch):
    metrics = {"auc": schema.Metric(HOSTILE, "max", "classification"), **schema.METRICS}
    for module in ("nbmonitor.schema", "nbmonitor.view.wire_schema"):
        monkeypatch.setattr(f"{module}.METRICS", metrics)
    series = [
        schema.logged_series("regulariser/loss"),
        *(schema.metric_series("a/b", metric) for metric in ("accuracy", "auc")),
        *map(schema.loss_series, ("train", "a/b")),
    ]
    points = {info.name: [at, at] for at, info in enumerate(series, start=1)}
    write_run("run.h5", [describe(*series), clock([1, 2]), scalars([1, 2], **points)])

    def charts(view):
        each = view.root.locator("[data-chart]")
        return each.evaluate_all("all => all.map((chart) => chart.dataset.chart)")

    view = open_dashboard(page, nbmonitor.open_run("run.h5").to_html("run.html"))
    assert view.value_range("loss") == [4, 5]
    assert charts(view)[:4] == ["loss", "auc", "accuracy", "regulariser/loss"]
    tiles = f"Loss, a/b5Best, in 1st epoch5Loss4{HOSTILE}, a/b3"
    expect(view.root.locator("header")).to_contain_text(tiles)
    expect(page.locator("img")).to_have_count(0)

    view = open_dashboard(page, nbmonitor.compare("run.h5").to_html("runs.html"))
    assert view.value_range("a/b/auc") == [3, 3]
    assert charts(view) == ["a/b/loss", "a/b/auc", "a/b/accuracy", "loss/total", "regulariser/loss"]


def test_the_page_shows_whichever_statistics_python_has(show, monkeypatch):
    monkeypatch.setitem(schema.STATISTICS, "gradients", (*schema.BASE_STATISTICS, "kurtosis"))
    tensors = {"w": np.arange(4.0)}
    records = [tensor_stats(step, "gradients", tensors, kurtosis=[step + 6]) for step in (1, 2)]
    dashboard = show([clock([1, 2]), *records])
    dashboard.open("Layers")
    expect(dashboard.root.locator("[data-kind=gradients]")).to_contain_text("kurtosis 8")
    dashboard.root.get_by_label("Statistic", exact=True).select_option("kurtosis")
    expect(dashboard.chart("statistic gradients")).to_have_attribute("data-range", "7,8")


def test_a_lone_point_is_visible(show):
    dashboard = show([clock([1]), scalars([1], **{"loss/total": [2]})])
    assert dashboard.pixels() >= 9


def test_nan_and_infinity_are_marked_and_spoil_no_axis(show):
    loss = np.concatenate([np.logspace(0, 300, 50), [np.inf], np.full(49, np.nan)])
    steps = np.arange(1, 101)
    tensors = [np.array([-1e150, 1e150]), np.array([0, np.inf]), np.full(2, np.nan)]
    records = [
        tensor_stats(40 + 10 * i, "gradients", {"w": each}) for i, each in enumerate(tensors)
    ]
    dashboard = show([clock(steps), scalars(steps, **{"loss/total": loss}), *records])
    assert dashboard.value_range() == [1, 1e300]
    assert dashboard.pixels() > 50 < dashboard.pixels(colour=ALARM)
    expect(dashboard.root.locator("header")).to_contain_text("LossNaN")
    dashboard.open("Layers")
    assert dashboard.pixels("heatmap", ALARM) > 1_000
    expect(dashboard.chart("histogram gradients")).to_contain_text("No value is finite")


def test_one_spike_in_a_million_steps_shows(show):
    steps = np.arange(1, 1_000_001)
    loss = 1 + np.random.default_rng(0).random(len(steps))
    loss[623_456] = 30
    dashboard = show([clock(steps), scalars(steps, **{"loss/total": loss})])
    columns = dashboard.columns_drawn_near_the_top()
    assert columns
    assert columns == pytest.approx([0.62] * len(columns), abs=0.01)
    assert dashboard.downloaded_losses()[623_457] == 30


def test_one_stuck_layer_in_a_thousand_shows_and_is_one_click_away(show):
    names = layers(1_000)
    dashboard = show([model_entry(names), clock([1, 1_000]), *samples(names, names[701], 200)])
    dashboard.open("Layers")
    assert dashboard.pixels("heatmap", "#440154") >= 3 * 4 * 3, "Three samples, of 4 by 3 pixels."
    rows = dashboard.chart("heatmap").locator(".nbm-area").bounding_box()["height"]
    click(dashboard.chart("heatmap"), 0.8, (np.ceil(702 * rows / 1_000) - 0.5) / rows)
    dashboard.expect_tensor(f"{names[701]}.weight")
    expect(dashboard.root.get_by_role("treeitem", selected=True)).to_be_in_viewport()


def hostile_run(text):
    yield Entry(0, "session", {"host": text, "config": {text: text}, "environment": {text: text}})
    yield from (model_entry([text]), clock([1, 2]))
    yield scalars([1, 2], **{text: [1, 2], "__proto__": [3, 4], f"system/{text}": [1, 1]})
    yield tensor_stats(1, "gradients", {text: np.arange(4.0)})
    yield Entry(1, "confusion", {"phase": text, "class_names": [text], "counts": [[1]]})
    yield Entry(1, "gap", {"what": text, "reason": text})
    yield Entry(1, "profile", {"operators": [{"name": text}]})
    yield layer_norms([1, 2], [text], [[1], [2]])
    evidence = {"where": "input", "argument": text, "operator": text, "layers": {text: text}}
    yield incident(1, text, text, evidence, message=text, metadata=text)
    yield Finding(text, "error", 1, text, text, text)
    yield Entry(2, "status", {"status": "failed", "error": text})


def test_names_are_text_on_every_tab_and_in_a_comparison(show, page):
    dashboard = show(hostile_run(HOSTILE))
    for tab in ["Incidents", "Evaluation", *TABS]:
        dashboard.open(tab)
        expect(dashboard.root.get_by_role("tabpanel")).to_contain_text(HOSTILE)
        expect(page.locator("img")).to_have_count(0)
    assert dashboard.value_range("__proto__") == [3, 4]

    write_run("a.h5", hostile_run(HOSTILE))
    write_run("b.h5", hostile_run("plain"))
    html = nbmonitor.compare("a.h5", "b.h5", group_by=HOSTILE).to_html("both.html")
    assert "<img" not in html.read_text(encoding="utf-8")
    expect(open_dashboard(page, html).root.get_by_role("table")).to_contain_text(HOSTILE)
    expect(page.locator("img")).to_have_count(0)


def test_a_spreadsheet_runs_no_name_as_a_formula(show):
    dashboard = show(hostile_run(FORMULA))
    safe = f"'{FORMULA}"
    dashboard.open("Evaluation")
    assert rows_of(dashboard.download("CSV", "classes"))[1][0] == safe
    assert rows_of(dashboard.download("CSV", "confusion")) == [
        ["true \\ predicted", safe],
        [safe, "1"],
    ]
    dashboard.open("Overview")
    dashboard.root.get_by_label("Filter charts").fill("hyperlink")
    expect(dashboard.root.locator("[data-chart]")).to_have_count(1)
    with dashboard.page.expect_download() as download:
        dashboard.root.get_by_label("Download CSV").click()
    assert rows_of(Path(download.value.path()))[1:] == [[safe, "1", "1"], [safe, "2", "2"]]
    dashboard.open("Layers")
    assert rows_of(dashboard.download("CSV", "heatmap"))[1][0] == safe


HOST_STYLES = """.host div, .host span, .host button, .host table td, .host h3, .host canvas
    { margin: 9px; padding: 7px; color: red; font: 30px serif; border: 3px solid }"""


def test_styles_neither_leak_nor_get_in_and_two_copies_are_independent(page):
    copy = fragment(history_of(full_run()))
    outside = '<button class="nbm-button">x</button>'
    Path("two.html").write_text(
        f"<!doctype html><meta charset=utf-8>{outside}{copy}{copy}", "utf-8"
    )
    first, second = open_dashboard(page, Path("two.html")), Dashboard(page, 1)
    first.open("Model")
    second.drag(0.2, 0.4)
    assert (first.zoom, second.root.get_attribute("data-tab")) == (None, "overview")
    assert page.locator("body > button").bounding_box()["height"] != 24

    sizes = "root => [...root.querySelectorAll('*')].map((each) => each.offsetHeight)"
    before = first.root.evaluate(sizes)
    page.add_style_tag(content=HOST_STYLES)
    first.root.evaluate("root => root.parentElement.classList.add('host')")
    assert first.root.evaluate(sizes) == before
