"""The listener interface and its events. docs/listeners.md gives their order."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbmonitor.records import Record

if TYPE_CHECKING:
    from torch import Tensor, nn


class Signal(enum.Enum):
    """What a listener may ask of the loop."""

    STOP = "stop"


STOP = Signal.STOP


@dataclass(frozen=True)
class Event:
    """Where the run is. `epoch` is None outside `epochs`; `phase` is "train" or a pass's name."""

    step: int
    epoch: int | None
    phase: str


@dataclass(frozen=True)
class PhaseEndEvent(Event):
    """`results` are a pass's values by series name without the prefix, such as "loss"."""

    seconds: float
    results: Mapping[str, float]


@dataclass(frozen=True)
class EpochEndEvent(Event):
    """`results` are over the epoch's training batches; `loss_curve` has a mean for each epoch."""

    seconds: float
    results: Mapping[str, float]
    loss_curve: Mapping[str, tuple[float, ...]]


@dataclass(frozen=True)
class StepStartEvent(Event):
    """`batch` and `data_wait` (seconds) are None outside `batches`."""

    batch: Any
    data_wait: float | None


@dataclass(frozen=True)
class StepEndEvent(StepStartEvent):
    """`losses` has "total" and each named loss."""

    losses: Mapping[str, float]


@dataclass(frozen=True)
class ModuleStartEvent(Event):
    """A module is about to run."""

    name: str
    module: nn.Module
    inputs: tuple[Any, ...]


@dataclass(frozen=True)
class ModuleEndEvent(ModuleStartEvent):
    """A module has run."""

    outputs: Any


@dataclass(frozen=True)
class ActivationEvent(Event):
    """`value` is detached but shares the output's memory: clone it to keep it."""

    name: str
    value: Tensor


@dataclass(frozen=True)
class UpdateEvent(Event):
    """A parameter's value `before` the optimizer's step, and its real change."""

    name: str
    before: Tensor
    update: Tensor


@dataclass(frozen=True)
class RecordEvent(Event):
    """`record` carries its own steps, which may be behind the event's."""

    record: Record


class Listener:
    """Override the methods that you need. They run on the training thread."""

    phases: Collection[str] | None = None
    """The phases to listen in, such as `("train",)`; None is all."""

    activations: Sequence[str] | None = None
    """Globs over module names that narrow the module and activation events; None is all."""

    tensor_stats_every: int = 0
    """Also get statistics of parameters and gradients at step 1 and every so many steps."""

    def on_phase_start(self, event: Event) -> None:
        """Training, or an evaluation pass, begins."""

    def on_phase_end(self, event: PhaseEndEvent) -> Signal | None:
        """Training, or a pass, has ended. After a pass, return `STOP` to end training."""
        return None

    def on_epoch_start(self, event: Event) -> None:
        """An epoch begins."""

    def on_epoch_end(self, event: EpochEndEvent) -> Signal | None:
        """An epoch has ended. Return `STOP` to end training."""
        return None

    def on_step_start(self, event: StepStartEvent) -> None:
        """A step, or a batch of a pass, begins."""

    def on_step_end(self, event: StepEndEvent) -> None:
        """A step, or a batch of a pass, has ended."""

    def on_module_start(self, event: ModuleStartEvent) -> None:
        """A module is about to run."""

    def on_module_end(self, event: ModuleEndEvent) -> None:
        """A module has run."""

    def on_activation(self, event: ActivationEvent) -> None:
        """A module has produced a floating-point tensor."""

    def on_update(self, event: UpdateEvent) -> None:
        """An optimizer has changed a parameter."""

    def on_record(self, event: RecordEvent) -> None:
        """Something was recorded."""
