"""The monitors of one distributed job, talking over a channel of their own.

A gloo group apart from training's means that a mistake here cannot be taken for a gradient, and
that a missing rank costs a time-out, not the job.
"""

import datetime
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbmonitor.errors import warn

# Long enough for rank 0 to validate alone, and shorter than NCCL's own ten minutes.
_TIME_OUT = datetime.timedelta(minutes=9)
_LAST_TIME_OUT = datetime.timedelta(seconds=20)


class Ranks:
    """`together` is false for a lone process, and once the ranks have parted."""

    def __init__(self, distributed: bool) -> None:
        in_job = dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if in_job else 0
        self.size: int = dist.get_world_size() if in_job and distributed else 1
        self.writes = self.size == 1 or self.rank == 0
        self.together = self.size > 1
        self.parted: str | None = None
        self._group: Any = None
        self._store: Any = None
        if self.together:
            self._group = dist.new_group(backend="gloo", timeout=_TIME_OUT)
            # Not in builds of torch without distributed support.
            from torch._C._distributed_c10d import PrefixStore

            job_store = dist.distributed_c10d._get_default_store()
            self._store = PrefixStore(f"nbmonitor/{self._group.group_name}", job_store)

    def exchange(self, occasion: str, payload: Any) -> list[Any]:
        """Every rank's payload, in rank order; only this rank's once they have parted."""
        return self._collect(self._gather, occasion, payload)

    def hand_in(self, occasion: str, payload: Any) -> list[Any]:
        """The last exchange, which only rank 0 waits for, and briefly. The others get nothing.

        Ranks may close at different times, with a barrier between, or after the process group
        is gone. So this goes through the job's store.
        """
        return self._collect(self._deposit, occasion, payload)

    def part(self, reason: str) -> None:
        """Go on alone."""
        self.parted = reason
        self.leave()
        if self.writes:
            warn(f"From here on, rank 0 records its own values only: {reason}.")

    def leave(self) -> None:
        """Close the channel, so that a rank that still waits on it hears at once."""
        group, self._group, self._store, self.together = self._group, None, None, False
        if group is not None and group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)

    def _collect(
        self, share: Callable[[bytes], list[bytes]], occasion: str, payload: Any
    ) -> list[Any]:
        if not self.together:
            return [payload]
        try:
            answers = [pickle.loads(each) for each in share(pickle.dumps((occasion, payload)))]
        except (RuntimeError, ValueError) as error:
            reason = f"a rank did not answer at {occasion} ({str(error).splitlines()[0]})"
        else:
            occasions = sorted({theirs for theirs, _ in answers})
            if len(occasions) <= 1:
                return [theirs for _, theirs in answers]
            reason = f"the ranks are at different points ({'; '.join(occasions)})"
        self.part(reason)
        return [payload]

    def _gather(self, message: bytes) -> list[bytes]:
        # Not all_gather_object, which follows the default device and the current one.
        if not dist.is_initialized():
            raise RuntimeError("the process group was destroyed")
        sizes = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(self.size)]
        dist.all_gather(sizes, torch.tensor([len(message)], device="cpu"), group=self._group)
        padded = bytearray(message.ljust(max(map(int, sizes)), b"\0"))
        own = torch.frombuffer(padded, dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, group=self._group)
        return [part.numpy().tobytes() for part in parts]

    def _deposit(self, message: bytes) -> list[bytes]:
        if self.rank:
            self._store.set(str(self.rank), message)
            return []
        keys = [str(rank) for rank in range(1, self.size)]
        self._store.wait(keys, _LAST_TIME_OUT)
        messages = [message, *map(self._store.get, keys)]
        for key in keys:
            self._store.delete_key(key)
        return messages
