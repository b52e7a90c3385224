import os

import pytest
import torch

from isograd.data import read_files
from isograd.models.clip import build_clip
from isograd.models.export import export_clip
from tests.samples import make_config, table_overrides, write_pairs


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="session")
def saved_clip(table, tmp_path_factory):
    """A folder such as `model.path` takes."""
    config = make_config(*table_overrides(table), "seed=5")
    folder = tmp_path_factory.mktemp("models") / "clip"
    export_clip(build_clip(config, read_files(config.data).train), folder, "float32")
    return folder


@pytest.fixture
def require_package():
    def require(present, package):
        if not present:
            outcome = pytest.fail if os.environ.get("ISOGRAD_REQUIRE_SYSTEM_PACKAGES") else pytest.skip
            outcome(f"needs Debian's {package}")

    return require
