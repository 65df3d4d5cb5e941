import pytest
import torch
import torch.nn.functional as F

from nbmonitor import Every, MonitorWarning
from nbmonitor.capture.stats import summarise
from nbmonitor.records import BASE_STATISTICS
from tests import reference
from tests.monitor.helpers import batches, classifier, update, watch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_gpu(count):
    model = classifier()[0].cuda()
    data = [(x.cuda(), y.cuda()) for x, y in batches(count)]
    return model, torch.optim.Adam(model.parameters(), fused=True), data


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_statistics_equal_numpy(dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(size).to("cuda", dtype) for size in (0, 1, 100, 100, 9_000_000)]
    tensors[2][:2] = torch.tensor([torch.nan, -torch.inf])
    summary = summarise(tensors, 50)
    for tensor, values, counts in zip(tensors, *summary, strict=True):
        reference.assert_statistics(dict(zip(BASE_STATISTICS, values, strict=True)), tensor)
        assert counts.tolist() == reference.histogram(tensor, 50)[0].tolist()


def test_ordinary_steps_never_wait_and_record_the_true_values():
    model, optimizer, data = on_gpu(30)
    scaler, losses = torch.amp.GradScaler(), []
    with watch(model, optimizer, every=Every(tensors=1000), scaler=scaler) as monitor:
        try:
            for x, y in data:
                logits = model(x)
                losses.append(F.cross_entropy(logits, y))
                optimizer.zero_grad()
                scaler.scale(losses[-1]).backward()
                scaler.step(optimizer)
                scaler.update()
                monitor.step(losses[-1], outputs=logits, targets=y)
                torch.cuda.set_sync_debug_mode("error")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    run = monitor.run
    assert run.series("loss/total").tolist() == [loss.item() for loss in losses]
    assert run.series("train/accuracy").index.tolist() == [1, 10, 20, 30]
    assert run.series("system/memory/cuda:0/allocated_bytes").min() > 0
    assert not run.gaps


def test_training_is_bit_identical():
    weights = []
    for watched in (False, True):
        model, optimizer, data = on_gpu(5)
        with watch(
            model if watched else classifier()[0], optimizer, every=Every(tensors=1)
        ) as monitor:
            for x, y in data:
                monitor.step(update(model, optimizer, x, y)[0])
        weights.append([parameter.tolist() for parameter in model.parameters()])
    assert weights[0] == weights[1]


def test_a_target_out_of_range_warns_and_leaves_the_device_usable():
    model, _, [(x, y)] = on_gpu(1)
    monitor = watch(model, every=Every(metrics=1))
    monitor.step(outputs=model(x), targets=y)
    with pytest.warns(MonitorWarning, match="outside"), monitor:
        monitor.step(outputs=model(x), targets=y + 7)
    assert model(x).isfinite().all()
