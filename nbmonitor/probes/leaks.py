"""Looks for a pass's examples among training's. Their fingerprints stay in memory."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbmonitor.probes.call_inputs import fed_calls
from nbmonitor.probes.fingerprints import (
    Examples,
    are_windows,
    entropy,
    equal_pairs,
    examples_of,
    fingerprints,
)
from nbmonitor.probes.looks import Bursts, PassLooks
from nbmonitor.probes.probe import Probe, Report, Told, TrainingBatch
from nbmonitor.torch_utils import devices
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.outer_calls import OuterCall
from nbmonitor.torch_utils.readable import is_readable

_MOST_LOOKS, _MOST_ROWS = 1024, 2**17
# The first look lasts twice as long unless it has so many examples by then.
_FIRST_STEPS, _ENOUGH_ROWS = 64, 2048
_LOOKS_IN_STEP, _FRESH_STARTS = 4, 3
# On a device, the excerpts of so many batches are read at once.
_UNREAD = 64
_PASS_CALLS, _PASS_ROWS = 96, 4096
_MIN_MATCHES = 3
# Examples of so many bits do not meet by chance, unless the pass itself shows that they do.
_RICH_BITS = 40
_MEANT = re.compile(
    r"(?<!af)(?<!after.)(?<!post.)(?<!pre)train(?!ed)|(?<!un)seen|in.sample|memori[sz]|fold"
    r"|predict|render|generat|calibrat",
    re.IGNORECASE,
)


@dataclass
class _Training:
    """The fingerprints of one module's calls, by look."""

    first_step: int
    looks: list[np.ndarray] = field(default_factory=list)
    unread: list[Examples] = field(default_factory=list)
    rows: int = 0
    # Over the steps that were looked at: their number, and their examples, read or not.
    steps: int = 0
    examples: int = 0
    # The looks at which the call was one of several, as with pairs or two towers.
    shared: int = 0
    loader_size: float = math.inf
    # How many of the first looks are known to be within one epoch.
    in_first_epoch: int = 0

    def add(self, examples: Examples) -> None:
        self.unread.append(examples)
        if devices.on_host(examples.parts[0]) or len(self.unread) >= _UNREAD:
            self.read()

    def read(self) -> None:
        unread, self.unread = self.unread, []
        for examples in unread:
            self.looks.append(fingerprints(examples).digests)
            self.rows += len(self.looks[-1])
        while self.rows > _MOST_ROWS or len(self.looks) > _MOST_LOOKS:
            self.rows -= len(self.looks.pop(0))

    def duplicates(self) -> float:
        """The share of an epoch's examples that repeat an earlier one, as far as that is known."""
        digests = np.concatenate(self.looks[: max(self.in_first_epoch, 1)])
        return 1 - len(np.unique(digests)) / len(digests)

    def known(self, step: int) -> tuple[np.ndarray, float]:
        """The distinct fingerprints, and their share of the training set, rather too high."""
        known, first_places = np.unique(np.concatenate(self.looks), return_index=True)
        # As in counting fish: how many of the latest examples had been caught before.
        recent = sum(map(len, self.looks[-max(len(self.looks) // 4, 1) :]))
        recaught = recent - int((first_places >= self.rows - recent).sum())
        trained = (step - self.first_step + 1) * self.examples / self.steps
        size = self.loader_size if self.loader_size < math.inf else trained
        return known, min(max(len(known) / size, (recaught + 4) / recent), 1.0)


@dataclass
class _OpenPass:
    """The calls that were `observed`, and those since. Others may only fill a feature bank."""

    step: int
    calls: int = 0
    rows: int = 0
    module: str | None = None
    latest: list[Examples] = field(default_factory=list)
    observed: list[Examples] = field(default_factory=list)
    # Of several calls whose loss came without a size, all but the last.
    doubtful: list[Examples] = field(default_factory=list)


class LeakProbe(Probe):
    """Reports "overlap": how many examples of a pass are known from training, and why else."""

    def __init__(self, models: WatchedModels, report: Report) -> None:
        super().__init__(models, report)
        self._open: dict[str, _OpenPass] = {}
        self._training: dict[str, _Training] = {}
        self._last_step = self._looks_in_step = self._optimizers = 0
        self.cell_ended()

    def wants_step(self, step: int) -> bool:
        return self._bursts.wants(step)

    def before_backward(self, batch: TrainingBatch) -> None:
        is_new_step, self._last_step = batch.step != self._last_step, batch.step
        self._looks_in_step = 1 if is_new_step else self._looks_in_step + 1
        if self._looks_in_step > _LOOKS_IN_STEP or not (calls := fed_calls(batch.calls)):
            return
        # An earlier call may be an evaluation that was not under no_grad.
        call = calls[-1]
        if (examples := examples_of(call, batch.step)) is None:
            return
        training = self._training.setdefault(call.name, _Training(batch.step))
        training.add(examples)
        training.steps += is_new_step or not training.steps
        training.examples += examples.count_in_call
        training.shared += len(calls) > 1 or batch.follows_rollout
        if batch.loaded.total and batch.loaded.number == 1:
            training.loader_size = batch.loaded.total * examples.count_in_call
        if batch.loaded.number == training.in_first_epoch + 1 == training.steps:
            training.in_first_epoch += 1
        if training.steps == _FIRST_STEPS and training.examples >= _ENOUGH_ROWS:
            self._bursts.end_before(batch.step + 1)

    def pass_started(self, name: str, step: int) -> None:
        self._open.pop(name, None)
        if self._training and self._passes.is_due(name, step) and not _MEANT.search(name):
            self._open[name] = _OpenPass(step)

    def wants_pass(self, name: str) -> bool:
        current = self._open.get(name)
        return current is not None and current.calls < _PASS_CALLS and current.rows < _PASS_ROWS

    def pass_called(self, name: str, call: OuterCall) -> None:
        current = self._open[name]
        current.calls += 1
        if call.name in self._training and current.module in (None, call.name):
            current.module = call.name
            if examples := examples_of(call, 0):
                current.latest.append(examples)
                current.rows += len(examples.parts[0])

    def pass_told(self, name: str, told: Told) -> None:
        if (current := self._open.get(name)) is None:
            return
        sized = (len(each) for each in (told.targets, told.outputs) if is_readable(each))
        left = next(sized, math.inf)
        if len(current.latest) > 1 and not self.wants_pass(name):
            # The calls that were scored may have come after those that were looked at.
            return
        if left == math.inf:
            current.doubtful += current.latest[:-1]
            current.latest = current.latest[-1:]
        while current.latest and left > 0:
            current.observed.append(current.latest.pop())
            left -= current.observed[-1].count_in_call
        current.latest = []

    def pass_ended(self, name: str) -> None:
        current = self._open.pop(name, None)
        if current is None or (training := self._training.get(current.module or "")) is None:
            return
        if (current.observed or current.latest) and (found := _overlap(current, training)):
            self.report({"overlap": {"pass": name, "step": current.step, **found}})

    def optimizer_changed(self) -> None:
        """In cross-validation, each fold validates on what the last one trained on."""
        self._training, self._optimizers = {}, self._optimizers + 1
        if self._optimizers <= _FRESH_STARTS:
            self.cell_ended()

    def cell_ended(self) -> None:
        """The model has still seen what it has seen."""
        self._bursts, self._passes = Bursts(2 * _FIRST_STEPS, 8), PassLooks(4)


def _overlap(current: _OpenPass, training: _Training) -> dict[str, Any] | None:
    training.read()
    known, coverage = training.known(current.step)
    prints = [fingerprints(each) for each in current.observed or current.latest]
    # If the last call has none of training's examples, those before it may be a gallery's.
    is_scored = bool(current.observed) and any(np.isin(p.digests, known).any() for p in prints)
    prints += map(fingerprints, current.doubtful)
    digests, counts = np.unique(np.concatenate([p.digests for p in prints]), return_counts=True)
    is_known = known[known.searchsorted(digests) % len(known)] == digests
    if is_known.sum() < _MIN_MATCHES:
        return None
    rows = int(counts.sum())
    sample = max(128 * len(prints) // rows, 1)
    bits, levels = entropy([each.values[:128] for each in prints[:sample]])
    # How likely two examples are the same, going by the pass alone.
    pairs = equal_pairs(counts) + (bits < _RICH_BITS)
    chance = max(pairs / math.comb(rows, 2), 2.0**-bits)
    # One graph, image or grid that is the input at every step may have other targets in a pass.
    is_constant = len(known) <= training.examples / training.steps and training.steps > 1
    is_constant |= training.steps == 1 and training.loader_size in (math.inf, training.examples)
    is_same = is_constant and bool(is_known.all())
    is_shared = 2 * training.shared > len(training.looks)
    # Oversampling copies some examples many times, and the others not at all.
    is_copy = counts > 1
    singles, copies = (is_known[each].sum() / max(each.sum(), 1) for each in (~is_copy, is_copy))
    is_continuous = prints[0].are_real and bits >= _RICH_BITS and levels > 8
    is_oversampled = bool(is_continuous and singles < copies / 2)
    # A periodic series or a repeated text has the same windows in any split.
    recurs = not is_oversampled and are_windows(prints[0].values)
    recurs |= not is_continuous and training.duplicates() > 0.25
    return {
        "examples": rows,
        "matches": int(counts[is_known].sum()),
        "distinct_matches": int(is_known.sum()),
        "repeated": round(float(counts[counts > 1].sum()) / rows, 3),
        "by_chance": round(-math.expm1(-len(known) * chance), 4),
        "remembered": len(known),
        "coverage": float(f"{coverage:.3g}"),
        "is_continuous": bool(is_continuous),
        "may_be_meant": is_same or is_shared or recurs or levels <= 2 or not is_scored,
    }
