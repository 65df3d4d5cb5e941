"""Logits are told from probabilities by all the batches of a phase."""

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from torch import nn

from nbmonitor import Evaluation, Every
from nbmonitor.metrics.heads import Heads
from tests.monitor.helpers import watch

pytestmark = pytest.mark.usefixtures("either_device")
FORMS = ["one column", "two columns", "multilabel"]


def data(form):
    """Logits whose first and last 16 rows lie in [0, 1], their probabilities, and targets."""
    torch.manual_seed(0)
    logits = 3 * torch.randn(48, FORMS.index(form) + 1)
    logits[:16].uniform_(), logits[32:].uniform_()
    if form == "two columns":
        return logits, logits.softmax(1), torch.randint(2, (48,))
    return logits, logits.sigmoid(), torch.randint(2, logits.shape)


def accuracy(probabilities, targets, threshold=0.6):
    positive = probabilities[:, 1] if targets.ndim == 1 else probabilities
    return sk.accuracy_score(targets, positive > threshold)


def watched(form, metrics=1, resume=None, **options):
    task = "multilabel" if form == "multilabel" else "binary"
    evaluation = Evaluation(task, threshold=0.6, **options)
    return watch(
        nn.Linear(1, 1), every=Every(metrics=metrics), evaluation=evaluation, resume=resume
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("given", ["logits", "probabilities"])
def test_every_point_is_right_even_before_the_evidence(form, given):
    logits, probabilities, targets = data(form)
    outputs = logits if given == "logits" else probabilities
    with watched(form) as monitor:
        with monitor.validation():
            monitor.observe(outputs=outputs[:16], targets=targets[:16])
        for rows in torch.arange(48).split(16):
            monitor.step(outputs=outputs[rows], targets=targets[rows])
            with monitor.validation():
                monitor.observe(outputs=outputs[rows], targets=targets[rows])
    run = monitor.run
    truth = [accuracy(probabilities[rows], targets[rows]) for rows in torch.arange(48).split(16)]
    assert run.series("train/accuracy").tolist() == truth
    assert run.series("validation/accuracy").tolist() == [truth[0], *truth]
    if form != "multilabel":
        assert run.confusion_matrix(step=0).values.trace() / 16 == truth[0]
    assert not run.gaps


@pytest.mark.parametrize("form", FORMS)
def test_evidence_in_the_last_step_corrects_the_first(form):
    logits, probabilities, targets = data(form)
    with watched(form) as monitor:
        for rows in torch.arange(32).split(16):
            monitor.step(outputs=logits[rows], targets=targets[rows])
    assert monitor.run.series("train/accuracy")[1] == accuracy(probabilities[:16], targets[:16])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", [1, -1])
def test_training_and_passes_may_differ(form, order):
    logits, probabilities, targets = data(form)
    trained, validated = (logits, probabilities)[::order]
    with watched(form) as monitor:
        for _ in monitor.epochs(2):
            monitor.step(outputs=trained, targets=targets)
            with monitor.validation():
                monitor.observe(0.7, outputs=validated, targets=targets)
    for phase in ("train", "train_epoch", "validation"):
        found = monitor.run.series(f"{phase}/accuracy").tolist()
        assert found == [accuracy(probabilities, targets)] * 2


@pytest.mark.parametrize("form", ["one column", "multilabel"])
@pytest.mark.parametrize("given", ["logits", "probabilities"])
def test_the_loss_of_a_pass_gives_away_logits_that_look_like_probabilities(form, given):
    logits, probabilities, targets = data(form)
    outputs = logits if given == "logits" else probabilities
    with watched(form) as monitor:
        monitor.step(outputs=logits, targets=targets)
        with monitor.validation():
            loss = F.binary_cross_entropy_with_logits(logits[32:], targets[32:].float())
            monitor.observe(loss, outputs=outputs[32:], targets=targets[32:])
    found = monitor.run.series("validation/accuracy").item()
    assert found == accuracy(probabilities[32:], targets[32:])


@pytest.mark.parametrize("form", FORMS)
def test_evidence_outlasts_a_resume_even_if_no_point_covered_it(form):
    logits, probabilities, targets = data(form)

    def train(monitor, rows):
        monitor.step(outputs=logits[rows], targets=targets[rows])
        with monitor.validation():
            monitor.observe(outputs=logits[rows], targets=targets[rows])

    with watched(form, metrics=3) as monitor:
        train(monitor, slice(16)), train(monitor, slice(16, 32))
        state = monitor.state_dict()
    with watched(form, resume=state) as monitor:
        train(monitor, slice(32, 48))
    for name in ("train/accuracy", "validation/accuracy"):
        assert monitor.run.series(name)[3] == accuracy(probabilities[32:], targets[32:])


@pytest.mark.parametrize("from_logits", [False, True])
def test_from_logits_wins(from_logits):
    logits, probabilities, targets = data("one column")
    outputs = probabilities if from_logits else logits
    with watched("one column", from_logits=from_logits) as monitor:
        monitor.step(outputs=outputs, targets=targets)
    truth = accuracy(outputs.sigmoid() if from_logits else outputs, targets)
    assert monitor.run.series("train/accuracy").item() == truth


def test_padding_is_no_evidence():
    _, probabilities, targets = data("one column")
    probabilities[40:] = -1
    with watched("one column") as monitor:
        monitor.step(outputs=probabilities, targets=targets, mask=torch.arange(48) < 40)
    assert monitor.run.series("train/accuracy").item() == accuracy(probabilities[:40], targets[:40])


@pytest.mark.parametrize("form", FORMS)
def test_one_ranks_evidence_holds_for_all(form):
    logits, probabilities, targets = data(form)
    evaluation = Evaluation("multilabel" if form == "multilabel" else "binary", threshold=0.6)
    ranks = [Heads(evaluation) for _ in range(3)]
    parts = zip(ranks, logits.split(16), targets.split(16), strict=True)
    total = ranks[0].merged([rank.count(z, y, None, check=True) for rank, z, y in parts])
    assert ranks[0].scorers[""].metrics(total[""])["accuracy"] == accuracy(probabilities, targets)
