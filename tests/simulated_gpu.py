"""A GPU's queue of work, on a clock that only the test moves."""

import time

import torch

from nbmonitor.monitor import system_sampler
from nbmonitor.torch_utils import data_wait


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


def simulate_gpu(monkeypatch):
    stream = Stream()
    pretend_device(monkeypatch, "cuda")
    monkeypatch.setattr(time, "perf_counter", lambda: Clock.now)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(data_wait, "_empty_stream", Stream)
    return stream
