from nbmonitor.media import capture, decode
from nbmonitor.records import Media


def record(kind, data, details=None):
    return Media("name", 3, 0.0, kind, data, details or {})


def encoded(value):
    return capture(value).encode()


def read_back(value):
    return decode(record(*encoded(value)))
