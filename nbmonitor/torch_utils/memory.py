"""Memory of the process, the machine and its devices."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def memory_values(devices: Iterable[torch.device], *, slow_too: bool = True) -> dict[str, float]:
    """The `system/memory/` series. Nothing is reset, and no device is waited for."""
    process = psutil.Process().memory_info()
    values = {"process_bytes": process.rss}
    if slow_too:
        machine = psutil.virtual_memory()
        values["process_peak_bytes"] = max(_process_peak(process), process.rss)
        values["machine_used_bytes"] = machine.total - machine.available
        values["machine_capacity_bytes"] = machine.total
    for device in devices:
        sizes = _device_memory(device).items()
        values |= {f"{device}/{k}": size for k, size in sizes if slow_too or k != "capacity_bytes"}
    return {f"system/memory/{name}": float(size) for name, size in values.items()}


def free_bytes(device: torch.device) -> float:
    """What can still be allocated on the device; infinite where that cannot be known."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return float(torch.cuda.mem_get_info(device)[0] + cached)
    if device.type not in ("cpu", "mps"):
        return float("inf")
    free = psutil.virtual_memory().available
    # A container is killed at its own limit, whatever the machine has left.
    with contextlib.suppress(OSError, ValueError):
        free = min(
            free, int((_CGROUP / "memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    return float(free)


def _process_peak(process: Any) -> int:
    if sys.platform == "win32":
        return int(process.peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _device_memory(device: torch.device) -> dict[str, int]:
    if device.type == "mps":
        return {
            "allocated_bytes": torch.mps.current_allocated_memory(),
            "capacity_bytes": torch.mps.recommended_max_memory(),
        }
    if device.type not in ("cuda", "xpu"):
        return {}
    backend = torch.get_device_module(device)
    stats = backend.memory_stats(device)
    return {
        "allocated_bytes": stats.get("allocated_bytes.all.current", 0),
        "peak_bytes": stats.get("allocated_bytes.all.peak", 0),
        "capacity_bytes": backend.get_device_properties(device).total_memory,
    }
