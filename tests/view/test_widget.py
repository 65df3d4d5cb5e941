import gc
import weakref

import ipywidgets
import numpy as np
import pytest

from benchmarks.dashboard_bounds import simulate, watch
from nbmonitor import Run
from nbmonitor.records import MAX_SERIES, Entry, Points, Scalars
from nbmonitor.schema import KINDS, logged_series
from nbmonitor.store.reader import RunReader
from nbmonitor.view.history import History
from nbmonitor.view.page import fragment
from nbmonitor.view.publisher import Publisher
from nbmonitor.view.widget import Dashboard
from tests.store.helpers import status, writer_at
from tests.view.frames import (
    clock,
    describe,
    layer_norms,
    scalars,
    shown_series,
    tensor_stats,
    unpack,
    unpack_page,
    unpack_table,
    write_run,
)


@pytest.fixture
def now(monkeypatch):
    """The time that pacing goes by, in a list of one."""
    time = [0.0]
    for module in ("feed", "publisher"):
        monkeypatch.setattr(f"nbmonitor.view.{module}.monotonic", lambda: time[0])
    return time


def shown(dashboard):
    return shown_series({"base": dashboard._base, "tail": dashboard._tail})


def summary(dashboard):
    return unpack(dashboard._tail)[0]["summary"]


def record_messages(dashboard):
    messages = []
    dashboard.comm.send = lambda data, buffers=None: messages.append((data, buffers))
    return messages


def ask(dashboard, **query):
    """The reply to a view's query, and its frame."""
    messages = record_messages(dashboard)
    dashboard._handle_custom_msg({"id": "q", "query": query}, [])
    data, buffers = messages[-1]
    return data["content"], buffers and buffers[0]


def poll(dashboard):
    """Ask for news as a view does, and give the pulse that comes back."""
    dashboard._handle_custom_msg({"news": "latest"}, [])
    return unpack(dashboard._pulse)[0]


def test_the_base_and_tail_always_hold_every_point_of_a_short_run(now):
    history = History("run")
    dashboard = Dashboard(Publisher(history))
    messages = record_messages(dashboard)
    expected = {}
    for first in range(1, 1_900, 50):
        steps = np.arange(first, first + 50)
        history.add(scalars(steps, loss=1 / steps))
        expected |= {step: 1 / step for step in steps.tolist()}
        now[0] += 0.25
        dashboard.publish()
        assert shown(dashboard)["/loss"] == expected
    traits = [{path[0] for path in data["buffer_paths"]} for data, _ in messages]
    assert traits.count({"_tail", "_pulse"}) == 36
    assert traits.count({"_base", "_tail", "_pulse"}) == 2


def test_only_a_sign_of_life_is_sent_while_nothing_changes(now):
    history = History("run")
    history.add(tensor_stats(1, "gradients", {"w": np.arange(5.0)}))
    dashboard = Dashboard(Publisher(history))
    messages = record_messages(dashboard)
    now[0] += 60
    dashboard.publish()
    dashboard.publish(force=True)
    assert [data["buffer_paths"] for data, _ in messages] == [[["_pulse"]]]

    history.add(status(1))
    dashboard.publish(force=True)
    messages.clear()
    now[0] += 60
    dashboard.publish()
    assert messages == []


def test_the_whole_state_is_sent_again_for_a_view_that_lacks_some(now):
    history = History("run")
    history.add(scalars([1], loss=[1]))
    dashboard = Dashboard(Publisher(history))
    messages = record_messages(dashboard)
    dashboard._handle_custom_msg({"news": "all"}, [])
    ((data, buffers),) = messages
    sent = {path[0][1:]: frame for path, frame in zip(data["buffer_paths"], buffers, strict=True)}
    assert set(sent) == {"pulse", *unpack(sent["pulse"])[0]["serials"]}
    assert shown_series(sent)["/loss"] == {1: 1}


def test_force_sends_what_pacing_held_back(now):
    history = History("run")
    dashboard = Dashboard(Publisher(history))
    history.add(scalars(np.arange(1_500), loss=np.arange(1_500)))
    history.add(status(1_500))
    dashboard.publish()
    assert summary(dashboard)["status"] == "running"
    dashboard.publish(force=True)
    assert (summary(dashboard)["status"], len(shown(dashboard)["/loss"])) == ("finished", 1_500)


def test_a_widget_that_fell_behind_catches_up_like_one_that_did_not(now):
    history = History("run")
    eager, late = Dashboard(Publisher(history)), Dashboard(Publisher(history))
    for step in range(300):
        history.add(scalars([step], loss=[step]))
        now[0] += 1
        eager.publish()
    late.publish()
    assert shown(late) == shown(eager) == {"/loss": {step: step for step in range(300)}}


def test_the_bounds_hold_at_a_million_steps_and_thousands_of_tensors():
    traffic = watch(simulate(1_000_000, per_refresh=5_000, per_kind=1_000))
    assert max(traffic.sizes) < 2e6
    assert traffic.bytes_per_second < 300e3
    page = fragment(traffic.history)
    assert len(page) < 2.7e6, "The saved output also holds an image."
    latest = unpack(unpack_page(page)[1]["latest"])[1]
    for kind in KINDS:
        assert unpack(latest[kind])[1]["histogram_tensors"].tolist() == list(range(1_000))


@pytest.mark.parametrize("pattern", ["s{}", "validation/class {}/f1"])
def test_the_bounds_hold_for_the_most_series_that_a_run_can_have(pattern):
    names = [pattern.format(number) for number in range(MAX_SERIES)]

    def refreshes():
        random = np.random.default_rng(0)
        yield [describe(*map(logged_series, names))]
        for first in range(0, 400, 20):
            steps = np.arange(first, first + 20)
            yield [Scalars({name: Points(steps, random.random(20)) for name in names})]

    traffic = watch(refreshes())
    assert max(traffic.sizes) < 2e6
    assert traffic.bytes_per_second < 300e3


def test_closing_frees_the_run_and_every_widget():
    before = set(ipywidgets.widgets.widget._instances)
    history = History("run")
    dashboard, freed = Dashboard(Publisher(history)), weakref.ref(history)
    dashboard.close()
    dashboard.close()
    dashboard.publish(force=True)
    del history
    gc.collect()
    assert freed() is None
    assert set(ipywidgets.widgets.widget._instances) <= before


@pytest.fixture
def long_run():
    steps = np.arange(1, 100_001)
    records = [
        clock(steps),
        scalars(steps, loss=np.sin(steps)),
        Entry(7, "batch", {"metadata": [[4, 2]]}),
    ]
    tensors = [{"a": np.arange(50.0) * n, "b": np.ones(3) * n} for n in range(1, 401)]
    records += [tensor_stats(n * 250, "gradients", each) for n, each in enumerate(tensors, 1)]
    return Run(write_run("run.h5", [*records, status(100_000)])).dashboard()


def test_queries_give_what_the_file_holds(long_run):
    assert len(shown(long_run)["/loss"]) <= 2_000
    _, frame = ask(long_run, about="series", names=["loss"], first=50_000, last=50_500)
    steps = np.arange(50_000, 50_501)
    assert unpack_table(frame)["loss"] == dict(zip(steps, np.sin(steps), strict=True))

    _, frame = ask(long_run, about="tensor", name="a", first=1_000, last=2_000)
    arrays = unpack(unpack(frame)[1]["gradients"])[1]
    assert (
        arrays["steps"].tolist() == arrays["histogram_steps"].tolist() == [*range(750, 2_251, 250)]
    )
    assert arrays["max"].tolist() == [49 * n for n in range(3, 10)]
    assert arrays["histogram_bins"][:16].tolist() == np.histogram(np.arange(50), 16)[0].tolist()

    _, frame = ask(long_run, about="heatmap", kind="gradients", statistic="mean", first=99_500)
    assert unpack(frame)[1]["mean"].reshape(2, -1)[1].tolist() == [397, 398, 399, 400]

    _, frame = ask(long_run, about="batch", first=7, last=7)
    assert unpack(frame)[0] == [{"step": 7, "text": "[4, 2]"}]


def test_a_query_that_fails_is_answered_with_the_reason(tmp_path):
    dashboard = Run(write_run("run.h5", [clock([1]), scalars([1], loss=[1])])).dashboard()
    assert "Unknown series" in ask(dashboard, about="series", names=["other"])[0]["error"]
    (tmp_path / "run.h5").unlink()
    assert "run.h5" in poll(dashboard)["problem"]
    assert shown(dashboard)["/loss"] == {1: 1}


def test_a_follower_sees_new_steps_the_end_and_a_resume(now):
    def write(writer, steps, value):
        writer.write(clock(steps))
        writer.write(scalars(steps, loss=[value] * len(steps)))
        writer.write(tensor_stats(steps[-1], "gradients", {"w": np.arange(3.0) * value}))
        writer.flush()
        now[0] += 10

    def look():
        assert poll(dashboard)["problem"] is None
        sampled = unpack(unpack(dashboard._past)[1]["gradients"])[1]["steps"].tolist()
        return summary(dashboard)["status"], shown(dashboard)["/loss"], sampled

    writer = writer_at("run.h5")
    write(writer, [1, 2], 1)
    dashboard = Run(RunReader("run.h5")).dashboard()
    write(writer, [3], 2)
    assert look() == ("running", {1: 1, 2: 1, 3: 2}, [2, 3])
    writer.close()
    assert look()[0] == "killed"

    writer = writer_at("run.h5", resume=1)
    write(writer, [2], 5)
    writer.write(status(2))
    writer.close()
    assert look() == ("finished", {1: 1, 2: 5}, [2])


def test_a_follower_takes_up_the_run_that_replaces_its_own(tmp_path):
    first = [clock([1]), scalars([1], a=[1]), layer_norms([1], ["w"], [[1]]), status(1)]
    dashboard = Run(write_run("run.h5", first)).dashboard()
    before = poll(dashboard)
    (tmp_path / "run.h5").rename("run.1.h5")
    assert "No such run file" in poll(dashboard)["problem"]
    write_run("run.h5", [clock([1, 2]), scalars([1, 2], b=[3, 4]), status(2)])
    after = poll(dashboard)
    assert (after["problem"], after["feed"] != before["feed"]) == (None, True)
    assert set(before["serials"]) - set(after["serials"]) == {"norms", "norms_tail"}
    assert {name for name in shown(dashboard) if name[0] == "/"} == {"/b"}
    assert unpack_table(ask(dashboard, about="series", names=["b"])[1])["b"] == {1: 3, 2: 4}
