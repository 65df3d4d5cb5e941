"""Scores each batch of a Hugging Face `Trainer` by what its loss compared."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nbmonitor.frameworks import huggingface_targets as targets
from nbmonitor.frameworks.callback_run import CallbackRun
from nbmonitor.frameworks.driver import FrameworkDriver
from nbmonitor.frameworks.evidence import Evidence, Output, Pair, UnscorableError
from nbmonitor.frameworks.intercept import intercept
from nbmonitor.frameworks.loss_calls import IGNORED, recording
from nbmonitor.frameworks.pairing import Pairing, Reader
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.models import unwrap_model


class Scoring:
    """A batch is scored as soon as its loss is known: a language model's logits are large."""

    def __init__(self, trainer: Any, run: CallbackRun, driver: FrameworkDriver) -> None:
        self._trainer, self._run, self._driver = trainer, run, driver
        # Kept with the trainer, for an evaluation after training.
        trained = vars(trainer).setdefault("_nbmonitor_trained_pairs", {})
        self._pairing = Pairing(self._assume, trainer.args.label_smoothing_factor, trained)
        # Of the open batch, until it has been scored.
        self._seen: Evidence | None = None
        self._listening = contextlib.ExitStack()
        self._real_examples: int | None = None
        self._tokens: Any = None
        # The loss that the model has returned, if it is one of transformers' own.
        self._own_loss: Tensor | None = None
        self._is_stock = targets.is_stock(unwrap_model(trainer.model))

    def step(
        self,
        call: Callable[[], Any],
        model: nn.Module,
        inputs: Any,
        size: int | None,
        real_examples: int | None = None,
    ) -> Any:
        """Run a step method of the Trainer. Examples after the real ones are repeats."""
        if not self._driver.can_score:
            return call()
        if isinstance(model, torch.jit.ScriptModule):
            self._driver.guard.unavailable("metrics", "the model is TorchScript")
            return call()
        # The Trainer may take the labels out of the batch.
        self._seen = Evidence(targets.labels_of(inputs, self._trainer.label_names), size)
        self._real_examples = real_examples
        self._tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
        try:
            with self._listening:
                self._listening.enter_context(recording(self._seen.calls))
                self._listening.enter_context(_after_each_call(model, self._model_returned))
                result = call()
            if self._seen is not None:
                if self._seen.loss is None and isinstance(result, tuple):
                    self._seen.loss = _loss_in(result)
                self._score()
            return result
        finally:
            self._seen = self._own_loss = self._tokens = None

    def compute_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps the Trainer's method. If a step calls it again, the first counts."""
        result = original(*args, **kwargs)
        if self._seen is None or self._seen.loss is not None:
            return result
        self._listening.close()
        seen, postponed = self._seen, False
        with self._driver.guard("metrics"):
            seen.loss = _loss_in(result)
            if (items := kwargs.get("num_items_in_batch")) is not None:
                items = items.flatten()[0] if isinstance(items, Tensor) else items
                seen.divisors = [items, items / self._trainer.accelerator.num_processes]
            if postponed := self._pairing.wants_gradients(seen):
                for output in seen.outputs:
                    if output.values.requires_grad:
                        self._listening.enter_context(
                            output.values.register_hook(output.hear_gradient)
                        )
        if not postponed:
            self._score()
        return result

    def _model_returned(self, arguments: dict[str, Any], outputs: Any) -> None:
        if (seen := self._seen) is None or targets.is_generation(arguments):
            return
        with self._driver.guard("metrics"):
            call = seen.outputs[-1].call + 1 if seen.outputs else 0
            for name, values in targets.logits_of(outputs).items():
                seen.outputs.append(Output(name, values, call, len(seen.calls)))
            self._own_loss = _loss_in(outputs) if self._is_stock else None

    def _assume(self, seen: Evidence) -> Reader:
        if not seen.outputs:
            raise UnscorableError("the model returns no logits")
        model = unwrap_model(self._trainer.model)
        if seen.loss is None or seen.loss is not self._own_loss:
            raise UnscorableError(targets.UNKNOWN)
        return targets.by_convention(seen, getattr(model, "config", None), self._tokens)

    def _score(self) -> None:
        seen, self._seen, heads = self._seen, None, {}
        if seen is None or (seen.loss is None and not seen.calls):
            return
        with self._driver.guard("metrics"):
            try:
                heads = {
                    name: self._without_repeats(pair, seen)
                    for name, pair in targets.as_heads(seen, self._pairing.pairs(seen)).items()
                }
            except UnscorableError as error:
                self._driver.guard.unavailable("metrics", str(error))
        if not heads:
            return
        given: Any = [{name: pair[part] for name, pair in heads.items()} for part in range(3)]
        if "" in heads:
            given = heads[""][:3]
        config = getattr(unwrap_model(self._trainer.model), "config", None)
        complete = functools.partial(targets.completed, config=config, heads=heads)
        if self._run.can_score(*given, complete=complete):
            self._driver.loop.score(*given)

    def _without_repeats(self, pair: Pair, seen: Evidence) -> Pair:
        if self._real_examples is None or not seen.size:
            return pair
        real, rows, device = max(self._real_examples, 0), len(pair.targets), pair.targets.device
        end: Tensor | int = rows * real // seen.size
        labels = seen.labels.get("labels")
        if labels is not None and labels.ndim == 2 and seen.size != rows < labels[:, 1:].numel():
            # The loss was given only the positions that have a label.
            end = (labels[:real] != IGNORED).sum().to(device)
        mask = torch.arange(rows, device=device) < end
        if pair.mask is not None:
            mask = pair.mask & mask.reshape(-1, *[1] * (pair.mask.ndim - 1))
        return pair._replace(mask=mask)


def _loss_in(result: Any) -> Tensor | None:
    if isinstance(result, dict):
        result = result.get("loss")
    elif isinstance(result, list | tuple) and result:
        result = result[0]
    return result if isinstance(result, Tensor) and result.ndim <= 1 else None


@contextlib.contextmanager
def _after_each_call(
    model: nn.Module, hear: Callable[[dict[str, Any], Any], None]
) -> Iterator[None]:
    """On the outermost wrapper, so outside any compiled graph, and gone before a checkpoint."""

    def hook(_: nn.Module, __: Any, arguments: dict[str, Any], outputs: Any) -> None:
        if not torch.compiler.is_compiling():
            hear(arguments, outputs)

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        hook(model, args, kwargs, outputs)
        return outputs

    # After `model.compile()`, a hook would be compiled with the model.
    if internals.is_compiled_in_place(model):
        undo = intercept(model, internals.COMPILED_CALL, around)
    else:
        undo = model.register_forward_hook(hook, with_kwargs=True).remove
    try:
        yield
    finally:
        undo()
