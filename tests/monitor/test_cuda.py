import contextlib
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from nbmonitor import Every, Listener, MonitorWarning, check_gradients, open_run
from nbmonitor.schema import BASE_STATISTICS
from nbmonitor.stats.summary import summarise
from tests import reference
from tests.metrics.passes import classified, evaluated
from tests.monitor import planted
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
        reference.assert_statistics(
            dict(zip(BASE_STATISTICS, values, strict=True)), tensor, in_float32=True
        )
        assert counts.tolist() == reference.histogram(tensor, 50)[0].tolist()


def test_ordinary_steps_never_wait_for_the_stream_and_record_the_true_values():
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


def keep_the_device_busy():
    torch.cuda._sleep(100_000_000)


def test_the_wait_before_an_update_leaves_backward_queued():
    (model, optimizer, data), was_idle = on_gpu(20), []
    model[0].weight.register_hook(lambda _: keep_the_device_busy())
    with watch(model, optimizer, every=Every(tensors=1000)) as monitor:
        for x, y in data:
            monitor.step(update(model, optimizer, x, y)[0])
            was_idle.append(torch.cuda.current_stream().query())
    assert not any(was_idle[10:])
    last = [each.grad.norm().item() for each in model.parameters()]
    assert monitor.run.layers("gradient_norm").loc[20].tolist() == pytest.approx(last, rel=1e-5)


@pytest.mark.parametrize("fault", ["input", "forward", "loss"])
def test_a_nan_in_the_forward_pass_has_its_origin(fault):
    states = []
    for watched in (False, True):
        net = planted.Branches().cuda()
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        with watch(net, optimizer) if watched else contextlib.nullcontext() as monitor:
            for step in range(1, planted.STEP + 2):
                batch = (each.cuda() for each in planted.batch_of(step))
                with torch.autocast("cuda", torch.bfloat16):
                    loss = planted.loss_with(
                        fault if step == planted.STEP else None, net, net, *batch
                    )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if monitor:
                    monitor.step(loss)
        states.append(torch.cuda.get_rng_state())
    planted.assert_origin(monitor.run, fault)
    assert torch.equal(*states)


def test_a_listener_reads_the_loss_only_once_it_has_arrived():
    class Reader(Listener):
        def on_step_end(self, event):
            heard.append(event.losses["total"])

    model, heard = on_gpu(0)[0], []
    with watch(model, listeners=[Reader()], tensors=()) as monitor:
        for step in range(1, 6):
            keep_the_device_busy()
            monitor.observe(torch.full((), float(step), device="cuda"))
            monitor.log({"note": 1.0})
            monitor.step()
    assert heard == [1, 2, 3, 4, 5]


def test_a_loaders_copy_to_a_busy_device_is_no_wait_for_data():
    with watch(on_gpu(0)[0], tensors=()) as monitor:
        for _ in monitor.batches(x.cuda() for x, _ in batches(20)):
            keep_the_device_busy()
            monitor.step(1.0)
    assert monitor.run.series("system/data_wait_fraction").iloc[-1] < 0.25


def train_from_a_graph(every, warm_up):
    model, _, data = on_gpu(100)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    x, y = (part.clone() for part in data[0])
    graph, side, losses = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    with watch(model, optimizer, every=every) if every else contextlib.nullcontext() as monitor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                losses.append(update(model, optimizer, x, y)[0].item())
                if monitor and warm_up == "recorded":
                    monitor.step(losses[-1])
        torch.cuda.current_stream().wait_stream(side)
        losses = losses if warm_up == "recorded" else []
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            loss, logits = update(model, optimizer, x, y)
            # Long enough for the writer's thread to look for the warm-up's losses.
            time.sleep(1.5)
        for inputs, targets in data:
            x.copy_(inputs)
            y.copy_(targets)
            graph.replay()
            if monitor:
                monitor.step(loss, outputs=logits, targets=y)
            losses.append(loss.item())
    return monitor, losses, [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("warm_up", ["recorded", "unrecorded"])
@pytest.mark.parametrize("every", [Every(), Every(tensors=1)], ids=["default", "every step"])
def test_a_step_can_be_captured_in_a_cuda_graph(every, warm_up):
    _, losses, weights = train_from_a_graph(None, warm_up)
    monitor, _, watched_weights = train_from_a_graph(every, warm_up)
    assert watched_weights == weights
    assert monitor.run.series("loss/total").tolist() == losses
    assert [gap for gap in monitor.run.gaps if "CUDA graph" in gap["reason"]]
    assert not monitor.findings


DEVICE_ERROR = """
import torch
from tests.monitor.helpers import classifier, watch

with watch(classifier()[0].cuda(), tensors=()) as monitor:
    losses, wrong = torch.arange(1.0, 11.0, device="cuda"), torch.tensor([99], device="cuda")
    for step, loss in enumerate(losses, 1):
        if step == 6:
            monitor.flush()
            torch.cuda._sleep(500_000_000)
            losses[wrong]
        monitor.step(loss)
    torch.cuda.synchronize()
"""


def test_losses_that_a_device_error_kept_from_arriving_are_not_made_up():
    code = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n{DEVICE_ERROR}"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "device-side assert" in ended.stderr
    run = open_run("run.h5")
    assert run.series("loss/total").to_dict() == {step: step for step in range(1, 6)}
    assert run.status == "failed"
    assert [gap for gap in run.gaps if "device-side assert" in gap["reason"]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_in_deterministic_mode_gives_the_true_gradients(dtype, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    model, optimizer, data = on_gpu(3)
    scaler, gradients = torch.amp.GradScaler(init_scale=256), []
    torch.use_deterministic_algorithms(True)
    try:
        with watch(model, optimizer, every=Every(tensors=1)) as monitor:
            for x, y in data:
                with torch.autocast("cuda", dtype):
                    logits = model(x)
                    loss = F.cross_entropy(logits, y)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                gradients.append(model[0].weight.grad / 256)
                scaler.step(optimizer)
                scaler.update()
                monitor.step(loss, outputs=logits, targets=y)
    finally:
        torch.use_deterministic_algorithms(False)
    for step, gradient in enumerate(gradients, 1):
        reference.assert_statistics(monitor.run.stats("gradients", "0.weight").loc[step], gradient)
    assert not monitor.run.gaps


def test_branches_on_two_streams_keep_their_own_statistics():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 4096) for name in "ab"}).cuda()
    x, streams, outputs = torch.randn(2048, 64).cuda(), [torch.cuda.Stream() for _ in "ab"], {}
    with watch(model, tensors=["activations"], every=Every(tensors=1)) as monitor:
        for _ in range(2):
            torch.cuda.synchronize()
            for (name, layer), stream, scale in zip(model.items(), streams, (1, 50), strict=True):
                with torch.cuda.stream(stream):
                    keep_the_device_busy()
                    outputs[name] = layer(x * scale)
            for stream in streams:
                torch.cuda.current_stream().wait_stream(stream)
            monitor.step(1.0)
    for name, output in outputs.items():
        reference.assert_statistics(monitor.run.stats("activations", name).loc[2], output)


def test_the_gradient_check_passes_a_correct_model():
    model, _, [(x, y)] = on_gpu(1)
    assert check_gradients(model, lambda net: F.cross_entropy(net(x), y)).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pass_has_the_hosts_metrics_and_hardest_examples(dtype):
    logits, targets = classified(3000, 10)
    names, found = ["auroc", "average_precision", "top_3", "iou", "perplexity"], []
    for device in ("cpu", "cuda"):
        run = evaluated(logits.to(device, dtype), targets.to(device), metrics=names)
        values = [run.series(f"validation/{name}").item() for name in names]
        found.append([*values, *run.hardest().loss])
        assert not run.gaps
    assert found[1] == pytest.approx(found[0], rel=1e-5)
