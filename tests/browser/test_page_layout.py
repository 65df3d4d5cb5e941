"""Narrow dashboards, and touch screens."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import nbmonitor
from tests.browser.jupyter import wait_until
from tests.browser.page_runs import full_run, open_dashboard, point_in, troubled_run
from tests.view.frames import incident, logged, write_run

PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}

# What lies over an edge that does not scroll, lies over another control, or is squeezed to nothing.
FAULTS = """(root) => {
  const parts = "button, input, select, h2, h3, .nbm-tile, .nbm-ramp span, .nbm-legend";
  const box = (part) => part.getBoundingClientRect();
  const name = (part) => part.getAttribute("aria-label") ?? part.textContent;
  const frame = box(root);
  const shown = [...root.querySelectorAll(parts)].filter((part) =>
    part.checkVisibility({ opacityProperty: true }) &&
    !part.closest(".nbm-pins, .nbm-results, .nbm-tiles > :not(:first-child), .nbm-legend-list"));
  const overlap = (a, b) =>
    Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1 &&
    Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
  return shown.filter((part) => {
    const own = box(part);
    const isCut = part.matches("h2, h3") && own.width < Math.min(part.scrollWidth - 1, 60);
    const covers = (other) =>
      !other.contains(part) && !part.contains(other) && overlap(own, box(other));
    return own.left < frame.left || own.right > frame.right || isCut || shown.some(covers);
  }).map(name);
}"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layout")
    *records, end = full_run()
    picture = logged("samples", 5, nbmonitor.Image(np.zeros((8, 8), np.uint8)))
    write_run(folder / "a-rather-long-name.h5", [*records, incident(700), picture, end])
    write_run(folder / "troubled.h5", troubled_run(420))
    views = {"full": "a-rather-long-name.h5", "troubled": "troubled.h5"}
    views = {name: nbmonitor.open_run(folder / path) for name, path in views.items()}
    views["comparison"] = nbmonitor.compare(folder)
    return {name: view.to_html(folder / f"{name}.html") for name, view in views.items()}


@pytest.mark.parametrize("name", ["full", "troubled", "comparison"])
def test_every_control_of_every_tab_is_clear_in_a_narrow_part_of_a_wide_window(page, pages, name):
    view = open_dashboard(page, pages[name])
    for width in (375, 550, 730):
        page.evaluate(f"document.body.style.cssText = 'width: {width}px; margin: 0 auto'")
        for tab in view.root.get_by_role("tab").all_inner_texts():
            view.open(tab)
            page.evaluate("new Promise(requestAnimationFrame)")
            assert view.root.evaluate(FAULTS) == [], (width, tab)


def tap(chart, *shares):
    chart.locator(".nbm-area").tap(**point_in(chart, *shares))


def swipe(chart, right, down):
    box = chart.locator(".nbm-area").bounding_box()
    x, y = box["x"] + box["width"] / 3, box["y"] + box["height"] / 2
    session = chart.page.context.new_cdp_session(chart.page)
    for share in np.linspace(0, 1, 6):
        touch = {"touchPoints": [{"x": x + share * right, "y": y + share * down}]}
        kind = "touchMove" if share else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, **touch})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_a_tap_reads_a_drag_zooms_and_a_swipe_scrolls(open_page, pages):
    view = open_dashboard(open_page(**PHONE), pages["full"])
    loss, tip = view.chart("loss"), view.root.locator(".nbm-tooltip")
    tap(loss, 0.72)
    expect(tip).to_contain_text("Step 700train1.5")
    expect(tip).to_be_in_viewport(ratio=1)
    view.root.locator("h2").tap()
    expect(tip).to_be_hidden()

    swipe(loss, 90, 0)
    expect(view.root).to_have_attribute("data-zoom", re.compile(","))
    zoom = view.zoom
    swipe(loss, 0, -120)
    body = view.root.get_by_role("tabpanel")
    wait_until(lambda: body.evaluate("body => body.scrollTop") > 0, "the scroll")
    expect(tip).to_be_hidden()
    assert view.zoom == zoom


def test_only_a_second_tap_follows_a_cell_that_leads_elsewhere(open_page, pages):
    view = open_dashboard(open_page(**PHONE), pages["troubled"])
    view.open("Incidents")
    tap(view.chart("incident layers"), 0.3)
    expect(view.root.locator(".nbm-tooltip")).to_contain_text("its usual")
    view.expect(tab="incidents")
    tap(view.chart("incident layers"), 0.3)
    view.expect(tab="layers")
