"""What a reader should know before trusting a comparison's winner. All lists come best first."""

import math
from collections.abc import Iterator, Sequence

from nbmonitor.text import counted
from nbmonitor.view.groups import Group, groups_of
from nbmonitor.view.results import Measure, RunResult
from nbmonitor.view.settings import is_incidental, is_seed

_STATES = {
    "failed": "failed",
    "killed": "was killed",
    "interrupted": "was interrupted",
    "running": "is still running",
}


def about_runs(
    ranked: Sequence[RunResult], keys: Sequence[str], measure: Measure, sign: int
) -> Iterator[str]:
    """`ranked` are those that can win, and `keys` the settings that differ."""
    if not ranked:
        return
    best = ranked[0]
    endings = [_STATES.get(best.status), "ended in NaN" if best.ended_in_nan else None]
    if any(endings):
        yield f"The best run, {best.name}, {' and '.join(filter(None, endings))}."
    # Only a seed in the config shows that two runs are repeats, and not two versions of the code.
    if not any(map(is_seed, keys)):
        return
    groups = groups_of(ranked, [key for key in keys if not (is_seed(key) or is_incidental(key))])
    group_of = {run: group for group in groups for run in (*group.counted, *group.left_out)}
    own = group_of[best]
    if (rival := next((run for run in ranked if group_of[run] is not own), None)) is None:
        if len(ranked) > 1:
            yield "These runs differ only in their seed."
        return
    lead = abs(best.values[measure] - rival.values[measure])
    yield from _within_spread(best.name, rival.name, lead, (own, group_of[rival]), measure)
    whole = [group for group in groups if len(group.counted) > 1 and not group.left_out]
    means = [(sign * group.summary(measure)[0], group) for group in whole]
    mean, better = max(means, key=lambda pair: pair[0], default=(math.nan, own))
    if mean > sign * own.summary(measure)[0]:
        yield f"On average over its seeds, {better.name} is better."


def about_groups(ranked: Sequence[Group], measure: Measure) -> Iterator[str]:
    """`ranked` are those that can win."""
    if not ranked:
        yield "No group has a finished run with a result."
        return
    best, size = ranked[0], len(ranked[0].counted)
    if best.left_out:
        why = ", ".join(f"{count:,} {reason}" for reason, count in best.reasons.items() if count)
        share = f"{size:,} of its {size + len(best.left_out):,} runs ({why})"
        whole = next((group for group in ranked if not group.left_out), None)
        instead = f" The best group with all its runs is {whole.name}." if whole else ""
        yield f"No clear winner: {best.name} leads on only {share}.{instead}"
    elif size == 1 and any(len(group.counted) > 1 for group in ranked):
        yield f"No clear winner: {best.name} has only one run, so its spread is not known."
    if diverged := sum(run.ended_in_nan for run in best.counted):
        yield f"{counted(diverged, 'run')} of {best.name} ended in NaN."
    for rival in ranked[1:2]:
        lead = abs(best.summary(measure)[0] - rival.summary(measure)[0])
        yield from _within_spread(best.name, rival.name, lead, (best, rival), measure)


def _within_spread(
    winner: str, rival: str, lead: float, groups: Sequence[Group], measure: Measure
) -> Iterator[str]:
    spreads = filter(math.isfinite, (group.summary(measure)[1] for group in groups))
    if lead <= (spread := max(spreads, default=math.nan)):
        yield (
            f"The lead of {winner} over {rival}, {lead:.2g}, "
            f"is within the spread of their seeds (± {spread:.2g})."
        )
