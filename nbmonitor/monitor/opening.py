"""Opens the run's file, on the rank that writes it, and reads where the run left off."""

import contextlib
import dataclasses
import functools
import re
import time
import uuid
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nbmonitor.capture.environment import describe_environment, identity
from nbmonitor.capture.fingerprint import fingerprint
from nbmonitor.capture.names import Network
from nbmonitor.capture.ranks import Ranks
from nbmonitor.errors import NbmonitorError
from nbmonitor.monitor.options import Destination, Options
from nbmonitor.monitor.undecided import UndecidedWriter
from nbmonitor.records import NO_EPOCH, Finding
from nbmonitor.store.names import settled
from nbmonitor.store.projects import bring_run
from nbmonitor.store.reader import RunReader
from nbmonitor.store.writer import RunWriter, fresh_path, open_writer, save_waiting
from nbmonitor.text import to_json

_TOTALS = ("total_examples", "total_batches", "run_seconds")

Writer = RunWriter | UndecidedWriter

# They know where each model's run is, also once it has moved.
_last_writers: "weakref.WeakKeyDictionary[nn.Module, RunWriter]" = weakref.WeakKeyDictionary()


@dataclass
class Start:
    """Where this session begins. Every rank gets the same."""

    path: Path
    run_id: str
    step: int
    last_epoch: int = NO_EPOCH
    continued: bool = False
    # Unlike the run's id, it differs after a job has restarted.
    session_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # The last "status" entry of a run that is continued.
    ending: Mapping[str, Any] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    totals: dict[str, float] = field(default_factory=dict)
    totals_step: int = 0
    loss_curve: dict[str, list[float]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    ranks: list[dict[str, Any]] = field(default_factory=list)
    intervals: frozenset[int] = frozenset()


def open_run_for(options: Options, ranks: Ranks) -> tuple[Writer | None, Start]:
    """The writer, if this rank has it, and the start. A failure is raised on every rank."""
    writer: Writer | None = None
    outcome: Start | Exception | None = None
    try:
        if ranks.writes:
            try:
                writer = _open(options)
                outcome = _start_of(writer, options.destination)
            except Exception as error:
                outcome = error
        intervals = {listener.tensor_stats_every for listener in options.listeners} - {0}
        answers = ranks.exchange("watch", (outcome, identity(), intervals))
        start = outcome or answers[0][0]
        if not isinstance(start, Start):
            raise start or NbmonitorError(
                "Rank 0 did not call watch. Call it on every rank, or pass distributed=False."
            )
    except BaseException:
        if writer is not None:
            writer.close()
        raise
    ranks.open_store(start.session_id)
    start.intervals = frozenset().union(*(theirs for _, _, theirs in answers))
    if len(answers) > 1:
        start.ranks = [{"rank": rank, **who} for rank, (_, who, _) in enumerate(answers)]
    return writer, start


def devices_of(network: Network) -> list[torch.device]:
    """The devices that hold the parameters."""
    return sorted({value.device for value in network.readable_parameters().values()}, key=str)


def describe_session(
    options: Options, ranks: Ranks, start: Start, weights: str | None
) -> dict[str, Any]:
    """The "session" entry's data."""
    settings = {
        "bins": options.bins,
        "update_ratio": options.update_ratio,
        "tensors": sorted(options.kinds),
        "every": to_json(dataclasses.asdict(options.every)),
    }
    return {
        "run_id": start.run_id,
        "started": time.time(),
        "worker": ranks.rank,
        **describe_environment(devices_of(options.network)),
        "fingerprint": weights,
        "config": options.config,
        "settings": settings,
        **({"ranks": start.ranks} if start.ranks else {}),
    }


def _open(options: Options) -> Writer:
    destination, root = options.destination, next(iter(options.network.roots.values()))
    last, new_id = _last_writers.get(root), uuid.uuid4().hex
    weights = functools.cache(lambda: fingerprint(options.network))
    if destination.saved_path and destination.path and destination.run_id:
        bring_run(destination.saved_path, destination.path, destination.run_id)
    path = destination.path or (last.path if last else None)
    earlier = _run_at(path) if path and destination.mode != "create" else None
    same_model = bool(earlier and last and earlier.run_id == last.run_id)
    by_weights = destination.mode == "auto" and destination.resume is None
    goes_on = earlier is not None and (
        not by_weights or _ending(earlier, "fingerprint") == weights()
    )
    if path is None or not (destination.path or goes_on):
        path = fresh_path(settled("runs"), re.sub(r"\W", "", type(root).__name__).lower())

    def open_at(target: Path, mode: str) -> RunWriter:
        writer = open_writer(
            target,
            mode=mode,
            resume=destination.resume,
            run_id=destination.run_id,
            shapes=options.network.shapes(),
            fingerprint=weights,
            first_step=destination.first_step,
            new_id=new_id,
            same_model=same_model,
        )
        _last_writers.update(dict.fromkeys(options.network.roots.values(), writer))
        if writer.renamed_to is not None:
            why = "never moved these weights" if goes_on else "did not end with these weights"
            name, now = writer.path.name, writer.renamed_to.name
            print(f"nbmonitor: {name} {why}, so it is now {now} and a new run starts.")
        return writer

    # Without a path, `monitor.path` has to be right from the start for a model that may train.
    if earlier and not goes_on and (destination.path or not options.optimizers):
        step = _step_with(earlier, weights())
        is_known = same_model or step is not None
        # Without an optimizer, a model of the same make is taken for the run's, built anew.
        belongs = (is_known or not options.optimizers) and earlier.last_step()
        if belongs and earlier.shapes_match(options.network.shapes()):
            return UndecidedWriter(
                open_at(earlier.path, "append"),
                functools.partial(open_at, path, "auto"),
                run_id=new_id,
                first_step=destination.first_step,
                weights_step=step,
                guarded=functools.partial(_is_curve, earlier)
                if options.optimizers or not is_known
                else None,
            )
    return open_at(path, destination.mode)


def _run_at(path: Path) -> RunReader | None:
    """Whatever is wrong with the file, opening it for writing will say."""
    # A closed monitor's last records may still wait for the disk.
    save_waiting(path)
    with contextlib.suppress(OSError, NbmonitorError):
        return RunReader(path)
    return None


def _ending(reader: RunReader, key: str) -> Any:
    status = reader.latest("status")
    return status.data.get(key) if status else None


def _is_curve(reader: RunReader, name: str) -> bool:
    """Whether the series was recorded during training, unlike a test's result at its end."""
    with contextlib.suppress(KeyError, OSError, NbmonitorError):
        return bool(len(reader.series(name, last=reader.last_step() - 1).steps))
    return False


def _step_with(reader: RunReader, weights: str) -> int | None:
    """The step at which the run noted these weights, if it did."""
    steps = [e.step for e in reader.entries("weights") if e.data.get("fingerprint") == weights]
    return steps[-1] if steps else None


def _start_of(writer: Writer, destination: Destination) -> Start:
    start = Start(writer.path, writer.run_id, writer.last_step, writer.last_epoch, writer.continued)
    if not writer.continued:
        return start
    reader = RunReader(writer.path)
    if status := reader.latest("status"):
        # After a resume, "running" is only what the run said at that step.
        unended = {"status": "killed" if destination.resume is None else "finished"}
        start.ending = unended if status.data.get("status") == "running" else status.data
    start.names, start.findings = reader.series_names(), reader.findings()
    for name in start.names:
        prefix, _, rest = name.partition("/")
        if prefix == "system" and rest in _TOTALS and len((points := reader.series(name)).steps):
            start.totals[rest] = float(points.values[-1])
            if rest == "total_batches":
                start.totals_step = int(points.steps[-1])
        elif prefix == "train_epoch" and rest.partition("/")[0] == "loss":
            start.loss_curve[rest.partition("/")[2] or "total"] = reader.series(
                name
            ).values.tolist()
    return start
