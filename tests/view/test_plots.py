import io
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from nbmonitor import open_run
from tests.view.run_files import points, write_run

pytestmark = pytest.mark.filterwarnings("error")


def test_a_plot_has_every_point():
    values = np.random.default_rng(0).random(10_000)
    series = {"loss/total": points(values), "validation/loss": points([0.5], steps=[10_000])}
    figure = open_run(write_run(series)).plot()

    assert isinstance(figure, Figure)
    (axes,) = figure.axes
    training, validation = axes.lines
    np.testing.assert_array_equal(training.get_xydata().T, [np.arange(1, 10_001), values])
    assert (training.get_marker(), validation.get_marker()) == ("None", "o")
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("step", "loss")
    assert Image.open(io.BytesIO(figure._repr_png_())).size == (640, 480)


def test_values_that_are_not_finite_are_marked_and_spoil_no_axis():
    figure = open_run(write_run({"x": points([1, 2, np.inf, np.nan, 1e308, 3])})).plot("x")
    figure.savefig("plot.pdf")
    (axes,) = figure.axes
    assert list(axes.lines[1].get_xdata()) == [3, 4, 5]
    assert axes.get_ylim() == pytest.approx((1, 3), abs=0.2)


def test_a_plot_follows_the_users_style():
    style = {
        "axes.prop_cycle": "cycler(color=['r', 'g', 'b'], ls=['-', ':', '--'], lw=[4, 5, 6])",
        "axes.grid": False,
        "figure.figsize": (9, 2),
        "legend.frameon": True,
        "lines.marker": "s",
    }
    run = open_run(write_run({"a": points([1, np.nan, 2]), "b": points(np.arange(600))}))
    with matplotlib.rc_context(style):
        figure = run.plot("a", "b")
    (axes,) = figure.axes
    first, crosses, second = axes.lines
    looks = [(n.get_c(), n.get_ls(), n.get_lw(), n.get_marker()) for n in (first, second)]
    assert looks == [("r", "-", 4, "s"), ("g", ":", 5, "s")]
    assert crosses.get_color() == "r"
    assert list(figure.get_size_inches()) == [9, 2]
    assert axes.get_legend().get_frame_on()
    assert axes.spines["top"].get_visible()
    assert not axes.xaxis.get_gridlines()[0].get_visible()


def test_late_steps_that_lie_close_are_told_apart():
    run = open_run(
        write_run({"x": points([1, 2, np.nan], steps=[5_000_001, 5_000_002, 5_000_009])})
    )
    (axes,) = run.plot("x").axes
    assert "5,000,005" in [label.get_text() for label in axes.get_xticklabels()]


def test_names_are_drawn_as_they_are_written():
    names = ["_hidden", r"$\nonsense{$"]
    run = open_run(write_run({name: points([1, 2]) for name in names}))
    run.plot(names[1]).savefig("one.png")
    figure = run.plot(*names)
    figure.savefig("both.png")
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == names


def test_drawing_imports_neither_pyplot_nor_torch_and_changes_no_setting():
    write_run({"loss/total": points([2, 1])})
    script = """
import sys, matplotlib, nbmonitor
matplotlib.rcParams["font.size"] = 17
before = dict(dict.items(matplotlib.rcParams))
run = nbmonitor.open_run("run.h5")
run.plot().savefig("plot.png"), run.figure(), run._repr_mimebundle_()
assert dict(dict.items(matplotlib.rcParams)) == before
print([name for name in ("matplotlib.pyplot", "torch") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
