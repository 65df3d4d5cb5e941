"""A line for each run of a cell that trains many."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from nbmonitor.redaction import short_path
from nbmonitor.store.names import moved_to
from nbmonitor.text import counted
from nbmonitor.view.digest import as_html, table
from nbmonitor.view.history import History

_MAX_ROWS, _MAX_ERROR_LENGTH = 200, 80


class _Row(NamedTuple):
    path: Path
    cells: tuple[str, ...]


class SweepTable:
    """Keeps the latest rows, and nothing else of their runs."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = {}
        self._dropped = 0

    def note(self, run_id: str, path: Path, history: History) -> None:
        """Add a run, or bring its row up to date."""
        if (known := self._rows.get(run_id)) is None:
            # The runs of a sweep may all be given one path, and each sets the last aside.
            for other, row in self._rows.items():
                if row.path == path:
                    self._rows[other] = row._replace(path=moved_to(path, other) or path)
        self._rows[run_id] = _Row(known.path if known else path, _cells(history))
        if len(self._rows) > _MAX_ROWS:
            del self._rows[next(iter(self._rows))]
            self._dropped += 1

    def html(self, *, is_final: bool) -> str:
        """A page that is reloaded in mid-cell gets no more updates, so the table is dated."""
        rows = list(self._rows.values())[::-1]
        heading = ("Run", "Status", "Steps", "Goal", "Best", "At step")
        lines = table([heading, *((short_path(row.path), *row.cells) for row in rows)])
        count = counted(len(rows) + self._dropped, "run")
        order = f"the last {len(rows)} are listed" if self._dropped else "the latest first"
        ways = f"Open one with {_call('open_run', rows[0].path)}"
        if len({row.path.anchor for row in rows}) == 1:
            folder = Path(os.path.commonpath([row.path.parent for row in rows]))
            ways += f", or rank them with {_call('compare', folder)}"
        box = '<div style="max-height: 260px; width: fit-content; overflow: auto">'
        when = caveat = ""
        if not is_final:
            when = f" as of {datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
            caveat = (
                "<div>The cell was still running then. After a page reload this table stays as it"
                " is, but those calls read the files as they are now.</div>"
            )
        return f"<div><b>{count}</b>{when}, {order}. {ways}.</div>{caveat}{box}{lines}</div>"


def _call(function: str, path: Path) -> str:
    argument = json.dumps(short_path(path), ensure_ascii=False)
    return f"<code>{as_html(f'nbmonitor.{function}({argument})')}</code>"


def _cells(history: History) -> tuple[str, ...]:
    summary, standing = history.summary(), history.goal.standing()
    status, error = summary["status"], str(summary["error"] or "")[:_MAX_ERROR_LENGTH]
    result = ["", "", ""]
    if history.ends_in_nan:
        status += ", in NaN"
    if standing and standing.best:
        result = [standing.goal.series, f"{standing.best.value:.4g}", f"{standing.best.step:,}"]
    elif standing:
        result[:2] = (
            standing.goal.series,
            "" if standing.latest is None else f"{standing.latest:.4g}",
        )
    return f"{status}: {error}" if error else status, f"{summary['step']:,}", *result
