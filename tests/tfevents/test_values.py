"""What the real writers wrote reads back as TensorBoard reads it."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tensorboardX
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.audio import metadata as audio_metadata
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.image import metadata as image_metadata
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils import tensorboard as torch_tensorboard

import nbmonitor
from tests.store.helpers import ROOT
from tests.tfevents.helpers import append, event, framed, points, reference, scalar

WRITERS = [torch_tensorboard.SummaryWriter, tensorboardX.SummaryWriter]


def tensor_event(tag, tensor, plugin="", step=0):
    metadata = {"plugin_data": {"plugin_name": plugin}} if plugin else None
    return event({"value": [{"tag": tag, "tensor": tensor, "metadata": metadata}]}, step)


def picture(array, kind="PNG", **options):
    PIL.Image.fromarray(array).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("writer_class", WRITERS)
def test_scalars_are_tensorboards(writer_class):
    random = np.random.default_rng(0)
    with writer_class("logs") as writer:
        for step in random.integers(-20, 200, 300).tolist():
            writer.add_scalar(random.choice(["a", "b/損失", "c" * 400]), random.normal(), step)
        for step, value in enumerate([0, np.nan, np.inf, -0.0]):
            writer.add_scalar("odd", value, step * 2**40, walltime=5.0 + step)
        for step in range(3) if writer_class is WRITERS[0] else ():
            writer.add_scalar("single", step / 3, step, new_style=True)
            writer.add_scalar("double", step / 3, step, new_style=True, double_precision=True)
    run, expected = nbmonitor.open_run("logs"), reference()
    assert run.names == sorted(expected)
    for name, logged in expected.items():
        latest = sorted({step: (step, time, float(value)) for step, time, value in logged}.values())
        steps, times, values = map(np.array, zip(*latest, strict=True))
        np.testing.assert_array_equal(run.series(name).index, steps)
        np.testing.assert_array_equal(run.series(name), values)
        np.testing.assert_array_equal(run._reader.times(name, steps), times)
        every = np.append(values, run.series(name, superseded=True))
        np.testing.assert_array_equal(np.sort(every), np.sort([each[2] for each in logged]))
    assert (run.path.name, run.info["last_step"], run.gaps) == ("logs", 3 * 2**40, [])


def log_everything(writer):
    random = np.random.default_rng(0)
    for step in range(2):
        writer.add_scalar("loss", step + 0.5, step)
        writer.add_scalars("main/x", {"a": step, "b/c": -step}, step)
        writer.add_image("image", random.integers(0, 256, (3, 4, 5), np.uint8), step)
        writer.add_text("note", f"<b>{step}</b>", step)
        writer.add_histogram("weights", random.normal(size=50), step)
        writer.add_histogram("even", random.normal(size=50), step, bins=5)
    writer.add_audio("sound", random.uniform(-1, 1, 100), sample_rate=8000)
    writer.add_pr_curve("curve", random.integers(0, 2, 30), random.random(30), num_thresholds=5)
    writer.add_mesh("mesh", torch.ones(1, 3, 3), faces=torch.tensor([[[0, 1, 2]]]))
    writer.add_tensor("tensor", torch.arange(6).reshape(2, 3))
    settings = {"lr": 0.1, "size": 32, "name": "x", "on": True, "api_key": "abcdef123456"}
    writer.add_hparams(settings, {"loss": 7, "accuracy": 0.5})
    writer.close()


def test_torchs_logs_read_as_our_writers():
    log_everything(torch_tensorboard.SummaryWriter("theirs"))
    log_everything(nbmonitor.SummaryWriter("ours"))
    theirs, ours = nbmonitor.open_run("theirs"), nbmonitor.open_run("ours")
    assert theirs.names == ["accuracy", "hparam/loss", "loss", "main/x/a", "main/x/b/c"]
    assert theirs._reader.schema() == ours._reader.schema()
    assert all(points(theirs, name) == points(ours, name) for name in ours.names)
    assert theirs.info["config"] == ours.info["config"]
    assert repr(theirs.info["config"]["size"]) == "32"
    assert theirs.info["config"]["api_key"] == "<redacted>"
    assert theirs.media_names == ours.media_names
    for name in ours.media_names:
        assert list(theirs.media(name)) == list(ours.media(name))
        for a, b in zip(theirs.media(name).values(), ours.media(name).values(), strict=True):
            if isinstance(b, nbmonitor.Histogram):
                a, b = [a.edges, a.counts], [b.edges, b.counts]
            elif isinstance(b, nbmonitor.Audio):
                a, b = [a.samples, a.sample_rate], [b.samples, b.sample_rate]
            elif isinstance(b, pd.DataFrame):
                pd.testing.assert_frame_equal(a, b, rtol=1e-6)
                continue
            np.testing.assert_equal(*(np.asarray(x) if name == "image" else x for x in (a, b)))


def test_tensorflows_forms():
    image, values = np.arange(60, dtype=np.uint8).reshape(4, 5, 3), np.arange(20.0)
    frames = [PIL.Image.new("L", (4, 4), 200)]
    gif = picture(np.zeros((4, 4), np.uint8), "GIF", save_all=True, append_images=frames)
    wav = torch_tensorboard.summary.audio("", np.zeros(80), 8000).value[0].audio
    sounds = make_tensor_proto([[wav.encoded_audio_string, b""]])
    open_ended = {"min": -3, "max": 9, "bucket_limit": [0, 1, sys.float_info.max]}
    append(
        framed(
            event(scalar_pb("a", 0.5), 3),
            event(histogram_pb("histogram", values, 4)),
            event(histogram_pb("empty", [])),
            event({"value": [{"tag": "old", "histo": {**open_ended, "bucket": [1, 2, 3]}}]}),
            event(text_pb("text", "=1+1")),
            event(text_pb("table", [["a", "<b>"], ["c", "d"]])),
            event(hparams_pb({"units": 16, "optimizer": "adam"})),
            event(Summary(value=[*scalar(0, 1, "x").summary.value, *scalar_pb("y", 2).value])),
            event({"value": [{"tag": "gif", "image": {"encoded_image_string": gif}}]}),
            *(
                tensor_event(
                    tag, make_tensor_proto([b"5", b"4", *files]), image_metadata.PLUGIN_NAME
                )
                for tag, files in {"one": [picture(image)], "two": [picture(image)] * 2}.items()
            ),
            tensor_event("sound", sounds, audio_metadata.PLUGIN_NAME),
        )
    )
    run, expected = nbmonitor.open_run("logs"), reference()
    assert [points(run, name) for name in run.names] == [{3: 0.5}, {0: 1}, {0: 2}]
    for name in ("histogram", "old"):
        found, buckets = run.media(name)[0], expected[name][0][2]
        np.testing.assert_equal(np.c_[found.edges[:-1], found.edges[1:], found.counts], buckets)
    assert run.media("empty")[0].counts.sum() == 0
    assert run.media("text")[0] == "=1+1"
    assert run.media("table")[0].to_numpy().tolist() == [["a", "<b>"], ["c", "d"]]
    assert run.info["config"] == {"units": 16, "optimizer": "adam"}
    assert len(run.media("gif")[0].frames) == 2
    assert run.media("sound")[0].sample_rate == 8000
    for name in ("one", "two/0", "two/1"):
        np.testing.assert_array_equal(run.media(name)[0], image)


def test_tensors_of_every_type():
    types = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
    numbers = dict(zip(types, [19, 1, 2, 6, 5, 3, 9, 4, 17, 22, 23, 10], strict=True))
    row = {"dim": [{"size": 3}]}
    for name, dtype in numbers.items():
        tensor = {"dtype": dtype, "tensor_content": np.array(1, name).tobytes()}
        append(framed(tensor_event(name, tensor, "scalars")))
    listed = {
        "half": ({"dtype": 19, "half_val": [0x4100]}, 2.5),
        "brain": ({"dtype": 14, "half_val": [0x4020]}, 2.5),
        "int8": ({"dtype": 6, "int_val": [-3]}, -3),
        "uint64": ({"dtype": 23, "uint64_val": [2**63]}, 2.0**63),
        "zero": ({"dtype": 1}, 0),
    }
    append(framed(*(tensor_event(name, each, "scalars") for name, (each, _) in listed.items())))
    repeated = {"dtype": 8, "scomplex_val": [1, 2, 3, 4], "tensor_shape": row}
    append(framed(tensor_event("array", repeated, "other")))
    run = nbmonitor.open_run("logs")
    expected = dict.fromkeys(types, 1) | {name: value for name, (_, value) in listed.items()}
    assert {name: run.series(name).item() for name in run.names} == expected
    assert run.media("array")[0]["tensor"].tolist() == [1 + 2j, 3 + 4j, 3 + 4j]


def test_a_plugin_is_remembered_between_reads():
    append(framed(event(text_pb("text", "a")), event(histogram_pb("histogram", [1, 2]))))
    nbmonitor.open_run("logs")
    later = [event(text_pb("text", "b"), 1), event(histogram_pb("histogram", [1, 2, 3]), 1)]
    for each in later:
        each.summary.value[0].ClearField("metadata")
    append(framed(*later))
    run = nbmonitor.open_run("logs")
    assert (run.media("text")[1], run.media("histogram")[1].counts.sum()) == ("b", 3)


def test_values_that_look_like_the_parsers_markers():
    marker = scalar(1, 1.0).SerializeToString()[:-4] + bytes.fromhex("e1c3a57f")
    append(
        framed(
            scalar(0, 2),
            marker,
            scalar(2, 3),
            scalar(0, 4).SerializeToString().replace(b"a", b"\xff"),
        )
    )
    run = nbmonitor.open_run("logs")
    np.testing.assert_array_equal(run.series("a"), [2, np.nan, 3])
    assert points(run, "\\xff") == {0: 4}


def test_reading_needs_none_of_the_writers():
    append(framed(scalar(1, 2), event(text_pb("text", "a"))))
    script = (
        "import sys; sys.modules.update(torch=None, tensorboard=None, tensorboardX=None)\n"
        "import platformdirs, pathlib, nbmonitor\n"
        "platformdirs.user_cache_path = lambda *_, **__: pathlib.Path('cache')\n"
        "run = nbmonitor.open_run('logs'); print(run.names, run.media_names)"
    )
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{script}"]
    assert subprocess.check_output(command, text=True).strip() == "['a'] ['text']"
