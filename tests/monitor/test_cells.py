"""Monitors that nobody closes, in a real IPython shell."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from nbmonitor import open_run

ROOT = Path(__file__).parents[2]

SHELL = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in json.loads(sys.argv[1]):
    result = shell.run_cell(cell)
    if "raise" not in cell:
        result.raise_error()
"""
IN_A_THREAD = """
from tests.store.helpers import wait_until
def in_a_thread(name, ending):
    thread = threading.Thread(target=lambda: (train(idle, model, optimizer, 3), ending()))
    steps = idle.run.info["last_step"] + 3
    thread.start()
    thread.join()
    run = nbmonitor.open_run(idle.path)
    wait_until(lambda: run.info["last_step"] == steps and run.status != "running")
    seen[name] = run.status
"""
CELLS = [
    "import threading, nbmonitor\nfrom tests.monitor.helpers import *\nseen = {}",
    # watch in one cell, run twice, and training in others
    "model, optimizer = classifier()",
    *["monitor = watch(model, optimizer, 'apart.h5', every=nbmonitor.Every(tensors=1))"] * 2,
    "train(monitor, model, optimizer, 2)",
    "seen['between cells'] = monitor.run.status\nmodel(torch.ones(3, 6))",
    "train(monitor, model, optimizer, 1)\nmonitor.observe(1000)\nraise KeyboardInterrupt",
    "seen['after the interrupt'] = monitor.run.status",
    "monitor.step(7)",
    # the training cell again, with no path; then from the model's definition
    "model, optimizer = classifier(1)",
    *["monitor = watch(model, optimizer, None)\ntrain(monitor, model, optimizer, 2)"] * 3,
    "seen['continued'] = monitor.run.info['last_step']",
    *["pair = classifier(2)\nmonitor = watch(*pair, None)\ntrain(monitor, *pair, 2)"] * 3,
    "seen['threads'] = sum('nbmonitor' in thread.name for thread in threading.enumerate())",
    # no run is left running
    "model, optimizer = classifier(3)\nidle = watch(model, optimizer, 'idle.h5')",
    "seen['only watched'] = idle.run.status",
    "raise RuntimeError('in the first batch')",
    "seen['first batch'] = idle.run.status",
    IN_A_THREAD,
    "in_a_thread('thread', lambda: None)",
    "in_a_thread('failed thread', lambda: 1 / 0)",
    "for _ in idle.batches([1]):\n    seen['next cell'] = idle.run.status",
    "import json\njson.dump(seen, open('seen.json', 'w'))",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        subprocess.run([sys.executable, "-c", SHELL, json.dumps(CELLS)], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return json.loads((folder / "seen.json").read_text())


def test_a_cells_end_gives_the_status(seen):
    assert (seen["between cells"], seen["after the interrupt"]) == ("finished", "interrupted")


def test_no_run_is_left_running_under_an_idle_kernel(seen):
    assert (seen["only watched"], seen["first batch"]) == ("finished", "failed")
    assert (seen["thread"], seen["failed thread"]) == ("finished", "failed")
    assert seen["next cell"] == "running"


def test_other_cells_and_an_unfinished_step_leave_no_trace(folder):
    assert [path.name for path in folder.glob("apart*")] == ["apart.h5"]
    run = open_run(folder / "apart.h5")
    assert run.series("loss/total")[4] == 7
    assert run.stats("activations", "2")["count"].to_dict() == {1: 24, 2: 24, 3: 24}
    assert "2#2" not in run.tensor_names("activations")


def test_without_a_path_a_model_continues_its_own_file_and_nothing_leaks(folder, seen):
    assert (seen["continued"], seen["threads"]) == (6, 1)
    assert [open_run(path).status for path in (folder / "runs").iterdir()] == ["finished"] * 4
