import base64
import io

import matplotlib.style
import numpy as np
import pytest
from PIL import Image, ImageColor

from nbmonitor import MonitorWarning
from nbmonitor.store.reader import RunReader
from nbmonitor.view import snapshot
from nbmonitor.view.curves import PALETTE
from nbmonitor.view.saved import saved_bundle
from tests.view.run_files import points, sample, write_run

FALLING = points(np.linspace(2, 0, 50))


def bundle_of(series, *records, **options):
    return saved_bundle(RunReader(write_run(series, *records, **options)))


def pixels(bundle):
    image = Image.open(io.BytesIO(base64.b64decode(bundle["image/png"])))
    return np.asarray(image.convert("RGB"), np.int64)


def where(image, colour):
    """The rows and columns of the pixels of about that colour."""
    return np.nonzero(np.abs(image - ImageColor.getrgb(colour)).max(axis=-1) < 30)


def test_the_image_shows_the_curves_and_stands_in_the_page():
    rising = points(np.linspace(0, 2, 50))
    bundle = bundle_of({"loss/total": FALLING, "validation/loss": rising})

    assert bundle["text/plain"] == "<nbmonitor dashboard>"
    assert bundle["image/png"] in bundle["text/html"]
    # Rows count downwards, so a falling curve's grow with its columns.
    assert np.corrcoef(where(pixels(bundle), PALETTE[0]))[0, 1] > 0.8
    assert np.corrcoef(where(pixels(bundle), PALETTE[1]))[0, 1] < -0.8


@pytest.mark.parametrize(
    "series",
    [
        {"loss/total": points([1.0])},
        {"loss/total": points([np.nan, np.inf, -np.inf])},
        {"loss/total": points([1e-320, 1.7e308, -1.7e308])},
        dict.fromkeys((r"$\x{$", "_a/loss", "损失\n\x00", "x" * 900, "loss", "train/"), FALLING),
        {f"loss/{index}": FALLING for index in range(40)},
    ],
    ids=["one point", "nothing finite", "extremes", "odd names", "many losses"],
)
@pytest.mark.filterwarnings("error")
def test_awkward_runs_are_drawn(series):
    bundle = bundle_of(series, path="$^$.h5")
    assert len(where(pixels(bundle), PALETTE[0])[0]) > 0


def test_a_run_without_series_shows_its_update_ratios_or_just_its_header():
    updates = [sample(step, "w", [0, 1], kind="updates") for step in (1, 10)]
    assert len(where(pixels(bundle_of({}, *updates)), PALETTE[0])[0]) > 100
    assert pixels(bundle_of({}, path="empty.h5")).shape == (60, 1080, 3)


def test_the_users_style_does_not_reach_the_image():
    reader = RunReader(write_run({"loss/total": FALLING}))
    with matplotlib.style.context(["dark_background", {"savefig.dpi": 900, "text.usetex": True}]):
        styled = saved_bundle(reader)
    assert styled["image/png"] == saved_bundle(reader)["image/png"]


def test_a_failed_image_costs_a_warning_but_not_the_page(monkeypatch):
    monkeypatch.setattr(snapshot, "snapshot", lambda history: 1 / 0)
    with pytest.warns(MonitorWarning, match="no image"):
        bundle = bundle_of({"loss/total": FALLING})
    assert set(bundle) == {"text/html", "text/plain"}


def test_the_image_has_the_palette_of_the_page():
    assert " ".join(PALETTE) in bundle_of({"loss/total": FALLING})["text/html"]
