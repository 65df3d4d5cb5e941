"""The every-step heatmap, the sampled ones beside it, and the view of an incident."""

import numpy as np
import pytest
from playwright.sync_api import expect

from nbmonitor.records import Finding
from nbmonitor.run import Run
from tests.browser.jupyter import wait_until
from tests.browser.page_runs import (
    NOISE,
    full_run,
    hover,
    open_dashboard,
    troubled_run,
)
from tests.browser.test_page_dashboard import OVERFLOWING
from tests.view.frames import tensor_stats, write_run

FROZEN, NAN, SPIKE, HEALTHY_RATIO = "#aab2c0", "#cf2440", "#fde725", "#3ab776"

# The pixels of a colour in the plotting area, as shares of its width and rows from its top.
WHERE = """(chart, colour) => {
    const wanted = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
    const canvas = chart.querySelector("canvas");
    const box = canvas.getBoundingClientRect();
    const area = chart.querySelector(".nbm-area").getBoundingClientRect();
    const { data, width } = canvas.getContext("2d")
        .getImageData(area.left - box.left, area.top - box.top, area.width, area.height);
    const isWanted = (at) => wanted.every((level, i) => Math.abs(data[4 * at + i] - level) < 6);
    return [...Array(data.length / 4).keys()].filter(isWanted)
        .map((at) => [(at % width + 0.5) / width, Math.floor(at / width)]);
}"""


def exported(folder, records):
    return Run(write_run(folder / "run.h5", records)).to_html(folder / "run.html")


@pytest.fixture(scope="module")
def html(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("page"), troubled_run())


@pytest.fixture
def dashboard(page, html):
    return open_dashboard(page, html)


def where(dashboard, colour):
    """The steps and the rows of pixels at which the whole run's heatmap has a colour."""
    pixels = wait_until(lambda: dashboard.chart("heatmap").evaluate(WHERE, colour), colour)
    across, rows = np.array(pixels).T
    return across * 1_024 - 12, rows


def expect_place(dashboard, kind, tensor, step):
    dashboard.expect_tensor(tensor)
    expect(dashboard.root.get_by_label("Kind of tensor")).to_have_value(kind)
    expect(dashboard.root.locator("[data-tensor]")).to_have_attribute("data-sample-step", str(step))


def test_layers_opens_on_every_step_and_no_heatmap_stretches_or_hides_anything(dashboard):
    dashboard.open("Layers")
    heatmap = dashboard.chart("heatmap")
    expect(heatmap).to_contain_text("582 tensors · every step")
    expect(heatmap).to_contain_text("NaN or ∞frozenno gradient")
    steps, rows = where(dashboard, SPIKE)
    assert steps == pytest.approx([450] * len(steps), abs=3)
    assert where(dashboard, NAN)[0].min() == pytest.approx(913, abs=1.5)
    height = heatmap.locator(".nbm-area").bounding_box()["height"]
    hover(heatmap, (steps.mean() + 12) / 1_024, (rows.mean() + 0.5) / height)
    expect(dashboard.root.get_by_role("status")).to_contain_text("blocks.75.fc1.weightStep 450")

    for kind in ("gradients", "updates"):
        dashboard.root.get_by_label("Kind of tensor").select_option(kind)
        expect(heatmap).to_contain_text("every step" if kind == "gradients" else "4 samples")
        steps, rows = where(dashboard, FROZEN)
        from_the_start = set(rows[(steps > 5) & (steps < 298)])
        assert len(from_the_start) == 5
        assert steps[~np.isin(rows, [*from_the_start]) & (steps > 5)].min() == pytest.approx(
            300, abs=2
        )
    steps, _ = where(dashboard, HEALTHY_RATIO)
    assert np.abs(steps[:, None] - [1, 70, 500, 913]).min(axis=1).max() < 3


def test_an_incident_is_reached_from_its_mark_its_list_and_its_finding(dashboard):
    expect(dashboard.chart("gradient_norm")).to_contain_text("12.5% of steps clipped")
    expect(dashboard.chart("gradient_norm/clipped")).to_contain_text("Clipped steps125 of 1,000")
    dashboard.chart("loss").get_by_label("Gradient spike at step 450").click()
    dashboard.expect(tab="incidents")
    assert np.mean(dashboard.zoom) == 450 < dashboard.zoom[1] - 10
    report = dashboard.root.get_by_role("article")
    expect(report).to_contain_text("Originblocks.75.fc1Norm1.5, usually 0.5")
    assert dashboard.value_range("incident gradient_norm/before_clipping") == [0.5, 1.5]
    assert dashboard.pixels("incident layers", SPIKE) > 10
    dashboard.drag(0.25, 0.75, chart="incident layers")
    dashboard.root.get_by_role("button", name="913 NaN").click()
    dashboard.expect(zoom="872.5,953.5")
    expect(report).to_contain_text('aten::logMicro-batchindex 2Metadata{"ids": [41]}')
    dashboard.page.set_viewport_size({"width": 600, "height": 800})
    wait_until(lambda: dashboard.root.evaluate(OVERFLOWING) == [], "a narrow layout")

    dashboard.open("Findings")
    assert dashboard.zoom is None
    dashboard.button("Incident").click()
    expect(report).to_contain_text("blocks.2.fc1, in its forward pass")
    dashboard.open("Findings")
    dashboard.button("Show").click()
    expect_place(dashboard, "activations", "blocks.2.fc1", 913)


def test_show_opens_what_each_finding_names_in_a_run_without_layer_norms(page, tmp_path):
    outputs = {"blocks.0.fc1": NOISE * np.nan, "blocks.0.fc2": NOISE}
    weights = {f"{name}.weight": NOISE for name in outputs}
    places = [
        ("non_finite", "blocks.0.fc1", "activations", "blocks.0.fc1"),
        ("wrong_mode", "blocks.0.fc2", "activations", "blocks.0.fc2"),
        ("vanishing_gradients", "blocks.0.fc2", "gradients", "blocks.0.fc2.weight"),
        ("learning_rate_high", "blocks.1.fc0.weight", "updates", "blocks.1.fc0.weight"),
    ]
    *records, status = full_run()
    records += [tensor_stats(150, "parameters", weights), tensor_stats(150, "activations", outputs)]
    records += [Finding(rule, "error", 150, subject, "", "") for rule, subject, *_ in places]
    records += [Finding("exploding_gradients", "error", 150, "amp/loss_scale", "", ""), status]
    dashboard = open_dashboard(page, exported(tmp_path, records))
    expect(dashboard.root.get_by_role("tab", name="Incidents")).to_have_count(0)
    for rule, _, kind, tensor in [*places, ("exploding_gradients", None, None, None)]:
        dashboard.open("Findings")
        dashboard.root.locator(f"[data-rule={rule}]").get_by_role("button", name="Show").click()
        if kind:
            expect_place(dashboard, kind, tensor, 150)
    dashboard.expect(tab="overview", zoom="100,200")
    expect(dashboard.chart("amp/loss_scale")).to_be_in_viewport()
