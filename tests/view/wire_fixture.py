"""Writes the frames that js/test/wire.test.ts decodes: `python -m tests.view.wire_fixture`."""

from pathlib import Path

import numpy as np

from nbmonitor.schema import logged_series, loss_series, metric_series
from nbmonitor.view import wire
from nbmonitor.view.feed import Feed
from nbmonitor.view.history import History
from nbmonitor.view.layer_columns import Columns, pack_columns
from nbmonitor.view.series_history import SeriesHistory
from nbmonitor.view.tensor_frames import pack_latest, pack_past
from tests.view.frames import clock, describe, layer_norms, scalars, tensor_stats

PATH = Path(__file__).parents[2] / "js/test/frames.bin"
DESCRIBED = (
    *("mine/x", "validation/f1", "test/loss", "loss/total", "validation/loss", "train/accuracy"),
    *("gradient_norm/total", "loss/kl", "validation/loss/kl", "learning_rate/0"),
    *("learning_rate/head", "system/gc/0", "amp/skipped", "throughput", "validation/throughput"),
    *("accuracy", "validation/age/rmse", "__proto__", "regulariser/loss"),
)


def fixture():
    history = History("naïve 🧪")
    feed = Feed(history)
    history.series = SeriesHistory(budget=5_000)
    steps = np.arange(1, 20_001)
    history.add(clock(steps, epoch_length=8_000))
    history.add(scalars(steps, saw=np.where(steps == 12_345, 1_000, steps % 7)))
    history.add(scalars([1, 2, 3, 4], odd=[0.1, np.nan, np.inf, 1e300]))
    for step, scale in [(1, 1), (10, 2), (20, 3)]:
        tensors = {"w": scale * np.array([0.0, 0, 0, 0, 0, 1, 2, 4])}
        tensors |= {"b": np.array([1.0, np.nan])} if step == 10 else {}
        history.add(tensor_stats(step, "gradients", tensors, bins=4))
    history.add(describe(*map(logged_series, DESCRIBED), loss_series("a/b"), loss_series("later")))
    history.add(layer_norms([1, 2], ["w", "b"], [[0.1, -2], [np.nan, -1]]))
    frames = feed.frames(force=True)
    history.add(layer_norms([4], ["new", "w"], [[7, np.inf]]))
    odd = np.array([[0, 1e-30, 0.1234567, 3.4e38, np.inf, np.nan, -1, -2, -3]], np.float32).T
    frames["rounded"] = pack_columns(Columns(np.arange(9), np.arange(9), odd), ["w"], 0)
    history.add(describe(metric_series("test", "f1")._replace(name="later/loss")))
    history.add(scalars([1], **{name: [1] for name in (*DESCRIBED, "a/b/loss", "later/loss")}))
    history.add(scalars([4, 5], odd=[-4, 5]))
    frames |= feed.frames(force=True)
    for step, names in [(30, ["w"]), (40, ["w", "added"]), (50, ["added"])]:
        tensors = {name: np.array([0.0, step]) for name in names}
        history.add(tensor_stats(step, "gradients", tensors, bins=4))
        frames[f"latest at {step}"] = pack_latest(history.tensors)
    return wire.nest(None, frames | {"past at 50": pack_past(history.tensors)})


if __name__ == "__main__":
    PATH.write_bytes(fixture())
