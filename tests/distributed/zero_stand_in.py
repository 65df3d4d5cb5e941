"""What nbmonitor sees of DeepSpeed 0.20's ZeRO stages 2 and 3, under DeepSpeed's own names."""

import sys
import types
from itertools import chain

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class DeepSpeedOptimizer:
    loss_scale = 8.0

    def __init__(self, optimizer, clip):
        self.optimizer, self.clip = optimizer, clip
        self.groups = [group["params"] for group in optimizer.param_groups]

    def step(self):
        gradients = [[each.grad / self.loss_scale for each in group] for group in self.groups]
        for parameter in chain(*self.groups):
            parameter.grad = None
        for gradient in chain(*gradients):
            dist.all_reduce(gradient.div_(dist.get_world_size()))
        norm = nn.utils.get_total_norm([*chain(*gradients)])
        for index, (flat, group) in enumerate(zip(self.flats, gradients, strict=True)):
            flat.grad = self.partition(group) / max((norm + 1e-6) / self.clip, 1)
            self.step_group(index)
            flat.grad = None
        self.loss_scale *= 2


def own_part(values):
    padded = F.pad(values.detach().flatten(), (0, -values.numel() % dist.get_world_size()))
    return padded.chunk(dist.get_world_size())[dist.get_rank()].clone()


def whole(part):
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part.detach())
    return torch.cat(parts)


class DeepSpeedZeroOptimizer(DeepSpeedOptimizer):
    def __init__(self, optimizer, clip):
        super().__init__(optimizer, clip)
        self.bit16_groups, self.flats = self.groups, [*map(self.partition, self.groups)]
        for settings, group, flat in zip(
            optimizer.param_groups, self.groups, self.flats, strict=True
        ):
            settings["params"], offset = [flat], -dist.get_rank() * len(flat)
            for each in group:
                start, end = max(offset, 0), min(offset + each.numel(), len(flat))
                address = types.SimpleNamespace(start=start, numel=end - start)
                mapping = types.SimpleNamespace(hp_fragment_address=address)
                each._hp_mapping, each._dp_group = mapping if start < end else None, None
                offset += each.numel()

    def partition(self, tensors):
        return own_part(nn.utils.parameters_to_vector(tensors))

    def step_group(self, index):
        groups = self.optimizer.param_groups
        self.optimizer.param_groups = [groups[index]]
        self.optimizer.step()
        self.optimizer.param_groups = groups
        nn.utils.vector_to_parameters(whole(self.flats[index]), self.groups[index])


class DeepSpeedZeroOptimizer_Stage3(DeepSpeedOptimizer):
    get_param_id = id

    def __init__(self, optimizer, clip):
        super().__init__(optimizer, clip)
        self.fp16_groups, self.grad_position = self.groups, {}
        self.flats = self.fp32_partitioned_groups_flat = [*map(self.partition, self.groups)]
        for index, group in enumerate(self.groups):
            optimizer.param_groups[index]["params"], offset = [], 0
            for each in group:
                size = len(own_part(each))
                each.ds_tensor = self.flats[index][offset : offset + size]
                each.ds_tensor.final_location = each.ds_process_group = None
                each.ds_shape, each.ds_numel, each.data = each.shape, each.numel(), torch.empty(0)
                self.grad_position[id(each)] = index, offset, size
                offset += size

    def partition(self, tensors):
        return torch.cat([*map(own_part, tensors)])

    def step_group(self, index):
        for each in self.groups[index]:
            each.data = torch.empty(0)
        self.optimizer.param_groups[index]["params"] = [self.flats[index]]
        self.optimizer.step()
        self.optimizer.param_groups[index]["params"] = []


class DeepSpeedEngine(nn.Module):
    def __init__(self, module, optimizer):
        super().__init__()
        self.module, self.optimizer = module, optimizer

    def forward(self, x):
        for each in self.parameters():
            if hasattr(each, "ds_shape"):
                each.data = whole(each.ds_tensor)[: each.ds_numel].view(each.ds_shape)
        return self.module(x)

    def backward(self, loss):
        (loss * self.optimizer.loss_scale).backward()

    def step(self):
        self.optimizer.step()


def initialize(model, optimizer, config):
    for name in ("engine", "base_optimizer"):
        sys.modules[f"deepspeed.runtime.{name}"] = sys.modules[__name__]
    kinds = {2: DeepSpeedZeroOptimizer, 3: DeepSpeedZeroOptimizer_Stage3}
    wrapper = kinds[config["zero_optimization"]["stage"]](optimizer, config["gradient_clipping"])
    return DeepSpeedEngine(model, wrapper), wrapper, None, None
