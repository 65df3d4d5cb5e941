"""What is held of a step and its micro-batches, until their numbers have shown that it is sound."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbmonitor.checks.origin import calls_behind
from nbmonitor.incidents import Origin, Trouble
from nbmonitor.monitor.kept_steps import KeptBatch, Weights
from nbmonitor.monitor.step_norms import StepNorms
from nbmonitor.records import TensorStats
from nbmonitor.session.losses import TOTAL, Batch, mean_losses, without_empty
from nbmonitor.stats.norms import GradientNorms
from nbmonitor.torch_utils.outer_calls import OuterCall, size_of
from nbmonitor.torch_utils.scalars import Value

# Of an update's earlier micro-batches, the inputs of about so many bytes are held.
MOST_BYTES = 2**27


@dataclass(slots=True, eq=False)
class MicroBatch:
    """The calls that led to one loss, whose graph ends in `roots`.

    `observed` batches of its step came before it.
    """

    step: int
    calls: list[OuterCall]
    is_complete: bool
    roots: list[Any]
    loaded: Any
    observed: int
    losses: list[Value]
    # Once these have completed, `losses` can be read; and once those have, `norms`.
    loss_events: list[Any]
    norms: GradientNorms | None = None
    norm_events: list[Any] = field(default_factory=list)
    # Whether its loss has been looked at, and whether the weights may have changed since it ran.
    is_examined: bool = False
    is_stale: bool = False

    @property
    def loss(self) -> float:
        """As backward was given it."""
        return sum(map(float, self.losses))

    @property
    def norm(self) -> float:
        """Of the gradients so far."""
        return self.norms.total if self.norms else 0.0

    def keep_inputs_only(self) -> None:
        """It will not be run again. What stays are its step's calls on data that have a graph."""
        if self.is_stale:
            return
        trained = [each for each in self.calls if each.nodes and each.step == self.step]
        for call in self.calls:
            call.gradients.clear()
            call.outputs, call.settings = None, []
        self.calls = [each for each in trained if not each.follows_others] or trained[:1]
        # Only among several is the graph needed, to tell which were trained on.
        self.roots, self.is_stale = self.roots * (len(self.calls) > 1), True

    def intact_call(self, suspect: "Suspect") -> OuterCall | None:
        """The first that was trained on. None if its inputs' memory may hold a later batch."""
        is_last = self is suspect.micro_batches[-1] and suspect.norms is not None
        calls = calls_behind(self.roots, self.calls) if any(self.roots) else self.calls
        return next((each for each in calls[:1] if is_last or each.is_intact()), None)


class ObservedBatch(NamedTuple):
    """What the loop has told of a batch."""

    batch: Batch
    targets: Any
    metadata: list[Any]


class FoundNan(NamedTuple):
    """The first of a step. `records` are the statistics of its repeat."""

    micro_batch: MicroBatch
    origin: Origin
    kept: KeptBatch | None
    records: list[TensorStats]
    ruined_buffers: list[str]


@dataclass(slots=True, eq=False)
class Suspect:
    """One step. Once its `events` have completed, all of it can be read."""

    step: int = 0
    micro_batches: list[MicroBatch] = field(default_factory=list)
    observed: list[ObservedBatch] = field(default_factory=list)
    # With their losses as they are recorded, which a trainer may tell only for the whole step.
    batches: list[Batch] = field(default_factory=list)
    norms: StepNorms | None = None
    events: list[Any] = field(default_factory=list)
    nan: FoundNan | None = None
    is_reported: bool = False
    # Whether its gradients spiked, once that is known, and the weights that were kept for that.
    has_spike: bool | None = None
    weights: Weights | None = None
    # Whether an optimizer stepped, and whether with gradients that were not finite.
    is_updated: bool = False
    is_ruined: bool = False
    # The bytes of its inputs.
    size: int = 0

    @property
    def loss(self) -> float | None:
        """As it is recorded."""
        batches = without_empty(self.batches)
        if len(batches) == 1 and TOTAL in batches[0][0]:
            return float(batches[0][0][TOTAL])
        return mean_losses(batches).get(TOTAL)

    def add(self, micro_batch: MicroBatch) -> None:
        """Let go of earlier inputs where they are large."""
        for each in self.micro_batches[-2:] if self.size > MOST_BYTES else ():
            if each.is_stale:
                each.calls, each.loaded = [], None
        self.size += sum(map(size_of, micro_batch.calls))
        self.micro_batches.append(micro_batch)

    def drop_inputs(self) -> None:
        """Let go of all its data."""
        self.observed = [each._replace(targets=None) for each in self.observed]
        for each in self.micro_batches:
            each.calls, each.loaded = [], None

    def with_highest_loss(self) -> MicroBatch | None:
        """By what the loop has told, if it has told of each."""
        own = [each for each in self.micro_batches if each.step == self.step]
        losses = [sum(map(float, each.batch[0].values())) for each in self.observed]
        if len(losses) > 1 and any(losses):
            return next((each for each in own if each.observed == losses.index(max(losses))), None)
        return max(own, key=lambda each: each.loss, default=None)

    def with_bad_gradient(self) -> MicroBatch | None:
        """The first after which they were not finite."""
        return next((each for each in self.micro_batches if not math.isfinite(each.norm)), None)

    def targets_of(self, micro_batch: MicroBatch) -> Any:
        """Those that the loop has passed."""
        told = self._told_of(micro_batch)
        return told.targets if told else None

    def describe(self, micro_batch: MicroBatch) -> Trouble:
        """Which one it is. Nothing, for one of an earlier step."""
        if micro_batch.step != self.step:
            return {}
        index, count = self.micro_batches.index(micro_batch), len(self.micro_batches)
        if len(self.observed) > 1:
            index = micro_batch.observed
            count = max(len(self.observed), index + 1)
        found: Trouble = {"micro_batch": index, "micro_batches": count}
        if (told := self._told_of(micro_batch)) and told.metadata:
            found["metadata"] = told.metadata[0]
        return found

    def _told_of(self, micro_batch: MicroBatch) -> ObservedBatch | None:
        """Where the loop tells of a step only once, that is of all its micro-batches."""
        index = micro_batch.observed if len(self.observed) > 1 else 0
        is_told = micro_batch.step == self.step and index < len(self.observed)
        return self.observed[index] if is_told else None
