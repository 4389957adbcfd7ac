"""Installs outside the checkout, with no extras and no compiler, and runs the main job."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.shared_material import ROOT, require

pytestmark = pytest.mark.skipif(not os.environ.get("CI"), reason="downloads packages; set CI=true to run it")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def interpreter(version, folder):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for path in (*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")):
        if path and subprocess.run([path, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return path
    require(shutil.which("micromamba"), f"needs Python {version}")
    call("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", f"python={version}")
    return folder / "bin" / "python"


def wheel_from_sdist(folder):
    call("git", "clone", "--quiet", ROOT, folder / "clone")
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", folder / "clone")
    (wheel,) = (folder / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"fakelowp"}
    for ending in ("fakelowp/py.typed", "/LICENSE", "builtin/README.md", "include/fakelowp.h", "/scan.html"):
        assert any(name.endswith(ending) for name in names), ending
    return wheel


@pytest.mark.parametrize(
    ("version", "source"), [("3.11", wheel_from_sdist), ("3.13", lambda folder: f"git+{ROOT.as_uri()}")]
)
def test_the_main_job_runs_from_an_installation(version, source, tmp_path):
    environment, elsewhere = tmp_path / "environment", tmp_path / "a folder née elsewhere"
    call(interpreter(version, tmp_path / "python"), "-m", "venv", environment)
    install = (environment / "bin" / "pip", "install", "--quiet", "--no-compile", source(tmp_path))
    call(*install, env={**os.environ, "CC": "false", "CXX": "false"})
    elsewhere.mkdir()
    bare = {"PATH": str(environment / "bin"), "HOME": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    before = set(environment.rglob("*"))
    call("fakelowp", "sweep", "SpatialBN", "FC", "Sigmoid", "--examples", 10, cwd=elsewhere, env=bare)
    assert set(environment.rglob("*")) == before, "a read-only installation must work"
    call("python", "-c", "from importlib.util import find_spec; assert not find_spec('caffe2')", env=bare)


def test_the_readme_s_first_command_sets_a_fresh_clone_up(tmp_path):
    """Its second command is the one that runs these tests."""
    call("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    assert "SpatialBN" in call("scripts/fakelowp", "sweep", "SpatialBN", cwd=tmp_path / "clone")
