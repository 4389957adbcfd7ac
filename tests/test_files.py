import os

import numpy as np
import pytest
from click.testing import CliRunner

from fakelowp import Error
from fakelowp.cli import main
from fakelowp.files import write_file
from fakelowp.frontends import load_model
from fakelowp.frontends.tensor_files import read_tensors
from fakelowp.graph.model import single_node
from fakelowp.profiles import load_profile
from tests.checking.cases import cli, saved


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


@pytest.mark.parametrize("read", [load_model, read_tensors])
def test_a_git_lfs_pointer_is_named(tmp_path, read):
    write_file(tmp_path / "file", "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    with pytest.raises(Error, match="git lfs pull"):
        read(tmp_path / "file")


def test_a_toml_error_shows_what_cannot_be_seen(tmp_path):
    write_file(tmp_path / "chip.toml", 'version = 1\r\nformat =\xa0"fp16"\r\n')
    with pytest.raises(Error, match=r"line 2.*format =\\xa0"):
        load_profile(tmp_path / "chip.toml")


def test_a_name_that_the_locale_cannot_spell_is_still_printed(tmp_path):
    feeds = {"x": np.ones(1, np.float32)}
    case = saved(tmp_path, single_node("Relu", feeds, ["→y"]), feeds)
    arguments = ["run", *map(str, case), "--output", str(tmp_path / "out.npz")]
    result = CliRunner(charset="cp1252").invoke(main, arguments)
    assert (result.exit_code, r"\u2192y: float32[1]" in result.stdout) == (0, True)
