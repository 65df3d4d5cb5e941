"""Run info, throughput, memory and profiles."""

import dataclasses
import gc
import itertools
import os
import platform
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from nbmonitor import Every, MonitorWarning
from tests.monitor.helpers import batches, classifier, train, update, watch
from tests.store.helpers import run_python


def test_each_session_is_described_without_secrets(monkeypatch):
    @dataclasses.dataclass
    class Config:
        folder: Path = Path("data")
        dtype: torch.dtype = torch.bfloat16
        layer: type = torch.nn.ReLU
        sizes: tuple = (1, 2)

    monkeypatch.setenv("MY_TOKEN", "hunter2-secret")
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    model, optimizer = classifier()
    for _ in range(2):
        with watch(model, optimizer, config=Config()) as monitor:
            train(monitor, model, optimizer, 3)
    info = monitor.run.info
    assert [session["step"] for session in info["sessions"]] == [0, 3]
    assert (info["process_id"], info["python"]) == (os.getpid(), platform.python_version())
    assert (info["torch"], info["default_dtype"]) == (torch.__version__, "float32")
    assert [device["id"] for device in info["devices"]] == ["cpu"]
    assert info["environment"]["SLURM_JOB_ID"] == "42"
    assert b"hunter2" not in monitor.path.read_bytes()
    assert info["config"] == {
        "folder": "data",
        "dtype": "torch.bfloat16",
        "layer": "torch.nn.modules.activation.ReLU",
        "sizes": [1, 2],
    }
    assert info["model"]["optimizers"][0]["groups"][0]["settings"]["lr"] == 0.1
    assert monitor.run.series("system/total_examples")[6] == 48


def test_throughput_and_waits_leave_out_passes(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds

    def loader():
        for _ in range(4):
            spend(1)
            yield torch.zeros(10, 6)

    with watch(classifier()[0], every=Every(system=2)) as monitor:
        for _ in monitor.epochs(2):
            for _ in monitor.batches(loader()):
                spend(3)
                monitor.step(1)
            with monitor.validation():
                list(monitor.batches(loader()))
    expected = {
        "examples_per_second": 2.5,
        "batches_per_second": 0.25,
        "epoch_seconds": 20,
        "data_wait_seconds": 1,
        "data_wait_fraction": 0.25,
        "pass_seconds/validation": 4,
    }
    for name, value in expected.items():
        assert set(monitor.run.series(f"system/{name}")) == {value}, name
    assert monitor.run.series("system/run_seconds")[8] == 36


def test_memory_and_garbage_collections():
    with watch(classifier()[0], every=Every(system=1)) as monitor:
        monitor.step()
        ballast, full_collections = torch.ones(50_000_000), gc.get_stats()[2]["collections"]
        gc.collect()
        monitor.step()
        del ballast
        monitor.step()
    run = monitor.run
    used, peak = (run.series(f"system/memory/process_{n}") for n in ("bytes", "peak_bytes"))
    assert used[2] - used[3] > 150e6
    assert peak[3] - used[3] > 150e6
    assert run.series("system/memory/machine_capacity_bytes")[1] == psutil.virtual_memory().total
    counted = run.series("system/gc/2/collections")
    assert 1 <= counted[2] - counted[1] <= gc.get_stats()[2]["collections"] - full_collections + 1
    assert run.series("system/gc/2/seconds")[2] > 0
    assert run.series("system/monitor_seconds")[3] > 0


def test_a_script_does_not_inherit_the_peak_of_the_process_that_started_it():
    ballast = torch.ones(100_000_000)
    done = run_python("""
        import torch, nbmonitor
        with nbmonitor.watch(torch.nn.Linear(1, 1), path="child.h5", show=False) as monitor:
            monitor.step(1.0)
        for name in "bytes", "peak_bytes":
            print(monitor.run.series(f"system/memory/process_{name}").iloc[-1])
    """)
    used, peak = map(float, done.stdout.split()[-2:])
    assert used <= peak < used + ballast.nbytes / 4


def test_a_long_run_keeps_a_point_a_second_and_fewer_of_its_slowest_series(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    with watch(classifier()[0]) as monitor:
        for _ in range(8 * 30):
            clock[0] += 1 / 8
            monitor.step(1)

    def seconds_apart(name):
        return np.diff(monitor.run.series(f"system/{name}").index[:-1]) / 8

    for name in ("total_batches", "memory/process_bytes"):
        assert set(seconds_apart(name)) <= {1, 1.25}
    for name in ("gc/0/collections", "memory/machine_capacity_bytes"):
        assert (seconds_apart(name)[0], seconds_apart(name)[-1]) == (1, 5)
        assert monitor.run.series(f"system/{name}").index[-1] == 8 * 30


def test_profiles_hold_the_models_operators_and_none_of_ours():
    model, optimizer = classifier()
    with watch(model, optimizer, every=Every(profile=4, tensors=1)) as monitor:
        train(monitor, model, optimizer, 2)
        monitor.profile_next_step()
        with monitor.validation():
            model(torch.ones(1, 6))
        train(monitor, model, optimizer, 5)
    assert sorted(monitor.run.profiles) == [1, 3, 4]
    for table in monitor.run.profiles.values():
        table = table.reset_index().set_index("name")
        assert table["calls"]["aten::linear"] == 2
        assert table["cpu_seconds"]["aten::linear"] > 0
        assert "aten::bincount" not in table.index
    assert not torch.autograd._profiler_enabled()


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("how", ["around", "scheduled", "inside"])
def test_another_profiler_keeps_its_trace(how):
    model, optimizer = classifier()
    schedule = torch.profiler.schedule(wait=1, warmup=2, active=1) if how == "scheduled" else None
    theirs = torch.profiler.profile(schedule=schedule)
    with pytest.warns(MonitorWarning, match="another profiler"):  # noqa: PT031
        if how != "inside":
            theirs.start()
        with watch(model, optimizer, every=Every(profile=1)) as monitor:
            for step, (x, y) in zip(itertools.count(), batches(4)):
                if how == "inside" and step == 3:
                    theirs.start()
                monitor.step(update(model, optimizer, x, y)[0])
                if how == "scheduled":
                    theirs.step()
        theirs.stop()
    calls = {event.key: event.count for event in theirs.key_averages()}
    assert calls["aten::linear"] == (8 if how == "around" else 2)
