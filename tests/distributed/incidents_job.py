"""Faults that are planted on rank 1 alone, under DDP and FSDP2."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.distributed.cases import run_cases
from tests.monitor.helpers import watch
from tests.monitor.planted import STEP, SUBJECTS, Branches, batch_of, loss_with, ruin_at


def train(path, fault, *, shards=False):
    net, rank, norms = Branches(), dist.get_rank(), []
    if shards:
        wrapped = fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    else:
        wrapped = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    if fault == "update":
        ruin_at(STEP, optimizer, net.right.weight)
    with watch(wrapped, optimizer, path) if path else contextlib.nullcontext() as monitor:
        for step in range(1, STEP + 3):
            planted = fault if (step, rank) == (STEP, 1) else None
            loss = loss_with(planted, net, wrapped, *batch_of(step, rank))
            optimizer.zero_grad()
            loss.backward()
            whole = (each.grad.full_tensor() if shards else each.grad for each in net.parameters())
            norms.append([each.double().norm().item() for each in whole])
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            if monitor:
                monitor.step(loss, metadata={"rank": rank})
    return norms


def main():
    dist.init_process_group("gloo")
    cases = {fault: lambda fault=fault: train(f"{fault}.h5", fault) for fault in SUBJECTS}
    cases["unwatched"] = lambda: train(None, "backward")
    cases["shards"] = lambda: train("shards.h5", "input", shards=True)
    run_cases(cases)


if __name__ == "__main__":
    main()
