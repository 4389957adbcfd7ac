import os

import pytest

from fakelowp import Error
from fakelowp.files import write_file
from fakelowp.profiles import load_profile
from tests.checking.cases import cli


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "out.npz")
    with pytest.raises(Error, match="a device or a pipe"):
        write_file(pipe, "text")
    assert pipe.is_fifo()


@pytest.mark.parametrize(
    "arguments",
    [
        "sweep Relu --backend emulator:~nosuchuser/file.toml",
        "sweep Relu --criterion bound:~nosuchuser/file.toml",
        "sweep Relu --known ~nosuchuser/file.toml",
        "sweep Relu --backend onnxifi,library=~nosuchuser/file.so,isolate=false",
        "list --library ~nosuchuser/file.so",
    ],
)
def test_the_home_of_an_unknown_user_is_a_missing_file(arguments):
    result = cli(*arguments.split())
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "~nosuchuser/file." in result.stderr


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_file(tmp_path / "chip.toml", load_profile("bf16").to_toml())
    assert load_profile("~/chip.toml").format.name == "bf16"
