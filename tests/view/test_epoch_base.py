import numpy as np
import pytest
import torch

import nbmonitor
from nbmonitor.records import Clock, Entry
from tests.view.frames import unpack_page, unpack_table, write_run


@pytest.mark.parametrize(
    ("epochs", "shown"), [(3, "epoch 1/3"), (range(1, 4), "epoch 1/3"), (range(4, 6), "epoch 5/6")]
)
def test_the_terminal_counts_epochs_from_one(capsys, epochs, shown):
    with nbmonitor.watch(torch.nn.Linear(1, 1), path="run.h5", show=True) as monitor:
        for _ in monitor.epochs(epochs):
            for _ in monitor.batches([1, 2]):
                monitor.step(1.0)
    assert shown in capsys.readouterr().err


def test_compared_runs_share_an_epoch_axis():
    steps = np.arange(1, 7)
    for name, base, progress in [("a", 0, {}), ("b", 1, {"epoch_base": 1})]:
        clock = Clock(steps, 1e9 + steps, (steps - 1) // 2 + base)
        write_run(f"{name}.h5", [clock, Entry(6, "progress", progress)])
    _, frames = unpack_page(nbmonitor.compare("a.h5", "b.h5").to_html("page.html").read_text())
    runs = [name for name in frames if name.startswith("run ")]
    assert len(runs) == 2
    for frame in runs:
        assert unpack_table(frames[frame])["epoch_starts"] == {1: 0, 3: 1, 5: 2}
