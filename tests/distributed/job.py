"""The cases of a two-rank job. They share one start, since that is most of the cost."""

import contextlib
import math
import os
import shutil
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nbmonitor
from nbmonitor import Every
from nbmonitor.monitor import rank_sync
from nbmonitor.stats import reduction
from nbmonitor.torch_utils import ranks
from tests.distributed.cases import run_cases
from tests.monitor.helpers import update
from tests.store.helpers import wait_until


def build(how):
    torch.manual_seed(0)
    # Odd sizes give uneven shards, and the single row of layer 2 leaves one rank's shard empty.
    layers = nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1), nn.Linear(1, 3)
    model = nn.Sequential(*layers).double()
    if how == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif how != "single":
        shape, names = ((2,), ("shard",)) if how == "fsdp" else ((2, 1), ("replicate", "shard"))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def own_batches(count, delay=0):
    rank, size = (dist.get_rank(), 2) if dist.is_initialized() else (0, 1)
    for x in torch.randn(count, 8, 6, generator=torch.Generator().manual_seed(1)).double():
        time.sleep(delay * rank)
        yield x[rank::size], x[rank::size, :3].argmax(1)


def train(how, path, *, epochs=2, steps=3, delay=0, after_step=None, **options):
    """Train, watched if there is a `path`, and return this rank's weights."""
    model, optimizer = build(how)
    options = {"every": Every(tensors=2, metrics=2), "show": False, **options}
    with nbmonitor.watch(model, optimizer, path, **options) if path else Unwatched() as monitor:
        for _ in monitor.epochs(epochs):
            for x, y in monitor.batches(own_batches(steps, delay)):
                loss, logits = update(model, optimizer, x, y)
                monitor.step(loss, outputs=logits, targets=y)
                if after_step:
                    after_step(monitor)
            for name, all_ranks in (("validation", None), ("local", False)):
                with monitor.validation(name, all_ranks), torch.no_grad():
                    for x, y in own_batches(2):
                        logits = model.eval()(x)
                        monitor.observe(F.cross_entropy(logits, y), outputs=logits, targets=y)
            model.train()
    held = optimizer.param_groups[0]["params"]
    return [getattr(p, "to_local", p.detach)().tolist() for p in held]


class Unwatched(contextlib.nullcontext):
    epochs, batches = range, iter

    def __enter__(self):
        return self

    def validation(self, *_):
        return self

    def step(self, *_, **__):
        pass

    observe = step


class StopOnRankOne(nbmonitor.Listener):
    def on_epoch_end(self, event):
        return nbmonitor.STOP if dist.get_rank() == 1 and event.epoch == 1 else None


@contextlib.contextmanager
def replaced(owner, name, value, on_rank=None):
    original = getattr(owner, name)
    if on_rank in (None, dist.get_rank()):
        setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def broken(*_):
    raise RuntimeError("no luck")


def meetings():
    occasions, exchange = [], ranks.Ranks.exchange

    def counted(self, occasion, payload):
        occasions.append(occasion)
        return exchange(self, occasion, payload)

    with replaced(ranks.Ranks, "exchange", counted), replaced(rank_sync, "_SYNC_SECONDS", 1e6):
        train("ddp", "meetings.h5", epochs=1, steps=30, every=Every(tensors=0))
    return occasions


def broken_statistics():
    with replaced(reduction.Reducer, "rows", broken, on_rank=1):
        return train("fsdp", "broken.h5")


def leaves_early():
    def close_on_rank_one(monitor):
        if dist.get_rank() == 1:
            monitor.close()

    return train("fsdp", "early.h5", after_step=close_on_rank_one)


def uneven():
    model, optimizer = build("ddp")
    with nbmonitor.watch(model, optimizer, "uneven.h5", show=False) as monitor, model.join():
        for x, y in own_batches(2 + 20 * dist.get_rank()):
            monitor.step(update(model, optimizer, x, y)[0])


def fails(name, ranks_that_fail, meanwhile=None):
    """The ranks meet only at step 1. Rank 1's loss is NaN at step 7, where it raises."""
    rank, model = dist.get_rank(), nn.Linear(1, 1)
    with (
        contextlib.suppress(FloatingPointError),
        replaced(rank_sync, "_SYNC_SECONDS", 1e6),
        nbmonitor.watch(model, path=name, every=Every(tensors=0), show=False) as monitor,
    ):
        for step in range(1, 8):
            monitor.step(math.nan if (rank, step) == (1, 7) else step + rank)
        if rank in ranks_that_fail:
            raise FloatingPointError("the loss is NaN")
        meanwhile(monitor)
    dist.barrier()


def hangs(monitor):
    """As in a collective, until the launcher kills it. The copy is what that would leave."""
    monitor.flush()
    wait_until(lambda: len(nbmonitor.open_run(monitor.path).series("loss/total")) == 7)
    shutil.copy(monitor.path, "killed.h5")


def unclosed():
    every = Every(tensors=0)
    main.monitor = nbmonitor.watch(*build("ddp"), "unclosed.h5", every=every, show=False)
    with replaced(rank_sync, "_SYNC_SECONDS", 1e6):
        for _ in range(3):
            main.monitor.step(dist.get_rank())


def refused():
    try:
        train("ddp", "ddp.h5", mode="create")
    except FileExistsError as error:
        return str(error)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    cases = {
        **{f"{how} unwatched": lambda how=how: train(how, None) for how in ("ddp", "fsdp", "hsdp")},
        **{how: lambda how=how: train(how, f"{how}.h5") for how in ("ddp", "fsdp", "hsdp")},
        "auto": lambda: train("fsdp", "auto.h5", steps=12, delay=0.05, every=Every(system=6)),
        "stop": lambda: train("ddp", "stop.h5", epochs=9, listeners=[StopOnRankOne()]),
        "alone": lambda: train("ddp", None if rank else "alone.h5", distributed=False),
        "alone sharded": lambda: train("fsdp", None if rank else "shard.h5", distributed=False),
        "meetings": meetings,
        "broken": broken_statistics,
        "early": leaves_early,
        "uneven": uneven,
        "refused": refused,
        "all fail": lambda: fails("all fail.h5", (0, 1)),
        "rank 1 fails": lambda: fails("rank 1 fails.h5", (1,), hangs),
        "rank 0 fails": lambda: fails("rank 0 fails.h5", (0,), lambda _: time.sleep(4)),
        "rank 0 goes on": lambda: fails("goes on.h5", (1,), lambda monitor: monitor.step(8)),
        "unclosed": unclosed,
    }
    run_cases(cases, process_id=os.getpid())


if __name__ == "__main__":
    main()
