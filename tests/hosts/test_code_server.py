"""Notebooks that JupyterLab saved, in VS Code's own renderer, with no extension and no kernel."""

import json
import os
import secrets
import shutil

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import jupyter, open_notebook  # noqa: F401
from tests.browser.jupyter import wait_until
from tests.browser.lab_dashboard import Dashboard
from tests.hosts.programs import free_port, installed, serving

TRAINING = """from tests.browser.training import Job, until_released
job = Job()
with job.watch() as monitor:
    for _ in until_released(): job.train(monitor)"""

SETTINGS = {
    "workbench.startupEditor": "none",
    "workbench.colorTheme": "Default Light Modern",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "extensions.ignoreRecommendations": True,
    "chat.disableAIFeatures": True,
}


@pytest.fixture
def notebooks(open_notebook, tmp_path):  # noqa: F811
    """A folder with one notebook as it was saved in mid-cell, and at the end."""
    folder = tmp_path / "notebooks"
    folder.mkdir()
    notebook = open_notebook(TRAINING)
    notebook.start(0)
    Dashboard(notebook.output(0)).expect(status="running")
    first = wait_until(lambda: notebook.outputs(0)[1:], "the standby copy")
    wait_until(lambda: notebook.outputs(0)[1:] != first, "a later standby copy")
    notebook.save()
    shutil.copy(notebook.file, folder / "midway.ipynb")
    (notebook.folder / "release").touch()
    notebook.wait(0)
    notebook.save()
    shutil.copy(notebook.file, folder / "ended.ipynb")
    notebook.page.close()
    return folder


@pytest.fixture
def editor(notebooks, open_page, console_errors, tmp_path):
    (tmp_path / "data/User").mkdir(parents=True)
    (tmp_path / "data/User/settings.json").write_text(json.dumps(SETTINGS))
    password = secrets.token_hex(16)
    command = [
        installed("programs/bin/code-server"),
        f"--bind-addr=127.0.0.1:{free_port()}",
        f"--user-data-dir={tmp_path / 'data'}",
        *("--disable-telemetry", "--disable-update-check", "--disable-workspace-trust"),
        notebooks,
    ]
    # It runs on the first Node on the path, and needs its own.
    path = f"{installed('programs/bin')}:{os.environ['PATH']}"
    with serving(command, tmp_path, PATH=path, PASSWORD=password, EXTENSIONS_GALLERY="{}") as url:
        page = open_page(url, viewport={"width": 1500, "height": 1100})
        page.goto(f"{url}/")
        page.locator("input[type=password]").fill(password)
        page.keyboard.press("Enter")
        # Only a built-in extension knows that a notebook is more than JSON.
        wait_until(lambda: has_started(page, tmp_path / "data/logs"), "the built-in extensions")
        yield page
        page.close()
    # The editor logs errors of its own. Outputs run in a frame whose address has "webview".
    console_errors[:] = [error for error in console_errors if "webview" in error]


def has_started(page, logs):
    # Playwright answers the page's requests only during a call.
    page.title()
    texts = (path.read_text() for path in logs.glob("*/exthost*/remoteexthost.log"))
    return any("onStartupFinished" in text for text in texts)


def open_dashboard(page, name):
    page.get_by_role("treeitem", name=name).click()
    expect(page.get_by_role("tab", name=name)).to_be_visible()

    def frame():
        return next((it for it in page.frames if it.locator(".nbmonitor").count()), None)

    return Dashboard(wait_until(frame, "a dashboard"))


@pytest.mark.parametrize(("name", "status"), [("ended", "finished"), ("midway", "running")])
def test_a_saved_copy_draws_zooms_and_changes_tab(editor, name, status, screenshot_path):
    dashboard = open_dashboard(editor, f"{name}.ipynb")
    dashboard.expect(status=status)
    assert dashboard.step > 10
    dashboard.await_curve()
    dashboard.drag(0.2, 0.6)
    editor.screenshot(path=screenshot_path)
    dashboard.open("Layers")
    dashboard.choose_tensor("head.weight")
