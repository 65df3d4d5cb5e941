"""Finds the optimizers that really step the watched parameters, whether or not they were passed."""

import functools
import itertools
import weakref
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbmonitor import signals
from nbmonitor.monitor.options import Options
from nbmonitor.schema import TRAIN
from nbmonitor.session.session import Session
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.deepspeed import DeepSpeedOptimizer
from nbmonitor.torch_utils.models import held_ids, unwrap_optimizer
from nbmonitor.torch_utils.optimizer_hooks import OptimizerHooks, UpdateObserver

# Each adds series. There are more where every parameter has its own, to step during backward.
_MOST_OPTIMIZERS = 16


class Follower(UpdateObserver, Protocol):
    """Keeps what is read from each optimizer."""

    def has_updated(self, hooked: OptimizerHooks) -> bool:
        """Whether this optimizer has stepped in the open step."""

    def foreign_optimizer_found(self, optimizer: Optimizer) -> None:
        """One that holds no watched parameter is about to make its first step."""

    def optimizer_changed(self, hooked: OptimizerHooks, *, was_mistaken: bool) -> None:
        """It is new, or has another optimizer. If it `was_mistaken`, the last was no successor."""


class OptimizerTracker:
    """One that is built anew takes its predecessor's name, and the predecessor is let go of.

    `options.optimizers` is kept up to date.
    """

    def __init__(self, session: Session, options: Options, follower: Follower) -> None:
        self._position, self._guard, self._follower = session.position, session.guard, follower
        self._models, self._optimizers = options.models, options.optimizers
        self.hooks: list[OptimizerHooks] = []
        # By id, as a look-up in a weak dictionary would cost every step a call.
        self._seen: dict[int, object] = {}
        self._replaced = weakref.WeakKeyDictionary[Optimizer, OptimizerHooks]()
        self._foreign = weakref.WeakSet[Optimizer]()
        self._handle: Any = None
        self.has_skipped_some = False

    def start(self) -> None:
        """Hook the optimizers that were passed, and look out for others."""
        for key, optimizer in list(self._optimizers.items()):
            self._add(key, optimizer, f"{key}/" if len(self._optimizers) > 1 else "")
        # DeepSpeed may yet take them over, which shows at their first step.
        self._seen.clear()
        with self._guard("the optimizer's step"):
            if not any(isinstance(each, DeepSpeedOptimizer) for each in self._optimizers.values()):
                for found in DeepSpeedOptimizer.existing():
                    self._follow_deepspeed(found)
        self._handle = register_optimizer_step_pre_hook(self._on_any_step)

    def stop(self) -> None:
        """Remove every hook."""
        if self._handle is not None:
            self._handle.remove()
        for hooked in self.hooks:
            hooked.detach()

    def look_again(self) -> None:
        """An optimizer that was passed over may have been given watched parameters since."""
        for key in (
            ()
            if self.has_skipped_some
            else self._seen.keys() - {id(hooked.optimizer) for hooked in self.hooks}
        ):
            self._seen.pop(key, None)

    def _on_any_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        """This runs ahead of the optimizer's own hooks, so new ones fire in the same step."""
        if (
            torch.compiler.is_compiling()
            or id(optimizer) in self._seen
            or self._position.phase != TRAIN
        ):
            return
        with signals.deferred(), self._guard("the optimizer's step"):
            self._mark_seen(optimizer)
            if found := DeepSpeedOptimizer.stepping():
                self._follow_deepspeed(found)
                return
            followed = {id(hooked.optimizer) for hooked in self.hooks}
            if id(optimizer) in followed:
                return
            if len(self.hooks) >= _MOST_OPTIMIZERS:
                self.has_skipped_some = True
                reason = f"more than {_MOST_OPTIMIZERS} optimizers step. Pass those to follow"
                self._guard.unavailable("some rates, gradients and updates", reason)
                return
            is_part = not followed.isdisjoint(map(id, internals.stepping_optimizers()))
            watched = set(map(id, self._models.parameters().values()))
            if is_part or unwrap_optimizer(optimizer) is not optimizer:
                return
            if held_ids(optimizer) & watched:
                self._follow(optimizer)
            elif optimizer not in self._foreign:
                self._foreign.add(optimizer)
                self._follower.foreign_optimizer_found(optimizer)

    def _follow_deepspeed(self, found: DeepSpeedOptimizer) -> None:
        """It takes the place of its inner optimizer, or of an earlier engine's."""
        if held_ids(found).isdisjoint(map(id, self._models.parameters().values())):
            return
        for hooked in self.hooks:
            theirs = hooked.optimizer
            if getattr(theirs, "wrapper", None) is found.wrapper:
                return
            if theirs is found.wrapper.optimizer or held_ids(theirs) & held_ids(found):
                self._replace(hooked, found, was_mistaken=False)
                return
        self._add_unnamed(found)

    def _follow(self, optimizer: Optimizer) -> None:
        if (own := self._replaced.pop(optimizer, None)) is not None:
            # It is back, so the two take turns.
            other = own.optimizer
            self._replace(own, optimizer, was_mistaken=True)
            self._add_unnamed(other)
            return
        held = held_ids(optimizer)
        for hooked in self.hooks:
            theirs = held_ids(hooked.optimizer)
            if (held <= theirs or theirs <= held) and not self._follower.has_updated(hooked):
                self._replaced[hooked.optimizer] = hooked
                self._replace(hooked, optimizer, was_mistaken=False)
                return
        self._add_unnamed(optimizer)

    def _replace(self, hooked: OptimizerHooks, optimizer: Optimizer, *, was_mistaken: bool) -> None:
        self._seen.pop(id(hooked.optimizer), None)
        self._optimizers[hooked.key] = optimizer
        hooked.attach(optimizer, self._follower)
        self._follower.optimizer_changed(hooked, was_mistaken=was_mistaken)

    def _add_unnamed(self, optimizer: Optimizer) -> None:
        name = type(optimizer).__name__
        keys = itertools.chain(
            [name if self.hooks else ""], (f"{name}_{n}" for n in itertools.count(2))
        )
        key = next(key for key in keys if key not in self._optimizers)
        self._add(key, optimizer, key and f"{key}/")

    def _add(self, key: str, optimizer: Optimizer, prefix: str) -> None:
        hooked = OptimizerHooks(key, prefix)
        self._mark_seen(optimizer)
        self._optimizers[key] = optimizer
        self.hooks.append(hooked)
        hooked.attach(optimizer, self._follower)
        self._follower.optimizer_changed(hooked, was_mistaken=False)

    def _mark_seen(self, optimizer: Optimizer) -> None:
        forget = functools.partial(self._seen.pop, id(optimizer))
        self._seen[id(optimizer)] = weakref.ref(optimizer, forget)
