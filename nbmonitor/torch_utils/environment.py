"""The machine that a run is recorded on, with its devices and its torch."""

from collections.abc import Iterable
from typing import Any

import psutil
import torch

from nbmonitor.machine import describe_machine, processor_name


def describe_environment(devices: Iterable[torch.device]) -> dict[str, Any]:
    """Hardware and software. Only the model's devices are asked, so that none is initialised."""
    machine = describe_machine()
    return {
        **machine,
        "torch": str(torch.__version__),
        "backends": _backends(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "processors": {**machine["processors"], "torch_threads": torch.get_num_threads()},
        "devices": [_describe_device(device) for device in devices],
    }


def _backends() -> dict[str, str]:
    versions = {
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cudnn": torch.backends.cudnn.version() if torch.cuda.is_initialized() else None,
    }
    return {name: str(version) for name, version in versions.items() if version}


def _describe_device(device: torch.device) -> dict[str, Any]:
    name, capacity, uuid = device.type, None, None
    if device.type == "cpu":
        name, capacity = processor_name(), psutil.virtual_memory().total
    elif device.type == "mps":
        capacity = torch.mps.recommended_max_memory()
    elif device.type in ("cuda", "xpu"):
        found = torch.get_device_module(device).get_device_properties(device)
        name, capacity, uuid = found.name, found.total_memory, str(getattr(found, "uuid", ""))
    return {"id": str(device), "name": name, "capacity_bytes": capacity, "uuid": uuid or None}
