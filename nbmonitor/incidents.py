"""Incidents: the NaNs and spikes of a run, and what the monitor reports of their steps."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict

from nbmonitor.records import Entry
from nbmonitor.schema import Kind

IncidentKind = Literal["non_finite", "loss_spike", "gradient_spike"]
_STORED = ("kind", "subject", "message", "micro_batch", "metadata", "rank", "evidence")


class Origin(TypedDict, total=False):
    """Where a NaN or an infinity began. Only `where` is always there."""

    where: Literal[
        "input", "forward", "backward", "loss", "gradient", "parameter", "buffer", "unknown"
    ]
    # The module that made it, or that was given it as an input; the parameter or buffer.
    name: str
    # Of an input, such as "0", "pixel_values" or "0.mask"; "targets" where those spoil the loss.
    argument: str
    # The first bad example of that tensor, and how many there are.
    example: int
    examples: int
    operator: str
    # Of a loss: its value was finite, and its gradient was not.
    in_backward: bool
    # Of a parameter: the step of the last update, whose gradients were finite.
    update_step: int
    # What was sampled at that step and shows it.
    kind: Kind
    tensor: str
    # Why it is "unknown": a clause, such as "the model is sharded, so it cannot run again".
    reason: str


class Trouble(TypedDict, total=False):
    """What one rank saw in a step that looked bad: "trouble" in an "evidence" entry."""

    kind: IncidentKind
    # Counted from 0, and left out where it cannot be told.
    micro_batch: int
    micro_batches: int
    # That micro-batch's own.
    metadata: Any
    rank: int
    origin: Origin
    loss_is_finite: bool
    # Whether an optimizer stepped with non-finite gradients, and whether a GradScaler kept it from.
    applied: bool
    skipped: bool
    # Of a skipped step: batch norm's statistics that its forward pass has ruined all the same.
    ruined_buffers: list[str]
    # Of a gradient spike: the ranks' gradients were averaged, so it may be any one's.
    is_averaged: bool


class KeptStep(Protocol):
    """The user's data of an incident, which only the monitor's process has."""

    @property
    def batch(self) -> Any:
        """The offending batch."""

    def save(self, path: Path, incident: "Incident") -> None:
        """Write all of it."""


@dataclass(frozen=True)
class Incident:
    """A NaN or a spike: when, where it began, in which batch, and the `evidence` for that."""

    step: int
    kind: IncidentKind
    subject: str | None
    message: str
    micro_batch: int | None = None
    metadata: Any = None
    rank: int | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)
    kept: KeptStep | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_entry(cls, entry: Entry) -> "Incident":
        """What an "incident" entry holds. Keys that this version does not know are left out."""
        known = {key: value for key in _STORED if (value := entry.data.get(key)) is not None}
        blank: dict[str, Any] = {"kind": "", "subject": None, "message": ""}
        return cls(entry.step, **(blank | known))

    def to_entry(self) -> Entry:
        """The record of it, which has none of the batch."""
        return Entry(self.step, "incident", {key: getattr(self, key) for key in _STORED})

    @property
    def batch(self) -> Any:
        """The offending batch, in `monitor.incidents` while it is kept. A run file has none."""
        return self.kept.batch if self.kept else None

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the batch, the weights and the random state, for `torch.load`."""
        if self.kept is None:
            raise ValueError(
                f"The batch of step {self.step} is not in memory. Only monitor.incidents has "
                "batches, in the process that trained on them, and only for some incidents."
            )
        self.kept.save(target := Path(path).expanduser(), self)
        return target

    def __str__(self) -> str:
        return f"{self.kind} at step {self.step}: {self.message}"
