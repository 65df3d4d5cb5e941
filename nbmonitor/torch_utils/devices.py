"""What differs between devices: counting, float64, and getting values to the host."""

import contextlib
import ctypes
import functools
import operator
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Whether reading a tensor's values is free of any wait. A step asks this, so it is no Python call.
on_host: Callable[[Tensor], bool] = operator.attrgetter("is_cpu")
_RELAXED_CAPTURE_MODE = 2
_CPU = torch.device("cpu")


def is_capturing() -> bool:
    """Whether operators are being recorded into a CUDA graph, where ours have no place."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def stream_of(tensor: Tensor) -> object:
    """Work under different results may run at the same time, and so can share no memory."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else tensor.device


def on_stream(stream: object) -> contextlib.AbstractContextManager[object]:
    """Work in here follows that which was queued under this result of `stream_of`."""
    is_cuda = isinstance(stream, torch.cuda.Stream)
    return torch.cuda.stream(stream) if is_cuda else contextlib.nullcontext()  # type: ignore[arg-type]


def wait_for(tensors: Iterable[Tensor]) -> None:
    """Wait for the current stream of their devices. Another may be waiting for a later step."""
    if torch.cuda.is_initialized():
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


def random_states(device: torch.device) -> dict[torch.device, Tensor]:
    """Those of the default generators of the CPU and of a device. It does not wait."""
    states = {_CPU: torch.get_rng_state()}
    if device.type != "cpu":
        states[device] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_random_states(states: dict[torch.device, Tensor]) -> None:
    """Go back to `random_states`."""
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def local_part(tensor: Tensor) -> Tensor:
    """This process's shard of a distributed tensor, or else the tensor, detached."""
    detached = tensor.detach() if tensor.requires_grad else tensor
    to_local = getattr(detached, "to_local", None)
    return to_local() if to_local else detached


def as_array(tensor: Tensor) -> np.ndarray:
    """A view of a user's tensor on the CPU. After `numpy()`, its memory could never be resized."""
    return np.from_dlpack(tensor.detach().resolve_neg())


def float64_capable(tensor: Tensor) -> Tensor:
    """The tensor on a device that has float64, which Apple's MPS lacks."""
    return tensor.cpu() if tensor.device.type == "mps" else tensor


def count_indices(indices: Tensor, size: int) -> Tensor:
    """How often each of 0..size-1 occurs, in int64."""
    indices = indices if indices.ndim == 1 else indices.reshape(-1)
    if on_host(indices):
        return torch.bincount(indices, minlength=size)
    # bincount would wait for the device, to size its output from the data.
    counts = torch.zeros(size, dtype=torch.int64, device=indices.device)
    return counts.scatter_add_(0, indices.long(), counts.new_ones(1).expand(len(indices)))


def from_host(array: np.ndarray, device: torch.device) -> Tensor:
    """The array on the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def has_slow_scatter(tensor: Tensor) -> bool:
    """Whether adding at indices must do without atomic operations."""
    return not on_host(tensor) and torch.are_deterministic_algorithms_enabled()


class _Unfenced:
    """Stands for an event on devices where only waiting tells that a value is there."""

    def query(self) -> bool:
        return False

    def synchronize(self) -> None:
        """Reading the value waits."""


class _SharedEvent:
    """A CUDA event that any thread may ask. A plain query would ruin another thread's capture."""

    def __init__(self, event: Any) -> None:
        self._event, self.synchronize = event, event.synchronize

    def query(self) -> bool:
        swap, mode = _capture_mode_swapper(), ctypes.pointer(ctypes.c_int(_RELAXED_CAPTURE_MODE))
        swap(mode)
        try:
            return bool(self._event.query())
        finally:
            swap(mode)


@functools.cache
def _capture_mode_swapper() -> Callable[[Any], object]:
    """The driver's function, which torch uses in its own threads but does not offer."""
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    return lambda _: None


class Transfers:
    """Sends values towards the host. `on_send` gets the event after which one may be read."""

    # How often devices without events are waited for.
    _WAIT_SECONDS = 1.0

    def __init__(self, on_send: Callable[[Any], None]) -> None:
        self.on_send = on_send
        self._latest: dict[object, Any] = {}
        self._unfenced_since: float | None = None

    def number(self, tensor: Tensor) -> float | Tensor:
        """A one-element tensor, as something that `float` takes later."""
        return float(tensor.item()) if on_host(tensor) else self.send(tensor.detach())

    def send(self, tensor: Tensor) -> Tensor:
        """A copy that later changes to `tensor` do not reach; on the host, `tensor` itself."""
        if on_host(tensor):
            return tensor
        if not tensor.is_cuda:
            self._unfenced_since = self._unfenced_since or time.perf_counter()
            self.on_send(_Unfenced())
            return tensor.clone()
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        pinned.copy_(tensor, non_blocking=True)
        stream = torch.cuda.current_stream(tensor.device)
        self._latest[stream] = _SharedEvent(stream.record_event())
        self.on_send(self._latest[stream])
        return pinned

    def latest_events(self) -> list[Any]:
        """Once these have completed, all that was sent has arrived."""
        return list(self._latest.values())

    def wait_is_due(self, now: float) -> bool:
        """Whether the training thread should now wait for a device without events."""
        if self._unfenced_since is None or now - self._unfenced_since < self._WAIT_SECONDS:
            return False
        self._unfenced_since = None
        return True
