import pytest

# Lightning's advice on workers, loggers and the like.
_ADVICE = "ignore:::lightning", "ignore:::pytorch_lightning"


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings(*_ADVICE))
