"""Users' test files, run by pytest in a process of its own."""

import os
import subprocess
import sys

USER_TEST = """
import numpy as np
from hypothesis import Phase, given, settings, strategies as st
from onnx import parser

import fakelowp

MODEL = parser.parse_model('''
<ir_version: 10, opset_import: ["": 21]>
square (float[N] x) => (float[N] y) { y = Mul(x, x) }
''')


@settings(deadline=200, max_examples=10, derandomize=True, phases=[Phase.generate, Phase.shrink])
@given(st.integers(1, 40))
def test_square(size):
    fakelowp.check(MODEL, {"x": np.full(size, 1e-3, np.float32)}, against="reference:nnpi")
"""


def pytest_on(folder, source, *options, **environment):
    (folder / "test_user.py").write_text(source)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if name != "PYTEST_ADDOPTS"} | environment,
        capture_output=True,
        text=True,
    )


def test_other_peoples_runs_import_nothing_and_shadow_nothing(tmp_path):
    source = """
import importlib.util, sys

def test_clean():
    ours = {name for name in sys.modules if name.startswith("fakelowp.")}
    assert ours <= {"fakelowp.pytest_plugin", "fakelowp.deadlines"}
    assert "numpy" not in sys.modules
    assert importlib.util.find_spec("caffe2") is None
"""
    result = pytest_on(tmp_path, source)
    assert result.returncode == 0, result.stdout


def test_first_imports_and_compilation_do_not_trip_the_deadline(tmp_path):
    result = pytest_on(tmp_path, USER_TEST, FAKELOWP_CACHE_DIR=str(tmp_path / "cold"))
    assert result.returncode == 0, result.stdout


def test_an_option_picks_the_backend_under_xdist_and_one_shrunk_dump_stays(tmp_path, dump_dir):
    (tmp_path / "chip.toml").write_text('base = "nnpi"\nsubnormals = "flush"\n')
    result = pytest_on(tmp_path, USER_TEST, "-n", "1", "--fakelowp-backend", "emulator:chip.toml")
    (dump,) = dump_dir.iterdir()
    assert result.returncode == 1
    for part in ("1 of 1 elements differ", "subnormals are flushed", f"fakelowp replay {dump}"):
        assert part in result.stdout


def test_named_settings_the_fixture_and_caffe2(tmp_path):
    source = """
from caffe2.python import workspace
from hypothesis import settings

def test_options(fakelowp_backend):
    assert settings().max_examples == 5000
    assert fakelowp_backend == "reference:glow"
"""
    options = "--hypothesis-profile=nightly", "--fakelowp-backend=reference:glow", "--fakelowp-caffe2"
    result = pytest_on(tmp_path, source, *options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_bad_option_is_a_usage_error(tmp_path):
    for option, message in (
        ("--fakelowp-backend=emulater", "did you mean"),
        ("--fakelowp-library=no.so", "no.so"),
    ):
        result = pytest_on(tmp_path, "", option)
        assert result.returncode == 4
        assert message in result.stderr
        assert "Traceback" not in result.stderr
