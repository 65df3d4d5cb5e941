"""Which files are event files. This loads no protobuf."""

from nbmonitor.text import RUN_SUFFIXES

# Markers that lie beside event files, and what is made from them.
_NOT_EVENTS = (".profile-empty", ".sagemaker-uploaded", ".html", ".csv", ".jsonl", *RUN_SUFFIXES)


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.lower().endswith(_NOT_EVENTS)
