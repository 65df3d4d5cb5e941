"""What a view fetches from the file, with a real widget joined straight to the page."""

import base64
import contextlib
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

import nbmonitor
from nbmonitor import Run
from nbmonitor.records import Entry
from nbmonitor.view.bundle import bundle
from tests.browser.jupyter import wait_until
from tests.browser.lab_dashboard import Dashboard
from tests.browser.page_runs import NOISE, click, layers, rows_of
from tests.store.helpers import status
from tests.view.frames import clock, layer_norms, logged, scalars, tensor_stats, write_run

SHOW = """([frames, options]) => {
  const view = (text) => new DataView(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
  const traits = Object.fromEntries(Object.entries(frames).map(([key, text]) => [key, view(text)]));
  const listeners = {};
  const model = {
    get: (name) => (name === "_options" ? options : traits[name]),
    on: (event, listener) => { listeners[event] = listener; },
    send: async (message) => {
      if (message.news) return;
      const [reply, buffers] = await window.ask(message);
      listeners["msg:custom"](reply, buffers.map(view));
    },
  };
  EXPORTS.showWidget({ model, el: document.body });
}"""


def as_text(frame):
    return base64.b64encode(frame).decode()


@pytest.fixture
def dashboard(page):
    """A model too big for its view to hold every sample or statistic."""
    names, steps = layers(1_000), np.arange(1, 101)
    first = tensor_stats(1, "gradients", dict.fromkeys(names, NOISE), bins=4)
    samples = [replace(first, step=int(step), values=first.values.copy()) for step in steps]
    for sample in samples:
        sample.column("l2")[:] = sample.step
    batches = [Entry(int(step), "batch", {"metadata": [f"batch {step}"]}) for step in steps]
    records = [clock(steps), scalars(steps, **{"loss/total": 1 / steps}), *samples, *batches]
    norms = steps[:, None] + np.full(1_000, 0.123)
    records.append(layer_norms(np.arange(1, 301), names, np.tile(norms, (3, 1))))
    with joined_to(page, records) as dashboard:
        yield dashboard


def joined_to(page, records):
    return joined_to_run(page, Run(write_run("run.h5", [*records, status(100)])))


@contextlib.contextmanager
def joined_to_run(page, run):
    widget = run.dashboard()

    def ask(message):
        replies = []
        widget.send = lambda reply, buffers=(): replies.append([reply, [*map(as_text, buffers)]])
        widget._handle_custom_msg(message, [])
        return replies[0]

    page.expose_function("ask", ask)
    page.add_script_tag(content=bundle().script)
    state = widget.get_state()
    frames = {name: as_text(frame) for name, frame in state.items() if isinstance(frame, bytes)}
    page.evaluate(SHOW.replace("EXPORTS", bundle().exports), [frames, state["_options"]])
    yield Dashboard(page)
    widget.close()


def test_the_kernel_supplies_any_batch_statistic_and_histogram(dashboard):
    click(dashboard.chart("loss"), 0.5)
    expect(dashboard.root.get_by_label("Batches behind")).to_contain_text('500.02"batch 50"')

    dashboard.open("Layers")
    expect(dashboard.chart("statistic gradients")).to_contain_text("peaks")
    dashboard.drag(0.3, 0.5, chart="heatmap")

    def exact_norms():
        head, row, *_ = rows_of(dashboard.download("CSV", "heatmap"))
        return dict(zip(head, row, strict=True)).get("40", "").startswith("40.123")

    wait_until(exact_norms, "the kernel's norms")
    dashboard.button("Reset zoom").click()
    dashboard.root.get_by_label("Statistic", exact=True).select_option("L2 norm")
    statistic = dashboard.chart("statistic gradients")
    expect(statistic).to_have_attribute("data-range", "1,100")
    expect(statistic).to_have_attribute("data-points", "100")
    expect(dashboard.chart("heatmap").locator("canvas")).to_be_visible()
    head, row, *_ = rows_of(dashboard.download("CSV", "heatmap"))
    assert head[1:] == row[1:] == [str(step) for step in range(1, 101)]

    head, *bins = rows_of(dashboard.download("CSV", "histogram gradients"))
    assert head[-1] == "count"
    assert [(row[0], int(row[3])) for row in bins] == [("50", n) for n in np.histogram(NOISE, 4)[0]]


def test_the_kernel_supplies_every_item_at_full_size(page):
    pixels = np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)
    picture = logged("picture", 1, nbmonitor.Image(pixels))
    with joined_to(page, [picture, *(logged("note", n, f"at {n}") for n in range(500))]) as view:
        slider = view.root.get_by_label("Step of note")
        expect(slider).to_have_attribute("max", "499")
        slider.fill("123")
        expect(view.root.locator('[data-media="note"] code')).to_have_text("at 123")
        card = view.root.locator('[data-media="picture"]')
        expect(card).not_to_contain_text("preview")
        card.hover()
        with page.expect_download() as download:
            card.get_by_role("button", name="Download", exact=True).click()
        assert download.value.path().read_bytes() == picture.data
