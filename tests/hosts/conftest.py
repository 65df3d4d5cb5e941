"""Hosts other than Jupyter. A missing program fails its tests: `make test-hosts` installs them."""

import re

import pytest

from tests.browser.conftest import (  # noqa: F401
    blocked_requests,
    browser,
    chromium_path,
    console_errors,
    open_page,
    page,
)
from tests.hosts.programs import INSTALLED


@pytest.fixture
def screenshot_path(request):
    """Where to leave a picture of the host, for a person to look at."""
    folder = INSTALLED / "screenshots"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{re.sub(r'[^a-zA-Z0-9]+', '_', request.node.name)}.png"
