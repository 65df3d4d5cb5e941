"""What a cell with many runs leaves in the notebook, in a real kernel."""

import os
import re

import nbformat
import pytest
from nbclient import NotebookClient

from nbmonitor import open_run

SETUP = """
import gc, time, nbmonitor
from IPython.display import clear_output
from nbmonitor.view.history import History

def train(monitor, trial, seconds=0):
    with monitor.validation():
        monitor.observe(99)
    for epoch in monitor.epochs(3):
        monitor.step(1.0)
        time.sleep(seconds / 2)
        with monitor.validation():
            monitor.observe(trial + abs(epoch - 1))
"""
CELLS = {
    "setup": SETUP,
    "sweep": """
for trial in range(20):
    try:
        with nbmonitor.watch(path="sweep/<b>.h5") as monitor:
            train(monitor, trial, seconds=2.2 * (trial == 8))
            1 / (trial - 10)
    except ZeroDivisionError:
        pass
""",
    "memory": "gc.collect(); print(sum(type(each) is History for each in gc.get_objects()))",
    "left open": """
monitors = [nbmonitor.watch(path=f"open/{trial}.h5") for trial in range(7)]
for trial, monitor in enumerate(monitors):
    train(monitor, trial)
""",
    "frozen": """
def drop_updates(message):
    return None if message["msg_type"] == "update_display_data" else message

for trial in range(7):
    with nbmonitor.watch() as monitor:
        train(monitor, trial)
    if trial == 5:
        get_ipython().display_pub.register_hook(drop_updates)
""",
    "thawed": "get_ipython().display_pub.unregister_hook(drop_updates)",
    "cleared": """
for trial in range(7):
    if trial == 6:
        clear_output()
    with nbmonitor.watch() as monitor:
        train(monitor, trial)
""",
}


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    folder = tmp_path_factory.mktemp("kernel")
    client = NotebookClient(notebook, startup_timeout=120)
    client.execute(cwd=folder, env={**os.environ, "IPYTHONDIR": str(folder)})
    return notebook, dict(zip(CELLS, notebook.cells, strict=True)), folder


def pages(cell):
    return [html for output in cell.outputs if (html := output.get("data", {}).get("text/html"))]


def rows(cell):
    lines = re.findall("<tr>(.*?)</tr>", pages(cell)[0])[1:]
    return [re.findall("<td>(.*?)</td>", line) for line in lines]


def test_a_sweep_keeps_a_line_for_each_run_and_one_dashboard(executed):
    notebook, cells, folder = executed
    _, dashboard = pages(cells["sweep"])
    assert "validation/loss 20 (best 19 at step 2)" in dashboard
    found = rows(cells["sweep"])[::-1]
    assert [row[2:] for row in found] == [["3", "validation/loss", f"{n}", "2"] for n in range(20)]
    assert found[10][1].startswith("failed: ZeroDivisionError")
    # Each run has set the one before it aside.
    paths = [folder / row[0].replace("&lt;b&gt;", "<b>") for row in found]
    assert [open_run(path).best.value for path in paths] == list(range(20))
    assert "<b>.h5" not in pages(cells["sweep"])[0]
    assert cells["memory"].outputs[0].text == "0\n"
    # Three dashboards, and the widgets' state.
    assert len(nbformat.writes(notebook)) < 2_500_000


def test_monitors_that_are_left_open_make_a_sweep_too(executed):
    cell = executed[1]["left open"]
    assert len(pages(cell)) == 2
    assert [row[:2] for row in rows(cell)] == [[f"open/{n}.h5", "finished"] for n in range(7)][::-1]


def test_a_table_that_gets_no_more_updates_says_as_of_when_it_is(executed):
    assert re.search(r"6 runs</b> as of 20.*reload", pages(executed[1]["frozen"])[0])
    assert "as of" not in pages(executed[1]["sweep"])[0]


def test_a_run_after_clear_output_has_a_dashboard(executed):
    (dashboard,) = pages(executed[1]["cleared"])
    assert "(best 6 at step 2)" in dashboard
