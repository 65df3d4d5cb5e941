"""A sample takes memory only where training can spare it, and may fail to get any."""

import gc
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from nbmonitor import Every, Listener
from nbmonitor.stats import parameters, torch_kernel, torch_kernel_cpu
from nbmonitor.torch_utils import internals, memory
from tests import reference
from tests.monitor.helpers import batches, classifier, update, watch

KINDS = "parameters", "gradients", "updates", "activations", "activation_gradients"


class OwnSGD(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.fixture
def copies(monkeypatch):
    """Room for the copy and the optimizer's step, but not for the model to run as well."""
    made, copy = [], internals.copies

    def noting(tensors):
        made.extend(map(weakref.ref, result := copy(tensors)))
        return result

    monkeypatch.setattr(internals, "copies", noting)
    monkeypatch.setattr(parameters, "_SMALL_COPY_BYTES", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1e5)
    monkeypatch.setattr(memory, "bytes_below_peak", lambda _: 1e5)
    return made


@pytest.mark.parametrize("how", ["two updates a step", "closure", "unknown optimizer's closure"])
def test_the_copy_is_never_there_while_a_model_that_needs_its_room_runs(copies, how):
    model, optimizer = classifier()
    optimizer = OwnSGD(model.parameters(), lr=0.1) if "unknown" in how else optimizer
    [(x, y)], before = batches(1), model[0].weight.detach().clone()

    def backward():
        assert not any(each() is not None for each in copies)
        F.cross_entropy(model(x), y).backward()

    with warnings.catch_warnings(), watch(model, optimizer, tensors="updates") as monitor:
        warnings.simplefilter("ignore")
        backward()
        optimizer.step(backward if "closure" in how else None)
        change = model[0].weight.double() - before.double()
        backward()
        monitor.step(1.0)
    if "unknown" in how:
        assert [gap["reason"][:16] for gap in monitor.run.gaps] == ["there is no room"]
    else:
        reference.assert_recorded(monitor.run, "updates", "0.weight", {1: change})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_lent", [False, True])
def test_large_copies_share_their_memory_unless_a_listener_gets_them(dtype, is_lent, monkeypatch):
    monkeypatch.setattr(parameters, "_HUGE_PAGE_BYTES", 0)
    (model, optimizer), [(x, y)], spare = classifier(), batches(1), []
    before = {name: each.detach().double() for name, each in model.to(dtype).named_parameters()}

    class Keeps(Listener):
        def on_update(self, event):
            spare.append(event.before.untyped_storage().nbytes() - event.before.nbytes)

    with watch(model, optimizer, listeners=[Keeps()] * is_lent) as monitor:
        monitor.step(update(model, optimizer, x.to(dtype), y)[0])
    assert spare == [0] * 4 * is_lent
    for name, each in model.named_parameters():
        reference.assert_recorded(monitor.run, "updates", name, {1: each.double() - before[name]})


class RunsOut(TorchFunctionMode):
    """The first of our operators at the line `place` finds no memory. It notes what they return."""

    def __init__(self, place):
        super().__init__()
        self.place, self.places, self.made = place, {}, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, frame = function(*args, **(kwargs or {})), sys._getframe(1)
        tensors = [r for r in (result if type(result) is list else [result]) if torch.is_tensor(r)]
        if not tensors or not frame.f_globals["__name__"].startswith("nbmonitor"):
            return result
        given = [each for each in (*args, *(kwargs or {}).values()) if torch.is_tensor(each)]
        if function.__name__ == "__get__" or any(map(shares_memory, given, tensors * len(given))):
            return result
        # The kernel's lines all fail alike.
        name = frame.f_globals["__name__"]
        while frame.f_globals["__name__"].startswith(("nbmonitor.stats.torch_kernel", "torch")):
            frame = frame.f_back
        place = name, frame.f_lineno, frame.f_back.f_lineno, owner_of(frame)
        self.places[place] = None
        if place == self.place:
            self.place = None
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.made += [weakref.ref(each) for each in tensors if each.numel() > 20]
        return result


def shares_memory(one, other):
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def owner_of(frame):
    while frame and not frame.f_globals["__name__"].startswith("nbmonitor.monitor"):
        frame = frame.f_back
    return frame and frame.f_code.co_name


class WantsUpdates(Listener):
    def on_update(self, event):
        pass


def sampled_with(mode, path):
    model, optimizer = classifier()
    options = {"every": Every(tensors=1000), "listeners": [WantsUpdates()]}
    with watch(model, optimizer, path, **options) as monitor:
        with mode:
            monitor.step(update(model, optimizer, *batches(1)[0])[0])
        assert not any(each() is not None for each in mode.made), path
    run = monitor.run
    rows = {
        (kind, name, statistic): value
        for kind in KINDS
        for name in run.tensor_names(kind)
        for statistic, value in run.stats(kind, name).loc[1].dropna().items()
    }
    return [each.tolist() for each in model.parameters()], rows, run.gaps


@pytest.mark.filterwarnings("ignore::nbmonitor.MonitorWarning")
def test_running_out_anywhere_in_a_sample_leaves_a_gap_and_no_memory_behind(monkeypatch):
    monkeypatch.setenv("NBMONITOR_KERNELS", "torch")
    monkeypatch.setattr(torch_kernel_cpu, "row", lambda *_: None)
    monkeypatch.setattr(torch_kernel, "BLOCK", 256)
    gc.disable()
    try:
        weights, rows, _ = sampled_with(plenty := RunsOut(None), "plenty.h5")
        assert len(plenty.places) > 5
        for number, place in enumerate(plenty.places):
            found_weights, found_rows, gaps = sampled_with(RunsOut(place), f"{number}.h5")
            assert found_weights == weights, place
            assert found_rows.items() <= rows.items(), place
            assert gaps or found_rows == rows, place
    finally:
        gc.enable()
