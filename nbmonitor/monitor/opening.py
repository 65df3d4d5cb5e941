"""Opens one session on every rank, with its file on the rank that writes."""

import dataclasses
import functools
import re
from typing import Any

from nbmonitor.errors import NbmonitorError
from nbmonitor.json_values import to_json
from nbmonitor.machine import identity
from nbmonitor.monitor.options import Options
from nbmonitor.session.opening import ModelIdentity, Start, Writer, open_file, read_start
from nbmonitor.session.session import Session
from nbmonitor.stats.reduction import kernel_name
from nbmonitor.torch_utils.environment import describe_environment
from nbmonitor.torch_utils.ranks import Ranks
from nbmonitor.torch_utils.weights import fingerprint

# Each rank's number, host and process id.
Processes = list[dict[str, Any]]


def open_session(options: Options, ranks: Ranks) -> tuple[Session, Processes, frozenset[int]]:
    """Also returns the `tensor_stats_every` values to sample for. Failure raises on every rank."""
    writer: Writer | None = None
    outcome: Start | Exception | None = None
    intervals = frozenset(listener.tensor_stats_every for listener in options.listeners) - {0}
    try:
        if ranks.writes:
            try:
                writer = open_file(options.destination, _identify(options))
                outcome = read_start(writer, options.destination)
            except Exception as error:
                outcome = error
        answers = ranks.exchange("watch", (outcome, identity(), intervals))
        start = outcome or answers[0][0]
        if not isinstance(start, Start):
            raise start or NbmonitorError(
                "Rank 0 did not call watch. Call it on every rank, or pass distributed=False."
            )
        ranks.open_store(start.session_id)
        if options.models.sharded:
            # Reading shards takes every rank, whichever one has the listener.
            intervals = intervals.union(*(theirs for _, _, theirs in answers))
        session = Session(
            writer,
            start,
            config=options.config,
            listeners=options.listeners,
            silenced=options.silenced,
            loss_every=options.every.loss,
            goal=options.goal,
        )
        return session, [{"rank": n, **who} for n, (_, who, _) in enumerate(answers)], intervals
    except BaseException:
        ranks.disconnect()
        if writer is not None:
            writer.close()
        raise


def describe_session(options: Options, ranks: Ranks, processes: Processes) -> dict[str, Any]:
    """What the "session" entry says of the machine and the settings."""
    settings = {
        "bins": options.bins,
        "update_ratio": options.update_ratio,
        "tensors": sorted(options.kinds),
        "every": to_json(dataclasses.asdict(options.every)),
    }
    return {
        "worker": ranks.rank,
        **describe_environment(options.models.devices()),
        "kernel": kernel_name(options.models.devices()),
        "settings": settings,
        **({"ranks": processes} if len(processes) > 1 else {}),
    }


def _identify(options: Options) -> ModelIdentity:
    models = options.models
    roots = tuple(models.roots.values())
    name = re.sub(r"\W", "", type(roots[0]).__name__).lower()
    weights = functools.partial(fingerprint, models)
    return ModelIdentity(name, roots, models.shapes(), weights, bool(options.optimizers))
