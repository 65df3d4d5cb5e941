"""The one goal that a comparison ranks its runs by, and where it came from."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nbmonitor.goal import Goal, default_goal, resolve, synonym
from nbmonitor.schema import Schema
from nbmonitor.view.tracked_run import Outline


class Ranking(NamedTuple):
    """A `goal` with its direction. Its `source` is a phrase for the user."""

    goal: Goal
    source: str

    def goal_in(self, own: Schema) -> Goal | None:
        """The goal under the name that one run has for it."""
        name = self.goal.series
        found = name if name in own else synonym(name, own)
        return None if found is None else self.goal._replace(series=found)

    def __str__(self) -> str:
        extreme = "highest" if self.goal.direction == "max" else "lowest"
        final = "final " if self.goal.counts_last else ""
        return f"the {extreme} {final}{self.goal.series} ({self.source})"


def ranking_of(given: Goal | None, outlines: Sequence[Outline], schema: Schema) -> Ranking | None:
    """The `given` goal, or else the one that most runs were watched with, or else the default."""
    if given is not None:
        return Ranking(resolve(given, schema), "the given goal")
    watched: Counter[Goal] = Counter()
    for outline in outlines:
        # A run need not have recorded its goal's series yet.
        with contextlib.suppress(ValueError):
            watched.update([resolve(outline.goal, schema)] if outline.goal else [])
    for goal, count in watched.most_common(1):
        ranking = Ranking(goal, "")
        # A run with no goal of its own goes along, unless it could not be ranked.
        if sum(not it.goal and not ranking.goal_in(it.schema) for it in outlines) > count:
            break
        whose = "the runs' own goal"
        if count < len(outlines):
            whose = f"the goal of {count:,} of the {len(outlines):,} runs"
        return Ranking(goal, whose)
    default = default_goal(schema)
    return default and Ranking(default, "the default goal")


def own_goal(outline: Outline) -> Goal | None:
    """What one run would be ranked by, were it alone."""
    ranking = ranking_of(None, [outline], outline.schema)
    return ranking.goal if ranking else None
