"""Calls listeners: the user's, whose exceptions reach the user, and ours, whose never do."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbmonitor.capture.names import matches
from nbmonitor.listener import STOP, Event, Listener, RecordEvent
from nbmonitor.monitor.ledger import Routed
from nbmonitor.monitor.problems import Problems
from nbmonitor.monitor.tally import Batch, mean_losses

_METHODS = tuple(name for name in vars(Listener) if name.startswith("on_"))
_MODULE_METHODS = ("on_module_start", "on_module_end", "on_activation")


class Audience:
    """An event that nobody overrides is never built."""

    def __init__(self, listeners: Sequence[Listener], problems: Problems) -> None:
        self._problems = problems
        self._hearers = {
            method: [listener for listener in listeners if _overrides(listener, method)]
            for method in _METHODS
        }
        self.own: dict[str, Listener] = {}
        self.intervals = frozenset(listener.tensor_stats_every for listener in listeners) - {0}
        self.hears_modules = any(self._hearers[method] for method in _MODULE_METHODS)
        self.hears_steps = bool(self._hearers["on_step_start"] or self._hearers["on_step_end"])
        self.hears_updates = bool(self._hearers["on_update"])
        self.stop_requested = False
        self._delivering = False

    def hearers(self, method: str, phase: str, module: str | None = None) -> list[Listener]:
        """Those who want this event."""
        return [
            listener
            for listener in self._hearers[method]
            if (listener.phases is None or phase in _several(listener.phases))
            and (
                module is None
                or listener.activations is None
                or matches(module, _several(listener.activations))
            )
        ]

    def tell(self, method: str, event: Event, *, may_stop: bool = False) -> None:
        """Give an event to everyone who wants it."""
        for listener in self.hearers(method, event.phase):
            if getattr(listener, method)(event) is STOP and may_stop:
                self.stop_requested = True

    def deliver(self, outbox: deque[Routed], now: Event) -> None:
        """Hand out the waiting records, in order even if a listener calls the monitor."""
        if self._delivering:
            return
        self._delivering = True
        try:
            while outbox:
                record, intervals, private = outbox.popleft()
                event = RecordEvent(now.step, now.epoch, now.phase, record)
                for what, own in () if private else self.own.items():
                    with self._problems.guard(what):
                        own.on_record(event)
                # Records come late, so the phase of their arrival is no reason to withhold them.
                for listener in self._hearers["on_record"]:
                    if (listener.tensor_stats_every in intervals) == private:
                        listener.on_record(event)
        finally:
            self._delivering = False


class LazyLosses(Mapping[str, float]):
    """A step's losses. Only a listener that reads them waits for the device."""

    def __init__(self, batches: list[Batch], events: list[Any]) -> None:
        self._batches, self._events = batches, events
        self._losses: dict[str, float] | None = None

    def _read(self) -> dict[str, float]:
        if self._losses is None:
            for event in self._events:
                event.synchronize()
            self._losses = mean_losses(self._batches)
        return self._losses

    def __getitem__(self, name: str) -> float:
        return self._read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __repr__(self) -> str:
        return repr(self._read())


def _overrides(listener: Listener, method: str) -> bool:
    return getattr(getattr(listener, method), "__func__", None) is not getattr(Listener, method)


def _several(names: Any) -> Sequence[str]:
    return (names,) if isinstance(names, str) else names
