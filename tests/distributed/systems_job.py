"""Two ranks under ZeRO, without gloo for the monitors, and with DTensor losses.

It uses DeepSpeed where that is installed, and otherwise a stand-in.
"""

import importlib
import importlib.util
import os
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh

from nbmonitor import Every
from tests.distributed.cases import run_cases
from tests.monitor.helpers import batches, watch

STEPS, CLIP = 6, 0.3
# The stage, and what `watch` is given.
ZERO = [(2, "engine"), (2, "model"), (2, "early"), (3, "engine"), (3, "model")]


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 13), nn.ReLU(), nn.Linear(13, 3))
    biases = {"params": [model[0].bias, model[2].bias], "lr": 0.02}
    groups = [{"params": [model[0].weight, model[2].weight]}, biases]
    return model, torch.optim.AdamW(groups, lr=0.01)


def under_zero(stage, given):
    is_real = importlib.util.find_spec("deepspeed")
    deepspeed = importlib.import_module(
        "deepspeed" if is_real else "tests.distributed.zero_stand_in"
    )
    model, optimizer = build()
    options = {"path": f"zero {stage} {given}.h5", "every": Every(tensors=2)}
    monitor = watch(model, optimizer, **options) if given == "early" else None
    zero = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 5}
    config = {"train_batch_size": 8, "gradient_clipping": CLIP, "zero_optimization": zero}
    engine, wrapper, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if given in ("engine", "model"):
        monitor = (
            watch(engine, wrapper, **options) if given == "engine" else watch(model, **options)
        )
    losses = []
    for batch in batches(STEPS):
        x, y = (part.chunk(2)[dist.get_rank()] for part in batch)
        loss = F.cross_entropy(engine(x), y)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        if monitor:
            monitor.step(loss)
    if monitor:
        monitor.close()
    return losses, monitor and [finding.message for finding in monitor.findings]


def without_gloo(path, failure, leaves_early=False):
    with failure:
        monitor = watch(nn.Linear(1, 1), path=path)
    with monitor:
        for epoch in monitor.epochs(1 if leaves_early else 2):
            monitor.step(10.0 * epoch + dist.get_rank())
    # Training's own groups can still be made.
    dist.barrier(dist.new_group())


def distributed_losses(path, **options):
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    own = torch.tensor(1.0 + 2 * rank)
    losses = {
        "total": DTensor.from_local(own, mesh, [Partial("sum")]),
        "mean": DTensor.from_local(own, mesh, [Partial("avg")]),
        "same": DTensor.from_local(torch.tensor(7.0), mesh, [Replicate()]),
    }
    if rank and options:
        return
    with watch(nn.Linear(1, 1), path=path, **options) as monitor:
        monitor.step(losses["same"])
        monitor.step(losses, batch_size=1 + 4 * rank)
        if not rank:
            monitor.log({"part": losses["total"], "whole": losses["same"]})
        with monitor.validation():
            monitor.observe(losses["total"], batch_size=1 + 4 * rank)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    no_interface = mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "none0"} if rank else {})
    no_connection = mock.patch.object(dist, "new_group", side_effect=RuntimeError("refused"))
    cases = {
        "no interface": lambda: without_gloo("no interface.h5", no_interface),
        "no connection": lambda: without_gloo("no connection.h5", no_connection),
        "leaves": lambda: without_gloo("leaves.h5", no_interface, leaves_early=rank),
        "dtensor": lambda: distributed_losses("dtensor.h5"),
        "dtensor alone": lambda: distributed_losses("dtensor alone.h5", distributed=False),
        **{
            f"zero {stage} {given}": lambda case=(stage, given): under_zero(*case)
            for stage, given in [*ZERO, (2, None), (3, None)]
        },
    }
    run_cases(cases)


if __name__ == "__main__":
    main()
