"""The views' best is the true one, however the history is thinned."""

import numpy as np

from nbmonitor.records import Clock, Entry
from nbmonitor.view.history import History
from tests.view.frames import scalars


def test_the_best_of_a_long_run_is_exact_also_when_points_are_superseded():
    steps = np.arange(1, 100_001)
    values = np.random.default_rng(0).integers(0, 5_000, len(steps)).astype(float)
    values[::97] = np.inf
    history = History("run")
    history.add(Entry(0, "session", {"goal": ["return", "max"]}))
    for rows in np.split(steps - 1, 50):
        history.add(scalars(steps[rows], **{"return": values[rows]}))
        history.add(Clock(steps[rows], steps[rows] * 1.0, rows // 7))
    assert len(history.points("return").steps) < 3_000
    for _ in range(2):
        row = int(np.argmax(np.where(np.isfinite(values), values, -1)))
        best = {"value": values[row], "step": row + 1, "epoch": row // 7, "own_step": False}
        assert history.summary()["goal"]["best"] == best
        values[row] = 0
        history.add(scalars([row + 1], **{"return": [0]}))
