"""The statistics of compared runs' layers, as js/src/data/comparison-layers.ts reads them."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from nbmonitor.errors import RunFileError
from nbmonitor.records import Points
from nbmonitor.schema import KINDS, STATISTICS, Kind
from nbmonitor.text import matches
from nbmonitor.view import wire
from nbmonitor.view.overlay import Curves

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader

Tensor = tuple[Kind, str]

# Points of all the runs together: in a saved page, and in the answer about one statistic.
_SAVED_POINTS, _ANSWER_POINTS = 50_000, 20_000
# A curve in a saved page may be thinned to this, and its name costs as much as a few points.
_LEAST_POINTS, _NAME_POINTS = 40, 4
# Unless layers are asked for. Reading those of a large sweep takes seconds.
_SAVED_RUNS = 24


def tensors_of(readers: Mapping[str, RunReader]) -> Counter[Tensor]:
    """Each tensor, and the points that one of its statistics takes in a saved page."""

    def read(reader: RunReader) -> dict[Tensor, int]:
        samples = {kind: min(len(reader.tensor_steps(kind)), _LEAST_POINTS) for kind in KINDS}
        return {
            (kind, name): samples[kind] + _NAME_POINTS
            for kind in KINDS
            for name in reader.tensor_names(kind)
        }

    found: Counter[Tensor] = Counter()
    for reader in readers.values():
        with contextlib.suppress(OSError, RunFileError):
            found.update(reader.at_once(read))
    return found


def pack_names(readers: Mapping[str, RunReader]) -> bytes:
    return wire.pack(_menu(tensors_of(readers)))


def pack_statistic(
    readers: Mapping[str, RunReader], kind: Kind, name: str, statistic: str
) -> bytes:
    return wire.nest(None, _curves(readers, [(kind, name)], statistic, _ANSWER_POINTS))


def pack_saved(readers: Mapping[str, RunReader], patterns: Sequence[str]) -> bytes:
    """The names of all tensors, and the statistics of those that fit or that `patterns` name.

    `readers` come best first.
    """
    is_some = len(readers) > _SAVED_RUNS and not patterns
    readers = dict(itertools.islice(readers.items(), _SAVED_RUNS)) if is_some else readers
    points = tensors_of(readers)
    wanted = [tensor for tensor in points if not patterns or matches(tensor[1], patterns)]
    # A layer at a time, with all its kinds.
    places = {name: at for at, name in enumerate(dict.fromkeys(name for _, name in wanted))}
    wanted.sort(key=lambda tensor: places[tensor[1]])
    totals = itertools.accumulate(points[each] * len(_charted(each[0])) for each in wanted)
    room = _SAVED_POINTS * (3 if patterns else 1)
    held = wanted[: max(sum(total <= room for total in totals), bool(patterns))]
    about = {**_menu(points), "held": held, "bestRuns": _SAVED_RUNS if is_some else None}
    return wire.nest(about, _curves(readers, held, None, room))


def _charted(kind: Kind) -> list[str]:
    return [statistic for statistic in STATISTICS[kind] if statistic != "count"]


def _menu(tensors: Mapping[Tensor, int]) -> dict[str, Any]:
    names = {kind: [name for own, name in tensors if own == kind] for kind in KINDS}
    return {"names": names, "statistics": {kind: _charted(kind) for kind in KINDS}}


def _curves(
    readers: Mapping[str, RunReader], tensors: Sequence[Tensor], only: str | None, budget: int
) -> dict[str, bytes]:
    frames = {}
    for run_id, reader in readers.items() if tensors else ():
        with contextlib.suppress(OSError, RunFileError):
            curves = Curves(budget // len(readers))
            curves.add(reader.at_once(partial(_read, tensors, only)))
            frames[run_id] = curves.pack()
    return frames


def _read(tensors: Sequence[Tensor], only: str | None, reader: RunReader) -> dict[str, Points]:
    series = {}
    for kind in dict.fromkeys(kind for kind, _ in tensors):
        names = [name for own, name in tensors if own == kind]
        for name, (steps, values) in zip(names, reader.each_tensor_stats(kind, names), strict=True):
            for statistic in ([only] if only else _charted(kind)) if len(steps) else ():
                column = values[:, STATISTICS[kind].index(statistic)]
                series[f"{kind} {statistic} {name}"] = Points(steps, column)
    return series
