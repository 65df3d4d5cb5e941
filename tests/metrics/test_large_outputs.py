"""Large outputs are scored in pieces."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nbmonitor import Evaluation
from nbmonitor.metrics import alignment
from tests.monitor.helpers import watch


class Scratch(TorchDispatchMode):
    """The most elements in any tensor that an operator allocated."""

    most = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, torch.Tensor) and not operator.is_view:
                self.most = max(self.most, each.numel())
        return result


@pytest.mark.parametrize("examples", [1, 5])
@pytest.mark.parametrize("task", ["regression", "binary", "multilabel", "multiclass", "one-hot"])
def test_scratch_is_bounded_and_the_values_right(monkeypatch, task, examples):
    monkeypatch.setattr(alignment, "_HOST_PIECE", 500)
    torch.manual_seed(0)
    outputs = torch.randn(examples, 3, 40, 50).contiguous(memory_format=torch.channels_last)
    targets, mask = torch.rand(outputs.shape).round(), torch.rand(examples, 40, 50).round()

    def kept(tensor):
        return tensor.movedim(1, -1)[mask > 0].numpy()

    if task == "regression":
        truth = np.abs(kept(outputs) - kept(targets)).mean()
    elif task == "binary":
        truth = sk.accuracy_score(kept(targets).ravel(), kept(outputs).ravel() > 0)
    elif task == "multilabel":
        truth = sk.accuracy_score(kept(targets), kept(outputs) > 0)
    else:
        targets = torch.randint(3, mask.shape)
        truth = sk.accuracy_score(targets[mask > 0], kept(outputs).argmax(1))
        if task == "one-hot":
            targets = nn.functional.one_hot(targets, 3).movedim(-1, 1).byte()
    evaluation = Evaluation(task.replace("one-hot", "multiclass"), class_dim=1)
    given_mask = mask[:, None] if task == "binary" else mask
    with watch(nn.Linear(1, 1), evaluation=evaluation) as monitor, Scratch() as scratch:
        monitor.step(1.0, outputs=outputs, targets=targets, mask=given_mask)
    assert scratch.most <= 500
    found = monitor.run.series("train/mae" if task == "regression" else "train/accuracy").item()
    assert found == pytest.approx(truth)
