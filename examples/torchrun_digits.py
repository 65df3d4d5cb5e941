"""Train on scikit-learn's digits in several processes, into one run file.

    torchrun --standalone --nproc-per-node 2 examples/torchrun_digits.py [--fsdp]

Follow it from a notebook with `nbmonitor.open_run("runs/torchrun.h5").dashboard()`.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import nbmonitor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--fsdp", action="store_true", help="shard the model instead of copying it")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)

    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    training = TensorDataset(x[:1400], y[:1400])
    sampler = DistributedSampler(training)
    loader = DataLoader(training, batch_size=32, sampler=sampler)
    own = slice(1400 + dist.get_rank(), None, dist.get_world_size())

    model: nn.Module = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    if arguments.fsdp:
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())

    with nbmonitor.watch(model, optimizer, "runs/torchrun.h5", config=arguments) as monitor:
        for epoch in monitor.epochs(arguments.epochs):
            sampler.set_epoch(epoch)
            model.train()
            for inputs, targets in monitor.batches(loader):
                logits = model(inputs)
                loss = F.cross_entropy(logits, targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                monitor.step(loss, outputs=logits, targets=targets)
            model.eval()
            with monitor.validation(), torch.no_grad():
                logits = model(x[own])
                monitor.observe(F.cross_entropy(logits, y[own]), outputs=logits, targets=y[own])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
