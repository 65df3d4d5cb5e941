"""The machine and software that a run is recorded on."""

import contextlib
import os
import platform
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import torch

from nbmonitor._version import __version__

# Only these: run files get shared, and an environment holds secrets.
ENVIRONMENT_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "LOCAL_RANK",
    "MKL_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "PYTHONHASHSEED",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "RANK",
    "SLURM_JOB_ID",
    "WORLD_SIZE",
)


def identity() -> dict[str, Any]:
    """Which process this is."""
    return {"host": socket.gethostname(), "process_id": os.getpid()}


def describe_environment(devices: Iterable[torch.device]) -> dict[str, Any]:
    """Hardware and software. Only the model's devices are asked, so that none is initialised."""
    return {
        **identity(),
        "os": f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "nbmonitor": __version__,
        "backends": _backends(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "processors": {
            "name": _processor_name(),
            "logical": psutil.cpu_count(),
            "physical": psutil.cpu_count(logical=False),
            "torch_threads": torch.get_num_threads(),
        },
        "memory_bytes": psutil.virtual_memory().total,
        "devices": [_describe_device(device) for device in devices],
        "environment": {key: os.environ[key] for key in ENVIRONMENT_VARIABLES if key in os.environ},
    }


def _backends() -> dict[str, str]:
    versions = {
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cudnn": torch.backends.cudnn.version() if torch.cuda.is_initialized() else None,
    }
    return {name: str(version) for name, version in versions.items() if version}


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _describe_device(device: torch.device) -> dict[str, Any]:
    name, capacity, uuid = device.type, None, None
    if device.type == "cpu":
        name, capacity = _processor_name(), psutil.virtual_memory().total
    elif device.type == "mps":
        capacity = torch.mps.recommended_max_memory()
    elif device.type in ("cuda", "xpu"):
        found = torch.get_device_module(device).get_device_properties(device)
        name, capacity, uuid = found.name, found.total_memory, str(getattr(found, "uuid", ""))
    return {"id": str(device), "name": name, "capacity_bytes": capacity, "uuid": uuid or None}
