"""Adds up what the ranks of a distributed job observed, at steps that they agree on."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from nbmonitor.monitor.context import Context
from nbmonitor.monitor.ledger import BatchesRow, ValuesRow
from nbmonitor.monitor.tally import Tally, merged
from nbmonitor.monitor.timetable import Timetable
from nbmonitor.monitor.unsummed import Unsummed
from nbmonitor.schedule import AUTO_INTERVAL, is_due

# The ranks meet about this often; a kill loses the losses and metrics since then.
_MEETING_SECONDS = 1.0
_MOST_STEPS_APART = 1000
_SHORTEST_SYSTEM_SECONDS = 0.7


class _Plan(NamedTuple):
    next_meeting: int
    sampled_step: int | None
    system_is_due: bool


class _Report(NamedTuple):
    rows: list[BatchesRow]
    tally: Tally
    pace: dict[str, float]
    stop: bool
    plan: _Plan | None


class Team:
    """`parked` holds this rank's steps until the next meeting. Rank 0 plans the meetings."""

    def __init__(self, context: Context, timetable: Timetable, commit: Callable[[], None]) -> None:
        self._context, self._timetable = context, timetable
        self.parked = Unsummed(context, commit)
        self._has_parted = False
        self.next_meeting = context.position.step + 1
        self.stop_agreed = False
        self._last_step, self._last_time = context.position.step, time.perf_counter()
        self._examples, self._system_time = 0.0, -math.inf

    def meet_at_step(self) -> bool:
        """The planned meeting at the end of a step. Returns whether a system sample is due."""
        step = self._context.position.step
        reports = self._meet(f"step {step}", Tally(), self._plan())
        self.next_meeting, self._timetable.agreed_step, system_is_due = (
            reports[0].plan or self._plan()
        )
        self._last_step, self._last_time = step, time.perf_counter()
        if not system_is_due:
            return False
        self._examples, self._system_time = 0.0, self._last_time
        for rank, report in enumerate(reports if len(reports) > 1 else ()):
            values = {f"system/rank/{rank}/{name}": value for name, value in report.pace.items()}
            self._context.ledger.add(ValuesRow(step, values))
        return True

    def total(self, occasion: str, tally: Tally) -> Tally:
        """`tally` over all ranks. Every rank must call this."""
        reports = self._meet(f"{occasion} at step {self._context.position.step}", tally, None)
        return merged((report.tally for report in reports), self._context.heads)

    def disband(self, failure: str | None) -> str | None:
        """Hand in the last steps. On rank 0, returns how another rank failed, if any did."""
        self._context.ledger.catch_up()
        return self.parked.hand_in(failure)

    def _meet(self, occasion: str, tally: Tally, plan: _Plan | None) -> list[_Report]:
        context = self._context
        if context.ranks.together and self._has_uneven_inputs():
            context.ranks.part("under DDP's join(), the ranks take different numbers of steps")
        context.ledger.catch_up()
        rows = self.parked.ready()
        self._examples += sum(row.tally.examples() for row in rows if row.timed)
        own = _Report(rows, tally.on_host(), self._pace(), context.audience.stop_requested, plan)
        reports: list[_Report] = context.ranks.exchange(occasion, own)
        if (reason := context.ranks.parted) and not self._has_parted:
            self._has_parted = True
            self.parked.hand_in()
            context.problems.missing("the other ranks' values", reason)
            for about in ("loss", "train", "train_epoch", "system"):
                context.problems.label(about, "rank 0 only, since the ranks parted")
        self.stop_agreed |= any(report.stop for report in reports)
        self.parked.record(reports[0].rows, [report.rows for report in reports[1:]])
        return reports

    def _has_uneven_inputs(self) -> bool:
        models = self._context.options.network.wrapped.values()
        return any(getattr(getattr(m, "_join_config", None), "enable", False) for m in models)

    def _pace(self) -> dict[str, float]:
        pace = self._context.pace
        values = {"process_bytes": float(psutil.Process().memory_info().rss)}
        if pace.window_seconds > 0 and self._examples:
            values["examples_per_second"] = self._examples / pace.window_seconds
        if pace.window_seconds > 0 and pace.window_waits:
            values["data_wait_fraction"] = min(pace.window_wait / pace.window_seconds, 1.0)
        return values

    def _plan(self) -> _Plan:
        step, every = self._context.position.step, self._context.options.every
        rate = (step - self._last_step) / max(time.perf_counter() - self._last_time, 1e-9)
        meeting = step + max(1, min(round(rate * _MEETING_SECONDS), _MOST_STEPS_APART))
        if every.system == "auto":
            # Meetings for samples come in bursts, over which throughput is mostly noise.
            system_is_due = time.perf_counter() - self._system_time >= _SHORTEST_SYSTEM_SECONDS
        else:
            system_is_due = is_due(every.system, step)
            meeting = min(meeting, _next_multiple(every.system, step)) if every.system else meeting
        candidate = _next_multiple(AUTO_INTERVAL, step)
        automatic = every.tensors == "auto" and self._context.options.kinds
        seconds = self._context.pace.training_seconds
        if automatic and candidate <= meeting and self._timetable.budget.allows(candidate, seconds):
            return _Plan(candidate, candidate, system_is_due)
        return _Plan(meeting, None, system_is_due)


def _next_multiple(interval: int, step: int) -> int:
    return (step // interval + 1) * interval
