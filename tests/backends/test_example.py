import shutil
import subprocess
import sys

import fakelowp
from fakelowp.backends import list_backends, load_backend
from tests.backends.real import sweep
from tests.shared_material import ROOT

EXAMPLE = ROOT / "examples" / "backend"


def test_the_example_is_short():
    assert len((EXAMPLE / "numpy_backend.py").read_text().splitlines()) < 50


def test_the_example_installs_and_is_checked(tmp_path, monkeypatch):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    offline = "--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", tmp_path / "site", source], check=True
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert ("numpy", True) in [(each.name, each.usable) for each in list_backends()]
    assert isinstance(load_backend("numpy,isolate=false"), fakelowp.Backend)
    status, result = sweep("Add MatMul --backend numpy --examples 25")
    assert status == 0
    assert result["verdicts"]["pass"] >= 40
