"""Runs without a model, series at their own steps, and media, in the self-contained page."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import nbmonitor
from nbmonitor.records import Entry, Media
from tests.browser.page_runs import LOSS, STEPS, click, hover, model_entry, open_dashboard
from tests.store.helpers import status
from tests.view.frames import clock, described, logged, own, scalars, write_run

MARKUP = "<img src=x onerror=alert(1)>\n  indented"


def show(page, records):
    write_run("run.h5", [*described(records), status(0)])
    return open_dashboard(page, Path(nbmonitor.open_run("run.h5").to_html("run.html")))


def domain(dashboard, chart):
    dashboard.chart(chart).scroll_into_view_if_needed()
    dashboard.page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    return [float(end) for end in dashboard.chart(chart).get_attribute("data-domain").split(",")]


def about(low, high):
    return pytest.approx([low, high], abs=max((high - low) / 30, 0.51))


def test_own_steps_live_beside_the_models(page):
    loop = [model_entry(["fc"]), clock(STEPS), scalars(STEPS, **{"loss/total": LOSS})]
    dashboard = show(
        page,
        [
            *loop,
            scalars(STEPS[99:], tokens=STEPS[99:] ** 2),
            own("frames", STEPS * 10**6, LOSS),
            own("val/loss", range(-2, 10), LOSS[:12], times=[1e9 + 11 - n for n in range(12)]),
            own("same", STEPS[9::10], LOSS[9::10]),
        ],
    )
    by_epoch = "loss val/loss"
    assert domain(dashboard, "loss") == domain(dashboard, "same") == about(0, 1_000)
    assert (domain(dashboard, "frames"), domain(dashboard, by_epoch)) == (
        about(0, 1e9),
        about(-2, 9),
    )
    dashboard.drag(0.2, 0.4)
    assert domain(dashboard, "same") == dashboard.zoom
    assert domain(dashboard, "frames") == about(0, 1e9)
    dashboard.button("Reset zoom").click()

    dashboard.button("Time").click()
    assert (domain(dashboard, "loss"), domain(dashboard, by_epoch)) == (about(0, 500), about(0, 11))
    assert dashboard.points(by_epoch) == 12
    dashboard.root.get_by_label("A series as").select_option("tokens")
    assert domain(dashboard, "loss") == about(0, 1e6)
    # No number of tokens is known for the steps before the first.
    assert dashboard.points() == 901
    assert domain(dashboard, "frames") == about(0, 1e9)


def test_a_log_without_a_model_has_sections_and_nothing_missing(page):
    names = ["loss", "charts/a", "charts/b", *(f"norms/{number}" for number in range(200))]
    config = Entry(0, "config", {"config": {"gamma": 0.99}})
    dashboard = show(page, [config, *(own(name, [10, 500], [2, 0.25]) for name in names)])
    expect(dashboard.root.get_by_role("tab")).to_have_text(["Overview", "Config"])
    expect(dashboard.root.locator("header")).to_contain_text(
        re.compile("Step 500 · saved .*Loss0.25")
    )
    expect(dashboard.root.locator("[data-chart]")).to_have_count(3)
    dashboard.root.get_by_role("button", name="norms").click()
    expect(dashboard.root.locator("[data-chart]")).to_have_count(63)
    dashboard.root.get_by_label("Filter charts").fill("norms/199")
    dashboard.await_curve("norms/199")
    dashboard.open("Config")
    expect(dashboard.root.get_by_role("tabpanel")).to_contain_text("gamma0.99")


def test_media_follow_the_cursor_the_pick_and_the_slider(page):
    grey = [nbmonitor.Image(np.full((4, 4), step, np.uint8)) for step in range(11)]
    dashboard = show(
        page,
        [
            clock(STEPS),
            scalars(STEPS, **{"loss/total": LOSS}),
            *(logged("samples", 100 * n, grey[n]) for n in range(1, 11)),
            *(logged("by epoch", n, str(n), 1e9 + 50 * n, True) for n in range(1, 11)),
            logged("note", 1, MARKUP),
            logged("table", 1, pd.DataFrame({"text": [MARKUP]})),
            logged("spread", 1, nbmonitor.Histogram([0, 1, 1, 2])),
            Media("broken", 1, 0, "video", b"?"),
        ],
    )

    def card(name):
        return dashboard.root.locator(f'[data-media="{name}"]')

    expect(card("samples")).to_have_attribute("data-step", "1000")
    hover(dashboard.chart("loss"), 0.3)
    expect(card("samples")).to_have_attribute("data-step", "300")
    expect(card("samples").locator("img")).to_have_js_property("naturalWidth", 4)
    expect(card("samples").locator("img")).to_have_css("image-rendering", "pixelated")
    click(dashboard.chart("loss"), 0.7)
    dashboard.open("Media")
    expect(card("samples")).to_have_attribute("data-step", "700")
    # Its steps are not the loop's, so it is tied by the time.
    expect(card("by epoch").locator("code")).to_have_text("7")
    card("by epoch").get_by_role("slider").press("ArrowLeft")
    expect(card("samples")).to_have_attribute("data-step", "600")
    expect(dashboard.chart("curve")).to_contain_text(f"{LOSS[599]:.4f}")
    card("samples").get_by_role("button", name="Latest").click()
    expect(card("samples")).to_have_attribute("data-step", "1000")

    assert (
        card("note").locator("code").inner_text()
        == card("table").locator("td").inner_text()
        == MARKUP
    )
    expect(card("broken")).to_contain_text("not a PNG")
    dashboard.root.get_by_label("Filter charts").fill("spread")
    expect(dashboard.root.locator("[data-media]")).to_have_count(1)
    expect(card("spread").locator("canvas")).to_be_visible()
