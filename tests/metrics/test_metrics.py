import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from nbmonitor import Evaluation
from nbmonitor.metrics.evaluation import REGRESSION_METRICS
from nbmonitor.metrics.heads import Heads
from nbmonitor.torch_utils import devices

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")

seeds = st.integers(0, 10_000)

FROM_CLASSES = ("accuracy", "f1", "precision", "recall", "g_measure", "mcc")


def score(batches, **options):
    names = REGRESSION_METRICS if options.get("task") == "regression" else FROM_CLASSES
    heads = Heads(Evaluation(metrics=names, **options))
    total = heads.merged(
        heads.count(outputs, targets, mask[0] if mask else None, check=True)
        for outputs, targets, *mask in batches
    )
    return heads.scorers[""].metrics(total[""])


def expected(true, predicted, classes):
    true, predicted = np.ravel(true), np.ravel(predicted)
    average = "binary" if classes == 2 else "macro"
    precision, recall, f1, _ = sk.precision_recall_fscore_support(
        true, predicted, average=average, zero_division=0
    )
    values = (sk.accuracy_score(true, predicted), f1, precision, recall)
    values += (np.sqrt(precision * recall), sk.matthews_corrcoef(true, predicted))
    return pytest.approx(dict(zip(FROM_CLASSES, values, strict=True)), abs=1e-12)


def in_batches(*tensors):
    return list(zip(*(tensor.split(7) for tensor in tensors), strict=True))


@given(seeds, st.sampled_from([2, 3, 10, 100, 101, 50_000]), st.integers(1, 30))
def test_multiclass_equals_scikit_learn(seed, classes, count):
    torch.manual_seed(seed)
    outputs, targets = torch.randn(count, classes), torch.randint(min(classes, 6), (count,))
    outputs[torch.arange(count), targets] += 3 * torch.rand(count) + (classes > 50)
    assert score(in_batches(outputs, targets)) == expected(targets, outputs.argmax(1), classes)


@given(seeds, st.integers(1, 30), st.sampled_from([0.2, 0.5, 0.9]), st.booleans(), st.booleans())
def test_binary_equals_scikit_learn(seed, count, threshold, from_logits, column):
    torch.manual_seed(seed)
    logits, targets = 3 * torch.randn(count), torch.randint(2, (count,))
    outputs = logits if from_logits else logits.sigmoid()
    batches = in_batches(outputs[:, None] if column else outputs, targets)
    found = score(batches, threshold=threshold, from_logits=from_logits)
    assert found == expected(targets, logits.sigmoid() > threshold, 2)


def test_binary_takes_float_targets_two_columns_and_images():
    torch.manual_seed(0)
    logits, targets = torch.randn(20, 2), torch.randint(2, (20,))
    truth = expected(targets, logits.softmax(1)[:, 1] > 0.7, 2)
    assert score([(logits, targets)], task="binary", threshold=0.7) == truth
    assert score([(logits.diff(), targets.float())], task="binary", threshold=0.7) == truth
    pixels, masks = torch.randn(3, 1, 4, 5), torch.rand(3, 4, 5) > 0.5
    assert score([(pixels, masks)]) == expected(masks, pixels > 0, 2)


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((9, 4, 6), 1), ((9, 6, 4), 2), ((9, 4, 5, 6), 1)])
def test_sequences_and_images_with_masks_and_ignored_targets(monkeypatch, accelerator, shape, axis):
    monkeypatch.setattr(devices, "on_host", lambda _: not accelerator)
    torch.manual_seed(0)
    outputs = torch.randn(shape)
    predicted = outputs.argmax(axis)
    targets = torch.randint_like(predicted, 4).masked_fill(torch.rand(predicted.shape) < 0.2, -100)
    mask = torch.rand(predicted.shape) < 0.8
    kept = mask & (targets != -100)
    found = score(in_batches(outputs, targets, mask.float()))
    assert found == expected(targets[kept], predicted[kept], 4)


def test_ignore_index_may_be_a_class():
    outputs, targets = torch.eye(3), torch.tensor([0, 1, 1])
    assert score([(outputs, targets)], ignore_index=0) == expected([1, 1], [1, 2], 3)


def test_the_class_axis_is_settled_once():
    torch.manual_seed(0)
    outputs = [torch.randn(3, 6, 4), torch.randn(3, 4, 4)]
    targets = [torch.randint(4, part.shape[:2]) for part in outputs]
    truth = expected(torch.cat(targets, 1), torch.cat(outputs, 1).argmax(2), 4)
    assert score(zip(outputs, targets, strict=True)) == truth
    with pytest.raises(ValueError, match="class_dim"):
        score([(outputs[1], targets[1])])
    assert score([(outputs[1], targets[1])], class_dim=1) == expected(
        targets[1], outputs[1].argmax(1), 4
    )


def test_one_hot_soft_column_and_byte_targets():
    torch.manual_seed(0)
    outputs, targets = torch.randn(40, 200), torch.randint(150, 160, (40,))
    outputs[:, 150:160] += 5
    truth = expected(targets, outputs.argmax(1), 200)
    hot = F.one_hot(targets, 200)
    for given_targets in (hot, 0.9 * hot + 0.1 / 200, targets[:, None], targets.byte()):
        assert score([(outputs, given_targets)], task="multiclass") == truth


@given(seeds, st.integers(1, 30))
def test_multilabel_equals_scikit_learn(seed, count):
    torch.manual_seed(seed)
    outputs, targets = 3 * torch.randn(count, 4) - 1, (torch.rand(count, 4) < 0.4).float()
    true, predicted = targets.numpy().astype(int), (outputs > 0).numpy().astype(int)
    found = score(in_batches(outputs, targets), task="multilabel")
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(true, predicted))
    if len(labels := np.flatnonzero((true + predicted).any(0))):
        truth = sk.precision_recall_fscore_support(
            true, predicted, labels=labels, average="macro", zero_division=0
        )
        assert [found[name] for name in ("precision", "recall", "f1")] == pytest.approx(truth[:3])
        each = [sk.matthews_corrcoef(true[:, label], predicted[:, label]) for label in labels]
        assert found["mcc"] == pytest.approx(np.mean(each))


@given(seeds, st.integers(4, 30), st.sampled_from([(), (1,), (3,)]), st.sampled_from([0, 1e6]))
def test_regression_equals_scikit_learn(seed, count, columns, offset):
    torch.manual_seed(seed)
    targets = torch.randn(count, *columns) + offset
    outputs, mask = targets + torch.randn_like(targets), torch.arange(count) % 3 > 0
    pair = targets[mask].double(), outputs[mask].double()
    targets[~mask] = torch.nan
    truth = sk.mean_absolute_error(*pair), sk.root_mean_squared_error(*pair), sk.r2_score(*pair)
    found = score(in_batches(outputs, targets, mask), task="regression")
    assert list(found.values()) == pytest.approx(truth, rel=1e-7)


@pytest.mark.parametrize(
    ("shape", "targets", "task"),
    [((2, 3), [0, 1], None), ((2, 200), [0, 1], None), ((2,), [0, 1], None)]
    + [((2, 2), [[0, 1], [1, 1]], task) for task in ("multilabel", "regression")],
)
def test_a_nan_score_is_no_prediction(shape, targets, task):
    outputs, targets = torch.full(shape, 2.0), torch.tensor(targets)
    outputs[0] = torch.nan
    assert np.isnan(list(score([(outputs, targets)], task=task).values())).all()
    masked = score([(outputs, targets, torch.tensor([False, True]))], task=task)
    assert masked == pytest.approx(score([(outputs[1:], targets[1:])], task=task), nan_ok=True)


def test_nothing_counted_gives_no_metrics():
    assert score([(torch.randn(3, 4), torch.full((3,), -100))]) == {}


@pytest.mark.parametrize(
    ("outputs", "targets", "options", "message"),
    [
        (torch.randn(4, 3), torch.rand(4, 3), {}, '"multilabel" or "regression"'),
        (torch.randn(4, 3), torch.zeros(4, 3).long(), {}, "task is not clear"),
        (torch.randn(4, 3), torch.zeros(5).long(), {}, r"\(4, 3\) do not fit .* \(5,\)"),
        (torch.randn(4, 3), torch.tensor([0, 1, 3, -1]), {}, r"2 values outside 0\.\.2"),
        (torch.randn(4), torch.tensor([0, 1, 2, 1]), {}, r"outside 0\.\.1"),
        (torch.zeros(4).long(), torch.zeros(4).long(), {}, "not predicted classes"),
        (torch.randn(4, 3), torch.randn(4), {"task": "regression"}, "same shape"),
        (torch.randn(4, 3), torch.zeros(4).long(), {"class_names": ["a"]}, "one name for each"),
        (torch.randn(4, 3), torch.zeros(4).long(), {"class_dim": 2}, "not an axis"),
        (torch.randn(4, 3), torch.zeros(4).long(), {"task": "binary"}, "multiclass"),
        ({"logits": torch.randn(4, 3)}, torch.zeros(4).long(), {}, "outputs must be a tensor"),
        (torch.randn(4, 3), None, {}, "go together"),
    ],
)
def test_a_misfit_names_the_fix(outputs, targets, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        score([(outputs, targets)], **options)
