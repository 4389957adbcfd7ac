import os

import pytest

from fakelowp import Error
from fakelowp.files import write_file


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "out.npz")
    with pytest.raises(Error, match="a device or a pipe"):
        write_file(pipe, "text")
    assert pipe.is_fifo()
