"""Runs with known numbers for the self-contained page, and a way to open them."""

import csv

import numpy as np

from nbmonitor.records import FROZEN, NO_GRADIENT, Entry, Finding
from nbmonitor.schema import CLIPPED, UNCLIPPED_NORM
from tests.browser.lab_dashboard import Dashboard
from tests.store.helpers import status
from tests.view.frames import clock, incident, layer_norms, scalars, tensor_stats

STEPS = np.arange(1, 1_001)
LOSS = 2 * np.exp(-STEPS / 300) + 0.1 + 0.05 * np.sin(STEPS)
LOSS[699] = 1.5
NOISE = np.random.default_rng(0).normal(size=200)

SESSION = {
    "host": "bench-3",
    "config": {"lr": 0.01, "data": {"name": "digits"}},
    "devices": [{"id": "cuda:0", "name": "Some GPU", "capacity_bytes": 8e10}],
    "ranks": [{"rank": rank, "host": f"node-{rank}", "process_id": 7} for rank in (0, 1)],
}


def layers(count):
    return [f"blocks.{number // 4}.fc{number % 4}" for number in range(count)]


def model_entry(names):
    """The layers run in the order given, and were defined in the opposite one."""
    modules = [
        {"name": name, "type": "Linear", "parameter_count": 200, "outputs": [[32, 20]], "order": at}
        for at, name in enumerate(names)
    ]
    parameters = [{"name": f"{name}.weight", "shape": [20, 10], "count": 200} for name in names]
    optimizers = [{"type": "SGD", "groups": [{"name": "0", "settings": {"momentum": 0.9}}]}]
    model = {"class": "Net", "modules": modules[::-1], "parameters": parameters[::-1]}
    return Entry(0, "model", model | {"optimizers": optimizers})


def samples(names, stuck, every=50):
    """The layer `stuck` stops learning at step 600. A tensor's values grow with the step."""
    for step in range(every, 1_001, every):
        weights = {f"{name}.weight": NOISE * step for name in names}
        ratios = [-9 if name == stuck and step >= 600 else -3 for name in names]
        yield tensor_stats(step, "updates", weights, log_ratio=ratios)
        yield tensor_stats(step, "gradients", dict.fromkeys(weights, np.full(200, 0.5)))


def full_run():
    """A run with something for every part of the dashboard."""
    names = layers(8)
    ends, seconds = STEPS[99::100], STEPS[49::50]
    yield from (Entry(0, "session", SESSION), model_entry(names), clock(STEPS[:400]))
    yield from (Entry(400, "session", SESSION), clock(STEPS[400:]))
    yield Entry(700, "batch", {"metadata": [{"ids": [41, 42]}]})
    yield scalars(STEPS, **{"loss/total": LOSS, "learning_rate/0": np.full(1_000, 0.01)})
    yield scalars(
        ends, **{"validation/loss": 5 - ends / 1_000, "validation/accuracy": ends / 1_250}
    )
    yield scalars(STEPS, **{"amp/skipped": STEPS % 400 == 0, "amp/loss_scale": 2 ** (STEPS // 100)})
    system = {"examples_per_second": 500, "rank/1/examples_per_second": 250, "run_seconds": 90}
    yield scalars(seconds, **{f"system/{name}": [value] * 20 for name, value in system.items()})
    yield from samples(names, "blocks.1.fc2")
    for phase, counts in [("validation", [[8, 2], [1, 9]]), ("train_epoch", [[50, 0], [0, 50]])]:
        matrix = {"phase": phase, "class_names": ["cat", "dog"], "counts": counts}
        yield Entry(1_000, "confusion", matrix)
    yield Entry(800, "gap", {"what": "the loss", "reason": "not a scalar", "last_step": 820})
    yield Entry(0, "label", {"about": "validation", "text": "rank 0 only"})
    operator = {"name": "aten::mm", "calls": 12, "self_cpu_seconds": 0.004, "cpu_seconds": 0.005}
    yield Entry(5, "profile", {"seconds": 0.01, "operators": [operator]})
    yield Finding("loss_spike", "note", 700, "loss/total", "The loss jumped.", "See the batch.")
    yield Finding("not_updating", "warning", 600, "blocks.1.fc2", "It is stuck.", "Unstick it.")
    yield status(1_000)


def troubled_run(count=582):
    """A clipped spike at step 450 and a NaN from 913, in layers whose norms differ a millionfold.

    Five scattered layers are frozen from the start, and blocks.40 from step 300. blocks.100 gets no
    gradient from step 600. Tensors are sampled at four steps.
    """
    modules, random = layers(count), np.random.default_rng(0)
    names = [f"{name}.weight" for name in modules]
    norms = 10 ** random.uniform(-6, 0, count) * random.uniform(0.8, 1.25, (len(STEPS), count))
    norms[:, 301] /= 1e3
    norms[449, 301] *= 100
    norms[912:] = np.nan
    norms[:, 20::125], norms[299:, 160:164], norms[599:, 400:404] = FROZEN, FROZEN, NO_GRADIENT
    yield from (model_entry(modules), clock(STEPS), layer_norms(STEPS, names, norms))
    loss = np.where(STEPS < 913, LOSS, np.nan)
    clipped = (STEPS <= 124) | (STEPS == 450)
    yield scalars(STEPS, **{"loss/total": loss, UNCLIPPED_NORM: 0.5 + clipped, CLIPPED: clipped})
    for step in (1, 70, 500, 913):
        yield tensor_stats(step, "parameters", dict.fromkeys(names, NOISE))
        live = [name for name, norm in zip(names, norms[step - 1], strict=True) if not norm < 0]
        ratios = np.full(len(live), -3)
        yield tensor_stats(step, "updates", dict.fromkeys(live, NOISE), log_ratio=ratios)
        outputs = {"blocks.2.fc1": NOISE * (np.nan if step == 913 else 1)}
        yield tensor_stats(step, "activations", dict.fromkeys(modules, NOISE) | outputs)
    spiked = modules[301]
    yield incident(
        450, subject=spiked, evidence={"value": 1.5, "usual": 0.5, "layers": {spiked: 100}}
    )
    origin = {"where": "forward", "name": "blocks.2.fc1", "operator": "aten::log"}
    origin |= {"kind": "activations", "tensor": "blocks.2.fc1"}
    yield incident(913, "non_finite", "blocks.2.fc1", origin, micro_batch=2, metadata={"ids": [41]})
    yield Finding("non_finite", "error", 913, "blocks.2.fc1", "It is NaN.", "Add an epsilon.")
    yield status(1_000)


def open_dashboard(page, path):
    page.goto(path.absolute().as_uri())
    dashboard = Dashboard(page)
    dashboard.root.wait_for()
    return dashboard


def point_in(chart, across, down=0.5):
    """The arguments that aim a hover or a click at shares of the plot's width and height."""
    area = chart.locator(".nbm-area")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    return {"position": {"x": across * box["width"], "y": down * box["height"]}}


def hover(chart, *shares):
    chart.locator(".nbm-area").hover(**point_in(chart, *shares))


def click(chart, *shares):
    chart.locator(".nbm-area").click(**point_in(chart, *shares))


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))
