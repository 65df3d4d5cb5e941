"""Thousands of events that hold one scalar each, parsed by one call of protobuf.

Joined messages parse as one, in which a repeated field gathers the values of all. So `Columns`
declares an event's fields as repeated. A field may be absent from an event, so a marker after each
event adds a known value to every column, which tells whose the other values are.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from nbmonitor.records import Floats, Ints
from nbmonitor.tfevents.messages import Columns

# The floats are NaNs that no computation gives. An event that has a marker's value is noticed.
_MARK_32, _MARK_64, _MARK_STEP, _MARK_BYTES = 0x7FA5C3E1, 0x7FF5C3E1_0B7D9246, -(2**63), b"\xff"
_FLOAT, _DOUBLE, _MARK_DTYPE = 1, 2, 127

_VALUE_MARKER = Columns(
    wall_time=[_MARK_64],
    step=[_MARK_STEP],
    summary={"value": {"tag": [_MARK_BYTES], "simple_value": [_MARK_32]}},
).SerializeToString()
_TENSOR_MARKS = {
    "dtype": [_MARK_DTYPE],
    "tensor_content": [_MARK_BYTES],
    "float_val": [_MARK_32],
    "double_val": [_MARK_64],
}
_TENSOR_MARKER = Columns(summary={"value": {"tensor": _TENSOR_MARKS}}).SerializeToString()

Mask = NDArray[np.bool_]


class IrregularEventsError(Exception):
    """These events have to be parsed one by one."""


class EventColumns(NamedTuple):
    """A row for each event. `tag` indexes `tags`, and is 0 unless the event has just one value."""

    tags: list[bytes]
    tag: Ints
    steps: Ints
    times: Floats
    values: Floats
    has_value: Mask


def simple_values(events: Sequence[bytes]) -> EventColumns:
    """The events' steps, times, tags and `simple_value`s."""
    count, columns = len(events), _parse(events, _VALUE_MARKER)
    each_tag = columns.summary.value.tag[:]
    numbers = dict(zip(dict.fromkeys([_MARK_BYTES, *each_tag]), itertools.count()))
    tag, _ = _by_event(list(map(numbers.__getitem__, each_tag)), np.int64, 0, count)
    steps, step_counts = _by_event(columns.step, np.int64, _MARK_STEP, count)
    times, time_counts = _by_event(columns.wall_time, np.uint64, _MARK_64, count)
    values, counts = _by_event(columns.summary.value.simple_value, np.uint32, _MARK_32, count)
    tag[(step_counts > 1) | (time_counts > 1)] = 0
    has_value = (counts == 1) & (tag != 0)
    return EventColumns(list(numbers), tag, steps, times.view(float), _floats(values), has_value)


def tensor_values(events: Sequence[bytes]) -> tuple[Floats, Mask]:
    """The number in each event's tensor, and whether that has just one float or double."""
    count, tensors = len(events), _parse(events, _TENSOR_MARKER).summary.value.tensor
    dtypes, _ = _by_event(tensors.dtype, np.int64, _MARK_DTYPE, count)
    singles, single_counts = _by_event(tensors.float_val, np.uint32, _MARK_32, count)
    doubles, double_counts = _by_event(tensors.double_val, np.uint64, _MARK_64, count)
    contents = tensors.tensor_content[:]
    sizes, _ = _by_event(list(map(len, contents)), np.int64, len(_MARK_BYTES), count)
    packed = [content for content in contents if len(content) == 4]
    if len(packed) != np.count_nonzero(sizes == 4):
        raise IrregularEventsError
    singles[sizes == 4] = np.frombuffer(b"".join(packed), "<u4")
    is_single = (dtypes == _FLOAT) & ((sizes == 4) | ((sizes == 0) & (single_counts == 1)))
    is_double = (dtypes == _DOUBLE) & (sizes == 0) & (double_counts == 1)
    return np.where(is_single, _floats(singles), doubles.view(float)), is_single | is_double


def _parse(events: Sequence[bytes], marker: bytes) -> Any:
    try:
        return Columns.FromString(marker.join([*events, b""]))
    except DecodeError:
        raise IrregularEventsError from None


def _by_event(column: Sequence[int], dtype: Any, mark: int, count: int) -> tuple[Any, Ints]:
    """Each event's value, which is 0 unless it has just one, and how many it has."""
    values = np.fromiter(column[:], dtype, len(column))
    marks = np.flatnonzero(values == dtype(mark))
    if len(marks) != count:
        raise IrregularEventsError
    counts = np.diff(marks, prepend=-1) - 1
    return np.where(counts == 1, values[marks - 1], dtype(0)), counts


def _floats(bits: NDArray[np.uint32]) -> Floats:
    with np.errstate(invalid="ignore"):
        return bits.view(np.float32).astype(float)
