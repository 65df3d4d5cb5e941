"""One rank's part of a data set, and the padding that its sampler adds to even out the ranks."""

from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from nbmonitor.records import Ints


class Shard(NamedTuple):
    """One of `replicas` parts of `total` examples. Its last batch ends with the `padding`.

    The ranks are `dealt` so many examples in turn, if the sampler is of a kind that says.
    """

    rank: int
    replicas: int
    total: int
    batches: int
    batch_size: int
    last_size: int
    padding: int
    dealt: int | None

    @property
    def examples(self) -> int:
        """With the padding."""
        return (self.batches - 1) * self.batch_size + self.last_size

    def size_of(self, index: int) -> int:
        """The examples in a batch."""
        return self.last_size if index >= self.batches - 1 else self.batch_size

    def place(self, positions: Ints) -> Ints:
        """Where these examples of the shard would come if one process read them all."""
        turns, offsets = np.divmod(positions, dealt := self.dealt or 1)
        return np.asarray((turns * self.replicas + self.rank) * dealt + offsets)

    def gathered_sizes(self, index: int) -> tuple[int, int]:
        """The examples in all ranks' batches at this index: with the padding, and without."""
        padded = self.size_of(index) * self.replicas
        return padded, min(padded, self.total - index * self.batch_size * self.replicas)


def shard_of(index_sampler: Any) -> Shard | None:
    """The shard that a loader reads with this batch sampler, if it is of a known kind."""
    if type(index_sampler).__name__ == "BatchSamplerShard":
        return _accelerates(index_sampler)
    if type(index_sampler) is BatchSampler:
        sampler, batch_size = index_sampler.sampler, index_sampler.batch_size
    else:
        sampler, batch_size = index_sampler, 1
    if not isinstance(sampler, DistributedSampler) or sampler.num_replicas < 2:
        return None
    total, batches = len(sampler.dataset), len(index_sampler)  # type: ignore[arg-type]
    drawn = min(len(sampler), batches * batch_size)
    padding = max(drawn - len(range(sampler.rank, total, sampler.num_replicas)), 0)
    # A subclass with an order of its own may put its repeats anywhere.
    is_usual = type(sampler).__iter__ is DistributedSampler.__iter__
    is_known = is_usual or type(sampler).__name__ == "DistributedSamplerWrapper"
    last_size = drawn - (batches - 1) * batch_size
    sizes = total, batches, batch_size, last_size
    return Shard(
        sampler.rank, sampler.num_replicas, *sizes, padding * is_known, 1 if is_known else None
    )


def _accelerates(sampler: Any) -> Shard | None:
    """accelerate deals out whole batches, and fills the last round from the first examples."""
    rank, replicas, whole = sampler.process_index, sampler.num_processes, sampler.batch_sampler
    if replicas < 2 or not isinstance(whole, BatchSampler) or not sampler.batch_size:
        return None
    size = sampler.batch_size // replicas if sampler.split_batches else sampler.batch_size
    total = len(whole.sampler)  # type: ignore[arg-type]
    rounds, rest = divmod(total, size * replicas)
    if sampler.drop_last or not rest:
        return Shard(rank, replicas, total, rounds, size, size, 0, size)
    real = min(max(rest - rank * size, 0), size)
    if sampler.even_batches:
        return Shard(rank, replicas, total, rounds + 1, size, size, size - real, size)
    return Shard(rank, replicas, total, rounds + bool(real), size, real or size, 0, size)
