"""What a view is sent of a run's passes."""

import json

import numpy as np
import torch

import nbmonitor
from nbmonitor.records import Entry
from nbmonitor.view.evaluation_feed import EvaluationFeed
from nbmonitor.view.feed import Feed
from nbmonitor.view.follow import FilePublisher
from nbmonitor.view.history import History
from nbmonitor.view.page import fragment
from nbmonitor.view.queries import answer
from tests.view.frames import shown_passes, unpack
from tests.view.pass_runs import classified, scored

DETAIL, MATRIX = ("evaluation", "validation", None), ("confusion", "validation", None)


def test_a_long_run_keeps_a_spread_of_passes_and_sends_each_about_once():
    (entry,) = scored(classified([1], classes=10))._reader.entries("evaluation")
    history, frames, sent = History("run"), {}, 0
    feed = EvaluationFeed(history.passes)
    for step in range(1, 121):
        history.add(Entry(step, "evaluation", entry.data))
        news = feed.frames(10.0 * step, force=False)
        frames, sent = frames | news, sent + sum(map(len, news.values()))
        assert max(shown_passes(frames)[DETAIL]) == step
        assert feed.frames(10.0 * step + 5, force=False) == {}
    parts = shown_passes(frames)[DETAIL]
    assert sent < 2.5 * 120 * len(json.dumps(parts[120], separators=(",", ":")))
    assert sum(map(len, frames.values())) < 600_000
    assert min(parts) == 1
    assert np.diff(list(parts)).max() < 3 * 120 / len(parts) < 30


def test_a_saved_copy_has_every_matrix_and_the_best_pass_and_stays_small():
    run = scored(classified([1] * 16 + [2.5] + [1] * 23, classes=10))
    history = History.load(run._reader)
    shown = shown_passes(EvaluationFeed(history.passes, 30_000).frames(0, force=True))
    assert list(shown[MATRIX]) == list(range(1, 41))
    assert {17, 40} <= shown[DETAIL].keys()
    assert len(shown[DETAIL]) < 6
    size = len(fragment(history))
    history.passes.tracks.clear()
    assert size - len(fragment(history)) < 60_000


def test_many_classes_are_cut_down_for_the_view_and_whole_on_request():
    (batch,) = classified([3], classes=5_000, examples=400)
    batch["metadata"] = [{"text": "word " * 100, "api_key": "hunter2hunter2"}] * 400
    reader = scored([batch])._reader
    frames = Feed(History.load(reader)).frames(force=True)
    brief = shown_passes(frames)[DETAIL][1]
    query = {"about": "pass", "phase": "validation", "head": None, "step": 1}
    whole = json.loads(unpack(answer(reader, query))[1]["evaluation"].tobytes())
    assert (brief["reduced"], whole["reduced"]) == (True, False)
    assert whole["classes"]["true"] == np.bincount(batch["targets"], minlength=5_000).tolist()
    assert (len(brief["classes"]["true"]), sum(brief["classes"]["true"])) == (1_000, 400)
    assert sum(map(len, frames.values())) < 80_000
    assert "hunter2" not in json.dumps(whole)
    assert "memory" not in whole["hardest"]


def test_a_followed_file_shows_the_correction_of_earlier_passes():
    model = torch.nn.Linear(1, 1)
    targets = torch.tensor([0.0, 1.0])
    options = {"show": False, "evaluation": nbmonitor.Evaluation(task="binary")}
    with nbmonitor.watch(model, None, "run.h5", **options) as monitor:
        publisher, matrices = FilePublisher(monitor.run._reader), []
        # Only the last outputs show that all are logits.
        for outputs in ([0.2, 0.9], [0.2, 0.9], [-3.0, 0.9]):
            monitor.step(1.0)
            with monitor.validation():
                monitor.observe(outputs=torch.tensor(outputs), targets=targets)
            monitor.flush()
            publisher.news(force=True)
            matrices.append(
                [part["counts"] for part in shown_passes(publisher.frames)[MATRIX].values()]
            )
    right, all_ones = [[1, 0], [0, 1]], [[0, 1], [0, 1]]
    assert matrices == [[right], [right, right], [all_ones, all_ones, right]]
