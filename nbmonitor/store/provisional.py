"""The writer of a model that comes back to its run with other weights, such as its best ones.

If it only runs passes, they belong to that run. If it trains, it starts a new one. `watch` cannot
know which, so the records wait for the first sign.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbmonitor import schema
from nbmonitor.records import NO_EPOCH, Entry, Finding, Media, Points, Record, Scalars
from nbmonitor.schema import SeriesInfo
from nbmonitor.store.writer import RunWriter

_PASS_TOPICS = ("confusion", "evaluation", "gap", "label")


class ProvisionalWriter:
    """Looks like the writer of a new run. `earlier` has the run that is there, open at its end.

    `weights_step` is the step that had these weights, if that is known. A pass that would add to
    a series that is `guarded` may be a new run's baseline, so it is held back for longer. One
    that is among the earlier run's `curves` gets another name there.
    """

    def __init__(
        self,
        earlier: RunWriter,
        open_new: Callable[[], RunWriter],
        *,
        run_id: str,
        first_step: int,
        weights_step: int | None,
        guarded: Callable[[str], bool] | None,
        curves: Collection[str | None],
    ) -> None:
        self.continued, self.last_step, self.last_epoch = False, first_step, NO_EPOCH
        self._writer, self._new_id = earlier, run_id
        self._open_new: Callable[[], RunWriter] | None = open_new
        self._weights_step, self._guarded, self._curves = weights_step, guarded, curves
        # All that a new run would hold. None once it does.
        self._records: list[Record] | None = []
        self._held: list[Record] = []
        self._labelled: set[str] = set()
        self._schema: dict[str, SeriesInfo] = {}
        self._collect: Callable[[], None] | None = None

    @property
    def path(self) -> Path:
        """Where the run is now."""
        return self._writer.path

    @property
    def run_id(self) -> str:
        """The new run's, whether or not it has begun."""
        return self._writer.run_id if self._records is None else self._new_id

    @property
    def is_saved(self) -> bool:
        """Whether the disk has taken all that was written."""
        return not self._held and self._writer.is_saved

    @property
    def has_begun(self) -> bool:
        """Whether the records have turned out to be a new run's."""
        return self._records is None

    def start(self, collect: Callable[[], None]) -> None:
        """The records so far describe the session. From here on they come from passes."""
        self._collect = collect
        self._writer.start(collect)

    def write(self, record: Record) -> None:
        """Queue a record. The caller lets one thread at a time do this, or `begin_run`."""
        if self._records is None:
            self._writer.write(record)
            return
        self._records.append(record)
        if isinstance(record, Entry) and record.topic == "series":
            self._schema.update(schema.from_entry(record.data))
        elif self._collect is not None:
            names = record.series if isinstance(record, Scalars) else ()
            self._held.append(record)
            # What has steps of its own could replace the earlier run's.
            is_own = getattr(record, "own_steps", False) or getattr(record, "times", None)
            is_guarded = (is_own and self._guarded) or any(map(self._is_guarded, names))
            if len(self._held) == 1 and not is_guarded:
                self._add_passes()

    def leave_earlier(self) -> bool:
        """The model trains. Returns whether `begin_run` has yet to be called."""
        if self._records is not None:
            self._writer.close()
        return self._records is not None

    def begin_run(self) -> None:
        """Set the earlier run aside, and record a new one."""
        records, self._records, self._held = self._records or [], None, []
        assert self._open_new is not None
        self._writer = self._open_new()
        for record in records:
            self._writer.write(record)
        if self._collect is not None:
            self._writer.start(self._collect)

    @property
    def is_in_doubt(self) -> bool:
        """Whether a pass is held back, and nothing shows that its weights are the earlier run's."""
        return bool(self._held) and self._weights_step is None

    def flush(self) -> None:
        """Return once all that was written is committed."""
        self._add_passes()
        self._writer.flush()

    def flush_soon(self) -> bool:
        """Bring the next commit forward, once it is known whose the records are."""
        return self._records is None and self._writer.flush_soon()

    def restore_if_deleted(self, *, if_stepped_since: bool = False) -> None:
        """The next flush brings back a deleted file."""
        self._writer.restore_if_deleted(if_stepped_since=if_stepped_since)

    def note_pass(self) -> None:
        """A pass has ended now."""
        self._writer.note_pass()

    def take_problems(self) -> list[str]:
        """What the user should be warned of, each returned once."""
        return self._writer.take_problems()

    def close(self) -> None:
        """Flush, end the thread and unlock."""
        self._add_passes()
        # A closed monitor keeps its writer, and these two would keep the model.
        self._open_new = self._collect = None
        self._writer.close()

    def _info(self, name: str) -> SeriesInfo:
        """Only another rank may have described it."""
        return self._schema.get(name) or schema.other_series(name)

    def _is_guarded(self, name: str) -> bool:
        return bool(self._guarded and self._info(name).role != "system" and self._guarded(name))

    def _add_passes(self) -> None:
        held, self._held, step = self._held, [], self._writer.last_step
        for record in held:
            if isinstance(record, Scalars) and record.times:
                described = schema.to_entry(map(self._info, record.series))
                self._writer.write(Entry(0, "series", described))
                self._writer.write(record)
            elif isinstance(record, Media):
                self._writer.write(record if record.own_steps else replace(record, step=step))
            elif isinstance(record, Scalars):
                self._add_results(record, step)
            elif isinstance(record, Finding) or (
                isinstance(record, Entry) and record.topic in _PASS_TOPICS
            ):
                phase = record.data.get("phase") if isinstance(record, Entry) else None
                if (
                    isinstance(record, Entry)
                    and phase in self._curves
                    and self._weights_step != step
                ):
                    record = Entry(
                        step,
                        record.topic,
                        {**record.data, "phase": schema.restored_name(str(phase))},
                    )
                self._writer.write(replace(record, step=step))

    def _add_results(self, record: Scalars, step: int) -> None:
        known = self._weights_step
        described, results = [], {}
        for name, points in record.series.items():
            if (info := self._info(name)).role == "system":
                continue
            if info.phase and info.phase in self._curves and known != step:
                phase = schema.restored_name(info.phase)
                info = info._replace(name=f"{phase}/{info.quantity}", phase=phase)
            described.append(info)
            results[info.name] = Points(np.array([step]), points.values[-1:])
        if described:
            self._writer.write(Entry(0, "series", schema.to_entry(described)))
        self._writer.write(Scalars(results))
        whose = "weights loaded after training" if known is None else f"the weights of step {known}"
        for about in {
            info.phase or info.name.partition("/")[0] for info in described
        } - self._labelled:
            self._labelled.add(about)
            data = {"about": about, "text": f"at step {step}: {whose}"}
            self._writer.write(Entry(step, "label", data))
