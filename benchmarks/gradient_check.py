"""How long the checks take on big models: python -m benchmarks.gradient_check"""

import time

import torch
from torch import nn

from nbmonitor import check_gradients, check_model


def mean_square(model, x, target):
    return (model(x) - target).square().mean()


def size(model):
    parameters = list(model.parameters())
    return f"{sum(p.numel() for p in parameters):,} parameters in {len(parameters):,} tensors"


def time_gradient_check(name, model, x):
    target = torch.randn_like(model(x))
    start = time.process_time()
    report = check_gradients(model, mean_square, x, target, skip="input.1")
    seconds = time.process_time() - start
    print(f"check_gradients, {name}, {size(model)}: {seconds:.1f} s, passed={report.passed}")


def time_model_check():
    model = nn.Sequential(*(nn.Linear(450, 450) for _ in range(500)))
    optimizer = torch.optim.SGD(model.parameters())
    start = time.process_time()
    findings = check_model(model, optimizer)
    seconds = time.process_time() - start
    print(f"check_model, {size(model)}: {seconds:.2f} s, {len(findings)} findings")


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    hidden = [nn.Linear(784, 700), nn.ReLU(), nn.Linear(700, 700), nn.ReLU()]
    time_gradient_check("MLP", nn.Sequential(*hidden, nn.Linear(700, 10)), torch.randn(8, 784))
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    time_gradient_check("Transformer", nn.TransformerEncoder(layer, 5), torch.randn(2, 8, 128))
    time_model_check()


if __name__ == "__main__":
    main()
