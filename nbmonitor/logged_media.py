"""What a run has under one media name, by step."""

from collections.abc import Iterator, Mapping
from typing import Any

from nbmonitor.media import decode
from nbmonitor.store.reader import RunReader
from nbmonitor.text import counted


class LoggedMedia(Mapping[int, Any]):
    """The steps are those that the file had when this was made. Each value is read when used."""

    def __init__(self, reader: RunReader, name: str, *, superseded: bool) -> None:
        self._reader, self._name, self._superseded = reader, name, superseded
        self._rows: dict[int, list[int]] = {}
        if index := reader.media_index(superseded=superseded).get(name):
            for row, step in sorted(
                zip(index.rows.tolist(), index.steps.tolist(), strict=True),
                key=lambda pair: pair[::-1],
            ):
                self._rows.setdefault(step, []).append(row)

    def __getitem__(self, step: int) -> Any:
        if step not in self:
            raise KeyError(f"{self._name!r} has nothing at step {step!r}. It has {self._extent()}.")
        values = list(map(decode, self._reader.media(self._rows[step])))
        return values if self._superseded else values[0]

    def __contains__(self, step: object) -> bool:
        return step in self._rows

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<Media {self._name!r}: {self._extent()}>"

    def _extent(self) -> str:
        span = f", from {min(self):,} to {max(self):,}" if self else ""
        return counted(len(self), "step") + span
