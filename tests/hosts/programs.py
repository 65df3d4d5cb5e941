"""What `make test-hosts` installs, and how a host's server is run apart from the user's own."""

import contextlib
import os
import re
import socket
import subprocess

import psutil
import pytest

from tests.browser.jupyter import REPOSITORY, wait_until

INSTALLED = REPOSITORY / "build/hosts"


def installed(name):
    if not (path := INSTALLED / name).exists():
        pytest.fail(f"{path} is missing. Run `make test-hosts`.", pytrace=False)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def private_environment(folder, **more):
    """With none of the user's settings, and no way to an editor that the tests were run from."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "VSCODE_"))}
    return {**kept, "HOME": str(folder), "PYTHONPATH": str(REPOSITORY), **more}


@contextlib.contextmanager
def serving(command, folder, **environment):
    """Runs a server in `folder`, and gives the address that it prints."""
    log = folder / "server.log"
    with log.open("w") as output:
        process = psutil.Popen(
            command,
            cwd=folder,
            env=private_environment(folder, **environment),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def address():
        assert process.poll() is None, log.read_text()
        found = re.search(r"http://(?:127\.0\.0\.1|localhost):(\d+)\D", log.read_text())
        if found:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", found[1])):
                return f"http://127.0.0.1:{found[1]}"
        return None

    try:
        yield wait_until(address, "the server")
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()
