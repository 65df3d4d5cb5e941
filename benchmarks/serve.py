"""How soon `nbmonitor serve` shows a folder of 200 runs, and what it costs while nothing happens.

    python -m benchmarks.serve [--runs 200] [--folder FOLDER]

One run is trained with `watch`'s defaults. The others are its records with other curves and
configs. Times count from the command's start, with the browser already running.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import Page, sync_playwright

import nbmonitor
from nbmonitor.records import Entry, Points, Scalars
from nbmonitor.store.reader import RunReader
from nbmonitor.store.writer import open_writer
from nbmonitor.view.replay import Replay

EPOCHS, BATCHES = 20, 100
IDLE_SECONDS = 20
FIRST_PAGE_SECONDS, IDLE_SHARE = 3.0, 0.05


def train(path: Path) -> None:
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer, criterion = torch.optim.Adam(model.parameters(), 1e-3), nn.CrossEntropyLoss()
    inputs = torch.randn(512, 16)
    targets = inputs[:, :4].argmax(1)
    with nbmonitor.watch(model, optimizer, path) as monitor:
        for _ in range(EPOCHS):
            for batch in torch.randint(len(inputs), (BATCHES, 32)):
                loss = criterion(outputs := model(inputs[batch]), targets[batch])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                monitor.step(loss, outputs=outputs, targets=targets[batch])
            with monitor.validation(), torch.no_grad():
                outputs = model(inputs)
                monitor.observe(criterion(outputs, targets), outputs=outputs, targets=targets)


def vary(record: object, number: int) -> object:
    """The record as another run of a sweep might have it."""
    random = np.random.default_rng(number)
    if isinstance(record, Entry) and record.topic == "session":
        config = {"lr": float(f"{10 ** random.uniform(-4, -2):.2g}"), "seed": number % 5}
        config |= {f"setting_{key}": key for key in range(30)}
        return Entry(record.step, "session", {**record.data, "config": config})
    if not isinstance(record, Scalars):
        return record
    power, series = random.uniform(0.5, 1.5), {}
    for name, (steps, values) in record.series.items():
        if not name.startswith(("system/", "learning_rate/")):
            values = (values**power * random.uniform(0.98, 1, len(values))).astype(np.float32)
        series[name] = Points(steps, values.astype(np.float64))
    return Scalars(series, record.times)


def make_runs(folder: Path, count: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (template := folder / ".template.h5").exists():
        train(template)
    records = list(Replay(RunReader(template)).read())
    for number in range(count):
        if not (path := folder / f"run-{number:03}.h5").exists():
            fresh = {"resume": None, "run_id": None, "shapes": {}, "fingerprint": lambda: ""}
            writer = open_writer(path, mode="create", **fresh)
            for record in records:
                writer.write(vary(record, number))
            writer.close()


def measure(page: Page, folder: Path, count: int) -> bool:
    command = [sys.executable, "-m", "nbmonitor", "serve", folder, "--port", "0", "--no-browser"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        process = psutil.Process(server.pid)

        def note(what: str) -> tuple[float, float]:
            wall, cpu = time.perf_counter() - began, sum(process.cpu_times()[:2])
            print(f"{what:<28}{wall:6.2f} s, with {cpu:.2f} s of the server's CPU time")
            return wall, cpu

        try:
            address = server.stdout.readline().strip()
            note("Address printed")
            page.goto(address)
            page.wait_for_function("() => document.querySelector('[data-points]')")
            first, _ = note("First table and curves")
            rows = "count => document.querySelectorAll('tbody tr').length === count"
            page.wait_for_function(rows, arg=count)
            note(f"All {count} runs")
            page.wait_for_timeout(3000)
            wall, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
            page.wait_for_timeout(IDLE_SECONDS * 1000)
            idle = (sum(process.cpu_times()[:2]) - cpu) / (time.perf_counter() - wall)
            print(f"{'Idle, with the page open':<28}{idle:6.1%} of a core")
            print(f"{'Memory':<28}{process.memory_info().rss / 1e6:6.0f} MB")
        finally:
            server.terminate()
    return first < FIRST_PAGE_SECONDS and idle < IDLE_SHARE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--folder", type=Path, help="where to keep the runs for the next time")
    options = parser.parse_args()
    chromium = os.environ.get("NBMONITOR_CHROMIUM") or shutil.which("chromium")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        make_runs(folder, options.runs)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": 1400, "height": 1000})
            page.set_default_timeout(120_000)
            is_met = measure(page, folder, len(list(folder.glob("run-*.h5"))))
    print("Within the targets." if is_met else "A target is missed.")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
