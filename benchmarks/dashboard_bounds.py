"""Measures the dashboard's bounds on a simulated run of a million steps.

    python -m benchmarks.dashboard_bounds

The records are made up, but they pass through the real history, widget and saved page, at 1,000
steps a second of simulated time. Redraws are timed in Chromium, if it is found.
"""

import argparse
import base64
import io
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
from PIL import Image

from nbmonitor.records import Clock, Entry, LayerNorms, Media, Points, Record, Scalars, TensorStats
from nbmonitor.schema import KINDS, STATISTICS, completed, to_entry
from nbmonitor.view.bundle import bundle
from nbmonitor.view.history import History
from nbmonitor.view.publisher import Publisher
from nbmonitor.view.widget import Dashboard

REFRESH_SECONDS = 0.25
SERIES = ["loss/total", *(f"series {number}" for number in range(19))]
SYSTEM_SERIES = [f"system/value {number}" for number in range(20)]
# Of the optimizer, in one refresh. Beyond that, it is as if gradients were accumulated.
MOST_UPDATES = 250
# The updates that are replayed in the browser.
REPLAYED = 120


def tensor_names(count: int) -> tuple[str, ...]:
    return tuple(
        f"blocks.{i // 20}.layer{i % 20 // 2}.{('weight', 'bias')[i % 2]}" for i in range(count)
    )


def picture(random: np.random.Generator) -> bytes:
    """A PNG of 256 by 256 pixels, which is too large to be its own preview."""
    coarse = Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8))
    file = io.BytesIO()
    coarse.resize((256, 256), Image.Resampling.BICUBIC).save(file, "PNG")
    return file.getvalue()


def simulate(
    steps: int, per_refresh: int, per_kind: int, pictures: int = 0
) -> Iterator[list[Record]]:
    """The records of each refresh. Every fourth has the tensors, the system and the pictures."""
    random = np.random.default_rng(0)
    names = tensor_names(per_kind)
    parameters = [{"name": name, "shape": [256, 256], "count": 65_536} for name in names]
    yield [
        Entry(0, "model", {"class": "Simulated", "parameters": parameters}),
        Entry(0, "series", to_entry(completed([*SERIES, *SYSTEM_SERIES], {}).values())),
    ]
    bell = np.exp(-(np.linspace(-4, 4, 64) ** 2) / 2)
    counts = [random.poisson(3_000 * bell, (per_kind, 64)) for _ in range(7)]
    levels = random.lognormal(-3, 2, per_kind)
    norms = (levels * random.lognormal(0, 0.3, (2_000, per_kind))).astype(np.float32)
    files = [picture(random) for _ in range(7 if pictures else 0)]
    for refresh, first in enumerate(range(1, steps + 1, per_refresh)):
        at = np.arange(first, min(first + per_refresh, steps + 1))
        updates = at[:: max(per_refresh // MOST_UPDATES, 1)]
        noise = 1 + random.random((len(SERIES), len(at)))
        records: list[Record] = [
            Clock(at, at / per_refresh * REFRESH_SECONDS, at // 10_000),
            Scalars(
                {name: Points(at, row / at**0.2) for name, row in zip(SERIES, noise, strict=True)}
            ),
            LayerNorms(
                updates, names, norms[random.integers(2_000, size=len(updates))] / first**0.2
            ),
            Entry(int(at[-1]), "progress", {"fraction": at[-1] / steps}),
        ]
        if refresh % 4 == 0:
            records.append(
                Scalars({name: Points(at[:1], random.random(1)) for name in SYSTEM_SERIES})
            )
            records += [
                Media(
                    f"samples {number}",
                    first,
                    refresh * REFRESH_SECONDS,
                    "image",
                    files[refresh % 7],
                )
                for number in range(pictures)
            ]
            for kind in KINDS:
                values = random.lognormal(-3, 1, (per_kind, len(STATISTICS[kind])))
                record = TensorStats(first, kind, names, values, counts[refresh % 7])
                record.column("count")[:], record.column("non_finite")[:] = 65_536, 0
                record.column("min")[:] *= -1
                records.append(record)
        yield records


@dataclass
class Traffic:
    """What a widget sent, and what each refresh cost the training thread."""

    history: History
    messages: list[dict[str, bytes]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)

    @property
    def bytes_per_second(self) -> float:
        return sum(self.sizes) / (len(self.costs) * REFRESH_SECONDS)

    def sent(self, data: dict, buffers: list[bytes] | None = None) -> None:
        self.sizes.append(len(str(data)) + sum(map(len, buffers or ())))
        names = [path[0] for path in data.get("buffer_paths", [])]
        self.messages.append(dict(zip(names, buffers or (), strict=True)))
        if len(self.messages) > REPLAYED:
            self.messages[0] |= self.messages.pop(1)


def watch(refreshes: Iterator[list[Record]]) -> Traffic:
    traffic = Traffic(History("simulated"))

    def simulated_time() -> float:
        return len(traffic.costs) * REFRESH_SECONDS

    with mock.patch("nbmonitor.view.feed.monotonic", simulated_time):
        dashboard = Dashboard(Publisher(traffic.history))
        dashboard.comm.send = traffic.sent
        for records in refreshes:
            start = time.thread_time()
            for record in records:
                traffic.history.add(record)
            dashboard.publish()
            traffic.costs.append(time.thread_time() - start)
        dashboard.close()
    return traffic


# Stands in for the widget's model.
OPEN_VIEW = """([messages, tab]) => {
  const bytes = (text) => Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  const decoded = messages.map((each) => Object.entries(each).map(([k, v]) => [k, bytes(v)]));
  const traits = { _options: { viewId: tab, answers: false, polls: false } };
  const listeners = {};
  const model = { get: (name) => traits[name], on: (event, f) => { listeners[event] = f; } };
  EXPORTS.showWidget({ model, el: document.body });
  window.update = () => {
    const message = decoded.shift();
    Object.assign(traits, Object.fromEntries(message));
    listeners["change:_pulse"]();
    return Promise.resolve().then(() => {
      document.querySelector(`[role=tab][data-tab=${tab}][aria-selected=false]`)?.click();
      return new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    });
  };
}"""
BROWSER_WORK = ("ScriptDuration", "RecalcStyleDuration", "LayoutDuration")


def redraw_milliseconds(chromium: str, traffic: Traffic, tab: str) -> np.ndarray:
    """The page's CPU time in script, style and layout for each of the last updates."""
    from playwright.sync_api import sync_playwright

    messages = [
        {name: base64.b64encode(frame).decode() for name, frame in message.items()}
        for message in traffic.messages
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.add_script_tag(content=bundle().script)
        page.evaluate(OPEN_VIEW.replace("EXPORTS", bundle().exports), [messages, tab])
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        totals = []
        for _ in messages:
            page.evaluate("setTimeout(() => { window.updated = update(); })")
            page.evaluate("new Promise(setTimeout).then(() => window.updated)")
            metrics = session.send("Performance.getMetrics")["metrics"]
            totals.append(sum(each["value"] for each in metrics if each["name"] in BROWSER_WORK))
    return 1000 * np.diff(totals)


def main() -> None:
    from nbmonitor.view.saved import history_bundle

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument(
        "--tensors", type=int, nargs="+", default=[1_000, 5_000], help="of all kinds"
    )
    parser.add_argument("--pictures", type=int, default=0, help="logged each second")
    arguments = parser.parse_args()
    chromium = os.environ.get("NBMONITOR_CHROMIUM") or shutil.which("chromium")
    for tensors in arguments.tensors:
        traffic = watch(simulate(arguments.steps, 250, tensors // len(KINDS), arguments.pictures))
        saved = sum(map(len, history_bundle(traffic.history).values()))
        tenths = [1000 * part.mean() for part in np.array_split(np.array(traffic.costs), 10)]
        print(f"{arguments.steps:,} steps, {len(SERIES)} series, {tensors:,} tensors")
        print(f"  largest update  {max(traffic.sizes) / 1e6:6.2f} MB    (bound 2)")
        print(f"  mean data rate  {traffic.bytes_per_second / 1e3:6.0f} kB/s  (bound 300)")
        print(f"  saved output    {saved / 1e6:6.2f} MB    (bound 3)")
        print(f"  CPU per refresh {tenths[0]:6.2f} ms    at first, {tenths[-1]:.2f} at the end")
        for tab in ("overview", "layers") if chromium else ():
            times = redraw_milliseconds(chromium, traffic, tab)
            median, high, most = np.percentile(times, [50, 95, 100])
            print(
                f"  redraw {tab:8} {median:6.1f} ms    (bound 16), 95% {high:.1f}, most {most:.1f}"
            )


if __name__ == "__main__":
    main()
