"""Quantized weights, in stand-ins and, where they are installed, in bitsandbytes and torchao."""

import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nbmonitor import Every
from tests import reference
from tests.monitor.helpers import train, watch

WEIGHT = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))


def around(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 64), *layers, nn.Linear(64, 3))


def trained(make):
    """The run of a model around the layers that `make` gives, which trains as if unwatched."""
    outcomes = []
    for watched in (False, True):
        model = around(*make())
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        given = (model, optimizer) if watched else (nn.Identity(), None)
        with watch(*given, f"{watched}.h5", every=Every(tensors=1)) as monitor:
            outcomes.append(train(monitor, model, optimizer, 3))
    assert outcomes[0] == outcomes[1]
    assert not monitor.findings
    return monitor.run


def assert_described(run, name, values):
    reference.assert_recorded(run, "parameters", name, {1: values, 3: values})
    [entry] = [each for each in run.info["model"]["parameters"] if each["name"] == name]
    assert (entry["shape"], entry["count"]) == ([64, 64], 4096)
    assert run.gaps == []


class FourBits(nn.Module):
    def __init__(self, storage):
        super().__init__()
        codes = (WEIGHT * 4 + 8).clamp(0, 15).to(torch.uint8).view(-1, 2)
        packed = (codes[:, 0] << 4 | codes[:, 1]).view(storage)[:, None]
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.weight.quant_state = types.SimpleNamespace(shape=WEIGHT.shape, quant_type="nf4")

    def forward(self, x):
        return F.linear(x, from_4_bits(self.weight, self.weight.quant_state))


def from_4_bits(packed, state):
    packed = packed.detach().view(torch.uint8).flatten()
    return (torch.stack([packed >> 4, packed & 15], 1).view(state.shape) - 8.0) / 32


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_4_bit_weights_are_described_by_their_values_one_at_a_time(monkeypatch, storage):
    alive = []

    def dequantize_4bit(packed, state):
        assert not any(each() is not None for each in alive)
        alive.append(weakref.ref(values := from_4_bits(packed, state)))
        return values

    functional = types.SimpleNamespace(dequantize_4bit=dequantize_4bit)
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", functional)
    run = trained(lambda: [FourBits(storage), FourBits(storage)])
    for name in ("1.weight", "2.weight"):
        assert_described(run, name, ((WEIGHT * 4 + 8).clamp(0, 15).floor() - 8) / 32)
    assert run.info["model"]["modules"][0]["parameter_count"] == 448 + 2 * 4096 + 195


class EightBits(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter((WEIGHT * 16).to(torch.int8), requires_grad=False)
        self.weight.SCB, self.state = None, types.SimpleNamespace(SCB=torch.full((64,), 127 / 128))

    def forward(self, x):
        return F.linear(x, self.weight / 128)


def test_8_bit_weights_are_described_by_their_values():
    assert_described(trained(lambda: [EightBits()]), "1.weight", (WEIGHT * 16).trunc() / 128)


class Packed(nn.Module):
    in_features = out_features = 64

    def __init__(self):
        super().__init__()
        self.qweight = nn.Parameter(torch.ones(8, 64, dtype=torch.int32), requires_grad=False)
        self.order = nn.Parameter(torch.arange(64), requires_grad=False)
        self.scales = nn.Buffer(torch.ones(64))

    def forward(self, x):
        return x[:, self.order]


def test_codes_that_cannot_be_decoded_are_counted_but_not_described():
    run = trained(lambda: [Packed()])
    assert "1.qweight" not in run.tensor_names("parameters")
    reference.assert_recorded(run, "parameters", "1.order", {1: torch.arange(64)})
    [gap] = run.gaps
    assert (gap["what"], "quantized int32" in gap["reason"]) == ("the values of 1.qweight", True)
    assert run.info["model"]["modules"][2]["parameter_count"] == 4096 + 64


def applied_weight(layer):
    return layer.train()(torch.eye(64)).detach().T


@pytest.mark.parametrize("kind", ["nf4", "fp4", "bfloat16 storage", "int8", "parametrized"])
def test_bitsandbytes(kind):
    bnb = pytest.importorskip("bitsandbytes")

    def make():
        if kind == "int8":
            layer = bnb.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False)
        elif kind == "parametrized":
            layer = nn.Linear(64, 64, bias=False)
        else:
            storage = torch.bfloat16 if "storage" in kind else torch.uint8
            layer = bnb.nn.Linear4bit(
                64, 64, False, quant_type="fp4" if kind == "fp4" else "nf4", quant_storage=storage
            )
        layer.weight.data = WEIGHT / 8
        if kind == "parametrized":
            pytest.importorskip("bitsandbytes.nn.parametrize").replace_parameter_4bit(
                layer, "weight"
            )
        return [layer.to("cpu")]

    run, name = (
        trained(make),
        "1.parametrizations.weight.original" if kind == "parametrized" else "1.weight",
    )
    expected = reference.statistics(applied_weight(*make()))
    assert run.stats("parameters", name).loc[3][[*expected]].to_dict() == pytest.approx(
        expected, rel=1e-3, abs=1e-6
    )
    assert run.info["model"]["modules"][0]["parameter_count"] == 448 + 4096 + 195
    assert run.gaps == []


@pytest.mark.parametrize("kind", ["int8", "float8", "nf4"])
def test_torchao(kind):
    ao = pytest.importorskip("torchao.quantization")

    def make():
        layer = nn.Linear(64, 64, bias=False).requires_grad_(False)
        layer.weight.data = WEIGHT / 8
        if kind == "nf4":
            layer.weight = nn.Parameter(ao.to_nf4(layer.weight, 64, 16), requires_grad=False)
        else:
            ao.quantize_(
                layer, (ao.Int8WeightOnlyConfig if kind == "int8" else ao.Float8WeightOnlyConfig)()
            )
        return [layer]

    run, expected = trained(make), reference.statistics(applied_weight(*make()))
    assert run.stats("parameters", "1.weight").loc[3][[*expected]].to_dict() == pytest.approx(
        expected, rel=1e-3, abs=1e-6
    )
    assert run.gaps == []
