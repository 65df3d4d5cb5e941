"""A download has all the data where the file can be reached, and its name says what it holds."""

import math

import numpy as np
import pytest
from playwright.sync_api import expect

import nbmonitor
from tests.browser.page_runs import NOISE, full_run, open_dashboard, rows_of
from tests.browser.test_page_kernel import joined_to
from tests.view.frames import clock, layer_norms, scalars, tensor_stats, write_run

STEPS = np.arange(1, 120_001)
SAMPLED = STEPS[399::400]
LOSS = np.random.default_rng(0).random(len(STEPS))
NORMS = np.random.default_rng(1).random((12_000, 2), np.float32)


def long_run():
    yield from (clock(STEPS), scalars(STEPS, **{"loss/total": LOSS}))
    yield layer_norms(STEPS[: len(NORMS)], ["a", "b"], NORMS)
    for step in SAMPLED.tolist():
        yield tensor_stats(step, "gradients", {"a": NOISE * step, "b": NOISE / step})


@pytest.fixture
def export(page):
    def export(records):
        run = nbmonitor.open_run(write_run("run.h5", records).path)
        return open_dashboard(page, run.to_html("."))

    return export


def test_a_small_run_is_whole_and_says_nothing_of_thinning(export):
    dashboard = export(full_run())
    dashboard.download("CSV")
    assert dashboard.downloaded_name == "run-loss-steps-1-to-1000.csv"
    dashboard.drag(0.25, 0.5)
    dashboard.download("PNG")
    first, last = math.ceil(dashboard.zoom[0]), math.floor(dashboard.zoom[1])
    assert dashboard.downloaded_name == f"run-loss-steps-{first}-to-{last}.png"
    dashboard.open("Layers")
    head, *bins = rows_of(dashboard.download("CSV", "distribution updates"))
    name = "run-blocks-0-fc0-weight-updates-distribution-steps-50-to-1000.csv"
    assert (dashboard.downloaded_name, head[-1]) == (name, "count")
    assert [int(row[3]) for row in bins] == np.histogram(NOISE, 16)[0].tolist() * 20
    expect(dashboard.root).not_to_contain_text("thinned")
    expect(dashboard.root).not_to_contain_text("rounded")


def test_without_the_file_the_chart_and_the_name_say_thinned(export):
    dashboard = export(long_run())
    expect(dashboard.chart("loss")).to_contain_text("thinned")
    assert len(dashboard.downloaded_losses()) < 2_500
    assert dashboard.downloaded_name == "run-loss-steps-1-to-120000-thinned.csv"
    dashboard.open("Layers")
    for chart in ("heatmap", "distribution gradients", "statistic gradients"):
        expect(dashboard.chart(chart)).to_contain_text("thinned")
        dashboard.download("CSV", chart)
        assert dashboard.downloaded_name.endswith("-thinned.csv")


def test_with_the_file_every_chart_downloads_whole(page):
    with joined_to(page, long_run()) as dashboard:
        assert dashboard.downloaded_losses() == dict(enumerate(LOSS, 1))
        assert dashboard.downloaded_name == "run-loss-steps-1-to-120000.csv"
        dashboard.drag(0.4, 0.45)
        expect(dashboard.chart("loss")).not_to_contain_text("thinned")

        dashboard.open("Layers")
        _, *rows = rows_of(dashboard.download("CSV", "heatmap"))
        np.testing.assert_array_equal(np.array([row[1:] for row in rows], float), NORMS.T)
        _, *rows = rows_of(dashboard.download("CSV", "statistic gradients"))
        assert [float(row[2]) for row in rows] == NORMS[:, 0].tolist()
        _, *rows = rows_of(dashboard.download("CSV", "distribution gradients"))
        assert [int(row[3]) for row in rows] == np.histogram(NOISE, 16)[0].tolist() * len(SAMPLED)

        dashboard.root.get_by_label("Statistic", exact=True).select_option("Maximum")
        expect(dashboard.chart("heatmap")).to_contain_text("samples")
        _, *rows = rows_of(dashboard.download("CSV", "heatmap"))
        highest = [NOISE.max() * SAMPLED, NOISE.max() / SAMPLED]
        np.testing.assert_array_equal(np.array([row[1:] for row in rows], float), highest)
        assert dashboard.downloaded_name == "run-gradients-maximum-steps-400-to-120000.csv"


def test_a_busy_kernel_leaves_a_thinned_download_and_says_why(page):
    page.clock.install()
    with joined_to(page, long_run()) as dashboard:
        page.evaluate("() => { window.ask = () => new Promise(() => {}); }")
        loss = dashboard.chart("loss")
        loss.hover()
        with page.expect_download() as download:
            loss.get_by_label("Download CSV").click()
            expect(loss.get_by_role("status")).to_contain_text("Reading")
            page.clock.fast_forward(8_500)
        assert download.value.suggested_filename.endswith("-thinned.csv")
        expect(loss.get_by_role("status")).to_contain_text("The kernel is busy")
