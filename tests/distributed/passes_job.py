"""The evaluation passes of a three-rank job. Each case is a pass of one run, or has its own."""

import contextlib
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, default_collate

import nbmonitor
from nbmonitor import Evaluation
from nbmonitor.monitor import rank_passes, rank_sync
from nbmonitor.torch_utils import ranks
from tests.distributed.cases import run_cases
from tests.distributed.job import replaced

RANKS = 3


def examples(count, *shape):
    """Outputs and targets, with three classes."""
    generator = torch.Generator().manual_seed(count)
    outputs = torch.randn(count, *shape, 3, generator=generator, dtype=torch.float64)
    return outputs, torch.randint(3, (count, *shape), generator=generator)


def sharded(
    count, batch_size, *shape, drop_batch=False, data=examples, collate=None, workers=0, **options
):
    dataset = TensorDataset(*data(count, *shape))
    sampler = DistributedSampler(dataset, **{"shuffle": False, **options})
    return DataLoader(
        dataset,
        batch_size,
        sampler=sampler,
        drop_last=drop_batch,
        collate_fn=collate,
        num_workers=workers,
    )


def reversing(samples):
    samples.reverse()
    return default_collate(samples)


def transposing(samples):
    return [each.transpose(0, 1) for each in reversing(samples)]


def prepared(count, batch_size, **options):
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(TensorDataset(*examples(count)), batch_size)
    return prepare_data_loader(loader, None, RANKS, dist.get_rank(), **options)


def by_hand(count, among=RANKS):
    own = Subset(TensorDataset(*examples(count)), range(dist.get_rank(), count, among))
    return DataLoader(own, 2)


def whole(count):
    order = torch.Generator().manual_seed(dist.get_rank())
    return DataLoader(TensorDataset(*examples(count)), 4, shuffle=True, generator=order)


def observe(monitor, outputs, targets):
    monitor.observe(F.cross_entropy(outputs, targets), outputs=outputs, targets=targets)


def plain(monitor, loader):
    for outputs, targets in loader:
        observe(monitor, outputs, targets)


def wrapped(monitor, loader):
    plain(monitor, monitor.batches(loader))


def joined(monitor, loader):
    observe(monitor, *map(torch.cat, zip(*loader, strict=True)))


def stored(monitor, loader):
    plain(monitor, list(loader))


def in_parts(monitor, loader):
    for outputs, targets in loader:
        plain(monitor, zip(outputs.split(2), targets.split(2), strict=True))


def separately(monitor, loader):
    for outputs, targets in loader:
        monitor.observe(F.cross_entropy(outputs, targets))
        monitor.observe(outputs=outputs, targets=targets)


def in_terms(monitor, loader):
    for outputs, targets in loader:
        entropy, score = F.cross_entropy(outputs, targets), F.nll_loss(outputs, targets)
        terms = {"loss": entropy + score, "entropy": entropy, "score": score}
        monitor.observe(terms, outputs={"class": outputs}, targets={"class": targets})


def flattened(monitor, loader):
    plain(monitor, ((outputs.flatten(0, 1), targets.flatten()) for outputs, targets in loader))


def time_first(monitor, loader):
    for outputs, targets in loader:
        loss = F.cross_entropy(outputs.flatten(0, 1), targets.flatten())
        monitor.observe(loss, outputs=outputs.transpose(0, 1), targets=targets.T)


def transposed(monitor, loader):
    flattened(monitor, ((outputs.transpose(0, 1), targets.T) for outputs, targets in loader))


def softmax(monitor, loader):
    for outputs, targets in loader:
        loss = F.cross_entropy(outputs, targets)
        monitor.observe(loss, outputs=outputs.softmax(1), targets=targets)


def gathered(monitor, loader):
    """As accelerate's `gather_for_metrics` does."""
    left = len(loader.dataset)
    for batch in loader:
        dist.all_gather_object(everyones := [None] * RANKS, batch)
        outputs, targets = (torch.cat(column)[:left] for column in zip(*everyones, strict=True))
        observe(monitor, outputs, targets)
        left -= len(targets)


def late(rank, loop):
    """The rank begins only after the others have ended."""

    def run(monitor, name, loader):
        if dist.get_rank() == rank:
            dist.barrier()
        with monitor.validation(name):
            loop(monitor, loader)
        if dist.get_rank() != rank:
            dist.barrier()

    return run


def only(*chosen):
    def run(monitor, name, loader):
        if dist.get_rank() in chosen:
            with monitor.validation(name):
                plain(monitor, loader)
        dist.barrier()

    return run


def within(loop, **options):
    def run(monitor, name, loader):
        with monitor.validation(name, **options):
            loop(monitor, loader)

    return run


# How each pass is run, its loader, and the arguments of `examples` for the data that must count.
PASSES = {
    "plain": (within(plain), lambda: sharded(10, 3), (10,)),
    "wrapped": (within(wrapped), lambda: sharded(13, 3), (13,)),
    "promised": (within(plain, all_ranks=True), lambda: sharded(13, 3), (13,)),
    "shuffled": (within(plain), lambda: sharded(14, 8, shuffle=True), (14,)),
    "fewer_than_ranks": (within(plain), lambda: sharded(1, 2), (1,)),
    "joined": (within(joined), lambda: sharded(13, 2), (13,)),
    "stored": (within(stored), lambda: sharded(13, 3), (13,)),
    "in_parts": (within(in_parts), lambda: sharded(22, 4), (22,)),
    "separately": (within(separately), lambda: sharded(13, 2), (13,)),
    "flattened": (within(flattened), lambda: sharded(13, 3, 5), (13, 5)),
    "transposed": (within(transposed), lambda: sharded(13, 3, 5), (13, 5)),
    "square": (within(transposed), lambda: sharded(13, 5, 5), (13, 5)),
    "softmax": (within(softmax), lambda: sharded(13, 3), (13,)),
    "collate": (within(plain), lambda: sharded(13, 3, collate=reversing), (13,)),
    "collate_joined": (within(joined), lambda: sharded(13, 3, collate=reversing), (13,)),
    "collate_parts": (within(in_parts), lambda: sharded(22, 4, collate=reversing), (22,)),
    "collate_time": (within(flattened), lambda: sharded(13, 3, 5, collate=transposing), (13, 5)),
    "accelerate": (within(plain), lambda: prepared(29, 4), (29,)),
    "accelerate_small": (within(wrapped), lambda: prepared(3, 4), (3,)),
    "accelerate_split": (within(plain), lambda: prepared(15, 6, split_batches=True), (15,)),
    "accelerate_uneven": (within(plain), lambda: prepared(17, 4, even_batches=False), (17,)),
    "accelerate_separately": (within(separately), lambda: prepared(28, 4), (28,)),
    "gathered": (within(gathered), lambda: prepared(28, 4), (28,)),
    "by_hand": (within(plain), lambda: by_hand(13), (13,)),
    "empty_rank": (within(plain), lambda: by_hand(2), (2,)),
    "whole": (within(plain), lambda: whole(13), (13,)),
    "rank_0_late": (late(0, plain), lambda: by_hand(13), (13,)),
    "rank_1_late": (late(1, plain), lambda: by_hand(13), (13,)),
    "shard_late": (late(2, plain), lambda: sharded(13, 3), (13,)),
    "rank_0": (only(0), lambda: whole(13), (13,)),
    "rank_2": (only(2), lambda: whole(13), (13,)),
    "two_ranks": (only(0, 1), lambda: by_hand(13, 2), (13,)),
}


def watch(path, model=None, **options):
    return nbmonitor.watch(model or nn.Linear(1, 1), path=path, show=False, **options)


def every_pass():
    """Once before a meeting, and once after the last step."""
    with watch("passes.h5") as monitor:
        for epochs in (monitor.epochs(1), [None]):
            for _ in epochs:
                monitor.step(1.0)
                for name, (run, loader, _) in PASSES.items():
                    run(monitor, name, loader())


RANKED = ["auroc", "average_precision", "top_2", "perplexity"]


def ranked():
    """The shards' examples come in another order in each epoch, and are known by their outputs."""
    with watch("ranked.h5", evaluation=Evaluation(metrics=RANKED)) as monitor:
        for epoch in monitor.epochs(2):
            for outputs, targets in sharded(60, 5):
                monitor.step(1.0, outputs=outputs, targets=targets)
            with monitor.validation():
                for outputs, targets in sharded(40, 4, shuffle=True, seed=epoch):
                    monitor.observe(outputs=outputs, targets=targets, metadata=outputs[:, 0])


def dropped():
    with watch("dropped.h5") as monitor:
        within(plain)(monitor, "by_sampler", sharded(13, 3, drop_last=True))
        within(plain)(monitor, "by_loader", sharded(13, 2, drop_batch=True))


VIEWS = {"tiled": lambda x: torch.cat([x, x]), "interleaved": lambda x: x.repeat_interleave(2, 0)}


def other_outputs():
    with watch("time.h5") as monitor:
        within(time_first)(monitor, "validation", sharded(22, 4, 7))
    with watch("classes.h5") as monitor, monitor.validation():
        for outputs, targets in sharded(22, 4, 7):
            observe(monitor, outputs.permute(1, 2, 0), targets.T)
    with watch("views.h5") as monitor:
        for name, views in VIEWS.items():
            within(plain)(monitor, name, (map(views, batch) for batch in sharded(22, 8)))
    with watch("worker.h5") as monitor, monitor.validation():
        flattened(monitor, sharded(13, 5, 4, collate=reversing, workers=1))
    with watch("reordered.h5") as monitor, monitor.validation():
        plain(monitor, ((z.flip(0).mT, y.flip(0)) for z, y in sharded(13, 5, 4)))
    with watch("named.h5") as monitor:
        within(in_terms)(monitor, "validation", sharded(13, 3))


def numbers(count):
    outputs, _ = examples(count)
    return outputs[:, 0], outputs[:, 1]


def regression():
    def loop(monitor, loader):
        for outputs, targets in loader:
            monitor.observe(F.mse_loss(outputs, targets), outputs=outputs, targets=targets)

    def unusual(monitor, loader):
        for outputs, targets in loader:
            monitor.observe((outputs - targets).pow(4).mean())
            monitor.log({"rank": dist.get_rank(), "reduced": 0.1})

    with watch(
        "regression.h5", evaluation=Evaluation(task="regression", metrics=["r2"])
    ) as monitor:
        within(loop)(monitor, "validation", sharded(13, 3, data=numbers))
        within(unusual)(monitor, "unusual", sharded(13, 3, data=numbers))


def never_waits():
    """How often rank 0 sleeps in a pass that the others skip."""
    sleeps = []
    with watch("alone.h5") as monitor, replaced(time, "sleep", sleeps.append, on_rank=0):
        for loader in (whole(13), sharded(13, 3)):
            monitor.step(1.0)
            only(0)(monitor, "validation", loader)
        return len(sleeps)


class Results(nbmonitor.Listener):
    phases = ("validation",)

    def __init__(self):
        self.losses = []

    def on_phase_end(self, event):
        dist.barrier()
        self.losses.append(event.results["loss"])


def listeners():
    listener = Results()
    patient = (
        replaced(rank_passes, "_LATE_SECONDS", 30),
        replaced(rank_passes, "_PATIENCE_SECONDS", 30),
    )
    with watch("listeners.h5", listeners=[listener]) as monitor, patient[0], patient[1]:
        for slow in range(2):
            monitor.step(1.0)
            time.sleep(0.1 * (dist.get_rank() == slow))
            within(plain)(monitor, "validation", sharded(13, 3))
    return listener.losses


def far_behind():
    """Rank 0 has recorded two passes before the others begin the first."""
    rank = dist.get_rank()
    with replaced(rank_sync, "_SYNC_SECONDS", 1e6), watch("behind.h5", tensors=()) as monitor:
        monitor.step(1.0)
        if rank:
            dist.barrier()
        for _ in range(2):
            monitor.step(1.0)
            within(plain)(monitor, "validation", by_hand(13))
        if not rank:
            monitor.flush()
            dist.barrier()


def trouble(path, fault):
    """Rank 2 leaves its pass."""
    with watch(path) as monitor:
        monitor.step(1.0)
        with contextlib.suppress(ZeroDivisionError), monitor.validation():
            plain(monitor, by_hand(13, 2))
            if dist.get_rank() == 2:
                fault(monitor)


def uneven():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    with watch("uneven.h5", model) as monitor:
        for _ in monitor.epochs(2):
            with model.join():
                for _ in range(2 + dist.get_rank()):
                    model(torch.ones(1)).backward()
                    monitor.step(1.0)
            within(plain)(monitor, "validation", sharded(13, 3))


def in_pieces():
    with watch("pieces.h5") as monitor, replaced(ranks, "_PIECE_BYTES", 500):
        within(plain)(monitor, "validation", sharded(13, 3))


def main():
    dist.init_process_group("gloo")
    cases = {
        **{case.__name__: case for case in (every_pass, ranked, dropped, regression, never_waits)},
        **{
            case.__name__: case
            for case in (other_outputs, listeners, far_behind, uneven, in_pieces)
        },
        "raises": lambda: trouble("raises.h5", lambda _: 1 / 0),
        "closes": lambda: trouble("closes.h5", lambda monitor: monitor.close()),
    }
    run_cases(cases)


if __name__ == "__main__":
    main()
