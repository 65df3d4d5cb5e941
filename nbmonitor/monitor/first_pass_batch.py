"""Looks at what the model is given in a run's first evaluation batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nbmonitor.session.guard import Guard
from nbmonitor.torch_utils.encodings import Encodings
from nbmonitor.torch_utils.examples import SeenBatch
from nbmonitor.torch_utils.forward_hooks import ForwardHooks
from nbmonitor.torch_utils.models import WatchedModels

_INPUTS = "the examples' axis and encoding"


class FirstPassBatch:
    """Before any training step, nothing else shows how the inputs are encoded.

    Outside `batches`, nothing else shows which axis time-first layers take the examples on.
    """

    def __init__(self, models: WatchedModels, encodings: Encodings, guard: Guard) -> None:
        self._hooks, self._guard, self._seen = ForwardHooks(models, self), guard, SeenBatch()
        self._encodings, self._reads_encodings = encodings, False
        self._outer_name: str | None = None
        self._counts_sequences = any(
            isinstance(each, nn.RNNCellBase) or getattr(each, "batch_first", None) is False
            for _, each, _ in models.modules()
        )

    @contextlib.contextmanager
    def in_pass(self) -> Iterator[None]:
        """Follow the model until `take`."""
        self._reads_encodings = not self._encodings.calls
        try:
            if self._counts_sequences or self._reads_encodings:
                with self._guard(_INPUTS):
                    self._hooks.arm()
            yield
        finally:
            self._hooks.disarm()

    def take(self) -> Tensor | None:
        """Once: a stand-in for the loader's batch, with a row for each sequence."""
        self._hooks.disarm()
        if not self._counts_sequences:
            return None
        self._counts_sequences = False
        lengths = {length for call in self._seen.inputs for shape in call for length in shape}
        # A layer's sequences may also be windows or patches.
        counts = self._seen.sequences & lengths
        return torch.empty(counts.pop(), device="meta") if len(counts) == 1 else None

    def module_started(self, name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """From the forward hooks."""
        with self._guard(_INPUTS):
            is_outer = not self._seen.inputs
            self._seen.module_started(module, inputs, is_outer=is_outer)
            if is_outer:
                self._outer_name = name
            if self._reads_encodings:  # A trial call may come ahead of the batch.
                self._encodings.read(inputs, is_outer=name == self._outer_name)

    def module_ended(
        self, name: str, module: nn.Module, inputs: tuple[Any, ...], outputs: Any, training: bool
    ) -> None:
        """From the forward hooks."""

    def modules_hidden(self) -> None:
        """From the forward hooks."""
