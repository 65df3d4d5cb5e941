"""Rows that are appended without HDF5, against HDF5's own writing and reading."""

import h5py
import numpy as np
import pytest
import torch

import nbmonitor
from nbmonitor.records import Scalars
from nbmonitor.store import appends, tables
from nbmonitor.store.reader import RunReader
from tests.store.helpers import full_disk, points, sample, write_steps, writer_at

pytestmark = pytest.mark.usefixtures("only_explicit_flushes")

NAMES = [f"unit/{number}" for number in range(40)]


def record(path):
    """Commits that fill a chunk exactly, cross one, repeat a step, go back and skip series."""
    random, expected = np.random.default_rng(0), {name: {} for name in NAMES}
    writer = writer_at(path, new_id="0" * 32)
    spans = [(1, 3), (4, 4), (5, 1024), (1025, 1030), (1031, 1033), (1033, 1035), (1036, 1040)]
    spans += [(1041, 2100), (2101, 2102), (7, 8), (2103, 2104), (2105, 2109)]
    commits = [list(range(first, last + 1)) for first, last in spans]
    for number, steps in enumerate([*commits, [2112, 2111], [2113, 2113], [2114]]):
        for name in NAMES[:: 3 if number in (4, 8) else 1]:
            values = random.normal(size=len(steps))
            writer.write(Scalars({name: points(steps, values)}))
            expected[name].update(zip(steps, values.tolist(), strict=True))
        writer.flush()
    writer.close()
    assert writer.take_problems() == []
    return {name: sorted(rows.items()) for name, rows in expected.items()}


def test_plain_h5py_and_the_reader_find_every_row(path):
    expected = record(path)
    reader = RunReader(path)
    with h5py.File(path) as file:
        for name, rows in expected.items():
            assert file["series"][name.replace("/", "%2F")][:].tolist() == rows
            assert list(zip(*reader.series(name), strict=True)) == rows


def test_the_file_is_the_one_that_hdf5_would_have_written(tmp_path, monkeypatch):
    record(tmp_path / "direct.h5")
    monkeypatch.setattr(appends, "is_confirmed", lambda *_: False)
    record(tmp_path / "hdf5.h5")
    assert (tmp_path / "direct.h5").read_bytes() == (tmp_path / "hdf5.h5").read_bytes()


@pytest.mark.parametrize("continued", [False, True])
def test_an_ordinary_commit_opens_no_series(path, monkeypatch, continued):
    if continued:
        writer = writer_at(path)
        write_steps(writer, 1, 1, NAMES)
        writer.close()
    writer = writer_at(path)
    write_steps(writer, 2, 2, NAMES)
    writer.flush()
    opened, dataset = [], tables.File.dataset
    monkeypatch.setattr(tables.File, "dataset", lambda *a: opened.append(a[1]) or dataset(*a))
    write_steps(writer, 3, 5, NAMES)
    writer.flush()
    assert opened == ["clock"]


def test_a_refused_commit_leaves_the_ends_where_they_were(path):
    writer = writer_at(path)
    write_steps(writer, 1, 2, NAMES)
    writer.flush()
    with full_disk(path):
        write_steps(writer, 3, 4, NAMES)
        writer.flush()
    write_steps(writer, 5, 6, NAMES)
    writer.close()
    reader = RunReader(path)
    for name in NAMES:
        assert reader.series(name).values.tolist() == [step / 2 for step in range(1, 7)]
        assert not len(reader.series(name, superseded=True).steps)


def test_a_refused_commit_leaves_no_tensor_names_behind(path):
    writer = writer_at(path)
    writer.write(sample(1, ["a"]))
    writer.flush()
    with full_disk(path):
        writer.write(late := sample(2, ["b", "a"]))
        writer.write(sample(2, ["c"], kind="updates"))
        writer.flush()
    writer.close()
    reader = RunReader(path)
    assert (reader.tensor_names("gradients"), reader.tensor_names("updates")) == (["a", "b"], ["c"])
    assert reader.tensor_stats("gradients", "b")[1].tolist() == late.values[:1].tolist()


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"track_order": True}, {}])
def test_a_series_that_another_program_rewrote_is_continued(path, options):
    writer = writer_at(path)
    write_steps(writer, 1, 2)
    writer.close()
    with h5py.File(path, "r+") as file:
        rows = file["series"].pop("loss")[:]
        file.create_dataset("series/loss", data=rows, chunks=(5,), maxshape=(None,), **options)
    writer = writer_at(path)
    for step in range(3, 13):
        write_steps(writer, step, step)
        writer.flush()
    writer.close()
    with h5py.File(path) as file:
        assert file["series/loss"][:].tolist() == [(step, step / 2) for step in range(1, 13)]


def test_a_revision_that_lies_between_two_headers_is_not_set_back(path):
    writer = writer_at(path)
    write_steps(writer, 1, 2, "ab")
    writer.close()
    with h5py.File(path, "r+") as file:
        rows, options = file["series/a"][:], {"chunks": (9,), "maxshape": (None,)}
        first = file.create_dataset(None, data=rows, **options)
        revision = file.create_dataset(None, data=file["revision"][:])
        second = file.create_dataset(None, data=rows, **options)
        for name, dataset in {"series/a": first, "revision": revision, "series/b": second}.items():
            del file[name]
            file[name] = dataset
        addresses = [h5py.h5o.get_info(each.id).addr for each in (first, second)]
        assert addresses[0] < revision.id.get_offset() < addresses[1]
    writer, revisions = writer_at(path), []
    for step in range(3, 7):
        write_steps(writer, step, step, "ab")
        writer.flush()
        with h5py.File(path, locking=False) as file:
            revisions.append(int(file["revision"][0]))
    assert np.diff(revisions).tolist() == [1, 1, 1]
    assert RunReader(path).series("b").steps.tolist() == list(range(1, 7))


def test_series_of_uneven_rates_and_late_starts_outlast_a_rewind(path):
    random, model = np.random.default_rng(0), torch.nn.Linear(2, 2)
    plans = {f"unit/{n}": ([1, 1, 2, 7][n % 4], n % 3 * 300) for n in range(12)}
    expected = {name: {} for name in plans}
    for resume, last in [(None, 1100), (1024, 1400), (1000, 2100)]:
        first = (resume or 0) + 1
        expected = {n: {s: v for s, v in at.items() if s < first} for n, at in expected.items()}
        with nbmonitor.watch(model, path=path, resume=resume, tensors=(), show=False) as monitor:
            for step in range(first, last + 1):
                monitor.step(1.0)
                due = [
                    n for n, (every, start) in plans.items() if step > start and not step % every
                ]
                # Some have two values at a step, whose mean is the point.
                for name in due:
                    values = random.normal(size=1 + (random.random() < 0.005)).tolist()
                    expected[name][step] = sum(values) / len(values)
                    for value in values:
                        monitor.log({name: value})
                if step in (1023, 1024, 1025) or random.random() < 0.02:
                    monitor.flush()
    with h5py.File(path) as file:
        for name, rows in expected.items():
            assert file["series"][name.replace("/", "%2F")][:].tolist() == list(rows.items())
            assert monitor.run.series(name).to_dict() == rows
