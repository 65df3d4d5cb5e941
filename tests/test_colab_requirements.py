"""Installing on Colab must replace none of its packages: that would need a restart."""

import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement

REPOSITORY = Path(__file__).parents[1]

LINES = (REPOSITORY / "tests/hosts/colab.txt").read_text().splitlines()
COLAB = dict(line.split("==") for line in LINES if not line.startswith("#"))


def requirements():
    # Python 3.10 has no tomllib.
    project = (REPOSITORY / "pyproject.toml").read_text()
    listed = re.search(r"^dependencies = \[(.+?)^]", project, re.DOTALL | re.MULTILINE)[1]
    return [Requirement(text) for text in re.findall(r'^ *"(.+)",', listed, re.MULTILINE)]


@pytest.mark.parametrize("requirement", requirements(), ids=lambda it: it.name)
def test_the_version_on_colab_meets_our_requirement(requirement):
    assert requirement.name in COLAB, "Add Colab's version to tests/hosts/colab.txt."
    assert COLAB[requirement.name] in requirement.specifier
