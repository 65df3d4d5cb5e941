"""Operator profiles in the compact form that the page gets. js/src/data/run-info.ts types it."""

from collections.abc import Mapping
from typing import Any

from nbmonitor.records import Entry

# Of one profile, and of all together: about 80 kB.
MAX_OPERATORS, _TOTAL_OPERATORS = 100, 1_500
_TIMES = ("self_cpu_seconds", "cpu_seconds", "self_device_seconds", "device_seconds")


def compact_profile(entry: Entry, limit: int) -> dict[str, Any]:
    """The slowest operators, each as its name, its calls and its `_TIMES`."""
    operators = sorted(entry.data.get("operators") or [], key=_own_seconds, reverse=True)
    rows = [
        [each.get("name"), each.get("calls"), *(_shown(each.get(key)) for key in _TIMES)]
        for each in operators[:limit]
    ]
    totals = {key: sum(each.get(key) or 0.0 for each in operators) for key in _TIMES[::2]}
    about = {"step": entry.step, "seconds": entry.data.get("seconds"), "count": len(operators)}
    return {**about, **totals, "operators": rows}


def fitted(profiles: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """All the profiles. Where they are many, those before the latest list fewer operators."""
    room = (_TOTAL_OPERATORS - MAX_OPERATORS) // max(len(profiles) - 1, 1)
    earlier = [{**each, "operators": each["operators"][:room]} for each in profiles[:-1]]
    return earlier + profiles[-1:]


def _own_seconds(operator: Mapping[str, Any]) -> float:
    return sum(operator.get(key) or 0.0 for key in _TIMES[::2])


def _shown(seconds: float | None) -> float | None:
    """To more digits than the table shows, and a third of the text."""
    return seconds and float(f"{seconds:.5g}")
