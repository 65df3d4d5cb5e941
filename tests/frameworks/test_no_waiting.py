"""On an ordinary step, the callbacks read no value that would be on a device, nor time its work."""

import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import nbmonitor
from nbmonitor import huggingface, lightning
from nbmonitor.torch_utils import devices
from tests.frameworks import huggingface_parts, lightning_parts
from tests.simulated_gpu import simulate_gpu

READS = {"item", "tolist", "numpy", "cpu", "equal", "__bool__", "__float__", "__int__"}
PACKAGE = str(Path(nbmonitor.__file__).parent)


class Reads(TorchFunctionMode, nbmonitor.Listener):
    """The steps at whose start or in whose course nbmonitor's own code read a tensor."""

    def __init__(self):
        super().__init__()
        self.step, self.steps = 1, set()

    def on_step_start(self, event):
        self.step = event.step

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS and sys._getframe(1).f_code.co_filename.startswith(PACKAGE):
            self.steps.add(self.step)
        return function(*args, **kwargs or {})


def with_lightning(options):
    class Logging(lightning_parts.Classifier):
        def training_step(self, batch, index):
            self.log("mean", batch[0].mean())
            return self.scored(batch)

    callback = lightning.MonitorCallback(**options)
    trainer = lightning_parts.trainer_with(callback, max_epochs=1, accumulate_grad_batches=2)
    trainer.fit(Logging(), lightning_parts.loader(128))
    return callback.run


def with_huggingface(options):
    callback = huggingface.MonitorCallback(**options)
    model, data = huggingface_parts.llama(), huggingface_parts.continued(128)
    settings = {"num_train_epochs": 1, "gradient_accumulation_steps": 2}
    huggingface_parts.trainer_with(model, data, callback, **settings).train()
    return callback.run


@pytest.mark.parametrize("train", [with_lightning, with_huggingface])
def test_only_the_first_and_last_steps_wait(train, monkeypatch):
    monkeypatch.setattr(devices, "on_host", lambda tensor: False)
    monkeypatch.setattr(devices.Transfers, "wait_is_due", lambda self, now: False)
    with Reads() as reads:
        every = nbmonitor.Every(tensors=0, metrics=1)
        run = train({"every": every, "listeners": [reads], "silence": "all"})
    assert reads.steps == {1, 8}
    assert len(run.series("loss/total")) == len(run.series("train/accuracy")) == 8


@pytest.mark.parametrize("train", [with_lightning, with_huggingface])
def test_a_loaders_wait_for_the_gpu_is_no_wait_for_data(train, monkeypatch):
    gpu, fetch = simulate_gpu(monkeypatch), torch.utils.data.dataloader._BaseDataLoaderIter.__next__

    class Work(nbmonitor.Listener):
        def on_step_start(self, event):
            gpu.launch(0.1)

    def fetch_and_copy(iterator):
        gpu.synchronize()
        return fetch(iterator)

    monkeypatch.setattr("torch.utils.data.dataloader._BaseDataLoaderIter.__next__", fetch_and_copy)
    run = train({"every": nbmonitor.Every(tensors=0, system=1), "listeners": [Work()]})
    assert run.series("system/run_seconds").iloc[-1] > 0.5
    assert set(run.series("system/data_wait_seconds")) == {0}
