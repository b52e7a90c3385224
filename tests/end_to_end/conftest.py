import pytest

from tests.end_to_end.commands import TRAIN, run


@pytest.fixture(scope="session")
def quickstart(tmp_path_factory):
    """The folder and the output of `make run`."""
    cwd = tmp_path_factory.mktemp("quickstart")
    status, output = run([*TRAIN, "+experiment=clip_digits"], cwd)
    assert status == 0, output
    (run_dir,) = cwd.glob("outputs/*/*")
    return run_dir, output
