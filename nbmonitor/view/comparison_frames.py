"""A comparison as js/src/data/comparison.ts reads it.

The frame "index" has what seldom changes, and "standings" the order and the groups' figures. Each
run has a frame of its own, and each group three, so a run that grows changes little.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from nbmonitor.errors import RunFileError
from nbmonitor.goal import Goal, direction_of
from nbmonitor.json_values import to_json
from nbmonitor.view import wire, wire_schema
from nbmonitor.view.overlay import drawn, pack_group
from nbmonitor.view.results import RunResult
from nbmonitor.view.standings import Standings

Frames = dict[str, bytes]


class ComparisonFrames:
    """It keeps what it has packed, since a group's curves are read anew from its runs' files."""

    def __init__(self) -> None:
        self._packed: dict[object, Frames] = {}

    def of(self, standings: Standings, budget: int) -> Frames:
        """With about `budget` points in each frame of curves."""
        known, self._packed = self._packed, {}

        def packed(key: object, pack: Callable[[], Frames]) -> Frames:
            self._packed[key] = known[key] if key in known else pack()
            return self._packed[key]

        frames = {"index": wire.pack(_index(standings)), "standings": wire.pack(_order(standings))}
        for run in standings.runs:
            goal = standings.roster.goals[run.id]
            key = run.id, run.tracked.edition, standings.goal, budget
            frames |= packed(key, partial(_pack_run, run, goal, budget))
        for group in standings.groups:
            readers = [run.tracked.reader for run in group.counted]
            editions = budget, *(run.tracked.edition for run in group.counted)
            # A file that has just gone is missed at the next look.
            with contextlib.suppress(OSError, RunFileError):
                curves = packed(editions, partial(pack_group, readers, budget)) if readers else {}
                frames |= {f"{part} {group.counted[0].id}": it for part, it in curves.items()}
        return frames


def _index(standings: Standings) -> dict[str, Any]:
    roster, goal = standings.roster, standings.goal
    schema = roster.schema
    described = ((name, wire_schema.fields_of(schema[name])) for name in drawn(schema))

    def direction(name: str) -> int:
        way = goal.direction if goal and name == goal.series else direction_of(schema[name])
        return {"max": 1, "min": -1, None: 0}[way]

    runs = [
        {
            "id": run_id,
            "name": roster.names[run_id],
            "config": [[config[key]] if key in config else [] for key in roster.keys],
            "replacedBy": roster.heir_of(run_id),
        }
        for run_id, config in roster.configs.items()
    ]
    return {
        "schema": wire_schema.to_json(pair for pair in described if pair[1]),
        "keys": roster.keys,
        "measures": [
            {**measure._asdict(), "direction": direction(measure.series)}
            for measure in standings.measures
        ],
        "ranking": next(
            (at for at, measure in enumerate(standings.measures) if measure == standings.measure),
            None,
        ),
        "runs": runs,
        "groupBy": standings.group_by,
    }


def _order(standings: Standings) -> dict[str, Any]:
    groups = [
        {
            "values": list(group.settings.values()),
            "counted": [run.id for run in group.counted],
            "leftOut": [run.id for run in group.left_out],
            "reasons": group.reasons,
            "nanEndings": group.ended_in_nan,
            "isDepleted": group.is_depleted,
            "summaries": [
                to_json(group.summary(measure)) if group.has(measure) else None
                for measure in standings.measures
            ],
        }
        for group in standings.groups
    ]
    return {
        "basis": standings.basis,
        "order": [run.id for run in standings.runs],
        "groups": groups,
        "verdicts": {
            "runs": {
                "hasWinner": bool(standings.contenders),
                "caveats": standings.caveats(grouped=False),
            },
            "groups": {
                "hasWinner": bool(standings.contending_groups),
                "caveats": standings.caveats(grouped=True),
            },
        },
    }


def _pack_run(run: RunResult, goal: Goal | None, budget: int) -> Frames:
    frame = run.tracked.curves.pack(
        budget,
        version=run.tracked.version,
        status=run.status,
        steps=run.steps,
        endedInNan=run.ended_in_nan,
        goalSeries=goal and goal.series,
        bestStep=run.best and run.best.step,
        bestEpoch=run.best and run.best.epoch,
        results={str(measure): to_json(value) for measure, value in run.values.items()},
    )
    return {f"run {run.id}": frame}
