from playwright.sync_api import expect

import nbmonitor
from tests.browser.page_runs import open_dashboard


def test_the_goal_and_its_best_lead_the_header(page):
    with nbmonitor.watch(path="run.h5", goal=("<i>return", "max"), show=False) as monitor:
        for epoch in monitor.epochs(3):
            monitor.step(0.5)
            monitor.log({"<i>return": [10, 30, 20][epoch]})
    header = open_dashboard(page, monitor.run.to_html("page.html")).root.locator("header")
    tiles = header.locator(".nbm-tile")
    expect(tiles).to_have_text(["<i>return20", "Best, in 2nd epoch30", "Loss0.5"])
    assert "step 2, in the epoch that the loop numbered 1" in tiles.nth(1).get_attribute("title")
