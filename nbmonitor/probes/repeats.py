"""Notices a batch that comes at every step, and looks for signs that there is more data."""

import contextlib
import pickle
import random
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbmonitor.probes.call_inputs import inputs_of
from nbmonitor.probes.excerpts import excerpt
from nbmonitor.probes.looks import Bursts, PassLooks
from nbmonitor.probes.probe import Loaded, Probe, Report, TrainingBatch
from nbmonitor.torch_utils import devices, internals
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.nested import leaves
from nbmonitor.torch_utils.outer_calls import OuterCall
from nbmonitor.torch_utils.readable import is_readable

_ROWS, _COLUMNS, _EXCERPTS = 64, 256, 8
# The lengths at which a streak is read: to go on, to accept a loader's proof, and to accept a hint.
_BEGUN, _PROVED, _LONG = 2, 12, 40
_MIN_SIGNS, _MIN_REPEATS = 6, 4
# A part of a tensor that is so many times as large is no training split.
_PART = 4
_PASS_CALLS = 64


@dataclass
class _Streak:
    """Steps in a row. `same` and `changes` stay on the device until they are needed."""

    since: int
    first: list[Tensor]
    steps: int = 1
    same: Any = True
    # How often the loader's batch was another than at the step before.
    changes: Any = 0
    loaded: Tensor | None = None
    signs: Counter[str] = field(default_factory=Counter)
    facts: dict[str, Any] = field(default_factory=dict)


class RepeatProbe(Probe):
    """Reports "repeated". Two steps with different batches end a look."""

    def __init__(self, models: WatchedModels, report: Report) -> None:
        super().__init__(models, report)
        self._listening = contextlib.ExitStack()
        self._first_states: list[int] | None = _random_states()
        self._states: list[int] = []
        self._begin_cell()

    def _begin_cell(self) -> None:
        self._bursts, self._passes = Bursts(_BEGUN, _BEGUN), PassLooks(2)
        self._excerpts: list[Tensor] = []
        self._streak: _Streak | None = None
        self._hint: dict[str, Any] | None = None
        self._open: dict[str, Counter[str]] = {}
        self._fetched: Loaded | None = None
        self._last_input: weakref.ref[Tensor] | None = None
        self._is_proved = False
        self._long_streaks = 0

    def wants_step(self, step: int) -> bool:
        return not self._is_proved and self._bursts.wants(step)

    def before_backward(self, batch: TrainingBatch) -> None:
        if len(self._excerpts) >= _EXCERPTS:
            return
        calls = [call for call in batch.calls if call.nodes][-_EXCERPTS:]
        given = ((call, each) for call in calls for each in inputs_of(call).values())
        inputs = [each for call, each in given if id(each) not in call.tracked][:_EXCERPTS]
        if inputs and not self._excerpts and self._streak and self._streak.steps >= _BEGUN:
            self._note_source(self._streak, inputs[0], batch)
            self._streak.facts |= {"module": calls[0].name, "examples": len(inputs[0])}
        self._excerpts += [excerpt(each, _ROWS, _COLUMNS) for each in inputs]

    def step_ended(self, step: int, *, updated: bool) -> None:
        excerpts, self._excerpts, streak = self._excerpts, [], self._streak
        if streak is None and excerpts:
            self._streak = _Streak(step, excerpts)
            self._bursts.end_before(step + 2)
        elif streak is not None and not self._goes_on(streak, excerpts):
            self._end_streak()
            self._bursts.end_before(step + 1)
        elif streak is not None:
            self._bursts.end_before(step + 2)

    def pass_started(self, name: str, step: int) -> None:
        self._open.pop(name, None)
        if self._hint and self._passes.is_due(name, step):
            self._open[name] = Counter(step=step)

    def wants_pass(self, name: str) -> bool:
        return name in self._open and self._open[name]["calls"] < _PASS_CALLS

    def pass_called(self, name: str, call: OuterCall) -> None:
        self._open[name]["calls"] += 1
        if self._hint and call.name == self._hint["module"] and (data := inputs_of(call)):
            self._open[name]["examples"] += len(next(iter(data.values())))

    def pass_ended(self, name: str) -> None:
        seen, hint = self._open.pop(name, None), self._hint
        if seen and hint and (hint["sign"] != "made" or seen["examples"] >= 2 * hint["examples"]):
            about = {"pass": name, "step": seen["step"], "pass_examples": seen["examples"]}
            self.report({"repeated": hint | about})

    def cell_ended(self) -> None:
        self._listening.close()
        # Another cell may draw its data once, before its loop.
        self._first_states = None
        self._begin_cell()

    def _goes_on(self, streak: _Streak, excerpts: list[Tensor]) -> bool:
        if [*map(_form, excerpts)] != [*map(_form, streak.first)]:
            self._hint = None
            return False
        streak.steps += 1
        for now, first in zip(excerpts, streak.first, strict=True):
            streak.same = (now == first).all().to(excerpts[0].device) & streak.same
        if streak.steps not in (_BEGUN, _PROVED, _LONG):
            return True
        # An excerpt of sparse data may be all zeros, whatever the batch.
        varies = any(each.min() < each.max() for each in streak.first)
        if not (varies and streak.same):
            self._hint = None
            if varies and streak.steps > _BEGUN:
                self._judge_runs(streak)
            return False
        if streak.steps == _BEGUN:
            # Full-batch training is not followed again and again.
            if goes_on := self._long_streaks < 2:
                self._listening.enter_context(internals.hearing_of_batches(self._loader_gave))
            return goes_on
        return self._judge(streak)

    def _judge(self, streak: _Streak) -> bool:
        """Returns whether more steps may tell more."""
        signs = streak.signs + Counter(unused=int(streak.changes))
        facts = streak.facts | {"since": streak.since, "steps": streak.steps}
        rows = streak.first[0]
        if signs["loaded"] >= _MIN_SIGNS and len(rows) > 1 and (rows == rows[0]).all():
            signs["one_example"] = _MIN_SIGNS
        for sign in "unused", "restarted", "one_example":
            if signs[sign] >= _MIN_SIGNS:
                self._is_proved, self._hint = True, None
                self.report({"repeated": facts | {"sign": sign}})
                return False
        if streak.steps < _LONG:
            return True
        self._long_streaks += 1
        usual = [each for each in ("sliced", "seeded", "loaded", "made") if signs[each] > _LONG / 2]
        self._hint = facts | {"sign": usual[0]} if usual else None
        if self._hint and usual[0] != "made" and self._long_streaks == 1:
            self.report({"repeated": self._hint})
        return False

    def _judge_runs(self, streak: _Streak) -> None:
        """Other batches do come. Perhaps each is fetched several times over."""
        fetches, facts = streak.signs["loaded"], streak.facts | {"since": streak.since}
        # The first fetch has none to be compared with.
        if (repeats := fetches - 1 - int(streak.changes)) >= _MIN_REPEATS and facts["examples"] > 1:
            self._is_proved = True
            facts |= {"sign": "copies", "steps": streak.steps, "repeats": repeats}
            self.report({"repeated": facts})
        elif streak.signs["sliced"] > _LONG / 2:
            self._is_proved = True
            self.report({"repeated": facts | {"sign": "cut_again", "steps": _PROVED}})

    def _end_streak(self) -> None:
        self._listening.close()
        self._streak = self._fetched = self._last_input = None

    def _loader_gave(self, sampler: Any, number: int, batch: Any, *_: Any) -> None:
        """From any `DataLoader`, outside the guard."""
        self._fetched = Loaded(batch, number, sampler)

    def _note_source(self, streak: _Streak, inputs: Tensor, batch: TrainingBatch) -> None:
        loaded, fetched, self._fetched = batch.loaded, self._fetched, None
        if loaded.total == 1:
            # One batch is all that the loop has asked for.
            return
        source = _counterpart(inputs, loaded.batch, at_least=True)
        if source is None and fetched:
            source = _counterpart(inputs, fetched.batch, at_least=False)
            loaded = fetched._replace(total=None if source is None else _length(fetched.total))
        if source is None:
            self._note_making(streak, inputs)
            return
        before, streak.loaded = streak.loaded, excerpt(source, _ROWS, _COLUMNS)
        if before is not None and _form(before) == _form(streak.loaded):
            streak.changes = (before != streak.loaded).any() + streak.changes
        if (loaded.total or 0) > 1 and loaded.number == 1:
            # Not again for further steps on one batch.
            streak.signs["restarted"] += loaded.since in (None, batch.step - 1)
            streak.facts["batches"] = loaded.total
        elif (loaded.number or 0) > 1 or (
            loaded.number is None and fetched and fetched.number != 1
        ):
            streak.signs["loaded"] += self._is_anew(source)

    def _note_making(self, streak: _Streak, inputs: Tensor) -> None:
        """Whether the loop picks its batch anew at each step, as if it were to be another."""
        base = inputs if (base := internals.view_base(inputs)) is None else base
        is_part = base.numel() >= _PART * inputs.numel()
        if not self._is_anew(inputs if is_part else base) or len(inputs) == 1:
            return
        streak.signs["sliced" if is_part else "made"] += 1
        # A generator that has moved since the run began, and is at one place in each step.
        before, self._states = self._states, _random_states()
        if before and self._first_states:
            states = zip(self._first_states, before, self._states, strict=True)
            streak.signs["seeded"] += any(first != last == now for first, last, now in states)

    def _is_anew(self, tensor: Tensor) -> bool:
        last, self._last_input = self._last_input, weakref.ref(tensor)
        return last is None or last() is not tensor


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _counterpart(inputs: Tensor, batch: Any, *, at_least: bool) -> Tensor | None:
    """The tensor in a loader's batch that has as many examples, or `at_least`, of that size."""
    width = inputs.numel() // len(inputs)
    for _, each in leaves(batch, 2, Tensor):
        if not is_readable(each) or each.numel() != width * len(each):
            continue
        # A batch of indices may choose among the outputs for a constant input.
        is_index = width == 1 and not each.is_floating_point()
        if not is_index and (len(each) == len(inputs) or (at_least and len(each) > len(inputs))):
            return each  # type: ignore[no-any-return]
    return None


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None


def _random_states() -> list[int]:
    of_torch, of_numpy = devices.as_array(torch.get_rng_state()), np.random.get_state(legacy=False)
    return [hash(of_torch.tobytes()), hash(pickle.dumps(of_numpy)), hash(random.getstate()[1])]
