"""Puts records in step order, and runs the rules at steps that do not depend on the batching."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbmonitor import schema
from nbmonitor.diagnosis.curves import NO_POINTS, PointQueue
from nbmonitor.diagnosis.facts import Facts, Model, Sample
from nbmonitor.diagnosis.finding_filter import Verdicts
from nbmonitor.diagnosis.non_finite import NonFinite
from nbmonitor.diagnosis.verdicts import RULE_CLASSES
from nbmonitor.listener import Listener, RecordEvent
from nbmonitor.records import Clock, Entry, Finding, Record, Scalars, TensorStats
from nbmonitor.schema import LOSS_SCALE, TRAIN, TRAINING_LOSS, SeriesInfo

# Checks begin every 10 steps, and thin out as the run grows.
_MIN_GAP, _MAX_GAP = 10, 250
_SAMPLE_GAP = 9
# In a distributed job, losses come when the ranks meet. Without any, the rules wait this long.
_MAX_LAG = 2_000
_TRAINING_ACCURACY = schema.metric_series(TRAIN, "accuracy").name
_CORE_SERIES = frozenset({TRAINING_LOSS, _TRAINING_ACCURACY, LOSS_SCALE})


class Diagnosis(Listener):
    """Calls `report` with each new finding. `earlier` are those of a run that is continued."""

    def __init__(self, report: Callable[[Finding], None], earlier: Sequence[Finding] = ()) -> None:
        self._facts = facts = Facts()
        self._verdicts = Verdicts(report, earlier)
        # It alone sees every sample, and can call for a check at any step.
        self._non_finite = NonFinite(facts)
        self._rules = [rule(facts) for rule in RULE_CLASSES if rule is not NonFinite]
        self._named_series = _CORE_SERIES.union(*(rule.series for rule in self._rules))
        # Of the series that are needed for their role.
        self._schema: dict[str, SeriesInfo] = {}
        self._queues: defaultdict[str, PointQueue] = defaultdict(PointQueue)
        self._moments: dict[int, tuple[Sample, list[Entry]]] = {}
        self._metadata: deque[Entry] = deque()
        self._next_check = _MIN_GAP
        self._bad_loss_step: float = math.inf
        self._losses_lag = self._had_bad_loss = False
        self._last_sample = self._last_full_sample = -_SAMPLE_GAP

    @property
    def step(self) -> int:
        """The last step whose records the rules have seen."""
        return self._facts.step

    def on_record(self, event: RecordEvent) -> None:
        """Queue the record, and judge the steps that are now complete."""
        self.add(event.record)

    def add(self, record: Record) -> None:
        """`on_record`, without the event."""
        match record:
            case Entry():
                self._add_entry(record)
            case Clock():
                # A pass at the step before may still be on its way.
                self._advance(int(record.steps[0]) - 2)
            case Scalars():
                self._add_scalars(record)
            case TensorStats():
                self._moment(record.step)[0].records.append(record)
            case Finding():
                self._verdicts.remember(record)
            case _:
                raise TypeError(f"{type(record).__name__} is not a record")

    def _add_entry(self, entry: Entry) -> None:
        facts, topic = self._facts, entry.topic
        if topic == "batch":
            self._metadata.append(entry)
        elif topic in ("model", "evidence"):
            self._moment(entry.step)[1].append(entry)
        elif topic == "series":
            self._describe(schema.from_entry(entry.data))
        elif topic == "progress":
            self._advance(entry.step - 1)
        elif topic == "session":
            facts.first_step = facts.step = entry.step
            facts.continued, self._losses_lag = entry.step > 0, "ranks" in entry.data
            self._next_check = entry.step + _MIN_GAP
        elif topic == "status" and entry.data.get("status") != "running":
            self._run_until(entry.step)
            self._check(entry.step, ending=True)

    def _describe(self, described: schema.Schema) -> None:
        for name, info in described.items():
            if _is_needed(info):
                self._schema[name] = info
            elif self._schema.pop(name, None) and name not in self._named_series:
                self._queues.pop(name, None)

    def _add_scalars(self, record: Scalars) -> None:
        for name, points in record.series.items():
            if name in self._named_series or name in self._schema:
                self._queues[name].add(points)
        losses = record.series.get(TRAINING_LOSS)
        if losses and not self._had_bad_loss and not (finite := np.isfinite(losses.values)).all():
            self._had_bad_loss, self._bad_loss_step = True, int(losses.steps[finite.argmin()])

    def _moment(self, step: int) -> tuple[Sample, list[Entry]]:
        if step not in self._moments:
            self._moments[step] = Sample(step), []
        return self._moments[step]

    def _advance(self, complete: int) -> None:
        if self._losses_lag:
            losses = self._queues.get(TRAINING_LOSS)
            complete = max(min(complete, losses.last_step if losses else 0), complete - _MAX_LAG)
        self._run_until(complete)

    def _run_until(self, complete: int) -> None:
        moments = sorted(step for step in self._moments if step <= complete)
        for step in moments:
            self._check_until(step - 1)
            self._visit(*self._moments.pop(step))
        self._check_until(complete)

    def _check_until(self, last: int) -> None:
        while (step := int(min(self._next_check, self._bad_loss_step))) <= last:
            self._check(step)

    def _visit(self, sample: Sample, entries: list[Entry]) -> None:
        facts, step = self._facts, sample.step
        facts.step = max(facts.step, step)
        for entry in entries:
            if entry.topic == "model":
                facts.model = Model(entry.data)
                continue
            for rule in self._rules:
                self._verdicts.consider(rule.on_evidence(step, entry.data))
        if not sample.records:
            return
        if self._non_finite.hold(sample):
            self._check(facts.step)
            return
        # Update ratios may come at every step, and must not crowd out the full samples.
        is_full = any(record.kind != "updates" for record in sample.records)
        if step - (self._last_full_sample if is_full else self._last_sample) >= _SAMPLE_GAP:
            self._last_sample = step
            self._last_full_sample = step if is_full else self._last_full_sample
            for rule in self._rules:
                self._verdicts.consider(rule.on_sample(sample))

    def _check(self, step: int, *, ending: bool = False) -> None:
        facts = self._facts
        facts.step, facts.ending = max(facts.step, step), ending
        if step >= self._bad_loss_step:
            self._bad_loss_step = math.inf
        if step >= self._next_check:
            self._next_check = step + min(max(facts.age // 80 * 10, _MIN_GAP), _MAX_GAP)
        self._gather(step)
        bad = self._non_finite.on_check()
        for rule in self._rules:
            found = rule.on_check()
            if found and (bad is None or rule.precedes_non_finite):
                self._verdicts.consider(found)
        self._verdicts.consider(bad)

    def _gather(self, step: int) -> None:
        facts, rates = self._facts, {}
        facts.series, facts.pass_losses = {}, {}
        for name, queue in self._queues.items():
            if not len((points := queue.take(step)).steps):
                continue
            if name in self._named_series:
                facts.series[name] = points
            if (info := self._schema.get(name)) is None:
                continue
            if info.role == "learning_rate":
                rates[info.group] = float(points.values[-1])
            elif info.is_pass:
                facts.pass_losses[name] = points
            else:
                facts.named_losses = True
        facts.rates.update(step, rates)
        facts.loss.extend(facts.series.get(TRAINING_LOSS, NO_POINTS))
        facts.scaled |= LOSS_SCALE in facts.series
        if accuracy := facts.series.get(_TRAINING_ACCURACY):
            facts.accuracy = float(accuracy.values[-1])
        metadata: dict[int, Any] = {}
        while self._metadata and self._metadata[0].step <= step:
            entry = self._metadata.popleft()
            metadata[entry.step] = entry.data.get("metadata")
        facts.metadata = metadata


def _is_needed(info: SeriesInfo) -> bool:
    """Whether it is a learning rate, a pass's loss or a named part of the training loss."""
    if info.role != "loss":
        return info.role == "learning_rate"
    return info.is_pass if info.is_total_loss else info.phase == TRAIN
