import os

import pytest
import torch

from tests.samples import build_task, write_pairs

pytest_plugins = ["tests.encoders"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="session")
def saved_clip(table, tmp_path_factory):
    """A folder such as `model.path` takes."""
    folder = tmp_path_factory.mktemp("models") / "clip"
    build_task(table, "seed=5").export(folder)
    return folder


@pytest.fixture
def require_package():
    def require(present, package):
        if not present:
            outcome = pytest.fail if os.environ.get("ISOGRAD_REQUIRE_SYSTEM_PACKAGES") else pytest.skip
            outcome(f"needs Debian's {package}")

    return require
