"""The pytest plug-in. Every pytest run loads it, so it imports nothing until an option asks."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

# For --hypothesis-profile, unless the user's own conftest has registered the name.
_HYPOTHESIS_SETTINGS: dict[str, dict[str, Any]] = {
    "quick": {"max_examples": 25, "derandomize": True},
    "nightly": {"max_examples": 5000, "derandomize": False, "print_blob": True},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fakelowp")
    group.addoption(
        "--fakelowp-caffe2", action="store_true", help="Make `import caffe2` give fakelowp's Caffe2 API."
    )
    group.addoption(
        "--fakelowp-backend",
        metavar="B",
        help="The backend under test, for fakelowp.check and for Caffe2's Onnxifi operators.",
    )
    group.addoption(
        "--fakelowp-library",
        action="append",
        default=[],
        metavar="PATH",
        help="Load custom operators and backends from this library. May be repeated.",
    )


@pytest.hookimpl(tryfirst=True)  # Caffe2's own conftest.py imports caffe2
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.fakelowp_caffe2:
        from fakelowp import caffe2

        _or_usage_error(caffe2.install)


@pytest.hookimpl(tryfirst=True)  # before Hypothesis's plug-in looks its profile up
def pytest_configure(config: pytest.Config) -> None:
    if (name := config.getoption("--hypothesis-profile", None)) in _HYPOTHESIS_SETTINGS:
        _register_settings(name)
    for path in config.getoption("--fakelowp-library"):
        _or_usage_error(_load_library, config.invocation_params.dir / path)
    if backend := config.getoption("--fakelowp-backend"):
        patch = pytest.MonkeyPatch()
        patch.setenv("FAKELOWP_BACKEND", _or_usage_error(_checked_backend, backend))
        config.add_cleanup(patch.undo)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [f"fakelowp backend: {backend}"] if (backend := os.environ.get("FAKELOWP_BACKEND")) else []


@pytest.fixture(scope="session")
def fakelowp_backend() -> str:
    """The backend under test, as a string for fakelowp.run."""
    from fakelowp.checking.defaults import backend_under_test

    return backend_under_test()


def _register_settings(name: str) -> None:
    from hypothesis import HealthCheck, settings
    from hypothesis.errors import InvalidArgument

    try:
        settings.get_profile(name)
    except InvalidArgument:
        slow = [HealthCheck.too_slow]
        settings.register_profile(
            name, deadline=None, suppress_health_check=slow, **_HYPOTHESIS_SETTINGS[name]
        )


def _load_library(path: Path) -> None:
    from fakelowp import library

    library.load(path)


def _checked_backend(text: str) -> str:
    """The string with any profile file made absolute, since tests may change folder."""
    from fakelowp.backends import load_backend
    from fakelowp.backends.loading import Spec
    from fakelowp.files import user_path

    name = load_backend(text).name
    spec = Spec.parse(name if name.startswith("emulator:") else text)  # a bare profile means the emulator
    if not spec.profile.lower().endswith(".toml"):
        return text
    return str(replace(spec, profile=str(user_path(spec.profile).absolute())))


def _or_usage_error(function: Callable[..., Any], *arguments: Any) -> Any:
    from fakelowp.errors import Error

    try:
        return function(*arguments)
    except Error as error:
        raise pytest.UsageError(f"fakelowp: {error}") from None
