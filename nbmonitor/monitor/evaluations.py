"""Records the metrics of steps, epochs and passes, and anew if outputs turn out to be logits."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from nbmonitor.metrics.details import Details, Rereading
from nbmonitor.metrics.heads import Counts, Heads
from nbmonitor.metrics.mistakes import Mistakes
from nbmonitor.metrics.private_targets import InputSizes
from nbmonitor.metrics.readings import Reading
from nbmonitor.metrics.report import confusion_data, report
from nbmonitor.monitor.batch_details import DETAILS
from nbmonitor.records import Entry
from nbmonitor.schema import TRAIN, TRAIN_EPOCH, metric_series
from nbmonitor.session.rows import MetricsRow, ValuesRow
from nbmonitor.session.session import Session

# So many scores are kept of a run's first passes, in case they turn out to be logits.
_MOST_REREAD_SCORES = 2**19
_MISREAD = (
    "the outputs were read as probabilities, and have since turned out to be logits. "
    "Pass Evaluation(from_logits=True)"
)


class _Scored(NamedTuple):
    """One head's epoch or pass, with its counts on the host."""

    phase: str
    head: str
    step: int
    counts: Tensor
    rereading: Rereading | None


class Evaluations:
    """It remembers each pass's mistakes for the next."""

    def __init__(self, session: Session, heads: Heads, inputs: InputSizes) -> None:
        self._session, self._guard, self._heads = session, session.guard, heads
        self._inputs, self._room = inputs, _MOST_REREAD_SCORES
        stored = {key: Mistakes(each) for key, each in session.start.mistakes.items()}
        self._mistakes = defaultdict(Mistakes, stored)
        # The phases and heads that would be corrected, and training's points as they would be.
        self._undecided: set[tuple[str, str]] = set()
        self._as_logits: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        heads.on_logits = self._record_logits
        for key in session.start.logits:
            heads.readings[key].settle()

    def step_row(self, step: int, counts: Counts) -> MetricsRow:
        """The row of a step's metrics, from counts that are on their way to the host."""
        return MetricsRow(step, functools.partial(self._of_step, step, counts))

    def record(
        self,
        phase: str,
        step: int,
        counts: Counts,
        details: Mapping[str, Details | None],
        rereadings: Mapping[str, Rereading],
    ) -> dict[str, float]:
        """Record the entries of an epoch or a pass. Returns its metrics, by their series' names."""
        results: dict[str, float] = {}
        with self._guard("metrics"):
            on_host = {head: each.cpu() for head, each in counts.items()}
            counts = self._heads.settle(step, _reader(phase), on_host)
            for head, each in counts.items():
                scored = _Scored(phase, head, step, each, rereadings.get(head))
                metrics = self._record(scored, details.get(head), {})
                results |= _named(phase, head, metrics)
                if reading := self._open_reading(phase, head):
                    kept = self._within_room(scored)
                    had_details = details.get(head) is not None
                    reading.if_logits(functools.partial(self._correct, kept, metrics, had_details))
            self._check_targets(counts)
        return results

    def _of_step(self, step: int, counts: Counts) -> Iterator[tuple[str, float]]:
        counts = self._heads.settle(step, TRAIN, counts)
        for head, each in counts.items():
            scorer = self._heads.scorers[head]
            yield from _named(TRAIN, head, scorer.metrics(each)).items()
            if self._open_reading(TRAIN, head):
                for name, value in scorer.metrics(Reading.as_logits(each)).items():
                    self._as_logits[head, name].extend((step, value))
        self._check_targets(counts)

    def _check_targets(self, counts: Counts) -> None:
        """A device leaves targets out of range out of its counts, and nobody has waited to look."""
        for head, each in counts.items():
            self._heads.scorers[head].check_targets(each)

    def _record(
        self,
        scored: _Scored,
        details: Details | None,
        earlier: Mapping[str, float],
        *,
        is_misread: bool = False,
    ) -> dict[str, float]:
        """Returns the metrics. Of `earlier` ones, the ranking metrics hold for both readings."""
        phase, head, step, counts, rereading = scored
        scorer, mistakes = self._heads.scorers[head], self._mistakes[phase, head]
        metrics = {**earlier, **scorer.metrics(counts)}
        if confusion := confusion_data(head, scorer, counts):
            self._session.emit(Entry(step, "confusion", {"phase": phase, **confusion}))
        if details and details.has_probabilities and self._reading(phase, head).are_logits:
            is_misread = True
        # An epoch has no examples, so its confusion matrix says it all.
        has_entry = phase != TRAIN_EPOCH or not (
            scorer.layout.task == "regression" or "confusion" in scorer.state_shapes()
        )
        with self._guard(DETAILS):
            if is_misread and (details := rereading and rereading.details()) is None:
                mistakes.forget()
                self._withdraw(scored, metrics, has_entry=has_entry)
            if not (has_entry or details):
                return metrics
            why_none = _MISREAD if is_misread else None
            found = report(step, scorer, counts, details, mistakes, self._inputs, metrics, why_none)
            if found is None:
                return metrics
            if has_entry:
                data = {"phase": phase, "head": head or None, **found.data}
                self._session.emit(Entry(step, "evaluation", data))
            if reason := found.data["missing"].get("targets"):
                self._guard.label(f"the hardest examples' targets in {phase}", reason)
            for metric, text in found.labels:
                self._guard.label(metric_series(phase, metric, head).name, text)
            for metric, reason in found.undefined.items():
                self._guard.unavailable(metric_series(phase, metric, head).name, reason)
            metrics |= found.results
        return metrics

    def _withdraw(self, scored: _Scored, metrics: Mapping[str, float], *, has_entry: bool) -> None:
        phase, head = scored.phase, scored.head
        if has_entry:
            self._guard.unavailable(f"the hardest examples and curves of early {phase}", _MISREAD)
        for name in self._heads.scorers[head].options.ranking_metrics:
            if name not in metrics:
                self._guard.unavailable(metric_series(phase, name, head).name, _MISREAD)

    def _reading(self, phase: str, head: str) -> Reading:
        return self._heads.readings[_reader(phase), head]

    def _open_reading(self, phase: str, head: str) -> Reading | None:
        """The reading, if what is recorded now may have to be replaced."""
        reading = self._heads.undecided(_reader(phase)).get(head)
        if reading and (phase, head) not in self._undecided:
            self._undecided.add((phase, head))
            reading.if_logits(functools.partial(self._begin_correction, phase, head))
        return reading

    def _within_room(self, scored: _Scored) -> _Scored:
        if scored.rereading is None or scored.rereading.scores > self._room:
            return scored._replace(rereading=None)
        self._room -= scored.rereading.scores
        return scored

    def _begin_correction(self, phase: str, head: str) -> None:
        self._mistakes[phase, head].restart()
        for name in self._heads.scorers[head].options.metric_names if phase == TRAIN else ():
            points = self._as_logits.pop((head, name), array("d"))
            for step, value in zip(points[::2], points[1::2], strict=True):
                self._session.queue.put(ValuesRow(int(step), _named(phase, head, {name: value})))

    def _correct(self, scored: _Scored, earlier: Mapping[str, float], had_details: bool) -> None:
        with self._guard("metrics"):
            scored = scored._replace(counts=Reading.as_logits(scored.counts))
            metrics = self._record(scored, None, earlier, is_misread=had_details)
            values = _named(scored.phase, scored.head, metrics)
            self._session.queue.put(ValuesRow(scored.step, values))

    def _record_logits(self, step: int, phase: str, head: str) -> None:
        self._session.emit(Entry(step, "logits", {"phase": phase, "head": head or None}))


def _reader(phase: str) -> str:
    """The phase whose outputs show whether this one's are logits."""
    return TRAIN if phase == TRAIN_EPOCH else phase


def _named(phase: str, head: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {metric_series(phase, name, head).name: value for name, value in metrics.items()}
