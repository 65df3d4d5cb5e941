"""A dashboard in a notebook's output, as a user handles it."""

import csv
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.jupyter import wait_until

COUNT_PIXELS = """(canvas, colour) => {
    const wanted = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let at = 0; at < data.length; at += 4) {
        const near = wanted.every((level, channel) => Math.abs(data[at + channel] - level) < 12);
        count += near && data[at + 3] > 100;
    }
    return count;
}"""

# Where a row a quarter of the way down the plot is bluish, as shares of the plot's width.
BLUE_COLUMNS = """(chart) => {
    const canvas = chart.querySelector("canvas");
    const box = canvas.getBoundingClientRect();
    const area = chart.querySelector(".nbm-area").getBoundingClientRect();
    const [left, top] = [area.left - box.left, area.top - box.top + area.height / 4];
    const { data, width } = canvas.getContext("2d").getImageData(left, top, area.width, 1);
    const isBlue = (x) => data[4 * x + 2] - data[4 * x] > 25 && data[4 * x + 3] > 25;
    return [...Array(width).keys()].filter(isBlue).map((x) => x / width);
}"""

LIGHT_LINE, DARK_LINE = "#0b6bcb", "#5aa9f7"


class Dashboard:
    """The `index`th dashboard inside a page or a locator."""

    def __init__(self, within, index=0):
        self.root = within.locator(".nbmonitor").nth(index)
        self.page = self.root.page

    def expect(self, **attributes):
        """Wait until the root has these `data-` attributes."""
        for name, value in attributes.items():
            expect(self.root).to_have_attribute(f"data-{name}", str(value))

    @property
    def step(self):
        return int(self.root.get_attribute("data-step"))

    @property
    def zoom(self):
        bounds = self.root.get_attribute("data-zoom")
        return bounds and [float(bound) for bound in bounds.split(",")]

    def await_steps(self, count=20):
        """Wait until `count` more steps have arrived."""
        target = self.step + count
        wait_until(lambda: self.step >= target, f"step {target}")

    def open(self, tab):
        self.root.get_by_role("tab", name=tab).click()
        self.expect(tab=tab.lower())

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def chart(self, name):
        return self.root.locator(f'[data-chart="{name}"]')

    def points(self, chart="loss"):
        return int(self.chart(chart).get_attribute("data-points") or 0)

    def value_range(self, chart="loss"):
        return [float(value) for value in self.chart(chart).get_attribute("data-range").split(",")]

    def pixels(self, chart="loss", colour=LIGHT_LINE):
        return self.chart(chart).locator("canvas").evaluate(COUNT_PIXELS, colour)

    def columns_drawn_near_the_top(self, chart="loss"):
        return self.chart(chart).evaluate(BLUE_COLUMNS)

    def picture(self, chart):
        return self.chart(chart).locator("canvas").evaluate("canvas => canvas.toDataURL()")

    def await_curve(self, chart="loss", colour=LIGHT_LINE):
        self.chart(chart).scroll_into_view_if_needed()
        wait_until(lambda: self.pixels(chart, colour) > 50, f"a {colour} curve in {chart}")

    def choose_tensor(self, name):
        self.root.locator(f'[role=treeitem][data-name="{name}"]').click()
        self.expect_tensor(name)

    def expect_tensor(self, name):
        expect(self.root.locator("[data-tensor]")).to_have_attribute("data-tensor", name)

    def drag(self, start, end, chart="loss"):
        """Zoom by dragging between two shares of the chart's width."""
        before = self.zoom
        area = self.chart(chart).locator(".nbm-area")
        area.hover()
        box = area.bounding_box()
        left, width, middle = box["x"], box["width"], box["y"] + box["height"] / 2
        self.page.mouse.move(left + start * width, middle)
        self.page.mouse.down()
        self.page.mouse.move(left + end * width, middle, steps=2)
        self.page.mouse.up()
        wait_until(lambda: self.zoom != before, "the zoom")

    def download(self, form, chart="loss"):
        self.chart(chart).hover()
        with self.page.expect_download() as download:
            self.chart(chart).get_by_role("button", name=f"Download {form}").click()
        self.downloaded_name = download.value.suggested_filename
        return Path(download.value.path())

    def downloaded_losses(self):
        """The training loss by step, from the chart's CSV."""
        rows = csv.reader(self.download("CSV").read_text(encoding="utf-8-sig").splitlines())
        return {int(step): float(value) for name, step, value in rows if name == "loss/total"}
