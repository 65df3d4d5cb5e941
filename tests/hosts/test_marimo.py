import secrets
import sys

import pytest
from playwright.sync_api import expect

import nbmonitor
from tests.browser.jupyter import wait_until
from tests.browser.lab_dashboard import Dashboard
from tests.hosts.marimo_editor import Editor, write_notebook
from tests.hosts.programs import free_port, serving


def marimo(folder, token, *arguments):
    options = ["--headless", "--host=127.0.0.1", f"--port={free_port()}"]
    command = [sys.executable, "-m", "marimo", *arguments, *options, f"--token-password={token}"]
    return serving(command, folder, MARIMO_SKIP_UPDATE_CHECK="1")


@pytest.fixture
def edit(open_page, console_errors, tmp_path):
    """Opens a notebook of the given cells. Only the imports have run."""
    token = secrets.token_hex(16)
    with marimo(tmp_path, token, "edit", ".") as url:
        page = open_page(url, viewport={"width": 1400, "height": 1300})

        def edit(*cells):
            file, editor = write_notebook(tmp_path, cells), Editor(page, tmp_path)
            page.goto(f"{url}/?file={file.name}&access_token={token}")
            editor.run_imports()
            # Any error so far is the host's own.
            console_errors.clear()
            return editor

        yield edit
        page.close()


def expect_ending(editor, index, name, status, step):
    """The cell has one dashboard, which agrees with the file."""
    editor.dashboard(index).expect(status=status, step=step)
    expect(editor.dashboards(index)).to_have_count(1)
    run = nbmonitor.open_run(editor.folder / name)
    assert (run.status, len(run.series("loss/total"))) == (status, step)
    return run


def test_the_dashboard_appears_is_live_and_survives_a_reload(edit, screenshot_path):
    editor = edit("""
        job = Job()
        with job.watch() as monitor:
            for _ in until_released():
                job.train(monitor)
        print("trained", len(job.losses))
    """)
    editor.start(1)
    dashboard = editor.dashboard(1)
    dashboard.expect(status="running")
    dashboard.await_steps()
    dashboard.await_curve()
    dashboard.open("Layers")
    dashboard.open("Overview")
    editor.page.reload()
    dashboard.expect(status="running")
    dashboard.await_steps()
    editor.release()
    dashboard.expect(status="finished")
    steps = len(nbmonitor.open_run("run.h5").series("loss/total"))
    editor.wait(1, f"trained {steps}")
    expect_ending(editor, 1, "run.h5", "finished", steps)
    dashboard.await_curve()
    dashboard.drag(0.2, 0.6)
    editor.page.screenshot(path=screenshot_path)


@pytest.mark.parametrize(
    "opening",
    ["with _job.watch() as _monitor:", "if _monitor := _job.watch():"],
    ids=["with", "bare"],
)
def test_each_way_that_a_cell_ends_leaves_its_true_status(edit, opening, screenshot_path):
    def cell(name, ending):
        return f"_job = Job({name!r})\n{opening}\n    _job.train(_monitor, 25)\n{ending}"

    editor = edit(
        cell("plain", ""),
        cell("valued", "6 * 7000"),
        cell("failed", "    raise ValueError('bad ' + 'batch')"),
        cell("interrupted", "    list(until_released())"),
        cell("stopped", "import marimo\nmarimo.stop(True, 'enough'.upper())"),
    )
    editor.start(1)
    expect_ending(editor, 1, "plain.h5", "finished", 25)

    editor.start(2)
    editor.wait(2, "42000")
    expect_ending(editor, 2, "valued.h5", "finished", 25)

    editor.start(3)
    editor.wait(3, "bad batch")
    expect_ending(editor, 3, "failed.h5", "failed", 25)
    editor.dashboard(3).await_curve()
    editor.page.screenshot(path=screenshot_path)

    editor.start(4)
    editor.dashboard(4).expect(status="running", step=25)
    editor.interrupt()
    editor.wait(4, "was interrupted")
    expect_ending(editor, 4, "interrupted.h5", "interrupted", 25)

    editor.start(5)
    editor.wait(5, "ENOUGH")
    expect_ending(editor, 5, "stopped.h5", "finished", 25)
    assert nbmonitor.open_run("plain.h5").status == "finished"


def test_each_cell_that_trains_gets_a_dashboard_of_the_run_so_far(edit):
    editor = edit(
        "job = Job()\nmonitor = job.watch()",
        "job.train(monitor, 10)\nfirst = True",
        "assert first\njob.train(monitor, 15)",
        "monitor.show()",
    )
    # marimo runs the first three without a pause.
    editor.start(3)
    expect_ending(editor, 3, "run.h5", "finished", 25)
    editor.dashboard(2).expect(status="finished", step=10)
    expect(editor.dashboards(1)).to_have_count(0)

    editor.start(4)
    editor.dashboard(4).expect(step=25)
    editor.start(3)
    expect_ending(editor, 3, "run.h5", "finished", 40)
    editor.dashboard(4).expect(status="finished", step=40)

    # A rerun closes the widget that the cell made.
    before = editor.dashboard(4).root.element_handle()
    editor.start(4)
    wait_until(lambda: not before.evaluate("root => root.isConnected"), "the rerun")
    editor.start(3)
    editor.dashboard(4).expect(status="finished", step=55)


def test_reruns_keep_only_what_is_on_the_page(edit):
    editor = edit(
        "import itertools\nrounds = itertools.count(1)",
        "_job = Job()\nmonitor = _job.watch()\n_job.train(monitor, 10 * next(rounds))",
        "monitor.run",
        """
        import gc
        Job, gc.collect()
        _kinds = [type(each).__name__ for each in gc.get_objects()]
        print("kept:", *map(_kinds.count, ["History", "Feed", "Sequential"]))
        """,
    )
    for round_number in range(1, 6):
        editor.start(3 if round_number == 1 else 2)
        expect_ending(editor, 2, "run.h5", "finished", 10 * round_number)
        editor.dashboard(3).expect(step=10 * round_number)
    editor.start(4)
    editor.wait(4, "kept: 2 2 1")


def test_loops_without_a_model(edit):
    editor = edit(
        """
        _monitor = nbmonitor.watch(path="plain.h5")
        for _step in range(25):
            _monitor.log({"reward": _step}, step=_step + 1)
        """,
        """
        for _epoch in range(3):
            with nbmonitor.SummaryWriter("closed") as _writer:
                for _step in range(10):
                    _writer.add_scalar("reward", _step, 10 * _epoch + _step)
        """,
        """
        writer = nbmonitor.SummaryWriter("left")
        for _step in range(25):
            writer.add_scalar("reward", _step, _step)
        1 / 0
        """,
    )
    endings = [("plain.h5", "finished", 25), ("closed", "finished", 30), ("left", "failed", 25)]
    for index, (name, status, points) in enumerate(endings, 1):
        editor.start(index)
        expect(editor.dashboards(index)).to_have_count(1)
        expect(editor.cell(index)).to_have_attribute("data-status", "idle")
        dashboard = editor.dashboard(index)
        dashboard.expect(status=status)
        dashboard.await_curve("reward")
        expect(dashboard.chart("reward")).to_have_attribute("data-points", str(points))
        expect(editor.dashboards(index)).to_have_count(1)
        run = nbmonitor.open_run(name)
        assert (run.status, len(run.series("reward"))) == (status, points)


def test_a_run_and_a_comparison_are_interactive_as_values(edit, screenshot_path):
    editor = edit(
        """
        paths = ["a.h5", "b.h5"]
        for _name, _steps in [("a", 60), ("b", 90)]:
            _job = Job(_name)
            with _job.watch(show=False) as _monitor:
                _job.train(_monitor, _steps)
        """,
        "nbmonitor.open_run(paths[0])",
        "nbmonitor.compare(paths)",
    )
    editor.start(2)
    dashboard = editor.dashboard(2)
    dashboard.expect(status="finished", step=60)
    dashboard.await_curve()
    dashboard.drag(0.2, 0.6)
    dashboard.open("Layers")
    dashboard.choose_tensor("head.weight")

    editor.start(3)
    comparison = Dashboard(editor.cell(3).frame_locator("iframe"))
    expect(comparison.root).to_contain_text("2 runs compared")
    comparison.await_curve("loss/total")
    comparison.drag(0.2, 0.6, "loss/total")
    editor.page.screenshot(path=screenshot_path)


def test_the_visitors_of_an_app_do_not_end_each_others_runs(open_page, tmp_path):
    cell = """
        import marimo
        job = Job(marimo.query_params()["name"])
        monitor = job.watch()
        job.train(monitor, 25)
        if job.name == "slow":
            list(until_released())
    """
    token = secrets.token_hex(16)
    with marimo(tmp_path, token, "run", write_notebook(tmp_path, [cell]).name) as url:
        slow, quick = open_page(url), open_page(url)
        slow.goto(f"{url}/?name=slow&access_token={token}")
        Dashboard(slow).expect(status="running", step=25)
        quick.goto(f"{url}/?name=quick&access_token={token}")
        Dashboard(quick).expect(status="finished", step=25)
        assert nbmonitor.open_run("slow.h5").status == "running"
        (tmp_path / "release").touch()
        Dashboard(slow).expect(status="finished")
        slow.close()
        quick.close()
