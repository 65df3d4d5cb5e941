import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nbmonitor import check_gradients
from nbmonitor.checks.model import setup_findings
from tests.checks.helpers import squares


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))


def sgd(*parts):
    tensors = [p for part in parts for p in (part.parameters() if callable(part) else [part])]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own, about duplicates
        return torch.optim.SGD(tensors, lr=0.1)


def check(model, optimizer=None):
    return setup_findings({"": model}, {"": optimizer} if optimizer else {})


def verdicts(findings):
    return [(finding.rule, finding.severity, finding.subject) for finding in findings]


def holding(**attributes):
    model = mlp()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def frozen_backbone():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def aliased():
    model = mlp()
    model.stages = [model[0], {"tail": nn.Sequential(model[2], model[3])}, model[0].weight]
    return model


def masked():
    model = holding(fixed=nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False))
    model.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(3))
    model.register_buffer("best", torch.tensor(math.inf))
    return model


def on_meta():
    with torch.device("meta"):
        return mlp()


def part_of_a_parent():
    parent = nn.Sequential(mlp(), nn.Linear(2, 2))
    parent[0].parent = [parent]
    return parent[0]


def self_containing_list():
    loop = []
    loop += [loop] * 50
    return holding(loop=loop, vocabulary=dict.fromkeys(range(100_000)))


HEALTHY = {
    "plain": mlp,
    "frozen backbone": frozen_backbone,
    "tied": tied,
    "aliases": aliased,
    "masks": masked,
    "meta": on_meta,
    "parent": part_of_a_parent,
    "odd containers": self_containing_list,
    "stateless layers": lambda: holding(functions=[nn.ReLU(), nn.MSELoss()]),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()),
    "lstm": lambda: nn.utils.parametrizations.weight_norm(nn.LSTM(2, 2), "weight_hh_l0"),
    "empty": lambda: holding(nothing=nn.Parameter(torch.zeros(0))),
    "huge values": lambda: holding(big=nn.Parameter(torch.full((9,), 1e308, dtype=torch.float64))),
    "scripted": lambda: torch.jit.script(mlp()),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("build", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_set_up_has_no_findings(build):
    model = build()
    assert check(model) == []
    assert check(model, sgd(model)) == []
    assert check(model, sgd(*(p for p in model.parameters() if p.requires_grad))) == []


def test_parameters_left_out_of_the_optimizer_are_one_finding():
    model = mlp()
    [finding] = check(model, sgd(model[3]))
    assert (finding.rule, finding.severity, finding.step) == ("not_updating", "warning", 0)
    assert "0.weight, 0.bias, 1.weight, 1.bias." in finding.message


def test_a_long_list_of_names_is_cut():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(101)))
    [finding] = check(model, sgd(model[100]))
    assert "200 trainable parameters" in finding.message
    assert finding.message.endswith("5.bias and 188 more.")


def test_an_optimizer_of_the_previous_model_is_one_error():
    [finding] = check(mlp(), sgd(mlp()))
    assert (finding.rule, finding.severity) == ("not_updating", "error")
    assert "6 parameters that are not the model's" in finding.message
    assert "re-run" in finding.advice


def test_a_head_replaced_after_the_optimizer_is_named():
    model = mlp()
    optimizer = sgd(model)
    model[3] = nn.Linear(4, 7)
    [finding] = check(model, optimizer)
    assert (finding.rule, finding.subject) == ("not_updating", "3.weight")
    assert "[2, 4], [2]" in finding.message


@pytest.mark.parametrize("extra", [nn.Parameter(torch.tensor(1.0)), mlp()], ids=["weight", "model"])
def test_further_parameters_in_the_optimizer_are_a_note(extra):
    model = mlp()
    assert verdicts(check(model, sgd(model, extra))) == [("foreign_parameter", "note", None)]


def test_master_weights_are_a_note():
    master = mlp()
    findings = check(copy.deepcopy(master).bfloat16(), sgd(master))
    assert verdicts(findings) == [("foreign_parameter", "note", None)]


def test_a_wholly_frozen_optimizer_is_reported():
    model = mlp().requires_grad_(False)
    assert verdicts(check(model, sgd(model))) == [("not_updating", "warning", None)]
    assert check(model) == []


def test_a_parameter_listed_twice():
    model = tied()
    findings = check(model, sgd(model[0], model[1]))
    assert verdicts(findings) == [("duplicate_parameter", "warning", "0.weight")]


def test_several_models_and_optimizers():
    models = {"g": mlp(), "d": mlp()}
    both = sgd(*models.values())
    assert setup_findings(models, {name: sgd(model) for name, model in models.items()}) == []
    assert setup_findings(models, {"g": both, "d": both}) == []
    assert verdicts(setup_findings(models, {"g": sgd(models["g"])})) == [
        ("not_updating", "warning", "d.0.weight")
    ]
    assert verdicts(setup_findings(models, {"g": sgd(models["g"]), "all": both})) == [
        ("duplicate_parameter", "note", "g.0.weight")
    ]


@pytest.mark.parametrize(
    "container",
    [
        [nn.Linear(2, 2)],
        {"a": (nn.LazyLinear(2),)},
        [nn.Parameter(torch.ones(2))],
        [nn.Dropout()],
        {nn.BatchNorm1d(2, affine=False)},
    ],
)
def test_hidden_layers(container):
    model = nn.Sequential(holding(blocks=container))
    assert verdicts(check(model, sgd(model))) == [("hidden_layer", "warning", "0.blocks")]


def test_layers_hidden_on_purpose_are_a_note():
    model = holding(teacher=[mlp().requires_grad_(False)], by_hand=[nn.Linear(2, 2)])
    findings = check(model, sgd(model, model.by_hand[0]))
    assert verdicts(findings) == [("hidden_layer", "note", "teacher")]


FORMS = {
    "float32": lambda t: t,
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "float8": lambda t: t.to(torch.float8_e5m2),
    "transposed": torch.Tensor.t,
    "complex": lambda t: torch.complex(torch.ones_like(t), t).conj(),
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1.0])
def test_non_finite_values_in_any_form(form, value):
    values = torch.ones(40, 50)
    values[17, 23] = value
    findings = check(holding(odd=nn.Parameter(form(values))))
    assert verdicts(findings) == ([] if value == 1 else [("non_finite", "error", "odd")])


def test_non_finite_tensors_are_one_finding():
    model = mlp()
    model[1].running_var[0] = math.inf
    assert verdicts(check(model)) == [("non_finite", "warning", "1.running_var")]
    model[3].bias.data[1] = math.nan
    [finding] = check(model)
    assert finding.message.endswith("2 tensors: 3.bias, 1.running_var.")


def test_nothing_is_written_drawn_or_read_per_tensor(monkeypatch):
    operators, reads = [], []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operators.append(func)
            return func(*args, **(kwargs or {}))

    model = nn.Sequential(*(mlp() for _ in range(10)), mlp().half())
    model.append(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)))
    optimizer, tolist = sgd(model), torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: reads.append(t) or tolist(t))
    with Spy():
        assert check(model, optimizer) == []
    assert len(reads) == 1
    assert torch.ops.aten._local_scalar_dense.default not in operators
    assert not any(op._schema.is_mutable for op in operators)
    assert not any(torch.Tag.nondeterministic_seeded in op.tags for op in operators)


def test_compiled_models_have_plain_names():
    model = mlp()
    model[0] = torch.compile(model[0], backend="eager")
    compiled = torch.compile(model, backend="eager")
    assert check(compiled, sgd(compiled)) == []
    assert check(compiled, sgd(model[3]))[0].subject == "0.weight"


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_ddp_has_plain_names():
    model = nn.parallel.DistributedDataParallel(mlp())
    assert check(model, sgd(model)) == []
    assert check(model, sgd(model.module[3]))[0].subject == "0.weight"
    x = torch.randn(4, 3)
    assert check_gradients(model, squares, x, skip="0.weight")
    squares(model, x).backward()
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())


@pytest.mark.usefixtures("process_group")
def test_fsdp_before_and_after_an_evaluation_pass():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = mlp(), init_device_mesh("cpu", (1,))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = sgd(model)
    assert check(model, optimizer) == []
    with torch.no_grad():
        model(torch.ones(2, 3))
        assert check(model, optimizer) == []
        model[0].bias.to_local()[0] = math.nan
    assert verdicts(check(model, optimizer)) == [("non_finite", "error", "0.bias")]
