"""The machine and the process that a run is recorded in."""

import contextlib
import os
import platform
import socket
from pathlib import Path
from typing import Any

import psutil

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


def describe_machine() -> dict[str, Any]:
    """Hardware and software, as far as they are known without torch."""
    return {
        **identity(),
        "os": f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "nbmonitor": __version__,
        "processors": {
            "name": processor_name(),
            "logical": psutil.cpu_count(),
            "physical": psutil.cpu_count(logical=False),
        },
        "memory_bytes": psutil.virtual_memory().total,
        "environment": {key: os.environ[key] for key in ENVIRONMENT_VARIABLES if key in os.environ},
    }


def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
