"""The kernel's side, with Colab's version of everything but torch."""

import json
from pathlib import Path

import numpy as np
import pytest
from jupyter_client import KernelManager

import nbmonitor
from tests.browser.jupyter import PATIENCE_SECONDS, REPOSITORY
from tests.browser.lab_dashboard import Dashboard
from tests.hosts.kernel import WIDGET, Kernel
from tests.hosts.programs import installed, private_environment
from tests.test_colab_requirements import COLAB
from tests.view.frames import shown_series, unpack_page


@pytest.fixture(scope="module")
def manager(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colab")
    manager = KernelManager(connection_file=str(folder / "kernel.json"))
    # IPython 7 puts a `tests` of its own on the path, which hides ours.
    path = f"{installed('colab')}:{REPOSITORY}:{REPOSITORY / 'tests/browser'}"
    manager.start_kernel(env=private_environment(folder, PYTHONPATH=path))
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def connected(manager):
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(PATIENCE_SECONDS)
    kernel = Kernel(client)
    kernel.run("import json, os, nbmonitor\nfrom training import *")
    yield kernel
    client.stop_channels()


@pytest.fixture
def kernel(connected, tmp_path):
    connected.run(f"os.chdir({str(tmp_path)!r})\njob = Job()")
    return connected


def losses_in(frames):
    return shown_series(frames).get("/loss/total", {}) if frames.get("tail") else {}


def widget_losses(kernel, widget_id):
    return losses_in({name[1:]: value for name, value in kernel.widgets[widget_id].items()})


def copy_losses(output):
    frames = unpack_page(output["text/html"])[1]
    return losses_in({name: frame.tobytes() for name, frame in frames.items()})


def recorded_losses():
    return pytest.approx(nbmonitor.open_run("run.h5").series("loss/total").to_dict(), rel=1e-6)


def test_the_kernel_has_the_versions_of_colab(kernel):
    expected = {name: version for name, version in COLAB.items() if name != "torch"}
    kernel.run(
        "from importlib.metadata import version\n"
        f"print(json.dumps({{name: version(name) for name in {list(expected)}}}))"
    )
    assert json.loads(kernel.printed) == expected


def test_a_cell_is_live_then_leaves_a_saved_copy(kernel, page, screenshot_path):
    kernel.start("monitor = job.watch()\nfor _ in until_released(): job.train(monitor)")
    kernel.while_running(lambda: len(kernel.outputs) == 2)
    widget_id, (dashboard, standby) = kernel.widget_id(0), kernel.outputs
    first_copy = len(copy_losses(standby))
    kernel.while_running(lambda: len(widget_losses(kernel, widget_id)) > first_copy + 20)
    kernel.while_running(lambda: len(copy_losses(standby)) > first_copy)
    live, copied = widget_losses(kernel, widget_id), copy_losses(standby)
    Path("release").touch()
    kernel.wait()

    saved = copy_losses(dashboard)
    assert saved == recorded_losses()
    for earlier in (live, copied):
        assert earlier == pytest.approx({step: saved[step] for step in range(1, len(earlier) + 1)})
    assert WIDGET not in dashboard
    assert widget_id not in kernel.widgets
    assert kernel.image(0).startswith(b"\x89PNG")
    assert standby == {"text/html": ""}

    # Colab gives each output a frame of its own.
    page.set_content('<iframe style="width: 100%; height: 720px; border: 0"></iframe>')
    page.locator("iframe").evaluate("(it, html) => { it.srcdoc = html; }", dashboard["text/html"])
    drawn = Dashboard(page.frame_locator("iframe"))
    drawn.expect(status="finished", step=len(saved))
    drawn.await_curve()
    page.screenshot(path=screenshot_path)


def test_an_interrupt_ends_the_run(kernel, manager):
    kernel.start("monitor = job.watch()\njob.train(monitor, 25)\nlist(until_released())")
    kernel.while_running(lambda: kernel.outputs)
    kernel.while_running(lambda: len(widget_losses(kernel, kernel.widget_id(0))) == 25)
    manager.interrupt_kernel()
    kernel.wait(error="KeyboardInterrupt")
    assert "interrupted at step 25" in kernel.outputs[0]["text/html"]
    assert nbmonitor.open_run("run.h5").status == "interrupted"


def test_a_shown_dashboard_follows_later_cells_and_answers(kernel):
    kernel.run("monitor = job.watch(show=False)\nmonitor.show()")
    widget_id = kernel.widget_id(0)
    kernel.run("job.train(monitor, 30)")
    assert kernel.outputs == []
    assert widget_losses(kernel, widget_id) == recorded_losses()

    kernel.run("monitor.run.dashboard()")
    follower = kernel.widget_id(0)
    kernel.run("job.train(monitor, 10)")
    assert len(widget_losses(kernel, follower)) == 30
    kernel.send(follower, {"news": "latest"})
    kernel.until(lambda: len(widget_losses(kernel, follower)) == 40)

    kernel.run("monitor.run")
    assert copy_losses(kernel.outputs[0]) == recorded_losses()


def test_figures_update_and_plots_draw(kernel):
    def values_of(figure_id):
        (mark,) = kernel.widgets[figure_id]["marks"]
        array = kernel.widgets[mark.removeprefix("IPY_MODEL_")]["y"]
        return np.frombuffer(array["value"], array["dtype"])

    kernel.run(
        "monitor = job.watch(show=False)\n"
        "display(monitor.figure('loss/total'))\n"
        "display(monitor.histogram_figure('parameters', 'head.weight'))"
    )
    lines, bars = kernel.widget_id(0), kernel.widget_id(1)
    kernel.run("job.train(monitor, 30)")
    assert dict(enumerate(values_of(lines), 1)) == recorded_losses()
    assert values_of(bars).sum() == 16 * 3

    kernel.run("monitor.run.plot('loss/total')")
    assert kernel.image(0).startswith(b"\x89PNG")
