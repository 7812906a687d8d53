import pytest


@pytest.fixture
def root(tmp_path):
    """Where a test puts its source images."""
    return tmp_path / "scenes"
