"""DeepSpeed's optimizers and partitions, in terms of the model's own parameters.

Under ZeRO or half precision, the real optimizer holds float32 copies of the parameters: flattened,
split between the ranks, and stepped one group at a time. Nothing here makes a collective.
"""

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from nbmonitor.torch_utils import internals

# Where each kind of wrapper keeps the model's parameters, by group.
_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")
_PARTITIONED = ("DeepSpeedZeroOptimizer", "BF16_Optimizer", "DeepSpeedZeroOptimizer_Stage3")
_WHOLE = ("FP16_Optimizer", "FP16_UnfusedOptimizer")


def is_engine(model: object) -> bool:
    """Whether `deepspeed.initialize` has made this. It holds the user's model as `module`."""
    return isinstance(model, _class("runtime.engine", "DeepSpeedEngine"))


def is_placeholder(parameter: Tensor) -> bool:
    """Whether stage 3 has left this empty, except while its layer runs."""
    return hasattr(parameter, "ds_shape")


def is_part(tensor: Tensor) -> bool:
    """Whether this is one rank's values of a tensor, of which no other rank has any."""
    return hasattr(tensor, "is_rank_part")


def own_values(parameter: Any, ranks: int) -> Tensor:
    """This rank's part of a placeholder's values, if so many `ranks` have the rest."""
    stored = parameter.ds_tensor
    if stored.final_location == "nvme" or stored.dtype != parameter.dtype:
        raise RuntimeError("DeepSpeed keeps the parameters on a disk, or quantized")
    return _part(_without_padding(parameter, stored.detach(), ranks))


class DeepSpeedOptimizer(Optimizer):
    """Stands for one of DeepSpeed's wrappers. Its groups hold the model's parameters."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper, self.state = wrapper, wrapper.optimizer.state
        # During a step, the inner optimizer's list has only the group whose turn it is.
        self._groups: list[dict[str, Any]] | None = None
        # The arguments of the inner optimizer's step, while that is about to begin.
        self._arguments: dict[str, Any] | None = None
        self._has_begun = False
        self._last_loss_scale: float | None = 1.0

    @staticmethod
    def of(wrapper: Any) -> "DeepSpeedOptimizer | None":
        """None for any other object."""
        is_known = issubclass(type(wrapper), _wrapper_class()) and any(
            map(vars(wrapper).get, _GROUPS)
        )
        return DeepSpeedOptimizer(wrapper) if is_known else None

    @staticmethod
    def stepping() -> "DeepSpeedOptimizer | None":
        """The one whose step is under way."""
        kind = _wrapper_class()
        return DeepSpeedOptimizer.of(internals.calling_instance(kind, "step")) if kind else None

    @staticmethod
    def existing() -> Iterator["DeepSpeedOptimizer"]:
        """All in the process, since a model does not know its engine."""
        objects = gc.get_objects() if (kind := _wrapper_class()) else ()
        wrappers = [each for each in objects if issubclass(type(each), kind)]
        return filter(None, map(DeepSpeedOptimizer.of, wrappers))

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The inner optimizer's settings as they are now."""
        groups = self._groups or self.wrapper.optimizer.param_groups
        held: list[list[Tensor]] = [[] for _ in groups]
        for index, members in self._members():
            if index < len(held):
                held[index] += members
        return [{**group, "params": each} for group, each in zip(groups, held, strict=True)]

    @property
    def grad_scale(self) -> Any:
        """What the inner optimizer will divide the gradients by, as a fused one has it."""
        given = (self._arguments or {}).get("grad_scale")
        return internals.fused_step_scaling(self.wrapper.optimizer)[0] if given is None else given

    @property
    def found_inf(self) -> Tensor | None:
        """Whether a fused inner optimizer is to skip its step."""
        return internals.fused_step_scaling(self.wrapper.optimizer)[1]

    @property
    def shows_parts(self) -> bool:
        """Whether `gradients` now gives only this rank's parts."""
        return self._arguments is not None and type(self.wrapper).__name__ in _PARTITIONED

    def loss_scale(self, *, has_stepped: bool) -> float | None:
        """What DeepSpeed has multiplied the open step's loss by. Its step chooses the next."""
        current = float(getattr(self.wrapper, "loss_scale", None) or 1.0)
        scale = self._last_loss_scale if has_stepped else current
        # Without ZeRO, version 0.20 has a scale that its `backward` does not apply.
        return scale if scale == 1 or type(self.wrapper).__name__ in _PARTITIONED else None

    def follow(
        self, first: Callable[[], object], further: Callable[[], None], end: Callable[[], None]
    ) -> Callable[[], None]:
        """Call these before a step's first and further groups, and when the model has its update.

        A step that overflows calls none. Returns a function that undoes this.
        """
        wrapper, original = self.wrapper, self.wrapper.step

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            self._groups, self._has_begun = wrapper.optimizer.param_groups, False
            scale = self.loss_scale(has_stepped=False)
            try:
                result = original(*args, **kwargs)
            finally:
                self._groups = None
            if self._has_begun:
                self._last_loss_scale = scale
                end()
            return result

        def before_group(_: Optimizer, __: object, kwargs: dict[str, Any]) -> None:
            if self._groups is not None and internals.stepping_optimizers().count(_) == 1:
                has_begun, self._has_begun, self._arguments = self._has_begun, True, kwargs
                try:
                    (further if has_begun else first)()
                finally:
                    self._arguments = None

        def undo() -> None:
            handle.remove()
            if vars(wrapper).get("step") is step:
                wrapper.step = original

        handle = wrapper.optimizer.register_step_pre_hook(before_group)
        wrapper.step = step
        return undo

    def gradients(self, ranks: int) -> dict[int, Tensor]:
        """By the parameter's id, those that are about to be applied: unscaled, summed and clipped.

        Where it `shows_parts`, so many `ranks` have the rest.
        """
        if self._arguments is None:
            return {}
        wrapper, kind = self.wrapper, type(self.wrapper).__name__
        if kind not in _PARTITIONED + _WHOLE or self._arguments.keys() - {"grad_scale"}:
            raise RuntimeError(f"DeepSpeed's {kind} does not show the gradients that it applies")
        stepped = wrapper.optimizer.param_groups
        found: dict[int, Tensor] = {}
        for place, (index, members) in enumerate(self._members()):
            group = (self._groups or stepped)[index]
            if not (any(group is each for each in stepped) and group["params"] and members):
                continue
            if any(getattr(each, "use_muon", False) for each in members):
                raise RuntimeError("DeepSpeed's Muon overwrites the gradients before the step")
            copies = group["params"]
            if kind == "FP16_UnfusedOptimizer":
                gradients = [each.grad for each in copies]
            elif kind == "FP16_Optimizer":
                gradients = copies[0].grad.split([each.numel() for each in members])
            elif not is_placeholder(members[0]):
                gradients = [_fragment(each, copies[0].grad, ranks) for each in members]
            elif copies[0] is wrapper.fp32_partitioned_groups_flat[place]:
                gradients = list(_partitions(wrapper, members, copies[0].grad, ranks))
            else:
                continue
            found.update(zip(map(id, members), gradients, strict=True))
        return found

    def _members(self) -> Iterator[tuple[int, list[Any]]]:
        """The parameters behind each flat copy, with their group's index. Stage 3 splits groups."""
        groups = next(filter(None, map(vars(self.wrapper).get, _GROUPS)), ())
        indices = vars(self.wrapper).get("sub_group_to_group_id", range(len(groups)))
        return ((indices[place], members) for place, members in enumerate(groups))


def _class(module: str, name: str) -> Any:
    """A class of DeepSpeed's if that is loaded, and otherwise no class."""
    return getattr(sys.modules.get(f"deepspeed.{module}"), name, ())


def _wrapper_class() -> Any:
    return _class("runtime.base_optimizer", "DeepSpeedOptimizer")


def _fragment(parameter: Tensor, flat: Tensor, ranks: int) -> Tensor:
    """Before stage 3, a group is laid end to end and then cut, so a rank may have none of one."""
    mapping, group = internals.deepspeed_fragment(parameter)
    _check_spread(group, ranks)
    address = mapping and mapping.hp_fragment_address
    return _part(flat.narrow(0, address.start, address.numel) if address else flat[:0])


def _partitions(wrapper: Any, members: list[Any], flat: Tensor, ranks: int) -> Iterator[Tensor]:
    for parameter in members:
        _, start, size = wrapper.grad_position[wrapper.get_param_id(parameter)]
        yield _part(_without_padding(parameter, flat.narrow(0, start, size), ranks))


def _without_padding(parameter: Any, partition: Tensor, ranks: int) -> Tensor:
    """Stage 3 cuts each parameter into equal parts, and fills up the last ones."""
    _check_spread(parameter.ds_process_group, ranks)
    start = dist.get_rank(parameter.ds_process_group) * len(partition)
    return partition[: max(parameter.ds_numel - start, 0)]


def _check_spread(group: Any, ranks: int) -> None:
    if (size := dist.get_world_size(group)) != ranks:
        raise RuntimeError(f"DeepSpeed has split them between {size} ranks, but {ranks} watch")


def _part(view: Any) -> Tensor:
    view.is_rank_part = True
    return view  # type: ignore[no-any-return]
