"""`watch(goal=...)` and `run.best`, against pandas and scikit-learn."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import matthews_corrcoef

import nbmonitor
from nbmonitor import MonitorWarning, SummaryWriter, open_run
from tests.monitor.helpers import batches, classifier, update, watch

NAN = math.nan


def plain(path="run.h5", **options):
    return nbmonitor.watch(path=path, show=False, **options)


def validate(monitor, loss, name="validation", **logged):
    with monitor.validation(name):
        monitor.observe(loss)
        monitor.log(logged)


def epochs_with(losses, **options):
    with plain(**options) as monitor:
        for _, loss in zip(monitor.epochs(range(1, len(losses) + 1)), losses, strict=False):
            monitor.step(1.0)
            monitor.step(0.5)
            validate(monitor, loss)
    return monitor.run


def test_best_is_one_row_of_the_table_and_a_goals_metric_is_computed():
    model, optimizer = classifier()
    ((held_x, held_y),) = batches(1, size=64, seed=2)
    expected = []
    with watch(model, optimizer, goal="validation/mcc") as monitor:
        assert monitor.run.best is None
        for epoch in monitor.epochs(6):
            # The last epochs unlearn.
            for x, y in batches(4):
                loss, logits = update(model, optimizer, x, y if epoch < 4 else (y + 1) % 3)
                monitor.step(loss, outputs=logits, targets=y)
            with monitor.validation(), torch.no_grad():
                logits = model(held_x)
                monitor.observe(F.cross_entropy(logits, held_y), outputs=logits, targets=held_y)
            expected.append(matthews_corrcoef(held_y, logits.argmax(1)))
    best, table = monitor.run.best, monitor.run.to_pandas()
    assert isinstance(best, nbmonitor.Best)
    assert best.epoch == np.argmax(expected) < 5
    assert best.value == pytest.approx(max(expected))
    assert best.step == table["validation/mcc"].idxmax()
    row = table.filter(regex="^(loss|train|validation)").loc[best.step].dropna()
    assert best.results == row.to_dict()
    assert {"validation/f1", "train_epoch/loss"} <= best.results.keys()


def test_the_earliest_finite_value_wins_and_an_ending_in_nan_is_told():
    best = epochs_with([0.9, 0.3, -math.inf, 0.3, NAN]).best
    assert repr(best) == (
        "<Best: step 4, epoch 2, with the lowest validation/loss (the default goal), 0.3; "
        "the run ended in NaN>"
    )
    assert epochs_with([NAN], path="nan.h5").best is None


@pytest.mark.parametrize(
    ("passes", "logged", "expected"),
    [
        (["test", "train_subset", "val"], [], "val/loss"),
        (["a", "dev", "validation"], [], "validation/loss"),
        (["eval_train", "test", "zurich"], [], "zurich/loss"),
        (["zurich"], ["val_loss", "val_kl_loss"], "val_loss"),
        ([], ["Loss/test", "Loss/train", "Loss/val", "val_acc"], "Loss/val"),
        ([], ["avg_vloss", "loss"], "avg_vloss"),
        (
            [],
            ["Training vs. Validation Loss/Training", "Training vs. Validation Loss/Validation"],
            "Training vs. Validation Loss/Validation",
        ),
        (["test", "train_eval", "validation_restored"], ["test_loss"], "train_epoch/loss"),
    ],
)
def test_the_default_goal(passes, logged, expected):
    with plain() as monitor:
        for _ in monitor.epochs(1):
            monitor.step(1.0)
        for name in passes:
            validate(monitor, 0.5, name)
        monitor.log(dict.fromkeys(logged, 0.5))
    assert monitor.run.best.goal == (expected, "min")


def test_the_lowest_loss_of_a_batch_is_not_the_best():
    with plain() as monitor:
        for loss in (3.0, 0.1, 2.0):
            monitor.step(loss)
    assert (monitor.run.best.step, monitor.run.best.epoch) == (3, None)


def test_a_continued_run_keeps_its_goal_and_superseded_steps_do_not_count():
    epochs_with([0.2, 0.5, 0.9], goal=["validation/loss", "max"])
    with plain(resume=4) as monitor:
        monitor.step(1.0)
        validate(monitor, 0.1)
    assert monitor.run.best.value == 0.5
    plain(mode="append", goal="validation/loss").close()
    assert open_run("run.h5").best.step == 5


def test_a_batchs_step_is_not_taken_for_the_epoch_of_that_number():
    with SummaryWriter("log") as writer:
        for epoch, loss in enumerate([0.5, 0.2, 0.4]):
            for batch in range(5):
                writer.add_scalar("Loss/train", 1.0, 5 * epoch + batch, walltime=9 * epoch + batch)
            writer.add_scalar("Loss/val", loss, epoch, walltime=9 * epoch + 6)
            writer.add_scalar("Accuracy/val", 1 - loss, epoch, walltime=9 * epoch + 7)
    best = open_run("log").best
    assert (best.step, best.results) == (1, pytest.approx({"Loss/val": 0.2, "Accuracy/val": 0.8}))


@pytest.mark.parametrize(
    ("goal", "error", "message"),
    [
        (3, TypeError, "goal must be a series"),
        (("return", "maximum"), ValueError, "Choose from: 'max'"),
        ("return", ValueError, r"Pass goal=\('return', 'max'\)"),
        ("validation/f11", ValueError, "The nearest are: 'validation/f1'"),
    ],
)
def test_a_bad_goal_raises_before_there_is_a_file(goal, error, message, tmp_path):
    with pytest.raises(error, match=message):
        plain(goal=goal)
    assert not (tmp_path / "run.h5").exists()


@pytest.mark.parametrize("goal", ["valdation/loss", ("validation/los", "min")])
def test_a_goal_that_never_appears_warns_once_and_training_goes_on(goal):
    with pytest.warns(MonitorWarning, match="Unknown goal.*: 'validation/loss'") as warned:
        run = epochs_with([0.5, 0.4, 0.3], goal=goal)
    assert (len(warned), run.status, run.info["last_step"]) == (1, "finished", 6)
    with pytest.raises(ValueError, match=r"Unknown goal.*: 'validation/loss'"):
        _ = run.best


def test_a_goal_may_be_logged_after_its_pass():
    with warnings.catch_warnings(record=True) as warned, plain(goal="validation/bleu") as monitor:
        for epoch in monitor.epochs(3):
            monitor.step(1.0)
            validate(monitor, 1.0)
            monitor.log({"validation/bleu": 30 - abs(epoch - 1)})
    assert (monitor.run.best.epoch, warned) == (1, [])


def test_the_goal_leads_the_last_line_with_the_best_of_all_sessions(capsys):
    epochs_with([0.5, 0.25, 0.75], goal="validation/loss")
    with nbmonitor.watch(path="run.h5", mode="append") as monitor:
        monitor.step(2.0)
        validate(monitor, 0.625)
    assert capsys.readouterr().err.endswith("  val loss 0.625  best 0.25 at step 4  loss 2\n")


@pytest.mark.parametrize(
    ("goal", "logged", "series"),
    [
        ("val_acc", "val_acc", "validation/val_acc"),
        ("val_acc", "other", "validation/accuracy"),
        ("val_loss", "other", "validation/loss"),
        (("score", "max"), "score", "validation/score"),
        ("validation/auroc", "auroc", "validation/auroc"),
    ],
)
def test_a_goal_may_have_the_name_that_the_user_knows(goal, logged, series):
    (model, _), ((x, y),) = classifier(), batches(1, size=30)
    with watch(model, goal=goal) as monitor:
        monitor.step(1.0)
        with monitor.validation():
            monitor.observe(0.5, outputs=model(x), targets=y)
            monitor.log({logged: 0.125})
    best = monitor.run.best
    assert (best.goal.series, monitor.run.gaps) == (series, [])
    assert 0.125 in best.results.values()
    assert nbmonitor.compare("run.h5").goal == best.goal


@pytest.mark.parametrize("steps_in_an_epoch", [1, 3])
def test_a_goal_that_is_logged_by_epoch_leads_to_that_epochs_pass(steps_in_an_epoch):
    (model, _), ((x, y),) = classifier(), batches(1)
    with watch(model, goal="val_error") as monitor:
        for epoch in monitor.epochs(4):
            for _ in range(steps_in_an_epoch):
                monitor.step(1.0)
            with monitor.validation():
                monitor.observe(epoch + 1.0, outputs=model(x), targets=y)
            monitor.log({"val_error": abs(epoch - 2)}, step=epoch)
    run, best = monitor.run, monitor.run.best
    assert (best.step, best.epoch, best.results["validation/loss"]) == (2, 2, 3)
    assert run.hardest(step=best.step).attrs["step"] == 3 * steps_in_an_epoch
