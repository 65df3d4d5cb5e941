"""Names, values, limits and memory, through `watch`."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nbmonitor
from nbmonitor import MonitorWarning, open_run
from nbmonitor.records import MAX_BINS, MAX_CONFIG_BYTES, MAX_NAME_LENGTH, MAX_SERIES
from tests.store.training import Training

NAMES = ["a", "a/b", "with space", "é", "損失", "📉", "%2F"]


def test_names_values_and_config_round_trip():
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in NAMES})
    values = [1, 2.5, True, np.float32(0.25), np.int64(-3), np.bool_(False), torch.tensor(7)]
    values += [torch.tensor([1.5], requires_grad=True), float("nan"), -np.inf]
    config = {"data": Path("a") / "b", "dtype": torch.bfloat16, "layer": nn.ReLU, "損": [1, None]}
    with nbmonitor.watch(model, path="run.h5", config=config, show=False) as monitor:
        for value in values:
            monitor.step(1.0)
            monitor.log(dict.fromkeys([*NAMES, ".", "x" * MAX_NAME_LENGTH], value))
    run = open_run("run.h5")
    for name in (*NAMES, ".", "x" * MAX_NAME_LENGTH):
        expected = [1, 2.5, 1, 0.25, -3, 0, 7, 1.5, np.nan, -np.inf]
        np.testing.assert_array_equal(run.series(name), expected)
    for name in NAMES:
        assert run.stats("parameters", f"{name}.weight").loc[1, "max"] == model[name].weight.item()
    assert run.info["config"] == {
        "data": str(Path("a") / "b"),
        "dtype": "torch.bfloat16",
        "layer": "torch.nn.modules.activation.ReLU",
        "損": [1, None],
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": MAX_BINS + 1}, "bins.*1,?024"),
        ({"config": {"text": "x" * MAX_CONFIG_BYTES}}, "config.*1,000,000"),
    ],
)
def test_an_argument_beyond_its_limit_is_refused_before_any_file(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        Training().watch(**options)
    assert list(tmp_path.iterdir()) == []


def test_a_long_name_is_refused():
    with Training().watch() as monitor, pytest.raises(ValueError, match="limit is 1,000"):
        monitor.log({"x" * (MAX_NAME_LENGTH + 1): 1})


def test_a_new_name_at_every_step_gets_one_warning_and_training_goes_on():
    def loop():
        with Training().watch(tensors=()) as monitor:
            for step in range(MAX_SERIES + 200):
                monitor.step(float(step))
                monitor.log({f"loss at {step}": step})

    with pytest.warns(MonitorWarning, match="limit of 2,000 series") as caught:
        loop()
    assert len(caught) == 1
    run = open_run("run.h5")
    assert len(run.series("loss/total")) == MAX_SERIES + 200
    assert MAX_SERIES <= len(run.names) < MAX_SERIES + 50


@pytest.mark.filterwarnings("ignore:.*limit of 20 series")
@pytest.mark.parametrize("flood", ["logged values", "named losses", "passes"])
def test_the_users_series_never_crowd_out_the_monitors(flood, monkeypatch):
    monkeypatch.setattr("nbmonitor.session.series.MAX_SERIES", 20)
    training, logits, targets = Training(), torch.eye(2), torch.arange(2)
    with training.watch(every=nbmonitor.Every(tensors=40)) as monitor:
        for step in range(1, 40):
            monitor.step({"a": 1, f"b{step}": step} if flood == "named losses" else step + 1)
            if flood == "logged values":
                monitor.log({f"value {step}": 1})
            if flood == "passes":
                with monitor.validation(f"pass {step}"):
                    monitor.observe(1)
        for _ in monitor.epochs(1):
            training.train(monitor, 1)
        for name in ("validation", "test" if flood == "passes" else "held out"):
            with monitor.validation(name):
                monitor.observe(0.25, outputs=logits, targets=targets)
    last = monitor.run.to_pandas().loc[40]
    assert last[["validation/loss", f"{name}/loss", f"{name}/accuracy"]].tolist() == [0.25, 0.25, 1]
    own = ["learning_rate/0", "gradient_norm/total", "train/f1", "train_epoch/accuracy"]
    assert last[own].notna().all()
    assert monitor.run.series("loss/total").tolist() == [*range(2, 41), *training.losses]
    assert any("limit of 20 series" in gap["reason"] for gap in monitor.run.gaps)


def test_memory_is_flat_and_a_scalar_takes_at_most_20_bytes():
    """benchmarks/storage.py measures the same up to a million steps."""

    def blocks_after(steps):
        for step in range(steps):
            monitor.step(1 / (step + 1))
            monitor.log({"mine": step})
        monitor.flush()
        gc.collect()
        return sys.getallocatedblocks(), monitor.path.stat().st_size

    with Training().watch(tensors=(), silence="all") as monitor:
        blocks, size = blocks_after(10_000)
        later_blocks, later_size = blocks_after(60_000)
    assert later_blocks - blocks < 600
    series = [name for name in open_run("run.h5").names if not name.startswith("system/")]
    assert (later_size - size) / 60_000 <= 20 * len(series) + 24
