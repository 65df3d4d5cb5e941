"""The wait for data next to a simulated GPU."""

import pytest
import torch

from nbmonitor import Every
from tests.monitor.helpers import classifier, watch
from tests.simulated_gpu import Clock, pretend_device, simulate_gpu


@pytest.mark.parametrize(
    ("loading", "copies", "wait"),
    [(0.02, True, 0), (0.02, False, 0), (0.15, True, 0.05), (0.4, True, 0.3), (0.4, False, 0.3)],
)
def test_only_the_time_that_the_gpu_is_idle_is_a_wait_for_data(monkeypatch, loading, copies, wait):
    gpu = simulate_gpu(monkeypatch)

    def loader():
        for _ in range(40):
            Clock.now += loading
            if copies:
                gpu.synchronize()
            yield torch.zeros(8, 6)

    began = Clock.now
    with watch(classifier()[0], tensors=(), every=Every(system=5)) as monitor:
        for _ in monitor.batches(loader()):
            gpu.launch(0.1)
            monitor.step(1.0)
    waits = monitor.run.series("system/data_wait_seconds")
    assert waits.loc[10:].tolist() == pytest.approx([wait] * 7, abs=1e-9)
    assert ("data_loading_bound" in [each.rule for each in monitor.findings]) == (loading == 0.4)
    # The monitor itself has not held the host up.
    assert copies or Clock.now - began == pytest.approx(40 * loading)


@pytest.mark.parametrize("batch_on", ["cpu", "meta"])
def test_a_copy_to_a_device_without_such_events_leaves_the_wait_unknown(monkeypatch, batch_on):
    pretend_device(monkeypatch, "meta")
    with watch(classifier()[0], tensors=()) as monitor:
        for _ in monitor.batches([{"x": torch.zeros(8, 6, device=batch_on)}] * 3):
            monitor.step(1.0)
    assert ("system/data_wait_seconds" in monitor.run.names) == (batch_on == "cpu")
    assert [gap["what"] for gap in monitor.run.gaps] == ["the wait for data"] * (batch_on != "cpu")
