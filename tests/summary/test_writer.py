import inspect
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorboardX
import torch
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import nbmonitor
from nbmonitor.summary import SummaryWriter

IMAGE = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)


def run(folder="logs"):
    return nbmonitor.open_run(Path(folder, "nbmonitor.h5"))


def test_the_default_folder_is_made_at_once():
    with SummaryWriter(comment="-lr") as writer:
        assert re.fullmatch(r"runs.\w+_\d\d-\d\d-\d\d_.+-lr", writer.get_logdir())
        assert Path(writer.log_dir).is_dir()


def test_closing_twice_writing_again_and_purging():
    writer = SummaryWriter(Path("logs"))
    for step in range(3):
        writer.add_scalar("a", step, step)
        writer.close()
        writer.close()
        writer.flush()
    with pickle.loads(pickle.dumps(writer)) as copy:
        copy.add_scalar("a", 3, 3)
    assert run().series("a").tolist() == [0, 1, 2, 3]
    with SummaryWriter("logs", purge_step=2) as writer:
        writer.add_scalar("a", 9, 2)
    assert run().series("a").tolist() == [0, 1, 9]


def test_values_are_copied_in_the_call():
    tensor = torch.ones(3, 4, 4)
    with SummaryWriter("logs") as writer:
        writer.add_image("image", tensor)
        writer.add_histogram("histogram", tensor, bins=[0, 0.5, 1])
        writer.add_tensor("tensor", tensor)
        tensor.fill_(torch.nan)
        writer.add_image("image", tensor, 1)
        writer.add_histogram("histogram", tensor, 1)
    assert [np.unique(image).tolist() for image in run().media("image").values()] == [[255], [0]]
    assert run().media("histogram")[0].edges.tolist() == [0.5, 1]
    assert run().media("histogram")[1].non_finite == 48
    assert run().media("tensor")[0]["tensor"].sum() == 48


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_image", [np.zeros((9, 9, 3))], r"\(9, 9, 3\).*dataformats"),
        ("add_images", [IMAGE], "names 4 axes"),
        ("add_image_with_boxes", [IMAGE.T, np.ones(4)], "xmin"),
        ("add_figure", [IMAGE], "a matplotlib figure"),
        ("add_video", [IMAGE], "names 5 axes"),
        ("add_audio", [IMAGE], "one clip"),
        ("add_text", [3], r"str\(value\)"),
        ("add_histogram", [np.zeros(0)], "no values"),
        ("add_histogram_raw", [0, 1, 1, 1, 1, [0, 1], [1]], r"edges\[1:\]"),
        ("add_pr_curve", [np.ones(4), np.ones((4, 2))], r"\[:, 1\]"),
        ("add_mesh", [np.ones((4, 3))], "batch, count, 3"),
    ],
)
def test_a_mistake_raises_at_first_and_warns_later(method, arguments, message):
    with SummaryWriter("logs") as writer:
        with pytest.raises((TypeError, ValueError), match=message):
            getattr(writer, method)("tag", *arguments, global_step=0)
        for step in range(3):
            writer.add_scalar("a", 1, step)
        with pytest.warns(nbmonitor.MonitorWarning, match=message):
            getattr(writer, method)("tag", *arguments, global_step=3)
    assert run().media_names == []


def test_graphs_and_layouts_are_stored_and_the_model_is_not_run():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Dropout())
    Path("model.onnx").write_bytes(b"\x08\x07")
    with SummaryWriter("logs") as writer:
        writer.add_graph(model, torch.ones(3, 2))
        writer.add_graph(model[0])
        writer.add_onnx_graph("model.onnx")
        writer.add_custom_scalars_multilinechart(["a", "b"], title="both")
        writer.add_custom_scalars_marginchart(["a", "low", "high"])
    assert model[0].num_batches_tracked == 0
    assert run().media("graph")[0] == str(model)
    assert run().media("graph/BatchNorm1d")[0] == str(model[0])
    assert run().media("onnx_graph")[0]["file"].tobytes() == b"\x08\x07"
    assert json.loads(run().media("custom_scalars")[0]) == {
        "default": {"both": ["Multiline", ["a", "b"]], "untitled": ["Margin", ["a", "low", "high"]]}
    }


def test_a_result_does_not_replace_a_point_of_its_curve():
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 5.0, 0)
        for step in (None, 1):
            writer.add_hparams({"lr": torch.tensor(0.5)}, {"loss": 1.0}, global_step=step)
    assert run().series("loss").to_dict() == {0: 5}
    assert run().series("hparam/loss").to_dict() == {0: 1, 1: 1}
    assert len(list(Path("logs").rglob("*.h5"))) == 1


def test_named_trials():
    with SummaryWriter("logs") as writer:
        for step, name in enumerate(["a", "b", "b", "."]):
            writer.add_hparams({"name": name}, {"score": step}, run_name=name, global_step=step)
    assert run().series("score").tolist() == [0, 3]
    assert run("logs/b").series("score").tolist() == [1, 2]


def test_a_writer_for_each_trial_loses_none():
    for rate in (1, 1, 2):
        with SummaryWriter("logs") as writer:
            writer.add_hparams({"lr": rate}, {"score": rate})
    runs = [nbmonitor.open_run(path) for path in Path("logs").rglob("*.h5")]
    found = sorted((each.info["config"]["lr"], each.series("score")[0]) for each in runs)
    assert found == [(1, 1), (2, 2)]


def test_a_subclass_sees_figures_as_images():
    class Renaming(SummaryWriter):
        def __init__(self):
            super().__init__(log_dir="logs", flush_secs=1)

        def add_image(self, tag, *arguments, **options):
            super().add_image(f"my/{tag}", *arguments, **options)

    with Renaming() as writer:
        writer.add_figure("plot", Figure(figsize=(1, 1)))
    assert run().media_names == ["my/plot"]


def test_every_method_and_keyword_of_tensorboardx_is_there():
    for name, method in inspect.getmembers(tensorboardX.SummaryWriter, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            ours = inspect.signature(getattr(SummaryWriter, name)).parameters
            # torch requires the ONNX file under another name.
            missing = set(inspect.signature(method).parameters) - set(ours)
            assert missing <= {"kwargs", "onnx_model_file"}, name


def test_tensorboardx_spellings():
    with SummaryWriter(logdir="logs") as writer:
        assert writer.logdir == "logs"
        with writer.use_metadata(global_step=7) as inner:
            inner.add_scalar("a", 1, display_name="A", summary_description="one")
            inner.add_scalar("a", 2, 0)
            inner.add_text("text", "words")
        writer.add_scalar("b", 3)
        writer.add_images("list", [IMAGE, IMAGE], dataformats="HWC")
        writer.add_video("video", IMAGE[None, None], dataformats="NTHWC")
        writer.add_audio("stereo", np.zeros((9, 2)))
        writer.add_image_with_boxes("boxes", IMAGE, np.ones((1, 4)), 0, None, "HWC", ["x"])
        writer.add_hparams({"lr": 1}, {}, name="first")
        writer.add_hparams({"lr": 2}, {"score": 4}, "second", 5)
    assert run().series("a").to_dict() == {0: 2, 7: 1}
    assert (run().series("b").to_dict(), dict(run().media("text"))) == ({0: 3}, {7: "words"})
    np.testing.assert_array_equal(run().media("list")[0], np.hstack([IMAGE, IMAGE]))
    np.testing.assert_array_equal(run().media("video")[0].frames, [IMAGE])
    assert run().media("stereo")[0].samples.shape == (9, 2)
    assert run().media("boxes")[0].size == (5, 4)
    assert run("logs/second").series("score").to_dict() == {5: 4}


def test_exported_scalars_are_tensorboardxs_and_nothing_else_is_written():
    for name, kind in (("theirs", tensorboardX.SummaryWriter), ("ours", SummaryWriter)):
        with kind("logs", write_to_disk=False) as writer:
            writer.add_scalars("pair", {"x": torch.tensor([1.5]), "y": 2}, 3, walltime=10.0)
            writer.add_scalars("pair", {"x": 4}, walltime=11.0)
            writer.export_scalars_to_json(name)
            assert writer.scalar_dict == {}
    assert json.loads(Path("ours").read_text()) == json.loads(Path("theirs").read_text()) != {}
    assert not Path("logs").exists()


def test_what_torchs_writer_takes_stops_no_script_at_its_first_step():
    with SummaryWriter("logs") as writer, pytest.warns(nbmonitor.MonitorWarning, match="2,000"):  # noqa: PT031
        writer.add_scalar("a", f"{1.5:.2f}", 0)
        for number in range(2_001):
            writer.add_scalar(f"weights/{number}", 1.0, 0)
    assert (run().series("a").tolist(), len(run().names)) == ([1.5], 2_000)


def test_a_gap_names_the_tag_and_its_own_step():
    with SummaryWriter("logs") as writer:
        for step in (0, 1):
            writer.add_scalar("a", 1, step)
        with pytest.warns(nbmonitor.MonitorWarning, match="Step 500: .*'b'"):
            writer.add_scalar("b", None, 500)
    assert [(gap["name"], gap["own_step"]) for gap in run().gaps] == [("b", 500)]


def test_a_histogram_counts_values_that_have_exploded():
    with SummaryWriter("logs") as writer:
        writer.add_histogram("h", torch.tensor([1e25, 1, 2, -3e30], dtype=torch.float64))
    histogram = run().media("h")[0]
    assert (histogram.counts.sum(), *histogram.edges[[0, -1]]) == (4, -3e30, 1e25)


TOKEN = "hf_" + "aB3d" * 9
PROSE = 'The bearer whispered a password: open. "token": "hello", |key|value| |pass|three| /home/x'


@pytest.mark.parametrize("kind", [SummaryWriter, TorchWriter])
def test_credentials_are_taken_out_of_logged_text_and_nothing_else_is(kind):
    texts = {
        f"|param|value|\n|hub|{TOKEN}|": "|param|value|\n|hub|<redacted>|",
        "|password|hunter2|\n|api_key|None|": "|password|<redacted>|\n|api_key|None|",
        '{"wandb_api_key": "0a1b2c", "lr": "0.1"}': '{"wandb_api_key": "<redacted>", "lr": "0.1"}',
        "Namespace(db='pg://me:pw@host/x')": "Namespace(db='pg://<redacted>@host/x')",
        PROSE: PROSE,
    }
    with kind("logs") as writer:
        for step, text in enumerate(texts):
            writer.add_text("args", text, step)
    opened = nbmonitor.open_run("logs")
    (name,) = opened.media_names
    assert list(opened.media(name).values()) == list(texts.values())


def test_credentials_are_taken_out_of_a_logged_table():
    with nbmonitor.watch(path="run.h5", show=False) as monitor:
        monitor.log({"args": pd.DataFrame({"hub": [TOKEN, 'a "b"'], "lr": [0.1, 0.2]})})
    table = monitor.run.media("args")[1]
    assert table.to_dict("list") == {"hub": ["<redacted>", 'a "b"'], "lr": [0.1, 0.2]}
    assert TOKEN.encode() not in Path("run.h5").read_bytes()
