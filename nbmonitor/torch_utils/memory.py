"""Memory of the process, the machine and its devices."""

import contextlib
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
_STATUS = Path("/proc/self/status")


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
    if device.type in ("cuda", "xpu"):
        backend = torch.get_device_module(device)
        unused, total = backend.mem_get_info(device)
        # The process may have been limited to a share of the device.
        share = getattr(backend, "get_per_process_memory_fraction", lambda _: 1.0)(device)
        limit = min(unused + backend.memory_reserved(device), share * total)
        return float(limit - backend.memory_allocated(device))
    if device.type not in ("cpu", "mps"):
        return float("inf")
    free = psutil.virtual_memory().available
    # A container is killed at its own limit, whatever the machine has left.
    with contextlib.suppress(OSError, ValueError):
        free = min(
            free, int((_CGROUP / "memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    return float(free)


def bytes_below_peak(device: torch.device) -> float:
    """How much more has been in use than is now: the room that the model needs to run again."""
    if device.type == "cpu":
        process = psutil.Process().memory_info()
        return float(max(_process_peak(process) - process.rss, 0))
    sizes = _device_memory(device)
    return float(sizes["peak_bytes"] - sizes["allocated_bytes"]) if "peak_bytes" in sizes else 0.0


def _process_peak(process: Any) -> int:
    if sys.platform == "win32":
        return int(process.peak_wset)
    # On Linux, getrusage also counts the peak of the program that started this one.
    with contextlib.suppress(OSError):
        if found := re.search(rb"^VmHWM:\s*(\d+) kB", _STATUS.read_bytes(), re.MULTILINE):
            return int(found[1]) * 1024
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
