"""A few lines of HTML for viewers that show neither a script's work nor a picture.

nbconvert's sanitiser turns most tags into visible text, `<p>` and `<th>` among them. These keep to
the ones that it knows.
"""

import html
import json
from collections.abc import Iterable, Sequence
from datetime import datetime

import numpy as np

from nbmonitor.records import Floats
from nbmonitor.schema import CLIPPED, TRAIN_EPOCH
from nbmonitor.text import printable
from nbmonitor.view.history import History

_MAX_SERIES, _MAX_FINDINGS = 8, 3
_SHOWN_ROLES = ("loss", "metric", "other")
_BARS, _BAR_COUNT = "▁▂▃▄▅▆▇█", 24


def table(rows: Iterable[Sequence[object]]) -> str:
    """The first row is the heading."""
    lines = []
    for number, row in enumerate(rows):
        cell = "<td>{}</td>" if number else "<td><b>{}</b></td>"
        lines.append(f"<tr>{''.join(cell.format(as_html(value)) for value in row)}</tr>")
    return f"<table>{''.join(lines)}</table>"


def digest(history: History, made: float, path: str | None) -> str:
    """The status, the main series, the first findings, and where the rest is."""
    summary = history.summary()
    status = "still running" if history.is_running else summary["status"]
    when = f"{datetime.fromtimestamp(made).astimezone():%Y-%m-%d %H:%M %Z}"
    lines = [f"<b>{as_html(history.name)}</b>: {status} at step {summary['step']:,}, as of {when}."]
    if standing := history.goal.leading():
        lines.append(as_html(f"{'Default goal' if standing.by_default else 'Goal'}: {standing}."))
    if rows := _series_rows(history):
        lines.append(table([("Series", "Course", "Latest", "At step"), *rows]))
    findings = history.info.notes()["findings"][:_MAX_FINDINGS]
    lines += [
        as_html(f"{it['severity']} at step {it['step']:,}: {it['message']}") for it in findings
    ]
    ending = "The dashboard needs JavaScript, and a trusted notebook."
    if path is not None:
        call = f"nbmonitor.open_run({json.dumps(path, ensure_ascii=False)})"
        ending += f" The whole run: <code>{as_html(call)}</code>"
    return "".join(f"<div>{line}</div>" for line in [*lines, ending])


def _series_rows(history: History) -> list[tuple[str, ...]]:
    shown = [info for info in history.schema().values() if info.role in _SHOWN_ROLES]
    shown = [info for info in shown if info.phase != TRAIN_EPOCH and info.name != CLIPPED]
    shown.sort(key=lambda info: _SHOWN_ROLES.index(info.role))
    series = {info.name: history.points(info.name) for info in shown[:_MAX_SERIES]}
    return [
        (name, _sparkline(values), f"{values[-1]:.4g}", f"{steps[-1]:,}")
        for name, (steps, values) in series.items()
        if len(steps)
    ]


def _sparkline(values: Floats) -> str:
    """A cross stands where a value was not finite."""
    with np.errstate(all="ignore"):
        means = np.array([it.mean() for it in np.array_split(values, min(len(values), _BAR_COUNT))])
        finite = means[np.isfinite(means)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
        levels = np.nan_to_num((means - low) / (high - low)).clip(0, 1) * (len(_BARS) - 1)
    bars = (_BARS[round(level)] for level in levels)
    return "".join(bar if ok else "x" for bar, ok in zip(bars, np.isfinite(means), strict=True))


def as_html(value: object) -> str:
    """The user's text, which stays text."""
    # MathJax, which an exported notebook loads, skips `code`.
    text = html.escape(printable(value))
    return f"<code>{text}</code>" if "$" in text or "\\" in text else text
