from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import nbmonitor
from nbmonitor.records import Entry
from tests.browser.jupyter import wait_until
from tests.browser.page_runs import hover, open_dashboard, rows_of
from tests.store.helpers import status
from tests.view.frames import clock, scalars, write_run

STEPS = np.arange(10, 101, 10)
# Each learning rate's last validation loss, to which a run adds a tenth of its seed.
FLOORS = {0.001: 0.9, 0.01: 0.6, 0.03: 0.2, 0.1: 0.4, 1: np.nan}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for number, (lr, seed) in enumerate((lr, seed) for lr in FLOORS for seed in (0, 1)):
        config = {"lr": lr, "seed": seed, "epochs": 10, "note": f"=A{seed}"}
        loss = FLOORS[lr] + seed / 10 + (100 - STEPS) / 100
        records = [Entry(0, "session", {"config": config}), clock(STEPS), status(100)]
        write_run(
            folder / f"run{number}.h5", [*records, scalars(STEPS, **{"validation/loss": loss})]
        )
    return folder


def test_one_call_says_which_run_was_best_and_what_was_different(page, runs):
    view = open_dashboard(page, nbmonitor.compare(runs).to_html("runs.html"))
    expect(view.root.locator("header")).to_contain_text("Best: run4 · lr = 0.03 · seed = 0")
    names = view.root.locator("tbody td:first-child .nbm-clip")
    expect(names).to_have_text([f"run{number}" for number in (4, 5, 6, 7, 2, 3, 0, 1, 8, 9)])
    expect(view.root.get_by_role("table")).not_to_contain_text("epochs")
    assert view.value_range("validation/loss") == pytest.approx([0.2, 1.9])
    hover(view.chart("validation/loss"), 0.99)
    expect(view.root.get_by_role("status")).to_contain_text("run40.2")

    view.button("Sort by best validation/loss").click()
    expect(names).to_have_text([f"run{number}" for number in (1, 0, 3, 2, 7, 6, 5, 4, 8, 9)])
    view.button("Sort by lr").click()
    expect(names).to_have_text([f"run{number}" for number in range(10)])
    view.button("run4").click()
    wait_until(lambda: view.value_range("validation/loss")[0] > 0.29, "the run to be hidden")

    with page.expect_download() as download:
        view.button("Download the table as CSV").click()
    head, first, *_ = rows_of(Path(download.value.path()))
    assert head[:7] == ["Run", "Steps", "Status", "lr", "seed", "note", "best step"]
    assert first[:7] == ["run0", "100", "finished", "0.001", "0", "'=A0", "100"]
    assert first[head.index("best validation/loss")] == "0.9"

    view.open("Settings")
    # On a log axis from 0.001 to 1, 0.01 lies a third of the way.
    hover(view.chart("setting lr"), (1 / 3 + 0.06) / 1.12, 1 - (0.3 / 0.7 + 0.06) / 1.12)
    expect(view.root.get_by_role("status")).to_contain_text("run20.6")


def test_groups_show_a_mean_and_a_spread(page, runs):
    view = open_dashboard(page, nbmonitor.compare(runs, group_by="lr").to_html("groups.html"))
    expect(view.root.locator("tbody tr").first).to_contain_text("0, 1=A0, =A10.25± 0.071")
    expect(view.root.locator("header")).to_contain_text("Best: lr = 0.03Its val. loss0.25")
    spread = np.std([0, 0.1], ddof=1)
    assert view.value_range("validation/loss") == pytest.approx([0.25 - spread, 1.85 + spread])
    expect(view.root.locator("tbody tr").last).to_contain_text("lr = 102 without a result")
    with page.expect_download() as download:
        view.button("Download the table as CSV").click()
    head, first, *_ = rows_of(Path(download.value.path()))
    assert float(first[head.index("best validation/loss std")]) == pytest.approx(spread)
    edges = [row for row in rows_of(view.download("CSV", "validation/loss")) if row[1] == "100"]
    assert [float(row[2]) for row in edges[:3]] == pytest.approx(
        [0.25, 0.25 - spread, 0.25 + spread]
    )
    view.open("Runs")
    expect(view.root.locator("tbody tr")).to_have_count(10)


def test_among_many_runs_the_tooltip_keeps_the_best(page):
    for number in range(15):
        losses = scalars([10, 20], **{"validation/loss": [number + 1, number]})
        write_run(f"run{number}.h5", [clock([10, 20]), losses, status(20)])
    view = open_dashboard(page, nbmonitor.compare(".").to_html("runs.html"))
    hover(view.chart("validation/loss"), 0.99)
    expect(view.root.get_by_role("status")).to_contain_text("run11run00and 3 more")


def test_without_scripts_the_table_shows(open_page, runs):
    page = open_page(java_script_enabled=False)
    page.goto(nbmonitor.compare(runs).to_html("runs.html").absolute().as_uri())
    expect(page.locator("tr").nth(1)).to_contain_text("run4")
