"""Calls listeners: the user's, whose exceptions reach the user, and ours, whose never do."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from nbmonitor import signals
from nbmonitor.listener import STOP, Event, Listener, RecordEvent
from nbmonitor.session.guard import Guard
from nbmonitor.session.position import Position
from nbmonitor.session.rows import RecordRow
from nbmonitor.text import matches

_METHODS = tuple(name for name in vars(Listener) if name.startswith("on_"))
_MODULE_METHODS = ("on_module_start", "on_module_end", "on_activation")


class Listeners:
    """The `want_` flags let an event that nobody overrides go unbuilt. `own` is by task name."""

    def __init__(self, listeners: Sequence[Listener], position: Position, guard: Guard) -> None:
        self._position, self._guard = position, guard
        self._by_method = {
            method: [listener for listener in listeners if _overrides(listener, method)]
            for method in _METHODS
        }
        self.own: dict[str, Listener] = {}
        self.want_modules = any(self._by_method[method] for method in _MODULE_METHODS)
        self.want_steps = bool(self._by_method["on_step_start"] or self._by_method["on_step_end"])
        self.want_updates = bool(self._by_method["on_update"])
        self._delivering = False

    def wanting(self, method: str, module: str | None = None) -> list[Listener]:
        """Those who want this event in the current phase."""
        return [
            listener
            for listener in self._by_method[method]
            if (listener.phases is None or self._position.phase in _several(listener.phases))
            and (
                module is None
                or listener.activations is None
                or matches(module, _several(listener.activations))
            )
        ]

    def notify(self, method: str, event: Event, module: str | None = None) -> bool:
        """Give an event to everyone who wants it. Returns whether any asked to stop."""
        methods = (getattr(listener, method) for listener in self.wanting(method, module))
        answers = [signals.call_interruptibly(each, event) for each in methods]
        return any(answer is STOP for answer in answers)

    def deliver(self, rows: deque[RecordRow]) -> None:
        """Hand out the waiting records, in order even if a listener calls the monitor."""
        if self._delivering:
            return
        position = self._position
        try:
            self._delivering = True
            while rows:
                record, intervals, private = rows.popleft()
                event = RecordEvent(position.step, position.epoch, position.phase, record)
                for what, own in () if private else self.own.items():
                    with self._guard(what):
                        own.on_record(event)
                # Records come late, so the phase of their arrival is no reason to withhold them.
                for listener in self._by_method["on_record"]:
                    if (listener.tensor_stats_every in intervals) == private:
                        signals.call_interruptibly(listener.on_record, event)
        finally:
            self._delivering = False

    def clear(self) -> None:
        """Let go of them all: one may hold the model."""
        self._by_method, self.own = {method: [] for method in _METHODS}, {}


def _overrides(listener: Listener, method: str) -> bool:
    return getattr(getattr(listener, method), "__func__", None) is not getattr(Listener, method)


def _several(names: Any) -> Sequence[str]:
    return (names,) if isinstance(names, str) else names
