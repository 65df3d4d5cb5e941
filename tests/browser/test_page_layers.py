"""The Layers tab: narrow ranges, the search, and a zoom that holds no sample."""

import pytest
from playwright.sync_api import expect

import nbmonitor
from nbmonitor.records import Entry
from tests.browser.jupyter import wait_until
from tests.browser.page_runs import NOISE, STEPS, hover, open_dashboard
from tests.store.helpers import status
from tests.view.frames import clock, tensor_stats, write_run

TYPES = {"a": "LayerNorm", "b": "Attention", "b.q": "Linear", "c": "Linear"}


@pytest.fixture
def view(page):
    modules = [{"name": name, "type": TYPES[name], "order": at} for at, name in enumerate(TYPES)]
    records = [Entry(0, "model", {"class": "Net", "modules": modules}), clock(STEPS)]
    for step in (1, 500, 1_000):
        gain = 1 + (NOISE + step / 500) * 1e-5
        weights = {"a.weight": gain, "b.q.weight": NOISE, "c.weight": NOISE}
        records.append(tensor_stats(step, "parameters", weights))
    write_run("run.h5", [*records, status(1_000)])
    view = open_dashboard(page, nbmonitor.open_run("run.h5").to_html("run.html"))
    view.open("Layers")
    return view


def test_values_near_one_have_the_digits_that_tell_them_apart(view):
    tip, gain = view.root.locator(".nbm-tooltip"), 1 + (NOISE + 2) * 1e-5
    hover(view.chart("histogram parameters"), 0.5)
    low, high = map(float, tip.locator(".nbm-clip").inner_text().split(" to "))
    assert high - low == pytest.approx((gain.max() - gain.min()) / 16, abs=1e-6)
    hover(view.chart("distribution parameters"), 0.99)
    expect(tip).to_contain_text(f"to {gain.max():.5f}")
    view.root.get_by_label("Statistic", exact=True).select_option("Mean")
    expect(view.chart("statistic parameters")).to_contain_text("Mean")
    hover(view.chart("statistic parameters"), 0.99)
    expect(tip).to_contain_text(f"Mean{gain.mean():.6f}")
    expect(view.root.locator(".nbm-summary")).to_contain_text(f"max {gain.max():.6f}")


def test_the_search_finds_types_and_shows_only_what_it_found(view):
    search, leaves = view.root.get_by_label("Search tensors"), view.root.locator("[aria-selected]")
    for words, found in [("linear", 2), ("layernorm", 1), ("attention weight", 1)]:
        search.fill(words)
        expect(leaves.and_(view.root.get_by_role("treeitem"))).to_have_count(found)
    view.expect_tensor("b.q.weight")
    view.choose_tensor("b.q.weight")
    search.fill("LayerNorm")
    view.expect_tensor("a.weight")
    search.fill("nothing")
    expect(view.chart("heatmap")).to_contain_text("matches the search")
    expect(view.root.locator("[data-tensor]")).to_have_count(0)
    search.fill("")
    view.expect_tensor("b.q.weight")


def test_a_zoom_between_two_samples_shows_both_at_its_edges(view):
    view.drag(0.6, 0.8, chart="heatmap")
    for name in ("heatmap", "distribution parameters"):
        for across, step in [(0.05, "500"), (0.95, "1,000")]:
            hover(view.chart(name), across)
            expect(view.root.locator(".nbm-tooltip")).to_contain_text(f"Step {step}")
    view.await_curve("statistic parameters")
    chart = "distribution parameters"
    drawn = wait_until(lambda: view.columns_drawn_near_the_top(chart), "the neighbours")
    assert max(drawn) > 0.9
    assert not [across for across in drawn if 0.2 < across < 0.8]
