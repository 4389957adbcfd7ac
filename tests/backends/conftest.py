import pytest

from tests.checking.conftest import dump_dir  # noqa: F401


@pytest.fixture
def faulty_plug_in(tmp_path, monkeypatch):
    """Installs tests/backends/faulty_backend.py as the backend `faulty`. Returns the folder that does it."""
    metadata = tmp_path / "site" / "faulty-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[fakelowp.backends]\nfaulty = tests.backends.faulty_backend:Faulty\n"
        "absent = tests.backends.faulty_backend:Absent\n"
        "positional = tests.backends.faulty_backend:Positional\n"
        "tidy = tests.backends.faulty_backend:Tidy\n"
        "broken = no_such_module:Backend\n"
    )
    monkeypatch.syspath_prepend(metadata.parent)
    return metadata.parent
