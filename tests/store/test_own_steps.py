"""Series at the user's own steps, media, and following both."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmonitor.records import Clock, Media, Points, Scalars
from nbmonitor.store.reader import RunReader
from nbmonitor.store.writer import open_writer


def writer_at(path, resume=None):
    mode = "create_append_nocheck"
    return open_writer(path, mode=mode, resume=resume, run_id=None, shapes={}, fingerprint=str)


def own(name, steps, values, times):
    points = Points(np.array(steps), np.array(values, float))
    return Scalars({name: points}, {name: np.array(times, float)})


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.sets(st.integers(-5, 12), min_size=1, max_size=4), min_size=1, max_size=5))
def test_a_follower_ends_with_the_series_in_any_order(tmp_path_factory, commits):
    path = tmp_path_factory.mktemp("run") / "run.h5"
    writer, cursors, seen, expected = writer_at(path), {}, {}, {}
    reader = RunReader(path)
    for number, steps in enumerate(map(sorted, commits)):
        writer.write(own("a", steps, [number] * len(steps), [100 + number] * len(steps)))
        writer.flush()
        expected |= dict.fromkeys(steps, (number, 100 + number))
        for name, points, times, whole, cursor in reader.changes(cursors):
            cursors[name] = cursor
            pairs = zip(points.values, times, strict=True)
            seen = ({} if whole else seen) | dict(zip(points.steps, pairs, strict=True))
        assert seen == expected
        assert not list(reader.changes(cursors))
    writer.close()
    assert len(reader.series("a", superseded=True).steps) == sum(map(len, commits)) - len(expected)


def test_a_resume_sets_aside_what_was_logged_after_the_steps_that_it_drops(tmp_path):
    writer = writer_at(path := tmp_path / "run.h5")
    writer.write(Clock(np.arange(1, 5), np.array([10.0, 20, 30, 40]), np.full(4, -1)))
    writer.write(own("frames", [500, 900, 7000], [1, 2, 3], [35, 15, 25]))
    for step, time, own_steps in [(2, 20, False), (3, 30, False), (9, 5, True), (1, 45, True)]:
        writer.write(Media("note", step, time, "text", b"%d" % step, {"a": 1}, own_steps))
    writer.close()
    reader = RunReader(path)
    writer_at(path).close()
    assert reader.series("frames").steps.tolist() == [500, 900, 7000]
    writer_at(path, resume=2).close()
    steps = reader.series("frames").steps
    assert (steps.tolist(), reader.times("frames", steps).tolist()) == ([900, 7000], [15, 25])
    assert reader.series("frames", superseded=True).steps.tolist() == [500]
    kept = reader.media(reader.media_index()["note"].rows)
    assert [(each.data, each.details) for each in kept] == [(b"2", {"a": 1}), (b"9", {"a": 1})]
    assert reader.media_index(superseded=True)["note"].steps.tolist() == [1, 3]
