import os

import pytest

from tests.slurm.sandbox import MARKER


@pytest.fixture(autouse=True)
def only_in_the_sandbox(require_package):
    """Never on a real cluster that happens to be there."""
    require_package(MARKER in os.environ, "Slurm, started by: make test-slurm")
