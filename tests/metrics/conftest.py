import pytest

from nbmonitor.torch_utils import devices


@pytest.fixture(params=["host", "device"])
def either_device(request, monkeypatch):
    """Also take the paths of a device, which never look at a value."""
    if request.param == "device":
        monkeypatch.setattr(devices, "on_host", lambda _: False)
    return request.param
