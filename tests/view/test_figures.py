import bqplot
import numpy as np
import pytest

from nbmonitor import open_run
from nbmonitor.records import Scalars
from nbmonitor.view.live import LiveView
from tests.view.run_files import clock, points, sample, start_run, write_run

VALUES = np.random.default_rng(0).normal(size=500)


@pytest.fixture
def run():
    series = {
        "loss/total": points([3, 2, np.inf, 1, 0.5, np.nan]),
        "validation/loss": points([2.5], steps=[5]),
        "train/accuracy": points([0.1, 0.2]),
        "validation/accuracy": points([0.3, 0.4]),
        "odd[0]*": points([7, 8]),
    }
    return open_run(write_run(series, sample(1, "w", VALUES * 9), sample(5, "w", VALUES)))


class Recording:
    """A live view that is fed as a monitor feeds it."""

    def __init__(self, writer):
        self.writer = writer
        self.view = LiveView(lambda: writer.path, show=False, continued=False)

    def add(self, *records):
        for record in records:
            self.writer.write(record)
            self.view.inbox.append(record)
        self.writer.flush()
        self.view.take_in()
        self.view.refresh()


@pytest.fixture
def live():
    writer = start_run()
    yield Recording(writer)
    writer.close()


def labels(figure):
    return [label for mark in figure.marks for label in mark.labels]


def test_a_figure_has_a_line_of_the_recorded_points_for_each_name(run):
    figure = run.figure("validation/accuracy", "train/accuracy")
    assert isinstance(figure, bqplot.Figure)
    assert labels(figure) == ["validation/accuracy", "train/accuracy"]
    assert [(list(mark.x), list(mark.y)) for mark in figure.marks] == [
        ([1, 2], [0.3, 0.4]),
        ([1, 2], [0.1, 0.2]),
    ]
    assert [axis.label for axis in figure.axes] == ["step", "accuracy"]


def test_the_default_is_the_losses_with_infinity_named_and_a_lone_point_marked(run):
    figure = run.figure()
    training, validation = figure.marks
    np.testing.assert_array_equal(training.y, [3, 2, np.nan, 1, 0.5])
    assert figure.title == "loss/total: not finite at step 3"
    assert (training.marker, validation.marker) == (None, "circle")


def test_patterns_match_but_a_recorded_name_is_taken_as_it_is(run):
    chosen = labels(run.figure("*/accuracy", "train/accuracy", "odd[0]*"))
    assert chosen == ["train/accuracy", "validation/accuracy", "odd[0]*"]


@pytest.mark.parametrize("draw", ["figure", "plot"])
def test_bad_names_are_explained(run, draw):
    with pytest.raises(KeyError, match="validation/accuracy"):
        getattr(run, draw)("loss/total", "validation/acuracy")
    with pytest.raises(KeyError, match="test/"):
        getattr(run, draw)("test/*")
    with pytest.raises(TypeError, match="argument of its own"):
        getattr(run, draw)(["loss/total"])


def test_a_long_series_is_thinned_but_keeps_its_spike():
    values = np.ones(100_000)
    values[54_320] = 50
    (line,) = open_run(write_run({"loss/total": points(values)})).figure().marks
    assert len(line.x) <= 2_100
    assert (line.x[line.y.argmax()], line.y.max()) == (54_321, 50)


def test_a_histogram_figure_equals_numpy_on_the_last_sample(run):
    figure = run.histogram_figure("parameters", "w")
    counts, edges = np.histogram(VALUES, 8)
    np.testing.assert_array_equal(figure.marks[0].y, counts)
    np.testing.assert_allclose(figure.marks[0].x, (edges[1:] + edges[:-1]) / 2)
    assert figure.title == "w: parameters, step 5"
    assert list(figure.axes[0].tick_values) == [-2, 0, 2]


def test_a_histogram_that_does_not_exist_is_explained():
    run = open_run(write_run({}, sample(1, "weight", VALUES, bins=0)))
    with pytest.raises(KeyError, match="parameters"):
        run.histogram_figure("parameter", "weight")
    with pytest.raises(KeyError, match="'weight'"):
        run.histogram_figure("parameters", "wieght")
    with pytest.raises(ValueError, match="bins"):
        run.histogram_figure("parameters", "weight")


def test_a_live_figure_waits_for_its_series_and_then_follows_it(live):
    figure = live.view.figure("loss/total", "validation/*")
    assert figure.title == "loss/total: no data yet"

    live.add(clock(1, 2), Scalars({"loss/total": points([3, 2])}))
    later = {"loss/total": points([1], [3]), "validation/f1": points([0.5], [3])}
    live.add(clock(3, 3), Scalars(later))
    assert labels(figure) == ["loss/total", "validation/f1"]
    assert figure.title == ""
    assert [list(mark.y) for mark in figure.marks] == [[3, 2, 1], [0.5]]


def test_a_live_figure_made_late_starts_from_the_file(live):
    live.add(clock(1, 2), Scalars({"loss/total": points([3, 2])}))
    figure = live.view.figure()
    live.add(clock(3, 3), Scalars({"loss/total": points([1], [3])}))
    assert list(figure.marks[0].y) == [3, 2, 1]


def test_updates_leave_the_users_restyling_alone(live):
    figure = live.view.figure("loss/total")
    (line,) = figure.marks
    line.labels, line.marker, figure.axes[1].label = ["mine"], "cross", "nats"
    live.add(clock(1, 1), Scalars({"loss/total": points([3])}))
    assert list(line.y) == [3]
    assert (line.labels, line.marker, figure.axes[1].label) == (["mine"], "cross", "nats")


def test_a_closed_figure_is_no_longer_updated(live):
    figure = live.view.figure("loss/total")
    figure.close()
    live.add(clock(1, 1), Scalars({"loss/total": points([3])}))
    assert len(figure.marks[0].y) == 0


def test_a_live_histogram_shows_the_latest_sample(live):
    figure = live.view.histogram_figure("gradients", "w")
    assert figure.title == "w: gradients, no data yet"
    for step, values in [(1, VALUES), (10, np.exp(VALUES))]:
        live.add(sample(step, "w", values, kind="gradients"))
        np.testing.assert_array_equal(figure.marks[0].y, np.histogram(values, 8)[0])
        assert figure.title == f"w: gradients, step {step}"


def test_show_gives_one_widget_until_the_user_closes_it(live):
    dashboard = live.view.show()
    live.view.settle()
    assert dashboard.comm is not None
    assert live.view.show() is dashboard
    dashboard.close()
    live.add(clock(1, 1))
    assert live.view.show().comm is not None
