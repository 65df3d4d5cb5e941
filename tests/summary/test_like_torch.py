"""The same calls on torch's writer and on ours, with tensorboard's reader as the reference."""

import inspect
import io
import json
import wave
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import (
    STORE_EVERYTHING_SIZE_GUIDANCE,
    EventAccumulator,
)
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray
from torch.utils import tensorboard
from torch.utils.tensorboard import summary
from torch.utils.tensorboard._utils import _prepare_video

import nbmonitor
from nbmonitor.summary import SummaryWriter


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def events(folder="theirs"):
    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def both(write):
    for folder, kind in (("theirs", tensorboard.SummaryWriter), ("ours", SummaryWriter)):
        with kind(folder) as writer:
            write(writer)
    return events(), nbmonitor.open_run("ours/nbmonitor.h5")


def assert_same_images(theirs, ours):
    assert sorted(theirs.Tags()["images"]) == ours.media_names != []
    for tag in ours.media_names:
        expected = {event.step: event.encoded_image_string for event in theirs.Images(tag)}
        assert list(ours.media(tag)) == sorted(expected)
        for step, data in expected.items():
            picture = PIL.Image.open(io.BytesIO(data))
            np.testing.assert_array_equal(ours.media(tag)[step], picture, tag)


def test_every_method_and_attribute_is_there():
    def parameters(method):
        found = inspect.signature(method).parameters.values()
        return [(each.name, each.default) for each in found if each.kind != each.KEYWORD_ONLY]

    for name, method in inspect.getmembers(tensorboard.SummaryWriter, inspect.isfunction):
        if name != "_encode":
            assert parameters(getattr(SummaryWriter, name)) == parameters(method), name
    with (
        tensorboard.SummaryWriter("a", "", None, 3) as theirs,
        SummaryWriter("a", "", None, 3) as w,
    ):
        for name in set(vars(theirs)) - {"file_writer", "all_writers"}:
            assert getattr(w, name) == getattr(theirs, name), name
        assert w.file_writer.get_logdir() == theirs.file_writer.get_logdir()
        assert list(w.all_writers) == list(theirs.all_writers)


def test_scalars():
    values = [1, 0.5, True, np.float16(2), np.ones((1, 1)), torch.tensor([3.0], requires_grad=True)]

    def write(writer):
        for step, value in zip([5, 2, np.int64(9), torch.tensor(7), 5, None], values, strict=True):
            writer.add_scalar("a b/c", value, step)
        writer.add_scalar("exact", 0.1, 3, new_style=True, double_precision=True)
        writer.add_scalars("pair", {"x": 1.5, "y": torch.tensor(2.5)}, 4)

    theirs, ours = both(write)
    assert ours.series("a b/c").to_dict() == {e.step: e.value for e in theirs.Scalars("a b/c")}
    assert ours.series("exact")[3] == make_ndarray(theirs.Tensors("exact")[0].tensor_proto)
    for key in "xy":
        (event,) = events(f"theirs/pair_{key}").Scalars("pair")
        assert ours.series(f"pair/{key}").to_dict() == {event.step: event.value}


def test_images():
    def write(writer):
        writer.add_image("float", random(3, 5, 6) * 3 - 1, 2)
        writer.add_image("float", random(3, 9, 9).double().requires_grad_(), 1)
        writer.add_image("bfloat16", random(3, 5, 6).bfloat16())
        writer.add_image("half", random(1, 5, 6).half())
        writer.add_image("bytes", (random(5, 6, 4) * 255).byte().numpy(), dataformats="HWC")
        writer.add_image("alpha", random(2, 5, 6))
        writer.add_image("mask", random(5, 6) > 0.5, dataformats="WH")
        writer.add_image("classes", (random(5, 6) * 4).long(), dataformats="hw")
        writer.add_images("grey", random(3, 1, 5, 6))
        writer.add_images("many", random(5, 70, 6, 3), 4, dataformats="HNWC")
        boxes = torch.tensor([[2.5, 3, 30, 25], [10, 12, 45.2, 50]])
        writer.add_image_with_boxes("boxes", random(3, 40, 40), boxes, labels=["cat", "Dog"])
        writer.add_image_with_boxes("boxes", random(1, 40, 40), boxes.long(), 1, rescale=1.5)
        writer.add_image_with_boxes("boxes", random(3, 9, 9), torch.zeros(0, 4), 2, labels="a")

    assert_same_images(*both(write))


def test_figures():
    def figure(slope):
        made, axes = plt.subplots(figsize=(1.5, 1))
        axes.plot([0, slope])
        return made

    def write(writer):
        kept = figure(3)
        writer.add_figure("one", figure(1), 1)
        writer.add_figure("two", [figure(1), figure(-2)])
        writer.add_figure("kept", kept, close=False)
        assert plt.get_fignums() == [kept.number]
        plt.close(kept)

    plt.close("all")
    assert_same_images(*both(write))


def test_histograms():
    values = random(40, 30) * 5 - 1
    cases = [
        (values, {}),
        (values.half(), {"max_bins": 30}),
        (values, {"bins": 10, "max_bins": 3}),
        (values.numpy(), {"bins": "auto"}),
        (values, {"bins": [-5, -4, 0, 0.5, 2]}),
        ((values * 9).long(), {"bins": 7}),
        (torch.zeros(3), {}),
        (2.5, {}),
    ]

    def write(writer):
        for step, (data, options) in enumerate(cases):
            writer.add_histogram("h", data, step, **options)
        counts, edges = np.histogram(values.double(), 5)
        totals = (values.min(), values.max(), 1200, values.sum(), values.square().sum())
        writer.add_histogram_raw("raw", *totals, edges[1:].tolist(), counts.tolist())
        writer.add_histogram_raw("open", -1, 3, 5, 0, 0, [0, np.finfo(float).max], [2, 3])

    theirs, ours = both(write)
    assert len(theirs.Histograms("h")) == len(cases)
    for event in theirs.Histograms("h"):
        found, expected = ours.media("h")[event.step], event.histogram_value
        assert found.edges.tolist() == expected.bucket_limit
        # An empty first bin is how torch gives the left edge.
        assert [0, *found.counts] == expected.bucket
    found, expected = ours.media("raw")[0], theirs.Histograms("raw")[0].histogram_value
    assert found.edges.tolist() == [expected.min, *expected.bucket_limit]
    assert found.counts.tolist() == expected.bucket
    assert ours.media("open")[0].edges.tolist() == [-1, 0, 3]


def test_sound_and_text_under_one_tag():
    def write(writer):
        writer.add_audio("speech", random(1, 500) * 3 - 1.5, 2, sample_rate=8000)
        writer.add_text("speech", "**é** <b>", 2)

    theirs, ours = both(write)
    with wave.open(io.BytesIO(theirs.Audio("speech")[0].encoded_audio_string)) as file:
        expected = np.frombuffer(file.readframes(500), "<i2")
    sound = ours.media("speech")[2]
    np.testing.assert_array_equal(np.rint(sound.samples * 32767), expected)
    assert sound.sample_rate == 8000
    (text,) = theirs.Tensors("speech/text_summary")[0].tensor_proto.string_val
    assert ours.media("speech/text")[2] == text.decode()


def test_curves_tensors_and_meshes():
    labels, scores = random(20, 10) > 0.4, random(10, 20).T * 1.1

    def write(writer):
        writer.add_pr_curve("pr", labels, scores, 0)
        writer.add_pr_curve("pr", labels.numpy(), scores.numpy(), 1, 500, random(10).numpy())
        writer.add_pr_curve("pr", labels.long(), labels.float(), 2, num_thresholds=5)
        writer.add_pr_curve_raw("pr", *random(6, 4).numpy(), 3, 4)
        writer.add_tensor("tensor", random(2, 3).double(), 1)
        faces = torch.tensor([[[0, 1, 2]]])
        writer.add_mesh("mesh", random(1, 3, 3), faces=faces, config_dict={"a": 1}, global_step=2)

    theirs, ours = both(write)
    for event in theirs.Tensors("pr"):
        table = ours.media("pr")[event.step]
        assert table["threshold"].iloc[[0, -1]].tolist() == [0, 1]
        np.testing.assert_allclose(table.iloc[:, 1:].T, make_ndarray(event.tensor_proto), 1e-6)
    mesh = ours.media("mesh")[2]
    assert json.loads(str(mesh["config_dict"])) == {"a": 1}
    for tag, found in [
        ("tensor", ours.media("tensor")[1]["tensor"]),
        ("mesh_VERTEX", mesh["vertices"]),
        ("mesh_FACE", mesh["faces"]),
    ]:
        np.testing.assert_array_equal(found, make_ndarray(theirs.Tensors(tag)[0].tensor_proto))


def test_embeddings():
    def write(writer):
        writer.add_embedding(random(2, 3), ["a", "b"], random(2, 3, 4, 4), 1)
        writer.add_embedding(random(2, 3), [[1, "x"], [2, "y"]], metadata_header=["n", "s"])

    embeddings = both(write)[1].media("default")
    first, second = Path("theirs/00001/default"), Path("theirs/00000/default")
    np.testing.assert_allclose(embeddings[1]["mat"], np.loadtxt(first / "tensors.tsv"), 1e-6)
    assert embeddings[1]["metadata"].tolist() == (first / "metadata.tsv").read_text().split()
    np.testing.assert_array_equal(embeddings[1]["label_img"], random(2, 3, 4, 4))
    table = [embeddings[0]["metadata_header"], *embeddings[0]["metadata"]]
    np.testing.assert_array_equal(table, np.loadtxt(second / "metadata.tsv", str))


def test_each_trial_of_a_sweep_is_a_run():
    def write(writer):
        for i in range(3):
            writer.add_hparams({"lr": 0.5 * i, "kind": "sgd"}, {"hparam/accuracy": 10 * i})

    both(write)
    expected = {}
    for folder in filter(Path.is_dir, Path("theirs").iterdir()):
        content = events(folder).PluginTagToContent("hparams")["_hparams_/session_start_info"]
        settings = HParamsPluginData.FromString(content).session_start_info.hparams
        expected[settings["lr"].number_value] = events(folder).Scalars("hparam/accuracy")[0].value
    runs = [nbmonitor.open_run(path) for path in Path("ours").rglob("*.h5")]
    assert len(runs) == 3
    assert {run.info["config"]["lr"]: run.series("hparam/accuracy")[0] for run in runs} == expected


@pytest.mark.parametrize("count", [1, 3, 9])
def test_videos_are_laid_out_as_torch_does(count):
    # Without moviepy torch writes no video, so its frames are the reference.
    clips = random(count, 4, 3, 5, 6)
    with SummaryWriter("ours") as writer:
        writer.add_video("video", clips, 1, fps=8)
    found = nbmonitor.open_run("ours/nbmonitor.h5").media("video")[1]
    expected = _prepare_video(clips.numpy()).astype(np.float32) * 255
    np.testing.assert_array_equal(found.frames, expected.astype(np.uint8))
    assert found.fps == 8


def test_messages_given_to_the_file_writer():
    def write(writer):
        for message in (
            *summary.hparams({"lr": 0.5, "kind": "sgd"}, {"loss": 0}),
            summary.scalar("loss", 1.5),
            summary.scalar("new", 2.5, new_style=True),
            summary.image("image", random(3, 5, 6), dataformats="CHW"),
            summary.text("text", "words"),
            summary.audio("sound", random(9)),
            summary.histogram("histogram", random(9), 3),
            summary.tensor_proto("other", random(2)),
        ):
            writer._get_file_writer().add_summary(message, 4)

    theirs, ours = both(write)
    assert ours.info["config"] == {"lr": 0.5, "kind": "sgd"}
    assert (ours.series("loss")[4], ours.series("new")[4]) == (1.5, 2.5)
    picture = PIL.Image.open(io.BytesIO(theirs.Images("image")[0].encoded_image_string))
    np.testing.assert_array_equal(ours.media("image")[4], picture)
    assert ours.media("text")[4] == "words"
    assert len(ours.media("sound")[4].samples) == ours.media("histogram")[4].counts.sum() == 9
    assert b"other" in ours.media("other")[4]["tensor"].tobytes()
