"""The batch metadata behind the sharpest jumps of the loss."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np

from nbmonitor.records import Entry, Floats, Ints, Points
from nbmonitor.redaction import Redactor

MAX_SPIKES = 12
MAX_TEXT = 600
# A spike stands this many typical step-to-step changes above the steps just before it.
_THRESHOLD = 6.0
_WINDOW = 20
# Metadata waits this many steps for its loss, which arrives in batches.
_WAITING = 2_000


def describe_batch(entry: Entry) -> str:
    """A batch entry's metadata, as JSON short enough to show."""
    metadata = entry.data.get("metadata")
    if isinstance(metadata, list) and len(metadata) == 1:
        metadata = metadata[0]
    return describe_metadata(metadata, Redactor())


def describe_metadata(metadata: Any, redactor: Redactor) -> str:
    text = json.dumps(redactor.value(metadata), ensure_ascii=False)
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}…"


class Spikes:
    """Pairs the loss's spikes, and its first non-finite value, with their batches."""

    def __init__(self) -> None:
        self._scores: dict[int, float] = {}
        self._texts: dict[int, str] = {}
        self._waiting: dict[int, Entry] = {}
        self._before: Floats = np.empty(0)
        self._last_step = -1
        self._has_batches = False

    def add_batch(self, entry: Entry) -> bool:
        """Returns whether `to_json` changed."""
        self._has_batches = True
        self._waiting[entry.step] = entry
        if len(self._waiting) > _WAITING:
            del self._waiting[next(iter(self._waiting))]
        return entry.step in self._scores and self._explain()

    def add_loss(self, loss: Points) -> bool:
        """Returns whether `to_json` changed."""
        if not self._has_batches or not (new := loss.steps > self._last_step).any():
            return False
        self._last_step = int(loss.steps[-1])
        finite = np.isfinite(loss.values)
        if not finite.all() and np.inf not in self._scores.values():
            self._scores[int(loss.steps[finite.argmin()])] = np.inf
        self._score(loss.steps[new & finite], loss.values[new & finite])
        changed = self._explain()
        while self._waiting and (oldest := next(iter(self._waiting))) <= self._last_step:
            del self._waiting[oldest]
        return changed

    def unexplained(self) -> list[int]:
        """The steps of spikes whose batch has not been seen."""
        return sorted(self._scores.keys() - self._texts.keys())

    def to_json(self, nan_steps: Collection[int]) -> list[dict[str, Any]]:
        """A NaN loss's batch is sound if NaNs are known to have begun only at other steps."""
        return [
            {"step": step, "text": text}
            for step, text in sorted(self._texts.items())
            if self._scores[step] < np.inf or step in nan_steps or not nan_steps
        ]

    def _score(self, steps: Ints, values: Floats) -> None:
        joined = np.concatenate([self._before, values])
        self._before = joined[-_WINDOW:].copy()
        if len(joined) <= _WINDOW or not len(values):
            return
        with np.errstate(all="ignore"):
            level = np.convolve(joined[:-1], np.full(_WINDOW, 1 / _WINDOW), "valid")
            changes = np.abs(np.diff(joined[:-1]))
            noise = np.convolve(changes, np.full(_WINDOW - 1, 1 / (_WINDOW - 1)), "valid")
            scores = (joined[_WINDOW:] - level) / noise
            sharp = np.flatnonzero(scores > _THRESHOLD)
            # Ranked by height, or the noise of a loss near zero would crowd out what one can see.
            heights = np.minimum(joined[_WINDOW:][sharp] - level[sharp], np.finfo(float).max)
        for best in np.argsort(heights)[-MAX_SPIKES:]:
            self._scores[int(steps[sharp[best] - len(scores)])] = float(heights[best])
        for step in sorted(self._scores, key=self._scores.__getitem__)[:-MAX_SPIKES]:
            del self._scores[step]
            self._texts.pop(step, None)

    def _explain(self) -> bool:
        found = [step for step in self.unexplained() if step in self._waiting]
        self._texts.update({step: describe_batch(self._waiting.pop(step)) for step in found})
        return bool(found)
