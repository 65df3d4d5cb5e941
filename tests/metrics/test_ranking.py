"""AUROC, average precision, top-k accuracy, IoU and perplexity, against scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from torch import nn

from nbmonitor import Evaluation
from nbmonitor.metrics import alignment
from tests.metrics.passes import classified, entry_of, evaluated, observe_all
from tests.monitor.helpers import watch

RANKING = ["auroc", "average_precision"]
ALL = [*RANKING, "top_1", "top_3", "top_50", "iou", "perplexity"]


def results(run, names, phase="validation"):
    return {name: run.series(f"{phase}/{name}").item() for name in names}


def areas(true, scores):
    return {
        "auroc": sk.roc_auc_score(true, scores),
        "average_precision": sk.average_precision_score(true, scores),
    }


def of_classes(probabilities, targets):
    probabilities, targets = probabilities.double().numpy(), targets.numpy()
    classes, present = np.arange(probabilities.shape[1]), np.unique(targets)
    return {
        **areas(targets[:, None] == present, probabilities[:, present]),
        **{
            f"top_{k}": sk.top_k_accuracy_score(targets, probabilities, k=k, labels=classes)
            for k in (1, 3)
        },
        "top_50": 1.0 if len(classes) <= 50 else None,
        "iou": sk.jaccard_score(targets, probabilities.argmax(1), average="macro"),
        "perplexity": np.exp(-np.log(probabilities[np.arange(len(targets)), targets]).mean()),
    }


@pytest.mark.parametrize("form", ["logits", "log_softmax", "softmax", "float32", "one_hot"])
def test_classes(form, either_device):
    logits, targets = classified(500, 7)
    outputs = getattr(logits, form)(1) if "softmax" in form else logits
    given = F.one_hot(targets).float() if form == "one_hot" else targets
    outputs = outputs.float() if form == "float32" else outputs
    run = evaluated(outputs, given, "multiclass", metrics=ALL)
    assert results(run, ALL) == pytest.approx(of_classes(logits.softmax(1), targets))
    assert run.gaps == run.labels == []


def test_tied_scores_and_a_class_that_never_occurs():
    generator = torch.Generator().manual_seed(0)
    votes = 1 + torch.multinomial(torch.ones(400, 6), 10, True, generator=generator)
    shares = (1 + F.one_hot(votes - 1, 6).sum(1)) / 16
    targets = torch.multinomial(shares[:, :5] ** 3, 1, generator=generator)[:, 0]
    targets[targets == 4], targets[7] = 0, 4
    run = evaluated(shares, targets, metrics=ALL)
    assert results(run, ALL) == pytest.approx(of_classes(shares, targets))
    assert {label["about"] for label in run.labels} == {f"validation/{name}" for name in RANKING}


@pytest.mark.parametrize("form", ["logit", "probability", "tied", "two_logits", "two_shares"])
@pytest.mark.parametrize("task", [None, "binary"])
def test_two_classes(form, task, either_device):
    logits, targets = classified(600, 2)
    odds = logits[:, 1] - logits[:, 0]
    odds = odds.round() if form == "tied" else odds
    outputs = {"probability": odds.sigmoid(), "two_logits": logits, "two_shares": logits.softmax(1)}
    names = [*RANKING, "iou", "perplexity", "top_1", "top_2"]
    run = evaluated(outputs.get(form, odds), targets, task, metrics=names)
    assert results(run, names) == pytest.approx(
        {
            **areas(targets, odds),
            "iou": sk.jaccard_score(targets, odds > 0),
            "perplexity": np.exp(sk.log_loss(targets, odds.sigmoid())),
            "top_1": sk.accuracy_score(targets, odds > 0),
            "top_2": 1,
        }
    )


def test_labels_with_a_mask(either_device):
    torch.manual_seed(0)
    targets, mask = (torch.rand(300, 5) < 0.2).float(), torch.rand(300, 5) < 0.9
    logits = (torch.randn(300, 5) + targets).bfloat16()
    run = evaluated(logits, targets, "multilabel", mask=mask, metrics=[*RANKING, "iou"])
    columns = [(targets[mask[:, at], at], logits[mask[:, at], at].float()) for at in range(5)]
    each = [{**areas(y, s), "iou": sk.jaccard_score(y, s > 0)} for y, s in columns]
    expected = {name: np.mean([own[name] for own in each]) for name in each[0]}
    assert results(run, expected) == pytest.approx(expected)


@pytest.mark.parametrize("axis", [1, -1])
def test_tokens_in_pieces_with_padding(axis, monkeypatch):
    monkeypatch.setattr(alignment, "_HOST_PIECE", 64)
    logits, targets = classified(9 * 150, 120, skill=3)
    targets[::7] = -100
    outputs = logits.reshape(9, 150, 120).movedim(-1, axis)
    names = [name for name in ALL if name != "top_50"]
    run = evaluated(outputs, targets.reshape(9, 150), batch_size=4, metrics=names)
    expected = of_classes(logits[targets >= 0].softmax(1), targets[targets >= 0])
    assert results(run, names) == pytest.approx({name: expected[name] for name in names})


def test_a_true_class_with_no_chance_has_an_infinite_perplexity():
    shares = torch.tensor([[0.0, 0.5, 0.5], [0.2, 0.3, 0.5]])
    run = evaluated(shares, torch.tensor([0, 2]), metrics=["perplexity"])
    assert results(run, ["perplexity"]) == {"perplexity": np.inf}


def test_training_has_them_for_each_epoch():
    evaluation = Evaluation(metrics=ALL)
    epochs = [classified(100, 4, seed) for seed in range(2)]
    with watch(nn.Linear(1, 1), evaluation=evaluation, tensors=()) as monitor:
        for epoch in monitor.epochs(2):
            for outputs, targets in zip(*(each.split(10) for each in epochs[epoch]), strict=True):
                monitor.step(1.0, outputs=outputs, targets=targets)
    expected = [of_classes(logits.softmax(1), targets) for logits, targets in epochs]
    for name in ALL:
        points = monitor.run.series(f"train_epoch/{name}").tolist()
        assert points == pytest.approx([each[name] for each in expected]), name
    assert monitor.run.series("train/top_3").iloc[-1] == pytest.approx(expected[1]["top_3"])
    assert monitor.run.gaps == []


def test_steps_outside_epochs_have_none_and_say_so():
    logits, targets = classified(100, 4)
    with watch(nn.Linear(1, 1), goal="validation/auroc") as monitor:
        monitor.step(1.0, outputs=logits, targets=targets)
        observe_all(monitor, logits, targets)
    run = monitor.run
    assert run.best.value == pytest.approx(of_classes(logits.softmax(1), targets)["auroc"])
    assert ("train/auroc" in run.names, run.gaps) == (False, [])
    assert "ranking metrics" in [label["about"] for label in run.labels]


@pytest.mark.parametrize("count", [10**6, 1_300_000])
def test_a_million_scores_are_exact_and_more_are_within_the_stated_error(count):
    generator = torch.Generator().manual_seed(0)
    targets = torch.rand(count, generator=generator) < 0.01
    odds = torch.randn(count, generator=generator, dtype=torch.float64) + targets
    run = evaluated(odds, targets.long(), batch_size=50_000, metrics=RANKING)
    stated = {at["about"]: float(at["text"].split()[1].strip(",")) for at in run.labels}
    assert len(stated) == (0 if count == 10**6 else 2)
    for name, value in areas(targets, odds).items():
        error = stated.get(f"validation/{name}", 1e-12)
        assert error <= 1e-3
        assert results(run, [name])[name] == pytest.approx(value, abs=error, rel=0)


@pytest.mark.parametrize("target", [0, 1])
def test_an_undefined_metric_is_missing_with_its_reason(target):
    run = evaluated(torch.randn(50), torch.full([50], target), metrics=[*RANKING, "accuracy"])
    reasons = {gap["what"]: gap["reason"] for gap in run.gaps}
    assert "only one class" in reasons["validation/auroc"]
    assert "validation/auroc" not in run.names
    assert ("validation/average_precision" in run.names) == (len(reasons) == 1) == bool(target)


def test_a_nan_output_is_no_score():
    logits, targets = classified(50, 4)
    logits[9, 2] = torch.nan
    run = evaluated(logits, targets, metrics=ALL)
    assert np.isnan([*results(run, ALL).values()]).all()
    first = run.hardest().iloc[0]
    assert (first.position, np.isnan(first.loss)) == (9, True)
    assert run.hardest().prediction.isna().tolist() == [True] + [False] * 49
    with pytest.raises(KeyError, match="outputs were NaN"):
        run.per_class()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["auc"]}, "nearest are: 'auroc'"),
        ({"metrics": ["mAP"]}, "called 'average_precision'"),
        ({"metrics": ["top5"]}, "nearest are: 'top_5'"),
        ({"metrics": ["top_0"]}, "nearest are: 'top_5'"),
        ({"metrics": ["top_5"], "task": "multilabel"}, "one class for each example"),
        ({"metrics": ["top_5"], "task": "regression"}, "Choose from"),
    ],
)
def test_a_metric_that_does_not_exist_or_fit(options, message):
    with pytest.raises(ValueError, match=message):
        Evaluation(**options)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("tied", [False, True])
def test_curves_have_exact_counts_at_their_thresholds(classes, tied):
    logits, targets = classified(3000, classes)
    if tied and classes == 2:
        logits = logits.round()
    shares = logits.softmax(1).numpy()
    curves = entry_of(evaluated(logits, targets))["curves"]
    assert [curve["class"] for curve in curves] == ([1] if classes == 2 else [*range(10)])
    for curve in curves:
        true, scores = targets.numpy() == curve["class"], shares[:, curve["class"]]
        above = scores >= np.array(curve["thresholds"])[:, None]
        assert curve["true_positives"] == (above & true).sum(1).tolist()
        assert curve["false_positives"] == (above & ~true).sum(1).tolist()
        assert {name: curve[name] for name in RANKING} == pytest.approx(
            areas(true, scores.round(12))
        )
        assert tied or 0.5 in curve["thresholds"]
        assert len(above) <= 200


def test_logits_that_show_late_in_a_pass_or_after_it():
    odds, targets = torch.linspace(0.05, 0.95, 40), torch.arange(40) % 2
    with watch(nn.Linear(1, 1), tensors=()) as monitor:
        for last in (0.9, -3.0):
            monitor.step(1.0)
            observe_all(monitor, torch.cat([odds[:-1], torch.tensor([last])]), targets, 8)
    for step in (1, 2):
        table = monitor.run.hardest(step=step).set_index("position").loc[range(39)]
        assert table.confidence.tolist() == pytest.approx(odds[:-1].sigmoid().tolist())
        assert table.always_wrong.tolist() == (targets[:-1] == 0).tolist()
