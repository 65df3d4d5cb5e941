"""Every tab and control of the self-contained page."""

import re

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

from nbmonitor.run import Run
from tests.browser.jupyter import wait_until
from tests.browser.lab_dashboard import DARK_LINE
from tests.browser.page_runs import LOSS, NOISE, click, full_run, hover, open_dashboard, rows_of
from tests.view.frames import write_run


@pytest.fixture(scope="module")
def html(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    return Run(write_run(folder / "digits.h5", full_run())).to_html(folder / "digits.html")


@pytest.fixture
def dashboard(page, html, blocked_requests):
    yield open_dashboard(page, html)
    assert blocked_requests == []


def test_the_header_and_overview_say_what_the_run_holds(dashboard):
    header = dashboard.root.locator("header")
    for text in ["digits", "Finished", "2 findings", "1 gap", "Epoch 10 · Step 1,000 · 8 min 19 s"]:
        expect(header).to_contain_text(text)
    expect(header.get_by_title("validation/accuracy")).to_contain_text("0.8")
    dashboard.await_curve()
    assert dashboard.value_range() == [LOSS.min(), 4.9]
    loss = dashboard.chart("loss")
    expect(loss).to_contain_text("Not recorded: not a scalar · validation: rank 0 only")
    expect(dashboard.chart("amp/skipped")).to_contain_text("2 steps skipped")
    expect(dashboard.root.get_by_label("Batches behind")).to_contain_text('7001.5{"ids": [41, 42]}')

    tooltip = dashboard.root.get_by_role("status")
    for across, text in [(0.402, "Continued after step 400"), (0.695, "Batch of step 700")]:
        hover(loss, across)
        expect(tooltip).to_contain_text(text)
    hover(loss, 0.25)
    step, value = re.match(r"Step (\d+)train([\d.]+)", tooltip.text_content()).groups()
    assert float(value) == pytest.approx(LOSS[int(step) - 1], rel=1e-3)
    expect(dashboard.chart("accuracy").locator(".nbm-cursor")).to_be_visible()

    dashboard.open("Evaluation")
    hover(dashboard.chart("confusion"), 0.75, 0.25)
    expect(tooltip).to_have_text("True class catPredicted dog220%")
    dashboard.root.get_by_label("Pass", exact=True).select_option("train")
    hover(dashboard.chart("confusion"), 0.25, 0.25)
    expect(tooltip).to_have_text("True class catPredicted cat50100%")


def test_charts_share_a_zoom_that_survives_other_axes_and_tabs(dashboard):
    dashboard.drag(0.25, 0.5)
    first, last = dashboard.zoom
    assert (first, last) == pytest.approx((244, 500), abs=5)
    assert dashboard.points("learning_rate") == pytest.approx(last - first, abs=4)
    for axis, per_step in [("Epoch", 0.01), ("Time", 0.5), ("Step", 1)]:
        dashboard.button(axis).click()
        dashboard.expect(axis=axis.lower())
        assert dashboard.zoom == pytest.approx([first * per_step, last * per_step], rel=0.01)
    dashboard.open("Layers")
    assert dashboard.zoom == pytest.approx([first, last])
    dashboard.button("Reset zoom").click()
    wait_until(lambda: dashboard.zoom is None, "the reset")
    dashboard.drag(0.1, 0.9, chart="heatmap")
    dashboard.chart("heatmap").locator(".nbm-area").dblclick()
    wait_until(lambda: dashboard.zoom is None, "the reset")


def test_each_chart_control_changes_the_picture(dashboard):
    loss = dashboard.chart("loss")
    seen = [dashboard.picture("loss")]
    for act in [
        loss.get_by_label("Log scale").click,
        lambda: dashboard.root.get_by_role("slider", name="Smoothing").fill("0"),
        loss.locator('[data-series="validation/loss"]').click,
        loss.get_by_label("Enlarge").click,
    ]:
        act()
        seen.append(wait_until(lambda: {dashboard.picture("loss")} - set(seen), "a redraw").pop())
    assert dashboard.value_range() == [LOSS.min(), LOSS.max()]
    assert loss.bounding_box()["width"] > 1_300
    dashboard.root.get_by_label("Filter charts").fill("ACCUR")
    expect(dashboard.root.locator("[data-chart]")).to_have_count(1)
    expect(dashboard.chart("accuracy")).to_be_visible()


def test_downloads_hold_the_exact_numbers_and_the_picture(dashboard):
    assert dashboard.downloaded_losses() == dict(enumerate(LOSS, 1))
    picture = imread(dashboard.download("PNG"), format="png")
    assert picture[..., 3].min() == 1
    assert (np.abs(picture[..., :3] * 255 - [11, 107, 203]).max(axis=2) < 12).sum() > 100


def test_one_click_on_the_heatmap_shows_the_layer_that_stopped_learning(dashboard):
    dashboard.open("Layers")
    click(dashboard.chart("heatmap"), 0.79, 6.5 / 8)
    dashboard.expect_tensor("blocks.1.fc2.weight")
    updates = dashboard.root.locator('[data-kind="updates"]')
    expect(updates).to_contain_text("log ratio -9")
    expect(dashboard.root.get_by_role("treeitem", selected=True)).to_have_text("weight20×10")  # noqa: RUF001
    assert dashboard.value_range("statistic updates") == [-9, -3]
    expect(dashboard.chart("histogram updates")).to_contain_text("step 800")

    dashboard.root.get_by_label("Step of the histograms").fill("1")
    expect(updates).to_contain_text(f"std {NOISE.std() * 100:.4g}")
    dashboard.button("Latest").click()
    expect(dashboard.chart("histogram updates")).to_contain_text("step 1,000")
    head, *bins = rows_of(dashboard.download("CSV", "histogram updates"))
    counts, edges = np.histogram(NOISE * 1_000, 16)
    assert (head[-1], [int(row[3]) for row in bins]) == ("count", counts.tolist())
    np.testing.assert_allclose([float(row[1]) for row in bins], edges[:-1], rtol=1e-5)


def test_layers_can_be_searched_and_shown_by_any_kind_and_statistic(dashboard):
    dashboard.open("Layers")
    dashboard.root.get_by_label("Kind of tensor").select_option("Gradients")
    dashboard.root.get_by_label("Statistic", exact=True).select_option("Maximum")
    dashboard.root.get_by_label("Search tensors").fill("fc3")
    expect(dashboard.chart("heatmap")).to_contain_text("2 tensors")
    rows = rows_of(dashboard.download("CSV", "heatmap"))
    assert rows[1:] == [[f"blocks.{block}.fc3.weight", *["0.5"] * 20] for block in (0, 1)]
    dashboard.choose_tensor("blocks.1.fc3.weight")
    assert dashboard.pixels("histogram gradients") > 200, "A constant tensor must be visible."
    before = dashboard.picture("histogram gradients")
    dashboard.chart("distribution gradients").get_by_label("Log scale").click()
    wait_until(lambda: dashboard.picture("histogram gradients") != before, "log counts")
    dashboard.root.get_by_label("Search tensors").fill("nothing like it")
    expect(dashboard.chart("heatmap")).to_contain_text("No tensor of this kind matches")


def test_model_and_system_tabs(dashboard):
    dashboard.open("Model")
    structure = dashboard.root.get_by_label("Net")
    expect(structure).to_contain_text("1,600 parameters")
    names = structure.locator("td:first-child")
    expect(names).to_have_text(
        ["blocks", *(n for b in "01" for n in [b, "fc0", "fc1", "fc2", "fc3"])]
    )
    structure.get_by_title("blocks.0.fc1").click()
    expect(names.nth(4)).to_have_text("weight")
    expect(dashboard.root.get_by_label("Config")).to_contain_text("lr0.01data.namedigits")
    expect(dashboard.root.get_by_label("SGD")).to_contain_text("momentum0.9")

    dashboard.open("System")
    assert dashboard.value_range("system Examples a second") == [250, 500]
    for sheet, text in [
        ("Processes", "1node-17250"),
        ("Operator profile", "aten::mm124 ms5 ms"),
        ("Hardware and software", "Some GPU, 80 GB"),
        ("Recording", "Continued after step 400"),
    ]:
        expect(dashboard.root.get_by_role("region", name=sheet)).to_contain_text(text)


def test_a_finding_leads_to_its_layer_or_its_step(dashboard):
    dashboard.button("2 findings").click()
    findings = dashboard.root.locator("[data-rule]")
    expect(findings).to_contain_text(["It is stuck.Unstick it.", "The loss jumped."])
    expect(dashboard.root.get_by_label("Not recorded")).to_contain_text("800 to 820not a scalar")
    findings.first.click()
    dashboard.expect_tensor("blocks.1.fc2.weight")
    expect(dashboard.root.locator("[data-tensor]")).to_have_attribute("data-sample-step", "600")
    dashboard.open("Findings")
    findings.last.get_by_role("button", name="Show").click()
    dashboard.expect(tab="overview", zoom="650,750")


def test_it_works_from_the_keyboard(dashboard):
    keyboard = dashboard.page.keyboard
    dashboard.chart("loss").get_by_role("img").focus()
    keyboard.press("ArrowRight")
    expect(dashboard.root.get_by_role("status")).to_contain_text("Step 520")
    keyboard.press("+")
    low, high = wait_until(lambda: dashboard.zoom, "the zoom")
    assert high - low == pytest.approx(512)
    keyboard.press("Shift+ArrowLeft")
    wait_until(lambda: dashboard.zoom[0] < low - 100, "the pan")
    dashboard.root.get_by_role("tab", name="Overview").press("ArrowRight")
    dashboard.expect(tab="evaluation")
    keyboard.press("ArrowRight")
    dashboard.expect_tensor("blocks.0.fc0.weight")
    dashboard.root.get_by_role("tree").press("End")
    dashboard.expect_tensor("blocks.1.fc3.weight")


OVERFLOWING = """root => [root, ...root.querySelectorAll(".nbm-bar, .nbm-body, .nbm-card, header")]
    .filter((element) => element.scrollWidth > element.clientWidth).map((each) => each.className)"""


@pytest.mark.parametrize("width", [600, 1_600])
def test_every_tab_fits_and_the_page_follows_the_systems_theme(open_page, html, width):
    page = open_page(viewport={"width": width, "height": 800}, color_scheme="dark")
    dashboard = open_dashboard(page, html)
    dashboard.await_curve(colour=DARK_LINE)
    for tab in ["Evaluation", "Layers", "Model", "System", "Findings", "Overview"]:
        dashboard.open(tab)
        assert dashboard.root.evaluate(OVERFLOWING) == []
    page.emulate_media(color_scheme="light")
    dashboard.await_curve()


def test_the_filter_has_room_for_a_word_at_every_width(open_page, html):
    page = open_page()
    dashboard = open_dashboard(page, html)
    for width in range(600, 1_100, 20):
        page.set_viewport_size({"width": width, "height": 800})
        box = dashboard.root.locator(".nbm-toolbar .nbm-search").bounding_box()
        assert box["width"] >= 60, width
        assert box["x"] >= 0, width
