"""Pointing at what is thinner than a pointer."""

import numpy as np
from playwright.sync_api import expect

import nbmonitor
from tests.browser.page_runs import click, hover, open_dashboard, point_in, troubled_run
from tests.store.helpers import status
from tests.view.frames import clock, scalars, tensor_stats, write_run


def show(page, records):
    write_run("run.h5", records)
    return open_dashboard(page, nbmonitor.open_run("run.h5").to_html("run.html"))


def share_of(chart, step, pixels=0):
    low, high = map(float, chart.get_attribute("data-domain").split(","))
    return (step - low) / (high - low) + pixels / point_in(chart, 1)["position"]["x"]


def test_a_spike_a_dip_and_a_nan_in_a_long_run_are_read_and_picked(page):
    steps = np.arange(1, 200_001)
    loss = np.random.default_rng(0).normal(2, 0.05, len(steps))
    loss[[61_233, 120_006, 170_010]] = 9, 0.25, np.nan
    sample = tensor_stats(1, "parameters", {"weight": np.ones(2)})
    view = show(page, [clock(steps), scalars(steps, **{"loss/total": loss}), sample, status(1)])
    view.await_curve()
    chart, tip = view.chart("loss"), view.root.locator(".nbm-tooltip")
    for step, value in [(61_234, "9"), (120_007, "0.25"), (170_011, "NaN")]:
        for pixels, down in [(-3, 0.06), (0, 0.4), (3, 0.6)]:
            hover(chart, share_of(chart, step, pixels), down)
            expect(tip).to_contain_text(f"Step {step:,}train{value}")
    hover(chart, share_of(chart, 61_234, 12))
    expect(tip).not_to_contain_text("61,234")

    page.mouse.move(0, 0)
    for _ in range(9):
        chart.get_by_role("img").press("ArrowLeft")
    expect(tip).to_contain_text("Step 61,234")

    click(chart, share_of(chart, 61_234, 2), 0.3)
    view.open("Layers")
    expect(view.root.locator("[data-tensor]")).to_have_attribute("data-sample-step", "61234")


def test_a_lone_spike_in_the_heatmap_is_picked_from_beside_it(page):
    view = show(page, troubled_run())
    view.open("Layers")
    across = share_of(view.chart("statistic gradients"), 450)
    click(view.chart("heatmap"), across + 0.003, 301.5 / 582 - 0.006)
    view.expect_tensor("blocks.75.fc1.weight")
    expect(view.root.locator("[data-tensor]")).to_have_attribute("data-sample-step", "450")
