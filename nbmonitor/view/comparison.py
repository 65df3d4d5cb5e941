"""The comparison of several runs, as a table and a page."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbmonitor import signals
from nbmonitor.errors import unknown_name
from nbmonitor.hosts import running_marimo
from nbmonitor.json_values import is_long_integer, to_json
from nbmonitor.store.exports import destination, exporting
from nbmonitor.text import counted
from nbmonitor.view import wire
from nbmonitor.view.comparison_frames import index_of, pack_runs
from nbmonitor.view.digest import table
from nbmonitor.view.overlay import TOTAL_POINTS, pack_groups
from nbmonitor.view.page import embed, whole_page
from nbmonitor.view.results import (
    Measure,
    RunResult,
    differing_keys,
    direction,
    identity,
    joint_schema,
    measures_of,
    names_of,
    ranking_of,
    results_of,
)
from nbmonitor.view.tracked_run import TrackedRun

if TYPE_CHECKING:
    import pandas as pd

    from nbmonitor.store.reader import RunReader


class _Group(NamedTuple):
    value: Any
    members: list[RunResult]

    def summary(self, measure: Measure) -> tuple[float, float] | None:
        """The mean and sample standard deviation over the members that have the measure."""
        values = [member.values[measure] for member in self.members if measure in member.values]
        if not values:
            return None
        with np.errstate(all="ignore"):
            spread = np.std(values, ddof=1) if len(values) > 1 else math.nan
            return float(np.mean(values)), float(spread)


class Comparison:
    """Runs overlaid, under a table of their results and the config values that differ.

    Show it as a cell's value. The best run comes first: the one with the lowest validation loss
    or, without one, the lowest training loss.
    """

    def __init__(self, readers: Sequence[RunReader], *, group_by: str | None = None) -> None:
        if not readers:
            raise ValueError("A comparison needs at least one run.")
        if not isinstance(group_by, str | None):
            raise TypeError(f'group_by takes one config key, such as "lr", not {group_by!r}.')
        self._runs = [TrackedRun(reader, TOTAL_POINTS // len(readers)) for reader in readers]
        self._schema = joint_schema(self._runs)
        self._results = results_of(self._runs, names_of(readers), self._schema)
        self._keys = differing_keys(self._results)
        self._measures = measures_of(self._results, self._schema)
        self._ranking = ranking_of(self._measures, self._schema)
        self._group_by = group_by
        self._groups = [] if group_by is None else _groups(self._results, group_by)

    def to_pandas(self, *, grouped: bool = False) -> pd.DataFrame:
        """The table, best first, with a row for each run.

        The columns are `status`, `steps`, each config key that differs, and `best <series>` and
        `final <series>`. With `grouped`, a row is a value of `group_by`, and holds the number of
        `runs` and each result's mean, with its standard deviation under `<column> std`.
        """
        table = self._group_table() if grouped else self._run_table()
        if self._ranking is None:
            return table
        ascending = direction(self._schema[self._ranking.series]) < 0
        return table.sort_values(str(self._ranking), ascending=ascending, kind="stable")

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the comparison as one page that needs no network. Returns its path."""
        target = destination(path, "comparison.html")
        with exporting(target) as page:
            page.write(whole_page("Comparison", self._fragment()))
        return target

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {"text/html": self._fragment(), "text/plain": repr(self)}

    def _display_(self) -> object:
        """marimo runs an output's script only in a frame."""
        page, marimo = whole_page("Comparison", self._fragment()), running_marimo()
        return marimo.iframe(page, height="720px") if marimo else repr(self)

    def __repr__(self) -> str:
        grouping = "" if self._group_by is None else f", grouped by {self._group_by!r}"
        return f"<Comparison of {counted(len(self._results), 'run')}{grouping}>"

    def _run_table(self) -> pd.DataFrame:
        with signals.deferred():
            import pandas as pd

        results = self._results
        values = {
            str(measure): [result.values.get(measure, math.nan) for result in results]
            for measure in self._measures
        }
        columns: dict[str, Any] = {
            "status": [result.status for result in results],
            "steps": [result.steps for result in results],
        }
        for key in self._keys:
            title = key
            while title in columns or title in values:
                title = f"config.{title}"
            columns[title] = _column([result.config.get(key) for result in results])
        index = pd.Index([result.name for result in results], name="run")
        return pd.DataFrame(columns | values, index=index)

    def _group_table(self) -> pd.DataFrame:
        with signals.deferred():
            import pandas as pd

        if self._group_by is None:
            raise ValueError('grouped=True needs groups, as in compare("runs/", group_by="lr").')
        columns: dict[str, Any] = {"runs": [len(group.members) for group in self._groups]}
        for measure in self._measures:
            summaries = [group.summary(measure) or (math.nan, math.nan) for group in self._groups]
            columns[str(measure)], columns[f"{measure} std"] = zip(*summaries, strict=True)
        values = pd.Series(_column([group.value for group in self._groups]), name=self._group_by)
        return pd.DataFrame(columns, index=pd.Index(values))

    def _fragment(self) -> str:
        groups = [
            {
                "value": group.value,
                "members": [self._results.index(member) for member in group.members],
                "summaries": to_json([group.summary(measure) for measure in self._measures]),
            }
            for group in self._groups
        ]
        ids = list(map(str, range(len(self._runs))))
        data = index_of(dict(zip(ids, self._results, strict=True)), self._schema)
        data |= {"groupBy": self._group_by, "groups": groups}
        budget = TOTAL_POINTS // (len(ids) + 3 * len(groups))
        for run in self._runs:
            run.curves.fit(budget)
        members = [[member.reader for member in group.members] for group in self._groups]
        curves = pack_runs(dict(zip(ids, self._runs, strict=True)), self._schema)
        curves |= pack_groups(members, budget)
        return embed(wire.nest(data, curves), self._digest())

    def _digest(self) -> str:
        results = self.to_pandas().reset_index(allow_duplicates=True)
        rows = (
            [f"{value:.6g}" if isinstance(value, float) else value for value in row]
            for row in results.itertuples(index=False, name=None)
        )
        return table([list(results.columns), *rows])


def _column(values: list[Any]) -> Any:
    """Beside None or a float, pandas would round a long integer to a float."""
    if any(map(is_long_integer, values)) and not all(type(value) is int for value in values):
        return np.fromiter(values, object)
    return values


def _groups(results: list[RunResult], key: str) -> list[_Group]:
    known = dict.fromkeys(name for result in results for name in result.config)
    if key not in known:
        advice = "" if known else " Give watch a config."
        raise KeyError(unknown_name("config key for group_by", key, known) + advice)
    groups: dict[str, _Group] = {}
    for result in results:
        group = groups.setdefault(identity(result.config, key), _Group(result.config.get(key), []))
        group.members.append(result)
    ordered = list(groups.values())
    if all(isinstance(group.value, int | float) for group in ordered):
        ordered.sort(key=lambda group: group.value)
    return ordered
