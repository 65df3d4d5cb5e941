"""A comparison as js/src/data/comparison.ts reads it: an index, and a frame for each run.

The index has what the runs share and what seldom changes, so a run that grows changes one frame.
"""

from collections.abc import Mapping
from typing import Any

from nbmonitor.json_values import to_json
from nbmonitor.schema import Schema
from nbmonitor.view import wire_schema
from nbmonitor.view.overlay import drawn
from nbmonitor.view.results import (
    RunResult,
    differing_keys,
    direction,
    measures_of,
    ranking_of,
    values_of,
)
from nbmonitor.view.tracked_run import TrackedRun


def index_of(results: Mapping[str, RunResult], schema: Schema) -> dict[str, Any]:
    """`results` are by the ids that name the runs' frames."""
    rows = list(results.values())
    keys, measures = differing_keys(rows), measures_of(rows, schema)
    ranking = ranking_of(measures, schema)
    described = ((name, wire_schema.fields_of(schema[name])) for name in drawn(schema))
    runs = [
        {
            "id": run_id,
            "name": result.name,
            "config": [[result.config[key]] if key in result.config else [] for key in keys],
        }
        for run_id, result in results.items()
    ]
    return {
        "view": "comparison",
        "schema": wire_schema.to_json(pair for pair in described if pair[1]),
        "keys": keys,
        "measures": [
            {**measure._asdict(), "direction": direction(schema[measure.series])}
            for measure in measures
        ],
        "ranking": measures.index(ranking) if ranking else None,
        "runs": runs,
        "groupBy": None,
        "groups": [],
    }


def pack_runs(runs: Mapping[str, TrackedRun], schema: Schema) -> dict[str, bytes]:
    """Each run's curves and results."""
    return {
        f"run {run_id}": run.curves.pack(
            version=run.version,
            status=run.status,
            steps=run.steps,
            results={str(key): to_json(value) for key, value in values_of(run, schema).items()},
        )
        for run_id, run in runs.items()
    }
