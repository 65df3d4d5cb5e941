"""What `watch` shows in a real kernel without a browser, as under papermill, and in a script."""

import os
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

SETUP = """
import os, torch, nbmonitor

def start(path, **options):
    global model, optimizer
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return nbmonitor.watch(model, optimizer, path, **options)

def train(monitor, steps, scale=1.0):
    for _ in range(steps):
        loss = model(torch.ones(2, 3)).square().mean() * scale
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        monitor.step(loss)
"""

CELLS = {
    "setup": SETUP,
    "with": "with start('a.h5') as monitor:\n  print('before'); train(monitor, 3); print('after')",
    "watch only": "monitor = start('b.h5')",
    "bare": "train(monitor, 3)",
    "bare again": "train(monitor, 3)",
    "close": "monitor.close()",
    "raises": "with start('c.h5') as monitor:\n  train(monitor, 3); 1 / 0",
    "bare raises": "monitor = start('d.h5'); train(monitor, 3); 1 / 0",
    "hidden": "with start('e.h5', show=False) as monitor:\n  train(monitor, 3)",
    "open widgets": """
from ipywidgets.widgets.widget import _instances
print(len(_instances))
""",
    "asked for": """
with start('f.h5') as monitor:
    dashboard = monitor.show()
    display(dashboard)
    train(monitor, 3)
print(dashboard.comm is not None)
""",
    "interrupted twice": """
from unittest import mock
with mock.patch('nbmonitor.view.snapshot.snapshot', side_effect=KeyboardInterrupt):
    with start('g.h5') as monitor:
        train(monitor, 3)
""",
    "forked": """
from nbmonitor.hosts import in_notebook
if hasattr(os, 'fork'):
    if not (child := os.fork()):
        os._exit(in_notebook())
    assert os.waitpid(child, 0)[1] == 0
print(in_notebook())
""",
}

SAVED_COPY = ["image/png", "text/html", "text/plain"]
# What the standby copy leaves.
EMPTY = {"text/html": ""}
WIDGET = ["application/vnd.jupyter.widget-view+json", "text/plain"]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Each cell's outputs: a stream's text, an error's name, or a display's MIME types."""

    def summary(output):
        return output.get("text") or output.get("ename") or sorted(output.data)

    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    folder = tmp_path_factory.mktemp("kernel")
    client = NotebookClient(notebook, allow_errors=True, startup_timeout=120)
    client.execute(cwd=folder, env={**os.environ, "IPYTHONDIR": str(folder)})
    cells = zip(CELLS, notebook.cells, strict=True)
    return {
        name: [summary(it) for it in cell.outputs if it.get("data") != EMPTY]
        for name, cell in cells
    }


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("with", ["before\n", SAVED_COPY, "after\n"]),
        ("watch only", []),
        ("bare", [SAVED_COPY]),
        ("bare again", [SAVED_COPY]),
        ("close", []),
        ("raises", [SAVED_COPY, "ZeroDivisionError"]),
        ("bare raises", [SAVED_COPY, "ZeroDivisionError"]),
        ("hidden", []),
        ("open widgets", ["0\n"]),
        ("asked for", [WIDGET, SAVED_COPY, "True\n"]),
        ("interrupted twice", [["text/html", "text/plain"], "KeyboardInterrupt"]),
        ("forked", ["True\n"]),
    ],
)
def test_what_a_cell_leaves_in_the_notebook(outputs, cell, expected):
    assert outputs[cell] == expected


def test_a_script_prints_progress_and_findings_unless_told_not_to():
    script = f"""{SETUP}
import sys
for path, show in [("shown.h5", None), ("hidden.h5", False)]:
    with start(path, show=show) as monitor:
        train(monitor, 5)
        train(monitor, 5, scale=float("nan"))
    assert monitor.findings
    print("<end>", file=sys.stderr)
print([name for name in ("IPython", "anywidget", "matplotlib") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    shown, hidden, _ = result.stderr.split("<end>\n")
    first, *findings, last = shown.splitlines()
    assert first.startswith("shown:  step 1  loss ")
    assert any(line.startswith("nbmonitor: error at step 6") for line in findings)
    assert last.startswith("shown.h5: finished at step 10 after ")
    assert hidden == ""
    assert result.stdout == "[]\n"
