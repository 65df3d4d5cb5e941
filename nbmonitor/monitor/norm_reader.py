"""Reads every gradient's norm at every step: as backward leaves it, or as clipping finds it."""

import math
from collections.abc import Container, Iterable

import numpy as np
from torch import Tensor

from nbmonitor.monitor.options import Options
from nbmonitor.monitor.step_norms import ALL, Clipping, Columns, Places, StepNorms, Update
from nbmonitor.schema import CLIPPED, UNCLIPPED_NORM, clipping_series
from nbmonitor.session.session import Session
from nbmonitor.stats import norms
from nbmonitor.stats.norms import GradientNorms
from nbmonitor.stats.reduction import kernel_name
from nbmonitor.stats.shards import own_share
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.models import held_parameters
from nbmonitor.torch_utils.optimizer_hooks import OptimizerHooks
from nbmonitor.torch_utils.ranks import Ranks
from nbmonitor.torch_utils.scalars import Value


class NormReader:
    """`latest` is from the last backward pass that no update has applied yet."""

    def __init__(
        self, session: Session, options: Options, ranks: Ranks, transfers: Transfers
    ) -> None:
        self._series, self._position, self._transfers = session.series, session.position, transfers
        self._models, self._optimizers = options.models, options.optimizers
        self._uses_c, self._own_part = kernel_name() == "c", norms.whole
        if self._models.sharded:
            self._own_part = lambda gradient: own_share(gradient, None, ranks).values
        # The watched ones, and any others that an optimizer holds.
        self._parameters: list[Tensor] = []
        self.ids: Container[int] = ()
        self._columns = Columns((), ALL)
        # By the id of an optimizer: how many parameters it held, and their places.
        self._held: dict[int, tuple[int, Places]] = {}
        self._all_held: Places = ALL
        self._claimed: set[str] = set()
        self.latest: GradientNorms | None = None
        self._before_clipping: GradientNorms | None = None
        self._clippings: list[Clipping] = []
        self._latest_step = self._recorded_step = 0
        self._step: StepNorms | None = None
        self._stepped: set[int] = set()
        self._is_applied = False

    @property
    def is_clipped_unused(self) -> bool:
        """Whether gradients were clipped that no update has applied, as in a loop that skips it."""
        return bool(self._clippings) and not self._is_applied

    @property
    def has_unused(self) -> bool:
        """Whether no update has followed the last backward pass."""
        return self.latest is not None and not self._is_applied

    def were_changed(self) -> bool:
        """Whether any gradient has been written to since it was made."""
        gradients = (each.grad for each in self._parameters)
        return any(internals.version(each) for each in gradients if each is not None)

    def look_again(self) -> None:
        """Parameters come and go."""
        watched = self._models.parameters()
        held = {id(each): held_parameters(each) for each in self._optimizers.values()}
        found = {id(each): each for some in (watched.values(), *held.values()) for each in some}
        if [*found] != [*map(id, self._parameters)]:
            self._parameters, self._step = [*found.values()], None
            self.latest = self._before_clipping = None
        self.ids = index = {key: place for place, key in enumerate(found)}

        def places(some: Iterable[Tensor]) -> Places:
            chosen = sorted({index[id(each)] for each in some})
            return ALL if len(chosen) == len(index) else np.array(chosen, np.int64)

        names = tuple(filter(self._models.selects, watched))
        self._columns = Columns(names, places([watched[name] for name in names]))
        self._held = {key: (len(some), places(some)) for key, some in held.items()}
        self._all_held = places([each for some in held.values() for each in some]) if held else ALL

    def after_backward(self, step: int) -> GradientNorms:
        """Of a batch of this step. Returns what it has read."""
        self._before_clipping, self._clippings, self._is_applied = None, [], False
        self.latest, self._latest_step = self.read(), step
        return self.latest

    def before_clipping(self, norm: Tensor | None, limit: float | None) -> None:
        """The loop may have averaged or unscaled the gradients since backward."""
        latest, found = self.latest, None
        if self._is_applied and latest is None:
            self._before_clipping, self._clippings, self._is_applied = None, [], False
        if type(norm) is Tensor and not self._models.sharded:
            found = self._transfers.number(norm)
        if self._before_clipping is None:
            total = latest.total if latest and latest.is_on_host else math.nan
            is_same = isinstance(found, float) and math.isclose(found, total, rel_tol=1e-4)
            self._before_clipping = latest if is_same else self.read()
        if limit is not None:
            self._clippings.append(Clipping(found, float(limit)))

    def after_value_clipping(self) -> None:
        """Only the norms can tell whether that changed anything."""
        self._clippings.append(Clipping(after=self.read()))

    def add_update(self, hooked: OptimizerHooks | None, scale: Value | None) -> StepNorms | None:
        """This optimizer applies the gradients, or none does. Returns the step's norms so far."""
        series, places = UNCLIPPED_NORM, self._all_held
        if hooked is not None:
            optimizer = hooked.optimizer
            count = sum([len(group["params"]) for group in optimizer.param_groups])
            if self._held.get(id(optimizer), (None,))[0] != count:
                self.look_again()
            places = self._held[id(optimizer)][1]
            self._stepped.add(id(optimizer))
            if len(self._optimizers) > 1:
                series += f"/{hooked.key or type(optimizer).__name__}"
        latest, changed = self.latest, None
        if latest is None and (self._is_applied or self._before_clipping is None):
            # The loop has set them itself.
            self._before_clipping, self._clippings = self.read(), []
        elif latest and hooked and scale is None and self._before_clipping is None:
            changed = (
                None if self._is_applied or latest.are_current(self._parameters) else self.read()
            )
        read, self._is_applied = (latest, self._before_clipping), True
        if (found := self._before_clipping or latest) is None or found.is_empty:
            return None
        if series not in self._claimed or self._clippings:
            self._claim(series, *[CLIPPED] * bool(self._clippings))
        # Of an optimizer that steps twice, the last update.
        updates = (
            [each for each in self._step.updates if each.series != series] if self._step else []
        )
        # A loop may end its step before the update, which then is of the step before.
        is_late = latest and self._recorded_step < self._latest_step
        number = self._latest_step if is_late else self._position.step + 1
        self._step = step = StepNorms(number, self._columns, CLIPPED in self._claimed)
        step.updates = [*updates, Update(series, places, *read, self._clippings[:], scale, changed)]
        if len(self._stepped) == len(self._optimizers) > 1:
            self._claim(UNCLIPPED_NORM)
            step.whole = self._all_held
        return step

    def end_step(self) -> StepNorms | None:
        """The step's norms, if it had any."""
        step, self._step = self._step, None
        self._stepped.clear()
        if step is not None:
            self._recorded_step = step.step
        if self._is_applied:
            self.latest = None
        return step

    def read(self) -> GradientNorms:
        """The norms as they are now."""
        return GradientNorms(self._parameters, self._transfers, self._own_part, uses_c=self._uses_c)

    def _claim(self, *names: str) -> None:
        if not self._claimed.issuperset(names):
            self._series.claim(map(clipping_series, names))
            self._claimed.update(names)
