"""What is held of a step and its micro-batches, until their numbers have shown that it is sound."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbmonitor.incidents import Origin, Trouble
from nbmonitor.monitor.kept_steps import Weights
from nbmonitor.monitor.step_norms import StepNorms
from nbmonitor.records import TensorStats
from nbmonitor.session.losses import TOTAL, Batch, mean_losses, without_empty
from nbmonitor.stats.norms import GradientNorms
from nbmonitor.torch_utils.outer_calls import OuterCall
from nbmonitor.torch_utils.scalars import Value

# Of a step's earlier micro-batches, the inputs of so many bytes are held.
_MOST_BYTES = 2**27


@dataclass(slots=True, eq=False)
class MicroBatch:
    """The calls that led to one backward pass. `observed` batches of its step came before it."""

    calls: list[OuterCall]
    is_complete: bool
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
        """It will not be run again."""
        self.is_stale = True
        del self.calls[1:]
        for call in self.calls:
            call.outputs, call.gradients, call.settings = None, {}, []


class ObservedBatch(NamedTuple):
    """What the loop has told of a batch."""

    batch: Batch
    targets: Any
    metadata: list[Any]


class FoundNan(NamedTuple):
    """The first of a step. `records` are the statistics of its repeat."""

    micro_batch: MicroBatch
    origin: Origin
    loss_is_finite: bool
    weights: Weights | None
    records: list[TensorStats]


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
    # Whether its gradients spiked, once that is known, and the weights before their update.
    has_spike: bool | None = None
    weights: Weights | None = None
    # Whether an optimizer stepped, and whether with gradients that were not finite.
    is_updated: bool = False
    is_ruined: bool = False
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
        batches = self.micro_batches
        if batches:
            self.size += sum(call.size for call in batches[-1].calls[:1])
        for each in batches[-2:] if self.size > _MOST_BYTES else ():
            if each.is_stale:
                each.calls, each.loaded = [], None
        batches.append(micro_batch)

    def with_highest_loss(self) -> MicroBatch | None:
        """By what the loop has told, if it has told of each."""
        losses = [sum(map(float, each.batch[0].values())) for each in self.observed]
        if len(losses) > 1 and any(losses):
            index = losses.index(max(losses))
            return next((each for each in self.micro_batches if each.observed == index), None)
        return max(self.micro_batches, key=lambda each: each.loss, default=None)

    def with_highest_gradient(self) -> MicroBatch | None:
        """The one that added most to the norm."""
        norms = [0.0, *(each.norm for each in self.micro_batches)]
        gains = {each: norms[at + 1] - norms[at] for at, each in enumerate(self.micro_batches)}
        return max(gains, key=gains.__getitem__, default=None)

    def with_bad_gradient(self) -> MicroBatch | None:
        """The first after which they were not finite."""
        return next((each for each in self.micro_batches if not math.isfinite(each.norm)), None)

    def told_of(self, micro_batch: MicroBatch) -> ObservedBatch | None:
        """Where the loop tells of a step only once, that is of all its micro-batches."""
        index = micro_batch.observed if len(self.observed) > 1 else 0
        return self.observed[index] if index < len(self.observed) else None

    def describe(self, micro_batch: MicroBatch) -> Trouble:
        """Which one it is."""
        index, count = self.micro_batches.index(micro_batch), len(self.micro_batches)
        if len(self.observed) > 1:
            index = micro_batch.observed
            count = max(len(self.observed), index + 1)
        found: Trouble = {"micro_batch": index, "micro_batches": count}
        if (told := self.told_of(micro_batch)) and told.metadata:
            found["metadata"] = told.metadata[0]
        return found
