"""What the open step, or an open pass, has observed so far."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, SupportsFloat, TypeVar

from nbmonitor.json_values import TooLargeError, to_json
from nbmonitor.records import MAX_METADATA_BYTES
from nbmonitor.session.losses import Batch, mean_losses

Metrics = TypeVar("Metrics")


@dataclass
class Phase(Generic[Metrics]):
    """`batch` is the loader's latest. Listeners have heard of its start if it is `announced`."""

    name: str
    metrics: Metrics
    batches: list[Batch] = field(default_factory=list)
    metadata: list[Any] = field(default_factory=list)
    logged: dict[str, list[SupportsFloat]] = field(default_factory=dict)
    batch: Any = None
    data_wait: float | None = None
    fetched: bool = False
    announced: bool = False

    def clear_step(self) -> None:
        """Forget the open step."""
        self.batches, self.metadata, self.batch, self.data_wait = [], [], None, None
        self.fetched = self.announced = False


class LazyLosses(Mapping[str, float]):
    """A step's losses. Only a listener that reads them waits for the device."""

    def __init__(self, batches: list[Batch], events: list[Any]) -> None:
        self._batches, self._events = batches, events

    @functools.cached_property
    def _losses(self) -> dict[str, float]:
        for event in self._events:
            event.synchronize()
        return mean_losses(self._batches)

    def __getitem__(self, name: str) -> float:
        return self._losses[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._losses)

    def __len__(self) -> int:
        return len(self._losses)

    def __repr__(self) -> str:
        return repr(self._losses)


def plain_metadata(metadata: Any) -> Any:
    """What identifies a batch, in JSON types."""
    try:
        return to_json(metadata, MAX_METADATA_BYTES)
    except TooLargeError:
        raise ValueError(
            f"metadata is too large as JSON: the limit is {MAX_METADATA_BYTES:,} bytes. "
            "Pass what identifies the examples, not the examples."
        ) from None
