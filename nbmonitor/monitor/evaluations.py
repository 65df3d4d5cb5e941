"""Collects the details of a pass's or an epoch's batches, and records them."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from nbmonitor.metrics.alignment import Aligned, example_shape
from nbmonitor.metrics.details import DetailCollector, Details
from nbmonitor.metrics.example_metadata import by_example
from nbmonitor.metrics.heads import Counts, Heads
from nbmonitor.metrics.mistakes import Mistakes
from nbmonitor.metrics.readings import EitherScorer
from nbmonitor.metrics.report import Report, report
from nbmonitor.monitor.phase import plain_metadata
from nbmonitor.records import Entry
from nbmonitor.schema import TRAIN, TRAIN_EPOCH, metric_series
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.scalars import leading_size

_WHAT = "the hardest examples and the ranking metrics"
# What is kept of the first passes of a head, in case its outputs turn out to be logits.
_MOST_REREAD_SCORES, _MOST_REREAD_PASSES = 2**15, 16

Rereadings = Mapping[str, Callable[[], Details] | None]


class BatchDetails:
    """Those of one pass, or of an epoch's steps. After an error there are none, and not a part."""

    def __init__(self, session: Session, heads: Heads, phase: str) -> None:
        self._guard, self._position = session.guard, session.position
        self._heads, self._phase = heads, phase
        self._collectors: dict[str, DetailCollector] = {}
        # The examples that could not be scored ahead of any that could.
        self._skipped = 0
        self._is_whole = True

    def add(self, outputs: Any, targets: Any, mask: Any, metadata: Any, batch: Any) -> None:
        """A batch that has been scored. `batch` is the loader's."""
        heads, trains = self._heads, self._phase == TRAIN
        if trains and self._position.epoch is None:
            self._guard.label("ranking metrics", "only of epochs and passes, and not of steps")
            return
        if not self._is_whole:
            return
        self._is_whole = False
        with self._guard(_WHAT):
            by_size: dict[int, list[tuple[DetailCollector, Aligned, int]]] = {}
            for head, aligned in heads.aligned(outputs, targets, mask):
                if not trains or heads.scorers[head].options.ranking_metrics:
                    shape = example_shape(heads.scorers[head].layout, aligned.outputs) or (1,)
                    axis = heads.examples.axis(shape, batch)
                    by_size.setdefault(shape[axis], []).append((self._of(head), aligned, axis))
            for size, parts in by_size.items():
                # A head that earlier batches lacked catches up with the others.
                start, own = max(collector.examples for collector, *_ in parts), None
                if metadata is not None and not trains:
                    with self._guard("batch metadata"):
                        own = by_example(metadata, size, plain_metadata)
                for collector, aligned, axis in parts:
                    collector.skip(start - collector.examples)
                    collector.add(self._position.open_step, aligned, axis, own)
            self._is_whole = True

    def skip(self, targets: Any) -> None:
        """A batch that could not be scored."""
        with self._guard(_WHAT):
            examples = leading_size(targets, axis=self._heads.examples.batch_dim or 0) or 0
            self._skipped += examples
            for collector in self._collectors.values():
                collector.skip(examples)

    def drop_open_step(self) -> None:
        """Forget the batches of a step that will not end."""
        for collector in self._collectors.values():
            collector.drop_after(self._position.step)

    def rereadings(self) -> Rereadings:
        """By head whose outputs may yet turn out to be logits. Ask before `finish`."""
        undecided = self._heads.undecided(self._phase).keys() & self._collectors.keys()
        return {head: self._collectors[head].rereading(_MOST_REREAD_SCORES) for head in undecided}

    def finish(self, *, to_send: bool) -> dict[str, Details | None]:
        """By head. This waits for the device."""
        collectors, self._collectors = self._collectors, {}
        if self._is_whole:
            with self._guard(_WHAT):
                return {head: each.finish(to_send=to_send) for head, each in collectors.items()}
        return dict.fromkeys(self._heads.scorers)

    def _of(self, head: str) -> DetailCollector:
        if head not in self._collectors:
            given = self._heads.scorers[head], self._heads.readings[self._phase, head]
            self._collectors[head] = DetailCollector(*given, examples=self._phase != TRAIN)
            self._collectors[head].skip(self._skipped)
        return self._collectors[head]


class Evaluations:
    """Records the "evaluation" entries, and remembers each pass's mistakes for the next."""

    def __init__(self, session: Session, heads: Heads, modules: Iterable[nn.Module]) -> None:
        self._session, self._guard, self._heads = session, session.guard, heads
        self._input_widths = {each.in_features for each in modules if isinstance(each, nn.Linear)}
        self._mistakes = {key: Mistakes(each) for key, each in session.start.mistakes.items()}
        self._corrections: dict[tuple[str, str], int] = {}

    def record(
        self,
        phase: str,
        step: int,
        counts: Counts,
        details: Mapping[str, Details | None],
        rereadings: Rereadings,
    ) -> dict[str, float]:
        """Returns the ranking metrics, by their series' names."""
        results: dict[str, float] = {}
        on_host = {head: each.cpu() for head, each in counts.items()}
        for head, each in self._heads.settle(step, _reader(phase), on_host).items():
            with self._guard(_WHAT):
                found = self._record(phase, head, step, each, details.get(head))
                if found is not None:
                    results |= self._qualified(phase, head, found)
                self._expect_correction(phase, head, step, each, rereadings.get(head))
        return results

    def _record(
        self, phase: str, head: str, step: int, counts: Tensor, details: Details | None
    ) -> Report | None:
        scorer = self._heads.scorers[head]
        # An epoch has no examples, so its confusion matrix says it all.
        has_entry = phase != TRAIN_EPOCH or not (
            scorer.layout.task == "regression" or "confusion" in scorer.state_shapes()
        )
        if not (has_entry or details):
            return None
        mistakes = self._mistakes.setdefault((phase, head), Mistakes())
        if (
            found := report(step, scorer, counts, details, mistakes, self._input_widths)
        ) and has_entry:
            data = {"phase": phase, "head": head or None, **found.data}
            self._session.emit(Entry(step, "evaluation", data))
        return found

    def _qualified(self, phase: str, head: str, found: Report) -> dict[str, float]:
        def series(metric: str) -> str:
            return metric_series(phase, metric, head).name

        for metric, text in found.labels:
            self._guard.label(series(metric), text)
        for metric, reason in found.undefined.items():
            self._guard.unavailable(series(metric), reason)
        return {series(metric): value for metric, value in found.results.items()}

    def _expect_correction(
        self, phase: str, head: str, step: int, counts: Tensor, reread: Callable[[], Details] | None
    ) -> None:
        reading = self._heads.readings[_reader(phase), head]
        number = self._corrections.get((phase, head), 0)
        if (
            isinstance(self._heads.scorers[head], EitherScorer)
            and reading.takes_corrections
            and (reread or phase == TRAIN_EPOCH)
            and number < _MOST_REREAD_PASSES
        ):
            self._corrections[phase, head] = number + 1
            correct = functools.partial(self._correct, phase, head, step, counts, reread, number)
            reading.if_logits(correct)

    def _correct(
        self,
        phase: str,
        head: str,
        step: int,
        counts: Tensor,
        reread: Callable[[], Details] | None,
        number: int,
    ) -> None:
        """The order of the scores, and so a ranking metric, is the same under both readings."""
        with self._guard(_WHAT):
            if not number and (mistakes := self._mistakes.get((phase, head))):
                mistakes.restart()
            reading = self._heads.readings[_reader(phase), head]
            self._record(phase, head, step, reading.with_evidence(counts), reread and reread())


def _reader(phase: str) -> str:
    """The phase whose outputs show whether this one's are logits."""
    return TRAIN if phase == TRAIN_EPOCH else phase
