"""The monitors of one distributed job, talking over a channel of their own.

A gloo group apart from training's means that a mistake here cannot be taken for a gradient, and
that a missing rank costs a time-out, not the job.
"""

import datetime
import pickle
from typing import Any

import torch
import torch.distributed as dist

from nbmonitor.errors import warn

# Long enough for one rank to save a checkpoint while the others wait.
TIME_OUT = datetime.timedelta(minutes=5)


class Ranks:
    """`together` is false for a lone process, and after the ranks have lost each other."""

    def __init__(self, distributed: bool) -> None:
        in_job = dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if in_job else 0
        self.size: int = dist.get_world_size() if in_job and distributed else 1
        self.writes = self.size == 1 or self.rank == 0
        self.together = self.size > 1
        self.parted: str | None = None
        self._group: Any = None
        if self.together:
            self._group = dist.new_group(backend="gloo", timeout=TIME_OUT)

    def exchange(self, occasion: str, payload: Any) -> list[Any]:
        """Every rank's payload, in rank order; only this rank's once they have parted."""
        if not self.together:
            return [payload]
        try:
            messages = self._gather(pickle.dumps((occasion, payload)))
        except (RuntimeError, ValueError) as error:
            self._part(f"a rank did not answer at {occasion} ({str(error).splitlines()[0]})")
            return [payload]
        occasions = sorted({theirs for theirs, _ in messages})
        if len(occasions) > 1:
            self._part(f"the ranks are at different points ({'; '.join(occasions)})")
            return [payload]
        return [theirs for _, theirs in messages]

    def leave(self) -> None:
        """Close the channel, so that a rank that still waits on it hears at once."""
        group, self._group, self.together = self._group, None, False
        if (
            group is not None
            and dist.is_initialized()
            and group in dist.distributed_c10d._world.pg_map
        ):
            dist.destroy_process_group(group)

    def _gather(self, message: bytes) -> list[Any]:
        # Not all_gather_object, which follows the default device and the current one.
        if not dist.is_initialized():
            raise RuntimeError("the process group was destroyed; close the monitor before it")
        sizes = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(self.size)]
        dist.all_gather(sizes, torch.tensor([len(message)], device="cpu"), group=self._group)
        padded = bytearray(message.ljust(max(map(int, sizes)), b"\0"))
        own = torch.frombuffer(padded, dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, group=self._group)
        return [pickle.loads(part.numpy().tobytes()) for part in parts]

    def _part(self, reason: str) -> None:
        self.parted = reason
        self.leave()
        warn(f"From here on, rank 0 records its own values only: {reason}.")
