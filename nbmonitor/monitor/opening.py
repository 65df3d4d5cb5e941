"""Opens the run's file, on the rank that writes it, and reads where the run left off."""

import dataclasses
import re
import sys
import time
import weakref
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
from nbmonitor.monitor.options import Options
from nbmonitor.records import NO_EPOCH, Finding
from nbmonitor.store.reader import RunReader
from nbmonitor.store.writer import RunWriter, fresh_path, open_writer
from nbmonitor.text import to_json

_TOTALS = ("total_examples", "total_batches", "run_seconds")

_last_paths: "weakref.WeakKeyDictionary[nn.Module, Path]" = weakref.WeakKeyDictionary()


@dataclass
class Start:
    """Where this session begins. Every rank gets the same."""

    path: Path
    run_id: str
    step: int
    last_epoch: int = NO_EPOCH
    continued: bool = False
    names: list[str] = field(default_factory=list)
    totals: dict[str, float] = field(default_factory=dict)
    totals_step: int = 0
    loss_curve: dict[str, list[float]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    ranks: list[dict[str, Any]] = field(default_factory=list)
    intervals: frozenset[int] = frozenset()


def open_run_for(options: Options, ranks: Ranks) -> tuple[RunWriter | None, Start]:
    """The writer, if this rank has it, and the start. A failure is raised on every rank."""
    writer: RunWriter | None = None
    outcome: Start | Exception | None = None
    try:
        if ranks.writes:
            try:
                writer = _open(options)
                outcome = _start_of(writer)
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
    start.intervals = frozenset().union(*(theirs for _, _, theirs in answers))
    if len(answers) > 1:
        start.ranks = [{"rank": rank, **who} for rank, (_, who, _) in enumerate(answers)]
    for root in options.network.roots.values():
        _last_paths[root] = start.path
    return writer, start


def devices_of(network: Network) -> list[torch.device]:
    """The devices that hold the parameters."""
    return sorted({value.device for value in network.readable_parameters().values()}, key=str)


def describe_session(options: Options, ranks: Ranks, start: Start) -> dict[str, Any]:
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
        "config": options.config,
        "settings": settings,
        **({"ranks": start.ranks} if start.ranks else {}),
    }


def _open(options: Options) -> RunWriter:
    destination = options.destination
    writer = open_writer(
        destination.path or _default_path(options),
        mode=destination.mode,
        resume=destination.resume,
        run_id=destination.run_id,
        shapes=options.network.shapes(),
        fingerprint=lambda: fingerprint(options.network),
        first_step=destination.first_step,
    )
    if writer.renamed_to is not None:
        print(
            f"nbmonitor: {writer.path.name} did not end with these weights, so it is now "
            f"{writer.renamed_to.name} and a new run starts.",
            file=sys.stdout,
        )
    return writer


def _default_path(options: Options) -> Path:
    """This model's last file in this process if the run can go on there, or else a new one."""
    destination, root = options.destination, next(iter(options.network.roots.values()))
    last = _last_paths.get(root)
    if last is not None and last.is_file() and destination.mode != "create":
        if destination.mode != "auto" or destination.resume is not None:
            return last
        try:
            status = RunReader(last).latest("status")
        except (OSError, NbmonitorError):
            status = None
        if status and status.data.get("fingerprint") == fingerprint(options.network):
            return last
    return fresh_path(Path("runs"), re.sub(r"\W", "", type(root).__name__).lower())


def _start_of(writer: RunWriter) -> Start:
    start = Start(writer.path, writer.run_id, writer.last_step, writer.last_epoch, writer.continued)
    if not writer.continued:
        return start
    reader = RunReader(writer.path)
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
