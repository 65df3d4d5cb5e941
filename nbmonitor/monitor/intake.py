"""Takes in the batches and logged values of a step or a pass."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbmonitor.capture.batch import (
    Counts,
    Value,
    leading_size,
    read_batch_size,
    read_losses,
    read_number,
)
from nbmonitor.capture.pile import Pile, Scored
from nbmonitor.monitor.context import Context
from nbmonitor.monitor.series import TooManySeriesError, check_name, chosen_in
from nbmonitor.monitor.tally import Tally, loss_result_name, metric_result_name
from nbmonitor.records import MAX_METADATA_BYTES
from nbmonitor.text import to_json


@dataclass
class Stage:
    """Training, or one pass: what it has observed, and the batch that `batches` gave it."""

    name: str
    tally: Tally = field(default_factory=Tally)
    # Not yet in the tally's counts: see `Intake.settle`.
    pile: Pile = field(default_factory=Pile)
    metadata: list[Any] = field(default_factory=list)
    logged: dict[str, Value] = field(default_factory=dict)
    batch: Any = None
    data_wait: float | None = None
    announced: bool = False
    claimed_losses: set[str] = field(default_factory=set)
    claimed_heads: set[str] = field(default_factory=set)


class Intake:
    """A bad part of a batch raises in the first step; later it is left out, and the rest kept."""

    def __init__(self, context: Context) -> None:
        self._context, self._problems = context, context.problems

    def observe(
        self,
        stage: Stage,
        loss: Any,
        outputs: Any,
        targets: Any,
        mask: Any,
        batch_size: Any,
        metadata: Any,
    ) -> None:
        """Add a batch to the stage. If this raises, nothing has been added."""
        context = self._context
        losses: Mapping[str, Value] = {}
        size: Value | None = None
        counts = None
        if loss is not None:
            try:
                losses = self._losses(stage, loss)
            except Exception as error:
                self._problems.misuse("the loss", error)
        if (outputs is not None or targets is not None) and self._scores(stage, targets):
            try:
                counts = self._count_or_keep(stage, Scored(outputs, targets, mask))
            except Exception as error:
                self._problems.misuse("metrics", error)
        if (
            batch_size is not None
            or targets is not None
            or stage.batch is not None
            or outputs is not None
        ):
            try:
                size = self._size(batch_size, targets, outputs, stage.batch)
            except Exception as error:
                self._problems.misuse("the batch size", error)
        if metadata is not None:
            self.add_metadata(stage, metadata)
        stage.tally.batches.append((losses, size))
        if counts:
            context.heads.add(stage.tally.counts, counts)

    def settle(self, stage: Stage) -> None:
        """Bring the stage's counts up to date with its pile."""
        if not stage.pile.steps:
            return
        heads = self._context.heads
        try:
            counts = heads.count(*stage.pile.joined(), check=False)
        except Exception:
            # One by one, so that only the bad batches are left out.
            for step, batch in stage.pile.take():
                try:
                    heads.add(stage.tally.counts, heads.count(*batch, check=False))
                except Exception as error:
                    self._problems.fault("metrics", error, step)
        else:
            stage.pile.take()
            with self._problems.guard("metrics"):
                heads.add(stage.tally.counts, counts)

    def take_counts(self, stage: Stage) -> Counts:
        """All of the stage's counts, which then start again."""
        self.settle(stage)
        counts, stage.tally.counts = stage.tally.counts, {}
        return counts

    def add_metadata(self, stage: Stage, metadata: Any) -> None:
        """Keep what identifies a training batch."""
        if metadata is not None and stage.name == "train":
            try:
                stage.metadata.append(_plain_metadata(metadata))
            except Exception as error:
                self._problems.misuse("batch metadata", error)

    def read_logged(self, values: Any, prefix: str) -> dict[str, Value]:
        """The user's good values, by name without the prefix."""
        step = self._context.position.logging_step
        if not isinstance(values, Mapping):
            advice = f"log takes a dict of values by name, not {type(values).__name__}."
            self._problems.misuse("logged values", TypeError(advice), step)
            return {}
        good = {}
        for name, value in values.items():
            try:
                number = read_number(f"log: {name!r}", value, self._context.transfers)
                self._context.names.check_logged(prefix + check_name("log", name))
                good[name] = number
            except Exception as error:
                self._problems.misuse("logged values", error, step)
        return good

    def _scores(self, stage: Stage, targets: Any) -> bool:
        if stage.name == "train":
            return bool(self._context.options.every.metrics)
        # A prediction pass has outputs and no targets.
        return targets is not None

    def _count_or_keep(self, stage: Stage, batch: Scored) -> Counts | None:
        heads, strict = self._context.heads, self._problems.strict
        if not strict and stage.pile.add(self._context.position.open_step, batch):
            return None
        self.settle(stage)
        counts = heads.count(*batch, check=strict)
        if not stage.claimed_heads.issuperset(counts):
            self._claim_metrics(stage, counts)
        if "" in counts:
            stage.pile.expect(batch, heads.scorers[""].layout.axis)
        return counts

    def _losses(self, stage: Stage, loss: Any) -> Mapping[str, Value]:
        transfers = self._context.transfers
        losses = read_losses(loss, transfers)
        if stage.claimed_losses.issuperset(losses):
            return losses
        self._claim_loss(stage, "total")
        try:
            for name in losses:
                self._claim_loss(stage, check_name("loss", name))
        except TooManySeriesError as error:
            self._problems.misuse("a named loss", error)
            total = {} if "total" in losses else read_losses(sum(loss.values()), transfers)
            return total | {name: losses[name] for name in losses if name in stage.claimed_losses}
        return losses

    def _claim_loss(self, stage: Stage, name: str) -> None:
        result = loss_result_name(name)
        training = (f"train_epoch/{result}", f"loss/{name}")
        self._context.names.claim(
            training if stage.name == "train" else (f"{stage.name}/{result}",),
            chosen_in(stage.name) if name == "total" else "named losses and heads",
        )
        stage.claimed_losses.add(name)

    def _claim_metrics(self, stage: Stage, counts: Counts) -> None:
        for head in counts:
            names = (
                f"{phase}/{metric_result_name(head, metric)}"
                for phase in (("train", "train_epoch") if stage.name == "train" else (stage.name,))
                for metric in self._context.heads.scorers[head].options.metric_names
            )
            chosen = "named losses and heads" if head else chosen_in(stage.name)
            self._context.names.claim(names, chosen)
        stage.claimed_heads.update(counts)

    def _size(self, given: Any, *holders: Any) -> Value | None:
        if given is not None:
            return read_batch_size(given, self._context.transfers)
        for holder in holders:
            if (size := leading_size(holder)) is not None:
                return size
        return None


def _plain_metadata(metadata: Any) -> Any:
    plain = to_json(metadata)
    if (size := len(json.dumps(plain))) > MAX_METADATA_BYTES:
        raise ValueError(
            f"metadata takes {size:,} bytes as JSON, and the limit is {MAX_METADATA_BYTES:,}. "
            "Pass what identifies the examples, not the examples."
        )
    return plain
