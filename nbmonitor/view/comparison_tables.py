"""A comparison's standings as DataFrames, and as HTML that needs no script."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from nbmonitor import signals
from nbmonitor.json_values import is_long_integer
from nbmonitor.view.digest import as_html, table
from nbmonitor.view.groups import REASONS

if TYPE_CHECKING:
    import pandas as pd

    from nbmonitor.view.standings import Standings


def run_table(standings: Standings) -> pd.DataFrame:
    with signals.deferred():
        import pandas as pd

    runs = standings.runs
    # Each is there only if it has something to say.
    optional: dict[str, list[Any]] = {
        "best step": [run.best and run.best.step for run in runs],
        "best epoch": [run.best and run.best.epoch for run in runs],
    }
    results: dict[str, Any] = {
        title: pd.array(values, "Int64")
        for title, values in optional.items()
        if any(value is not None for value in values)
    }
    for measure in standings.measures:
        results[str(measure)] = [run.values.get(measure, math.nan) for run in runs]
    columns: dict[str, Any] = {
        "status": [run.status for run in runs],
        "steps": [run.steps for run in runs],
    }
    optional = {
        "ended in NaN": [run.ended_in_nan for run in runs],
        "earlier attempt of": [run.replaced_by for run in runs],
    }
    columns |= {title: values for title, values in optional.items() if any(values)}
    for key in standings.roster.keys:
        title = key
        while title in columns or title in results:
            title = f"config.{title}"
        columns[title] = _column([run.config.get(key) for run in runs])
    index = pd.Index([run.name for run in runs], name="run")
    return _described(pd.DataFrame(columns | results, index=index), standings, grouped=False)


def group_table(standings: Standings) -> pd.DataFrame:
    with signals.deferred():
        import pandas as pd

    groups = standings.groups
    columns: dict[str, Any] = {
        "runs": [len(group.counted) for group in groups],
        "left out": [len(group.left_out) for group in groups],
        **{reason: [group.reasons[reason] for group in groups] for reason in REASONS},
        "ended in NaN": [group.ended_in_nan for group in groups],
    }
    for measure in standings.measures:
        summaries = [group.summary(measure) for group in groups]
        columns[str(measure)], columns[f"{measure} std"] = zip(*summaries, strict=True)
    levels = [[group.settings[key] for group in groups] for key in standings.group_by]
    if len(levels) == 1:
        index = pd.Index(pd.Series(_column(levels[0]), name=standings.group_by[0]))
    else:
        arrays = [pd.Series(_column(list(map(_hashable, level)))) for level in levels]
        index = pd.MultiIndex.from_arrays(arrays, names=standings.group_by)
    return _described(pd.DataFrame(columns, index=index), standings, grouped=True)


def digest(standings: Standings) -> str:
    """What the order is by, and each table under its caveats."""
    parts = [f"<div>{as_html(standings.basis)}</div>"]
    for frame in [*([group_table(standings)] if standings.groups else []), run_table(standings)]:
        parts += (f"<div>{as_html(caveat)}</div>" for caveat in frame.attrs["caveats"])
        flat = frame.reset_index(allow_duplicates=True)
        rows = (
            [f"{value:.6g}" if isinstance(value, float) else value for value in row]
            for row in flat.itertuples(index=False, name=None)
        )
        parts.append(table([list(flat.columns), *rows]))
    return "".join(parts)


def _described(frame: pd.DataFrame, standings: Standings, *, grouped: bool) -> pd.DataFrame:
    goal, caveats = standings.goal, standings.caveats(grouped=grouped)
    # pandas saves these as JSON.
    frame.attrs.update(goal=goal and tuple(goal), ranking=standings.basis, caveats=caveats)
    return frame


def _column(values: list[Any]) -> Any:
    """Beside None or a float, pandas would round a long integer to a float."""
    if any(map(is_long_integer, values)) and not all(type(value) is int for value in values):
        return np.fromiter(values, object)
    return values


def _hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return str(value) if isinstance(value, dict) else value
