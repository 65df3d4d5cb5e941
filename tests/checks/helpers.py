import random

import numpy as np
import torch
from torch import nn


class Tamper(torch.autograd.Function):
    """The identity, with a backward pass of the test's choosing."""

    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.fault(gradient), None


class FaultyLinear(nn.Linear):
    """A linear layer whose weight's gradient passes through `fault`."""

    def __init__(self, inputs, outputs, fault):
        super().__init__(inputs, outputs)
        self.fault = fault

    def forward(self, x):
        return nn.functional.linear(x, Tamper.apply(self.weight, self.fault), self.bias)


def faulty_mlp(fault, width=4, activation=nn.Tanh):
    """The fault is in "2.weight"."""
    return nn.Sequential(
        nn.Linear(3, width),
        activation(),
        FaultyLinear(width, width, fault),
        activation(),
        nn.Linear(width, 2),
    )


def off_at(index, amount):
    def fault(gradient):
        gradient = gradient.clone()
        gradient[index] += amount
        return gradient

    return fault


def squares(model, x):
    return model(x).square().sum()


def fingerprint(*modules):
    """All that a check must leave alone, in a form that compares with ==."""

    def describe(value):
        if isinstance(value, torch.Tensor):
            gradient = describe(value.grad) if value.is_leaf else None
            facts = value.data_ptr(), value._version, value.dtype, value.requires_grad
            return id(value), facts, value.tolist(), gradient
        if isinstance(value, dict):
            return id(value), [(key, describe(item)) for key, item in value.items()]
        if isinstance(value, list):
            return id(value), [describe(item) for item in value]
        if isinstance(value, nn.Module):
            return id(value), type(value), describe(vars(value))
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        return repr(value)

    numpy_state = np.random.get_state()
    return (
        [describe(module) for module in modules],
        torch.get_rng_state().tolist(),
        random.getstate(),
        (numpy_state[1].tolist(), numpy_state[2]),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.ones(1).float().dtype,
    )
