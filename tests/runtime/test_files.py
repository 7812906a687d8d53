import pytest

from rsfast.runtime.files import atomic


def test_a_write_that_breaks_off_leaves_the_earlier_file_and_nothing_else(tmp_path):
    def write_half():
        with atomic(path) as scratch:
            scratch.write_text("ha")
            raise KeyboardInterrupt

    path = tmp_path / "result.txt"
    path.write_text("whole")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"result.txt": "whole"}
