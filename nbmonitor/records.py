"""What a run is made of: frozen values over numpy, shared by the file, the views and listeners."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    "evaluation",
    "batch",
    "profile",
    "evidence",
    "weights",
    "logits",
    "series",
    "incident",
    "config",
]
# docs/file-format.md gives the encoding of each.
MediaKind = Literal["image", "video", "audio", "text", "table", "histogram", "arrays"]

NO_EPOCH = -1
# In `LayerNorms`, where a parameter has no norm. An unmeasured one's optimizer did not step.
NO_GRADIENT, FROZEN, UNMEASURED = -1.0, -2.0, -3.0

# Limits, far above real use. They keep a runaway loop from filling the file or the page.
MAX_SERIES = 2_000
MAX_NAME_LENGTH = 1_000
MAX_BINS = 1_024
MAX_CONFIG_BYTES = 1_000_000
MAX_METADATA_BYTES = 1_000_000
MAX_MEDIA_BYTES = 500_000_000
# Either side of 0. A page's numbers are exact up to here.
MAX_STEP = 2**53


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
    """New points of some series. A point supersedes an earlier one of its name and step.

    A series with `times` is at the user's own steps, which may lie before its earlier ones, and
    has a Unix time for each point. `superseded` are values, in any order, that these replaced
    before any record held them.
    """

    series: Mapping[str, Points]
    times: Mapping[str, Floats] = field(default_factory=dict)
    superseded: Mapping[str, Points] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Media:
    """A logged value that is not a number, encoded. It supersedes one of its name and step.

    `details` are JSON values, such as a caption. With `own_steps`, the user chose the step.
    """

    name: str
    step: int
    time: float
    kind: MediaKind
    data: bytes
    details: Mapping[str, Any] = field(default_factory=dict)
    own_steps: bool = False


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


Record = Clock | Scalars | Media | TensorStats | LayerNorms | Entry | Finding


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
