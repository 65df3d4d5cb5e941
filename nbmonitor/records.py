"""What a run is made of: frozen values over numpy, shared by the file, the views and listeners."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmonitor.schema import STATISTICS, Kind

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

Status = Literal["running", "finished", "interrupted", "failed", "killed"]
Severity = Literal["error", "warning", "note"]
Topic = Literal[
    "session",
    "model",
    "status",
    "progress",
    "gap",
    "label",
    "confusion",
    "batch",
    "profile",
    "evidence",
    "weights",
    "logits",
    "series",
    "incident",
]

NO_EPOCH = -1
# In `LayerNorms`, where a parameter has no norm. An unmeasured one's optimizer did not step.
NO_GRADIENT, FROZEN, UNMEASURED = -1.0, -2.0, -3.0

# Limits, far above real use. They keep a runaway loop from filling the file or the page.
MAX_SERIES = 2_000
MAX_NAME_LENGTH = 1_000
MAX_BINS = 1_024
MAX_CONFIG_BYTES = 1_000_000
MAX_METADATA_BYTES = 1_000_000


class Points(NamedTuple):
    """Values of one series, at strictly ascending steps."""

    steps: Ints
    values: Floats


@dataclass(frozen=True, eq=False)
class Clock:
    """When steps finished: Unix time, and the epoch (`NO_EPOCH` outside `epochs`)."""

    steps: Ints
    times: Floats
    epochs: Ints


@dataclass(frozen=True, eq=False)
class Scalars:
    """New points of some series. A point supersedes an earlier one of its name and step."""

    series: Mapping[str, Points]


@dataclass(frozen=True, eq=False)
class TensorStats:
    """Tensors of one kind at one step, a row for each name.

    `values` has the columns `STATISTICS[kind]`. `counts` has a column for each histogram bin,
    between the row's `histogram_edges`, and no columns where only statistics were taken.
    """

    step: int
    kind: Kind
    names: tuple[str, ...]
    values: Floats
    counts: Ints

    def column(self, statistic: str) -> Floats:
        """One statistic of every tensor."""
        return self.values[:, STATISTICS[self.kind].index(statistic)]


@dataclass(frozen=True, eq=False)
class LayerNorms:
    """Each parameter's gradient norm, unscaled and before clipping: a row for each of `steps`.

    Steps ascend strictly. NaN and infinity are the gradient's own, and a negative value is
    `NO_GRADIENT`, `FROZEN` or `UNMEASURED`.
    """

    steps: Ints
    names: tuple[str, ...]
    values: NDArray[np.float32]


@dataclass(frozen=True)
class Entry:
    """A fact that is not a number, as JSON values. docs/file-format.md lists each topic's keys."""

    step: int
    topic: Topic
    data: Mapping[str, Any]


@dataclass(frozen=True)
class Finding:
    """Something wrong with the training: what, where, since when, and what to try."""

    rule: str
    severity: Severity
    step: int
    subject: str | None
    message: str
    advice: str

    def __str__(self) -> str:
        return f"{self.severity} at step {self.step} ({self.rule}): {self.message} {self.advice}"


Record = Clock | Scalars | TensorStats | LayerNorms | Entry | Finding


def histogram_edges(low: Floats, high: Floats, bins: int) -> Floats:
    """Equal bins from each minimum to its maximum, one row of `bins + 1` edges for each.

    As in `numpy.histogram`, a constant tensor's range is widened by 0.5 each way. A tensor with
    no finite value has NaN edges.
    """
    pad = np.where(low == high, 0.5, 0.0)
    # Halved where the range would overflow float64. That is exact, so no edge moves.
    unit = np.where(np.maximum(np.abs(low), np.abs(high)) > 1e300, 0.5, 1.0)[..., None]
    first, last = (low - pad)[..., None] * unit, (high + pad)[..., None] * unit
    edges = np.arange(bins + 1) * ((last - first) / max(bins, 1)) + first
    edges[..., -1:] = last
    return np.asarray(edges / unit, dtype=np.float64)
