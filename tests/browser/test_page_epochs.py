import numpy as np
import pytest
from playwright.sync_api import expect

from nbmonitor import open_run
from nbmonitor.records import Clock, Entry
from tests.browser.page_runs import hover, open_dashboard
from tests.store.helpers import status, writer_at
from tests.view.frames import scalars


@pytest.mark.parametrize("base", [None, 0, 1])
@pytest.mark.parametrize("state", ["running", "interrupted"])
def test_the_second_of_three_epochs(page, tmp_path, base, state):
    steps, first = np.arange(1, 21), base or 0
    progress = {"epoch": first + 1, "last_epoch": first + 2}
    writer = writer_at(tmp_path / "run.h5")
    writer.write(Clock(steps, 1e9 + steps, (steps - 1) // 10 + first))
    writer.write(scalars(steps, **{"loss/total": 1 / steps}))
    writer.write(Entry(20, "progress", progress | ({} if base is None else {"epoch_base": base})))
    writer.write(status(20, state))
    writer.flush()
    path = open_run("run.h5").to_html("page.html")
    writer.close()
    view = open_dashboard(page, path)
    expect(view.root.locator("header")).to_contain_text("Epoch 2 of 3 · Step 20")
    view.button("Epoch").click()
    hover(view.chart("loss"), 0.995)
    expect(view.root.get_by_role("status")).to_contain_text("Step 20 · epoch 2")
