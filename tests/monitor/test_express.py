"""The short way through `step(loss)` records what the general one does."""

import tempfile
import warnings
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmonitor import Every
from nbmonitor.monitor.express import Express
from nbmonitor.schema import KINDS
from tests.monitor.helpers import batches, classifier, watch

EVENTS = [
    *("log", "observe", "outputs", "metadata", "pass", "no update", "one update"),
    *("vector loss", "integer loss", "batches", "left epoch"),
]


def record(events, every):
    model, _ = classifier()
    optimizers = {
        key: torch.optim.SGD(model[i].parameters(), 0.1) for key, i in (("a", 0), ("b", 2))
    }
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with watch(model, optimizers, Path(folder, "run.h5"), every=every) as monitor:
            for step, (x, y) in enumerate(batches(40), 1):
                event = events.get(step)
                if event == "batches":
                    next(monitor.batches([x]))
                if event == "left epoch":
                    epochs = iter(monitor.epochs(2))
                    next(epochs)
                elif events.get(step - 3) == "left epoch":
                    epochs.close()
                logits = model(x)
                loss = F.cross_entropy(logits, y)
                model.zero_grad()
                loss.backward()
                for key in {"no update": "", "one update": "a"}.get(event, "ab"):
                    optimizers[key].step()
                if event == "log":
                    monitor.log({"mine": step})
                elif event == "observe":
                    monitor.observe(loss * 2)
                elif event == "pass":
                    with monitor.validation():
                        monitor.step(loss)
                loss = {"vector loss": logits, "integer loss": y.sum()}.get(event, loss)
                more = {"outputs": {"outputs": logits, "targets": y}, "metadata": {"metadata": 1}}
                monitor.step(loss, **more.get(event, {}))
        run = monitor.run
        totals = [run.series(name).iloc[-1] for name in run.names if "/total_" in name]
        tensors = {
            (kind, name): run.stats(kind, name).to_csv()
            for kind in KINDS
            for name in run.tensor_names(kind)
        }
        return run.to_pandas().filter(regex="^(?!system|time)"), totals, tensors, run.gaps


@settings(max_examples=20)
@given(
    st.dictionaries(st.integers(8, 40), st.sampled_from(EVENTS), min_size=4, max_size=10),
    st.sampled_from([Every(tensors=12), Every(tensors=0, update_ratios=9, loss=2, metrics=4)]),
)
def test_any_loop_records_the_same_either_way(monkeypatch, events, every):
    taken, step = [], Express.step
    with monkeypatch.context() as patch:
        patch.setattr(Express, "step", lambda *given: taken.append(step(*given)) or taken[-1])
        short = record(events, every)
        patch.setattr(Express, "step", lambda *_: False)
        general = record(events, every)
    pd.testing.assert_frame_equal(short[0], general[0])
    assert short[1:] == general[1:]
    assert any(taken)
