"""The feed of a view: which frames it is sent, and when.

Each frame replaces the one before it under its name, so the latest frames are the whole state and
a view that opens late misses nothing. Series travel as a `base`, which is seldom sent, and a small
`tail` of the points since. The base describes the series, and the tail those that have changed.
The layer norms have a base and a tail of their own, and media_feed.py and evaluation_feed.py
have the frames of media and of passes.
"""

from collections.abc import Callable
from time import monotonic

from nbmonitor.view import wire, wire_schema
from nbmonitor.view.evaluation_feed import PASS_FRAMES, EvaluationFeed
from nbmonitor.view.history import History
from nbmonitor.view.layer_columns import NO_COLUMNS, join, pack_columns
from nbmonitor.view.layer_history import LayerHistory
from nbmonitor.view.media_feed import MEDIA_FRAMES, MediaFeed
from nbmonitor.view.tensor_frames import pack_latest, pack_past
from nbmonitor.view.thinning import EMPTY, is_thinned, merge, pack_table, thin

# After a frame is sent, its name rests for as long as it takes at this many bytes a second.
_RATES = {
    "base": 70_000,
    "tail": 70_000,
    "norms": 15_000,
    "norms_tail": 25_000,
    "past": 50_000,
    "latest": 50_000,
    "notes": 15_000,
    "structure": 15_000,
}
FRAMES = (*_RATES, *PASS_FRAMES, *MEDIA_FRAMES)
# Tensors take longer to pack than their size suggests, and change slowly to the eye.
_LEAST_REST = {"norms": 3.0, "past": 3.0, "latest": 0.9, "norms_tail": 0.45}
_TAIL_POINTS = 800
# While the base rests, the tail of a run that is whole may grow to this before it is thinned.
_WHOLE_TAIL_POINTS = 3_200
_TAIL_CELLS = 12_000
_URGENT_INCIDENTS = 8


class _NormsFeed:
    """The layer norms' two frames. The tail names only the parameters that the base lacks."""

    def __init__(self, layers: LayerHistory) -> None:
        self._layers = layers
        self._base_names = 0
        self._tail = NO_COLUMNS
        self._step = self._sent_step = -1

    def frames(self, due: set[str]) -> dict[str, bytes]:
        layers, frames = self._layers, {}
        if layers.last_step == self._sent_step:
            return {}
        blocks = layers.after(self._step) if self._base_names else None
        tail = join([self._tail, *(blocks or ())])
        if "norms" in due and (blocks is None or 2 * tail.values.size > _TAIL_CELLS):
            frames["norms"], self._base_names = layers.pack(), len(layers.numbers)
            blocks, tail = [], NO_COLUMNS
        if blocks is None:
            return {}
        self._tail, self._step = tail, layers.last_step
        if frames or "norms_tail" in due:
            self._tail, self._sent_step = layers.thin(tail, _TAIL_CELLS), self._step
            names = list(layers.numbers)[self._base_names :]
            frames["norms_tail"] = pack_columns(self._tail, names, _TAIL_CELLS)
        return frames


class Feed:
    """The frames that bring one publisher, or one saved copy, up to date with a history.

    Frames rest `slowdown` times as long.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self.slowdown = 1.0
        self._clock = self._read_at = monotonic()
        self._rests_until = dict.fromkeys(_RATES, float("-inf"))
        self._sent: dict[str, object] = {}
        self._batch_count = self._incidents_seen = 0
        self._tail, self._tail_room = EMPTY, _TAIL_POINTS
        self._norms = _NormsFeed(history.layers)
        self._media = MediaFeed(history.media)
        self._passes = EvaluationFeed(history.passes)
        self._schema_revision = 0
        self._schema: dict[str, wire_schema.Fields] = {}
        self._base_schema: dict[str, wire_schema.Fields] = {}

    def frames(self, *, force: bool = False) -> dict[str, bytes]:
        """The frames that have changed and are due; with `force`, all that have changed."""
        frames, now = self.numbers(force=force), self._now()
        return frames | self._passes.frames(now, force=force) | self._media.frames(now, force=force)

    def numbers(self, *, force: bool) -> dict[str, bytes]:
        """The same, without the media and the passes."""
        history, now = self._history, self._now()
        due = {name for name, until in self._rests_until.items() if force or now >= until}
        # Show must find an incident's sample, which a later one has replaced as the latest.
        if self._incidents_seen < (count := min(history.info.incidents.count, _URGENT_INCIDENTS)):
            self._incidents_seen, due = count, due | {"past", "notes"}
        frames = self._series(due) | self._norms.frames(due)
        others: dict[str, tuple[int, Callable[[], bytes]]] = {
            "structure": (history.info.structure_revision, history.pack_structure),
            "notes": (history.info.notes_revision, lambda: wire.pack(history.info.notes())),
            "latest": (history.tensors.revision, lambda: pack_latest(history.tensors)),
            "past": (history.tensors.revision, lambda: pack_past(history.tensors)),
        }
        for name, (revision, pack) in others.items():
            if name in due and self._sent.get(name) != revision:
                frames[name], self._sent[name] = pack(), revision
        for name, frame in frames.items():
            least = _LEAST_REST.get(name, 0) if history.tensors.revision else 0
            self._rests_until[name] = now + max(len(frame) / _RATES[name], least)
        return frames

    def _now(self) -> float:
        before, self._read_at = self._read_at, monotonic()
        self._clock += (self._read_at - before) / self.slowdown
        return self._clock

    def _series(self, due: set[str]) -> dict[str, bytes]:
        series = self._history.series
        batches = series.since(self._batch_count) if "base" in self._sent else None
        tail = merge([self._tail, *(batches or ())])
        frames = {}
        if self._schema_revision != series.schema_revision:
            self._schema = {name: wire_schema.fields_of(it) for name, it in series.schema.items()}
            self._schema_revision = series.schema_revision
        if "base" in due and (batches is None or tail.size > _TAIL_POINTS or is_thinned(tail)):
            self._sent["base"], batches, tail = series.batch_count, [], EMPTY
            self._base_schema, schema = self._schema, self._schema_changes({})
            frames["base"] = pack_table(series.table(), series.wire_names, schema=schema)
            self._tail_room = _TAIL_POINTS if is_thinned(series.table()) else _WHOLE_TAIL_POINTS
        if batches is None:
            return frames
        self._tail, self._batch_count = thin(tail, self._tail_room), series.batch_count
        summary = self._history.summary()
        state = (series.batch_count, series.schema_revision, summary)
        if frames or ("tail" in due and self._sent.get("tail") != state):
            self._sent["tail"] = state
            schema = self._schema_changes(self._base_schema)
            frames["tail"] = pack_table(
                self._tail, series.wire_names, summary=summary, schema=schema
            )
        return frames

    def _schema_changes(self, known: dict[str, wire_schema.Fields]) -> list[dict[str, object]]:
        return wire_schema.to_json(
            (name, fields) for name, fields in self._schema.items() if fields != known.get(name, ())
        )
