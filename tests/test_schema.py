"""A series is described once, and the description reaches whatever reads the run."""

import pytest
import torch

import nbmonitor
from nbmonitor import schema
from nbmonitor.records import Entry
from nbmonitor.schema import SeriesInfo
from nbmonitor.store.reader import RunReader
from tests.store.helpers import ROOT, write_steps, writer_at
from tests.view.frames import clock, describe, scalars, unpack, write_run


def watch():
    return nbmonitor.watch(torch.nn.Linear(2, 1), path="run.h5", tensors=[], show=False)


def sent_to(dashboard):
    """What the page is told of each series, by name."""
    sent = [unpack(frame)[0]["schema"] for frame in (dashboard._base, dashboard._tail)]
    return {
        name: {key: value for key, value in fields.items() if key not in ("names", "order")}
        for part in sent
        for fields in part
        for name in fields["names"]
    }


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("val/loss", ("loss", "val", "loss", "min")),
        ("validation/loss/kl", ("loss", "validation", "loss/kl", "min")),
        ("validation/age/rmse", ("metric", "validation", "age/rmse", "min")),
        ("a/b/f1", ("metric", "a/b", "f1", "max")),
        ("accuracy", ("metric", "train", "accuracy", "max")),
        ("test/perplexity", ("metric", "test", "perplexity", "min")),
        ("regulariser/loss", ("other", None, "regulariser/loss", "min")),
        ("train_subset/x", ("other", None, "train_subset/x", None)),
        ("learning_rate/head", ("learning_rate", None, "learning_rate", None)),
    ],
)
def test_what_a_logged_name_means(name, meaning):
    info = schema.logged_series(name, passes=["a", "a/b"])
    assert (info.role, info.phase, info.quantity, info.direction) == meaning
    assert (info.name, info.logged) == (name, True)


@pytest.mark.parametrize(
    ("name", "is_pass"),
    [("regulariser/loss", False), ("validation/loss", True), ("val/loss", True)],
)
def test_a_logged_loss_that_rises_is_overfitting_only_in_a_pass(name, is_pass):
    with watch() as monitor:
        for step in range(1, 1001):
            monitor.step(2.0 * 0.995**step)
            monitor.log({name: step / 500})
            if step == 1:
                assert name in monitor.run.names
    found = [each.subject for each in monitor.run.findings if each.rule == "overfitting"]
    assert found == [name] * is_pass


def test_an_earlier_versions_passes_are_those_that_were_timed():
    names = ["system/pass_seconds/a/b", "a/b/loss", "regulariser/loss", "loss/total"]
    reader = write_run("run.h5", [scalars([1], **{name: [1] for name in names})])
    assert {name: (i.role, i.phase, i.logged) for name, i in reader.schema().items()} == {
        "a/b/loss": ("loss", "a/b", False),
        "loss/total": ("loss", "train", False),
        "regulariser/loss": ("other", None, True),
        "system/pass_seconds/a/b": ("system", None, False),
    }


def test_the_format_1_fixture_gets_a_schema():
    found = RunReader(ROOT / "tests/fixtures/format-1.h5").schema()
    assert found["loss/total"] == schema.loss_series("train")
    assert found["validation/accuracy"] == schema.metric_series("validation", "accuracy")


def test_the_last_description_holds_and_a_later_versions_is_read_as_far_as_it_is_known():
    later = {"x": {"role": "reward", "title": "X", "direction": 1, "unit": "m"}, "y": None}
    records = [describe(SeriesInfo("x", "loss", "loss", "Loss")), Entry(0, "series", later)]
    reader = write_run("run.h5", [*records, scalars([1], x=[1], y=[1])])
    assert list(reader.schema().values()) == [
        SeriesInfo("x", "other", "x", "X"),
        SeriesInfo("y", "other", "y", "y"),
    ]


def test_a_dashboard_that_opens_before_the_first_step_knows_the_loss():
    with watch() as monitor:
        dashboard = monitor.show()
        monitor.step(1.0)
        monitor.log({"mine": 1, "val/mine": 2})
    sent = sent_to(dashboard)
    dashboard.close()
    assert sent["loss/total"] == {
        "role": "loss",
        "phase": "train",
        "quantity": "loss",
        "title": "Loss",
    }
    assert sent["val/mine"] == {"phase": "val"}
    assert "mine" not in sent


def test_a_followed_file_brings_new_and_changed_descriptions():
    writer = writer_at("run.h5")
    for record in (
        describe(schema.logged_series("val/x")),
        clock([1]),
        scalars([1], **{"val/x": [1]}),
    ):
        writer.write(record)
    writer.flush()
    dashboard = nbmonitor.open_run("run.h5").dashboard()
    assert sent_to(dashboard) == {"val/x": {"phase": "val"}}
    writer.write(describe(schema.other_series("val/x"), schema.system_series("load")))
    write_steps(writer, 2, 3, names=["load"])
    writer.close()
    dashboard.publish()
    assert sent_to(dashboard) == {"val/x": {}, "load": {"role": "system"}}
    dashboard.close()


def test_a_run_that_goes_on_in_a_new_file_takes_its_descriptions_along(tmp_path):
    series = [schema.other_series("holdout/loss"), schema.system_series("load")]
    writer = writer_at(tmp_path / "run.h5")
    for info in series:
        writer.write(describe(info))
    writer.flush()
    (tmp_path / "run.h5").write_bytes(b"something else")
    write_steps(writer, 1, 2, names=["holdout/loss", "load"])
    writer.close()
    assert writer.path != tmp_path / "run.h5"
    assert list(RunReader(writer.path).schema().values()) == series
