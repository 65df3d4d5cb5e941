"""A private Jupyter server, and a notebook that is driven through its real front end."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat

# A limit that only a fault reaches, however loaded the machine is.
PATIENCE_SECONDS = 90

REPOSITORY = Path(__file__).parents[2]

SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}

PANEL = "window.jupyterapp.shell.currentWidget"


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.1)
    return result


def fresh_workspace():
    return f"lab/workspaces/{secrets.token_hex(4)}"


class Server:
    """Serves JupyterLab and Notebook 7 on 127.0.0.1, and reads none of the user's settings."""

    def __init__(self, folder):
        self.root = folder / "root"
        self.token = secrets.token_hex(16)
        self._folder = folder

    def __enter__(self):
        self.root.mkdir()
        for plugin, values in SETTINGS.items():
            path = self._folder / "config/lab/user-settings" / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        environment = {
            **os.environ,
            "IPYTHONDIR": str(self._folder / "ipython"),
            "JUPYTER_CONFIG_DIR": str(self._folder / "config"),
            "JUPYTER_DATA_DIR": str(self._folder / "data"),
            "JUPYTER_RUNTIME_DIR": str(self._folder / "runtime"),
            "PYTHONPATH": str(REPOSITORY),
        }
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
            f"--IdentityProvider.token={self.token}",
            f"--ServerApp.root_dir={self.root}",
            "--LabApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--JupyterNotebookApp.expose_app_in_browser=True",
        ]
        with (self._folder / "server.log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab", *options],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self.url = f"http://127.0.0.1:{wait_until(self._port, 'the Jupyter server')}"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait(PATIENCE_SECONDS)

    def sessions(self):
        return json.loads(self._request("GET", "api/sessions"))

    def sanitised_export(self, path):
        """What File > Save and Export Notebook As > HTML gives with its defaults."""
        return self._request("GET", f"nbconvert/html/{path}?sanitize_html=true").decode()

    def stop_kernels(self):
        for session in self.sessions():
            self._request("DELETE", f"api/sessions/{session['id']}")

    def _port(self):
        assert self._process.poll() is None, (self._folder / "server.log").read_text()
        for path in (self._folder / "runtime").glob("jpserver-*.json"):
            if (text := path.read_text()).rstrip().endswith("}"):
                return json.loads(text)["port"]
        return None

    def _request(self, method, path):
        request = urllib.request.Request(
            f"{self.url}/{path}",
            method=method,
            headers={"Authorization": f"token {self.token}"},
        )
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=PATIENCE_SECONDS) as response:
            return response.read()


class Notebook:
    """A notebook file, and the page that shows it. `path` is relative to the server's root."""

    def __init__(self, server, page, path):
        self.page = page
        self.file = server.root / path
        self.folder = self.file.parent
        self._server, self._path = server, path

    def write(self, cells):
        document = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(source) for source in cells],
            metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        )
        self.folder.mkdir(parents=True)
        nbformat.write(document, self.file)

    def open(self, app="lab"):
        """Open the file in JupyterLab or, with "notebook", Notebook 7, and wait for its kernel."""
        route = "notebooks" if app == "notebook" else f"{fresh_workspace()}/tree"
        self._visit(f"{route}/{self._path.as_posix()}")
        self.page.wait_for_function(f"{PANEL}?.sessionContext?.session?.kernel?.status === 'idle'")

    @property
    def path(self):
        return self._path.as_posix()

    def reload(self):
        """Without saving, and without waiting for the kernel."""
        self.page.once("dialog", lambda dialog: dialog.accept())
        self.page.reload()

    def forgive(self, console_errors):
        """Close the page. Jupyter's own scripts trip over a kernel that is missing or busy."""
        self.page.close()
        began_in_jupyter = re.compile(r"(?s)(?:(?!http:).)*http://[^/]+/(static|lab/extensions)/")
        console_errors[:] = [error for error in console_errors if not began_in_jupyter.match(error)]

    def reopened(self, page):
        """The same file in another JupyterLab page, with no kernel."""
        notebook = Notebook(self._server, page, self._path)
        notebook._visit(fresh_workspace())
        notebook.open_without_kernel(self._path.name)
        return notebook

    def open_without_kernel(self, name):
        path = self._path.with_name(name).as_posix()
        no_kernel = {"shouldStart": False, "shouldReuse": False}
        self.command("docmanager:open", path=path, kernelPreference=no_kernel)

    def _visit(self, route):
        self.page.goto(f"{self._server.url}/{route}?token={self._server.token}")
        self.page.wait_for_function("window.jupyterapp?.restored.then(() => true)")

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea").first

    def outputs(self, index):
        """The cell's outputs as they would be saved."""
        return self.page.evaluate(f"{PANEL}.content.widgets[{index}].model.outputs.toJSON()")

    def printed(self, index):
        streams = [output for output in self.outputs(index) if output["output_type"] == "stream"]
        return "".join("".join(stream["text"]) for stream in streams)

    def start(self, index):
        """Run a cell without waiting for it."""
        self.page.evaluate(
            f"""() => {{
                {PANEL}.content.deselectAll();
                {PANEL}.content.activeCellIndex = {index};
                window.cellIsRunning = true;
                window.jupyterapp.commands.execute("notebook:run-cell")
                    .finally(() => {{ window.cellIsRunning = false; }});
            }}"""
        )

    def is_running(self):
        return self.page.evaluate("window.cellIsRunning")

    def wait(self, index, *, error=None):
        """Wait for the started cell, which must raise `error` or nothing."""
        self.page.wait_for_function("!window.cellIsRunning", polling=50)
        raised = [output for output in self.outputs(index) if output["output_type"] == "error"]
        assert [output["ename"] for output in raised] == ([error] if error else []), raised

    def run(self, *indices):
        for index in indices:
            self.start(index)
            self.wait(index)

    def evaluate(self, expression):
        """The value of a Python expression in the idle kernel, through JSON."""
        reply = self.page.evaluate(
            f"""async (value) => {{
                const request = {{ code: "", silent: true, user_expressions: {{ value }} }};
                const kernel = {PANEL}.sessionContext.session.kernel;
                return (await kernel.requestExecute(request).done).content.user_expressions.value;
            }}""",
            f"__import__('IPython').display.Pretty(__import__('json').dumps({expression}))",
        )
        assert reply["status"] == "ok", reply
        return json.loads(reply["data"]["text/plain"])

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args); }",
            [name, arguments],
        )

    def save(self):
        self.page.evaluate(f"{PANEL}.context.save()")
