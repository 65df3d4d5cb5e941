"""What is written is what is read."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmonitor.records import Entry, Finding, Scalars, TensorStats
from nbmonitor.schema import KINDS
from nbmonitor.store.disk import Handle
from nbmonitor.store.reader import RunReader
from tests.store.helpers import points, sample, write_steps, writer_at

AWKWARD_NAMES = [
    *("a", "a/b", "a/b/", "/", ".", "..", "", " ", "%", "%2F", "%2E", "A", "a\0b", "a\nb", "é"),
    *("e\u0301", "損失", "📉", "\ud800", '"', "\\", "\u2028", "📉" * 1000),
]


def assert_names_round_trip(path, names):
    writer = writer_at(path)
    writer.write(Scalars({name: points([1], [index]) for index, name in enumerate(names)}))
    record = sample(1, names)
    writer.write(record)
    writer.close()
    reader = RunReader(path)
    assert reader.series_names() == sorted(names)
    assert reader.tensor_names("gradients") == names
    for index, name in enumerate(names):
        assert reader.series(name).values.tolist() == [index]
        assert reader.tensor_stats("gradients", name)[1].tolist() == [record.values[index].tolist()]


def test_awkward_names_round_trip(path):
    assert_names_round_trip(path, AWKWARD_NAMES)


@settings(max_examples=25)
@given(st.lists(st.text(st.characters(), max_size=8), min_size=1, max_size=4, unique=True))
def test_any_name_round_trips(path, names):
    path.unlink(missing_ok=True)
    assert_names_round_trip(path, names)


def test_values_keep_every_bit(path):
    values = np.array([np.nan, np.inf, -np.inf, -0.0, 5e-324, 1.7e308, 0.1])
    writer = writer_at(path)
    writer.write(Scalars({"x": points([0, 1, 2, 3, 4, 5, 2**62], values)}))
    writer.close()
    assert RunReader(path).series("x").values.tobytes() == values.tobytes()
    assert RunReader(path).series("x", first=6).steps.tolist() == [2**62]


steps = st.integers(0, 12)
actions = st.one_of(
    st.tuples(st.just("points"), st.lists(steps, min_size=1, max_size=4)),
    st.tuples(st.just("batch"), steps),
    st.tuples(
        st.just("sample"), st.tuples(steps, st.sets(st.sampled_from("abc")), st.integers(0, 3))
    ),
    st.tuples(st.just("flush"), st.none()),
    st.tuples(st.just("resume"), steps),
)


@given(st.lists(actions, min_size=4, max_size=20), steps, steps)
def test_any_history_reads_like_a_dictionary(path, history, first, last):
    path.unlink(missing_ok=True)
    writer = writer_at(path)
    writer.write(Scalars({"x": points([0], [-1])}))
    series, set_aside, batches, tensors = {0: -1}, [], [], {}
    for serial, (action, argument) in enumerate(history):
        if action == "points":
            values = [serial + index / 8 for index in range(len(argument))]
            writer.write(Scalars({"x": points(argument, values)}))
            for step, value in zip(argument, values, strict=True):
                set_aside += [(step, series[step])] if step in series else []
                series[step] = value
        elif action == "batch":
            batches.append(Entry(argument, "batch", {"metadata": [serial]}))
            writer.write(batches[-1])
        elif action == "sample":
            record = sample(argument[0], sorted(argument[1]), argument[2], seed=serial)
            writer.write(record)
            tensors |= by_step_and_name([record])
        elif action == "flush":
            writer.flush()
        else:
            writer.close()
            writer = writer_at(path, resume=argument)
            set_aside += [(step, series.pop(step)) for step in list(series) if step > argument]
            batches = [entry for entry in batches if entry.step <= argument]
            tensors = {key: row for key, row in tensors.items() if key[0] <= argument}
    writer.close()

    reader = RunReader(path)
    assert pairs(reader.series("x")) == sorted(series.items())
    assert pairs(reader.series("x", first=first, last=last)) == sorted(
        (step, value) for step, value in series.items() if first <= step <= last
    )
    assert sorted(pairs(reader.series("x", superseded=True))) == sorted(set_aside)
    assert reader.entries("batch", first=first, last=last) == sorted(
        (entry for entry in batches if first <= entry.step <= last), key=lambda entry: entry.step
    )
    assert by_step_and_name(reader.samples("gradients", range(13))) == tensors
    for name in reader.tensor_names("gradients"):
        rows = {step: row for (step, other), row in sorted(tensors.items()) if other == name}
        steps, values = reader.tensor_stats("gradients", name)
        assert pairs((steps, values)) == [(step, row[0]) for step, row in rows.items()]
        histograms = reader.histograms("gradients", name)
        counts = [
            row[:n].tolist() for row, n in zip(histograms.counts, histograms.bins, strict=True)
        ]
        assert counts == [row[1] for row in rows.values() if row[1]]


def pairs(columns):
    return list(zip(*(column.tolist() for column in columns), strict=True))


def by_step_and_name(records):
    return {
        (record.step, name): (record.values[row].tolist(), record.counts[row].tolist())
        for record in records
        for row, name in enumerate(record.names)
    }


def test_histograms_equal_numpys_when_the_bins_change(path):
    data = np.random.default_rng(0).normal(size=(3, 500))
    writer = writer_at(path)
    for step, (tensor, bins) in enumerate(zip(data, (8, 1024, 5), strict=True), 1):
        values = sample(step, "w").values
        values[0, 4:6] = tensor.min(), tensor.max()
        counts = np.histogram(tensor, bins)[0][np.newaxis]
        writer.write(TensorStats(step, "gradients", ("w",), values, counts))
        writer.flush()
    histograms = RunReader(path).histograms("gradients", "w")
    assert histograms.bins.tolist() == [8, 1024, 5]
    for row, tensor in enumerate(data):
        counts, edges = np.histogram(tensor, histograms.bins[row])
        assert histograms.counts[row].tolist() == [*counts, *[0] * (1024 - len(counts))]
        assert histograms.edges[row] == pytest.approx([*edges, *[edges[-1]] * (1025 - len(edges))])


def test_long_and_wide_tables_of_every_kind(path):
    writer, written = writer_at(path), {}
    for kind in KINDS:
        written[kind] = [
            sample(step, [f"t{index}" for index in range(3 + step // 16)], 3, kind)
            for step in range(1, 1100 if kind == "updates" else 5)
        ]
        written[kind][0].counts[0, 0] = 2**40
        for record in written[kind]:
            writer.write(record)
            if record.step % 300 == 1:
                writer.flush()
    writer.close()
    reader = RunReader(path)
    for kind, records in written.items():
        assert reader.tensor_steps(kind).tolist() == [record.step for record in records]
        histograms = reader.histograms(kind, "t0")
        assert histograms.counts.tolist() == [record.counts[0].tolist() for record in records]
        assert by_step_and_name(reader.samples(kind, [records[-1].step])) == by_step_and_name(
            records[-1:]
        )
    assert reader.tensor_stats("updates", "t70")[0].tolist() == list(range(1088, 1100))
    (record,) = reader.samples("updates", [7, 5000], histograms=False)
    assert record.counts.shape == (3, 0)


def test_entries_and_findings_keep_their_order(path):
    findings = [Finding("b", "error", 9, "w", "M.", "A."), Finding("a", "note", 2, None, "é", "")]
    writer = writer_at(path)
    for record in (*findings, Entry(9, "model", {"n": 1}), Entry(0, "model", {"n": np.int8(2)})):
        writer.write(record)
    writer.close()
    reader = RunReader(path)
    assert reader.findings() == findings
    assert reader.latest("model") == Entry(0, "model", {"n": 2})
    assert reader.entries("model", first=1) == [Entry(9, "model", {"n": 1})]
    assert reader.entry_steps("model").tolist() == [9, 0]
    assert reader.latest("profile") is None


def test_progress_does_not_grow_the_file(path):
    writer, sizes = writer_at(path), set()
    for step in range(40):
        writer.write(Entry(step, "progress", {"phase": "x" * (300 - step)}))
        writer.flush()
        sizes.add(path.stat().st_size)
    assert len(sizes) == 1
    assert RunReader(path).entries("progress") == [Entry(39, "progress", {"phase": "x" * 261})]


def test_a_record_is_copied_when_it_is_written(path, only_explicit_flushes):
    writer, series, data = writer_at(path), points([1], [2.0]), {"metadata": [1]}
    writer.write(Scalars({"x": series}))
    writer.write(Entry(1, "batch", data))
    series.values[0], data["metadata"][0] = 0, 0
    writer.close()
    assert RunReader(path).series("x").values.tolist() == [2.0]
    assert RunReader(path).latest("batch").data == {"metadata": [1]}


def test_a_malformed_record_is_reported_and_blocks_nothing(path):
    writer = writer_at(path)
    writer.write(Scalars({"x": points([1, 2], [1.0])}))
    writer.write(TensorStats(1, "gradients", ("a",), np.zeros((1, 2)), np.zeros((1, 0), int)))
    write_steps(writer, 1, 2)
    writer.close()
    (problem,) = writer.take_problems()
    assert "2 steps came with 1" in problem
    assert RunReader(path).series_names() == ["loss"]


def test_a_ranged_read_touches_little_of_the_file(path, monkeypatch):
    writer = writer_at(path)
    write_steps(writer, 1, 300_000)
    for step in range(1, 20_000):
        writer.write(Entry(step, "batch", {"metadata": ["x" * 100, step]}))
    writer.close()
    reader, sizes, read = RunReader(path), [], Handle.read
    monkeypatch.setattr(Handle, "read", lambda *a: sizes.append(a[2]) or read(*a))
    assert reader.series("loss", first=1234, last=1236).values.tolist() == [617, 617.5, 618]
    assert reader.clock(first=299_999).epochs.tolist() == [29_999, 29_999]
    assert reader.entries("batch", first=777, last=777)[0].data["metadata"][1] == 777
    assert sum(sizes) < path.stat().st_size / 20


def test_a_scalar_takes_at_most_20_bytes_beside_the_clock(path):
    writer, steps, names = writer_at(path), 50_000, ("a", "b", "c")
    for first in range(1, steps, 250):
        write_steps(writer, first, first + 249, names)
        writer.flush()
    writer.close()
    with h5py.File(path) as file:
        clock = file["clock"].id.get_storage_size()
    assert (path.stat().st_size - clock) / (steps * len(names)) < 17.5
