"""ZeRO, a job in which gloo cannot start, and DTensor losses, on two ranks."""

import json

import pytest
import torch.nn.functional as F
from torch import nn

from nbmonitor import open_run
from tests import reference
from tests.distributed import systems_job
from tests.distributed.test_torchrun import torchrun
from tests.monitor.helpers import batches


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("systems")
    torchrun(systems_job.__file__, folder)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def last_step_in_one_process():
    model, optimizer = systems_job.build()
    for x, y in batches(systems_job.STEPS):
        optimizer.zero_grad()
        logits = model(x)
        logits.retain_grad()
        F.cross_entropy(logits, y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), systems_job.CLIP)
        before = {name: each.detach().clone() for name, each in model.named_parameters()}
        optimizer.step()
    return {
        "parameters": before,
        "gradients": {name: each.grad for name, each in model.named_parameters()},
        "updates": {name: each - before[name] for name, each in model.named_parameters()},
        # Rank 0's loss is the mean over half of the examples.
        "activation_gradients": {"2": 2 * logits.grad[:4]},
    }


@pytest.mark.parametrize(("stage", "given"), systems_job.ZERO)
def test_under_zero_the_tensors_are_those_of_one_process(folder, results, stage, given):
    for rank in results:
        losses, _ = rank[f"zero {stage} None"]["value"]
        assert rank[f"zero {stage} {given}"] == {"value": [losses, []], "warnings": []}
    run, expected = open_run(folder / f"zero {stage} {given}.h5"), last_step_in_one_process()
    assert [gap["what"] for gap in run.gaps] == ["gradient norms at every step"]
    for kind, tensors in expected.items():
        for name, tensor in tensors.items():
            found, true = run.stats(kind, name).loc[6], reference.statistics(tensor)
            assert found[[*true]].to_dict() == pytest.approx(true, rel=1e-4, abs=1e-6), (kind, name)
            assert run.histograms(kind, name).counts[-1].sum() == tensor.numel()
    norm = nn.utils.get_total_norm(expected["gradients"].values()).item()
    assert run.series("gradient_norm/total")[6] == pytest.approx(norm, rel=1e-5)
    assert [set(run.series(f"learning_rate/{group}")) for group in "01"] == [{0.01}, {0.02}]
    described = run.info["model"]
    assert [each["count"] for each in described["parameters"]] == [78, 13, 39, 3]
    assert [each["group"] for each in described["parameters"]] == ["0", "1", "0", "1"]
    assert [each["type"] for each in described["optimizers"]] == ["AdamW"]


@pytest.mark.parametrize("case", ["no interface", "no connection"])
def test_the_ranks_add_up_their_values_where_gloo_cannot_start(folder, results, case):
    run = open_run(folder / f"{case}.h5")
    assert run.series("loss/total").tolist() == [0.5, 10.5]
    assert (run.status, run.gaps, results[0][case]["warnings"]) == ("finished", [], [])


def test_without_gloo_a_rank_that_leaves_is_not_waited_for(folder, results):
    assert open_run(folder / "leaves.h5").series("loss/total").tolist() == [0.5, 10]
    assert "rank 1 is not there" in results[0]["leaves"]["warnings"][0]


def test_a_dtensor_loss_is_its_whole_value(folder):
    run = open_run(folder / "dtensor.h5")
    assert run.series("loss/total").tolist() == [7, 4]
    names = "loss/mean", "loss/same", "validation/loss", "whole"
    assert [run.series(name).tolist() for name in names] == [[2], [7], [4], [7]]
    assert run.series("system/total_examples")[2] == 6
    assert "part" not in run.names
    assert [(gap["what"], "full_tensor" in gap["reason"]) for gap in run.gaps] == [
        ("logged values", True)
    ]


def test_a_rank_that_watches_alone_does_not_record_its_part_of_a_loss(folder):
    run = open_run(folder / "dtensor alone.h5")
    assert run.series("loss/total").dropna().to_dict() == {1: 7}
    assert {gap["what"] for gap in run.gaps} == {"the loss", "logged values"}
