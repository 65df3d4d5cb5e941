"""The wait for data next to a simulated GPU, on a clock that only the test moves."""

import time

import pytest
import torch

from nbmonitor import Every
from nbmonitor.monitor import system_sampler
from nbmonitor.torch_utils import data_wait
from tests.monitor.helpers import classifier, watch


class Clock:
    now = 1000.0


class Stream:
    def __init__(self, _=None):
        self.free_at = 0.0

    def launch(self, seconds):
        self.free_at = max(self.free_at, Clock.now) + seconds

    def query(self):
        return self.free_at <= Clock.now

    def synchronize(self):
        Clock.now = max(Clock.now, self.free_at)

    def record_event(self, event):
        event.free_at = max(self.free_at, Clock.now)
        return event


class Event(Stream):
    def __init__(self, enable_timing):
        assert enable_timing

    def elapsed_time(self, end):
        assert self.query()
        assert end.query()
        return 1000 * (end.free_at - self.free_at)


def pretend_device(monkeypatch, kind):
    places = [torch.device(kind)]
    monkeypatch.setattr(
        system_sampler, "WaitTimer", lambda _, tell: data_wait.WaitTimer(places, tell)
    )


@pytest.fixture
def gpu(monkeypatch):
    stream = Stream()
    pretend_device(monkeypatch, "cuda")
    monkeypatch.setattr(time, "perf_counter", lambda: Clock.now)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(data_wait, "_empty_stream", Stream)
    return stream


@pytest.mark.parametrize(
    ("loading", "copies", "wait"),
    [(0.02, True, 0), (0.02, False, 0), (0.15, True, 0.05), (0.4, True, 0.3), (0.4, False, 0.3)],
)
def test_only_the_time_that_the_gpu_is_idle_is_a_wait_for_data(gpu, loading, copies, wait):
    def loader():
        for _ in range(40):
            Clock.now += loading
            if copies:
                gpu.synchronize()
            yield torch.zeros(8, 6)

    began = Clock.now
    with watch(classifier()[0], tensors=(), every=Every(system=5)) as monitor:
        for _ in monitor.batches(loader()):
            gpu.launch(0.1)
            monitor.step(1.0)
    waits = monitor.run.series("system/data_wait_seconds")
    assert waits.loc[10:].tolist() == pytest.approx([wait] * 7, abs=1e-9)
    assert ("data_loading_bound" in [each.rule for each in monitor.findings]) == (loading == 0.4)
    # The monitor itself has not held the host up.
    assert copies or Clock.now - began == pytest.approx(40 * loading)


@pytest.mark.parametrize("batch_on", ["cpu", "meta"])
def test_a_copy_to_a_device_without_such_events_leaves_the_wait_unknown(monkeypatch, batch_on):
    pretend_device(monkeypatch, "meta")
    with watch(classifier()[0], tensors=()) as monitor:
        for _ in monitor.batches([{"x": torch.zeros(8, 6, device=batch_on)}] * 3):
            monitor.step(1.0)
    assert ("system/data_wait_seconds" in monitor.run.names) == (batch_on == "cpu")
    assert [gap["what"] for gap in monitor.run.gaps] == ["the wait for data"] * (batch_on != "cpu")
