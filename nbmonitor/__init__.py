"""Watch a PyTorch network train, live in the notebook, and keep it all in one HDF5 file."""

import importlib
from typing import TYPE_CHECKING, Any

from nbmonitor import exits, signals
from nbmonitor._version import __version__
from nbmonitor.errors import (
    ModelMismatchError,
    MonitorWarning,
    NbmonitorError,
    RunFileError,
    RunLockedError,
)
from nbmonitor.incidents import Incident
from nbmonitor.listener import (
    STOP,
    ActivationEvent,
    EpochEndEvent,
    Event,
    Listener,
    ModuleEndEvent,
    ModuleStartEvent,
    PhaseEndEvent,
    RecordEvent,
    StepEndEvent,
    StepStartEvent,
    UpdateEvent,
)
from nbmonitor.records import (
    Clock,
    Entry,
    Finding,
    LayerNorms,
    Media,
    Points,
    Record,
    Scalars,
    TensorStats,
)

if TYPE_CHECKING:
    from nbmonitor.best import Best
    from nbmonitor.checks import GradientReport, check_gradients, check_model
    from nbmonitor.comparison import compare
    from nbmonitor.media import Audio, Histogram, Image, Video
    from nbmonitor.metrics.evaluation import Evaluation
    from nbmonitor.monitor import Monitor, watch
    from nbmonitor.run import Run, open_run
    from nbmonitor.schedule import Every
    from nbmonitor.summary import SummaryWriter
    from nbmonitor.text_log import TextLog

exits.raise_whole_exits()

# Loaded on first use, so that reading a run never imports torch.
_HOMES = {
    "Audio": "media",
    "Best": "best",
    "Evaluation": "metrics.evaluation",
    "Every": "schedule",
    "GradientReport": "checks",
    "Histogram": "media",
    "Image": "media",
    "Monitor": "monitor",
    "Run": "run",
    "SummaryWriter": "summary",
    "TextLog": "text_log",
    "Video": "media",
    "check_gradients": "checks",
    "check_model": "checks",
    "compare": "comparison",
    "open_run": "run",
    "watch": "monitor",
}

__all__ = [
    "STOP",
    "ActivationEvent",
    "Audio",
    "Best",
    "Clock",
    "Entry",
    "EpochEndEvent",
    "Evaluation",
    "Event",
    "Every",
    "Finding",
    "GradientReport",
    "Histogram",
    "Image",
    "Incident",
    "LayerNorms",
    "Listener",
    "Media",
    "ModelMismatchError",
    "ModuleEndEvent",
    "ModuleStartEvent",
    "Monitor",
    "MonitorWarning",
    "NbmonitorError",
    "PhaseEndEvent",
    "Points",
    "Record",
    "RecordEvent",
    "Run",
    "RunFileError",
    "RunLockedError",
    "Scalars",
    "StepEndEvent",
    "StepStartEvent",
    "SummaryWriter",
    "TensorStats",
    "TextLog",
    "UpdateEvent",
    "Video",
    "__version__",
    "check_gradients",
    "check_model",
    "compare",
    "open_run",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbmonitor' has no attribute {name!r}")
    # An interrupted import leaves a library broken until Python restarts.
    with signals.deferred():
        found = getattr(importlib.import_module(f"nbmonitor.{_HOMES[name]}"), name)
    # Kept, as a loop may ask at every step.
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return __all__
