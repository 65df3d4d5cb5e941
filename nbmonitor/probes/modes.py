"""Which layers whose mode matters are in the wrong one."""

import gc
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.forward_hooks import ForwardHooks
from nbmonitor.torch_utils.internals import anything_compiled
from nbmonitor.torch_utils.models import WatchedModels

# Updates in a row in eval mode that make it a habit, not a stray step.
_EVAL_UPDATES = 10


class EvalModeProbe:
    """Finds training in eval mode. While it is `undecided`, it needs to hear of every update."""

    def __init__(self, models: WatchedModels, optimizers: Collection[Optimizer]) -> None:
        self._models, self._optimizers = models, optimizers
        self._updates = self.since = 0
        self._flags_mislead = self.undecided = False
        self._in_eval_mode: list[str] = []
        self._ran_in_train_mode: nn.Module | None = None

    def module_ran(self, module: nn.Module) -> None:
        """With a graph, in a sampled step."""
        if module.training and depends_on_mode(module):
            self._ran_in_train_mode = module

    def trained(self, step: int) -> list[str]:
        """The layers in the wrong mode, at the one update that settles it."""
        layer, self._ran_in_train_mode = self._ran_in_train_mode, None
        # The loop may switch modes after the forward pass, to score the batch again.
        self._flags_mislead |= layer is not None and not layer.training
        before = self._in_eval_mode
        self._in_eval_mode = [key for key, root in self._models.roots.items() if not root.training]
        if self._flags_mislead or not self._in_eval_mode:
            self._updates = 0
        else:
            self._updates = self._updates + 1 if self._in_eval_mode == before else 1
        self.undecided = 0 < self._updates < _EVAL_UPDATES
        if self._updates == 1:
            self.since = step
        if self._updates != _EVAL_UPDATES:
            return []
        return _learning_in_eval_mode(self._models, self._held())

    def forget(self) -> None:
        """Other code may train from now on."""
        self._updates, self._ran_in_train_mode = 0, None

    def _held(self) -> set[int] | None:
        if not self._optimizers or self._models.sharded:
            return None
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return {id(parameter) for group in groups for parameter in group["params"]}


class PassModeProbe:
    """Finds a pass in train mode. The flags are not enough: its results may be computed first."""

    def __init__(self, models: WatchedModels) -> None:
        self._models, self._hooks = models, ForwardHooks(models, self)
        self._listening = self._ran_in_train_mode = False
        self._is_alone = True

    def pass_started(self) -> None:
        """Listen to the first batch, unless a model is in eval mode already or code is compiled."""
        self.stop()
        if self._all_in_train_mode() and not anything_compiled():
            self._hooks.arm()
            self._listening = not self._hooks.blocked

    def batch_observed(self) -> list[str]:
        """The layers in the wrong mode."""
        heard = self._listening and not self._hooks.saw_compiled
        # Without hooks, no_grad is the best sign that the batch has only just been run.
        ran = self._ran_in_train_mode if heard else not torch.is_grad_enabled()
        self.stop()
        # With several models, a pass may use only the one that is in eval mode.
        if not (ran and self._all_in_train_mode()) or not (heard or self._has_no_copy()):
            return []
        modules = self._models.modules()
        return [name for name, module, _ in modules if module.training and depends_on_mode(module)]

    def stop(self) -> None:
        """Remove the hooks."""
        self._hooks.disarm()
        self._listening = self._ran_in_train_mode = False

    def module_started(self, name: str, module: nn.Module, inputs: Any) -> None:
        """From the forward hooks."""

    def module_ended(
        self, name: str, module: nn.Module, inputs: Any, outputs: Any, training: bool
    ) -> None:
        """From the forward hooks."""
        self._ran_in_train_mode |= module.training and depends_on_mode(module)

    def modules_hidden(self) -> None:
        """From the forward hooks."""

    def _has_no_copy(self) -> bool:
        """Whether no model of the same class is in eval mode, as an EMA copy or a teacher is."""
        if self._is_alone:
            kinds = set(map(type, self._models.roots.values()))
            twins = (each for each in gc.get_objects() if type(each) in kinds)
            self._is_alone = all(getattr(each, "training", True) for each in twins)
        return self._is_alone

    def _all_in_train_mode(self) -> bool:
        return all(root.training for root in self._models.roots.values())


def depends_on_mode(module: nn.Module) -> bool:
    """Whether `train()` and `eval()` change what this layer computes."""
    if isinstance(module, internals.DROPOUT):
        return module.p > 0
    if isinstance(module, internals.BATCH_NORM):
        return module.track_running_stats
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    return isinstance(module, nn.MultiheadAttention) and module.dropout > 0


def _learning_in_eval_mode(models: WatchedModels, held: Collection[int] | None) -> list[str]:
    """Such layers in models that are in eval mode as a whole, unless their part is frozen.

    `held` has the ids of the optimizers' parameters, or is None if there is no optimizer. A layer
    in eval mode inside a model in train mode was put there on purpose.
    """
    names: list[str] = []
    modules = [(name, module) for name, module, root in models.modules() if not root.training]
    parents = {id(child): module for _, module in modules for child in module.children()}
    learns: dict[int, bool] = {}
    for name, module in modules:
        if module.training or not depends_on_mode(module):
            continue
        part = module
        while next(part.parameters(), None) is None and id(part) in parents:
            part = parents[id(part)]
        if id(part) not in learns:
            learns[id(part)] = any(
                parameter.requires_grad and (held is None or id(parameter) in held)
                for parameter in part.parameters()
            )
        if learns[id(part)]:
            names.append(name)
    return names
