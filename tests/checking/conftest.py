import pytest


@pytest.fixture(autouse=True)
def dump_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKELOWP_DUMP_DIR", str(tmp_path / "dumps"))
    monkeypatch.delenv("FAKELOWP_BACKEND", raising=False)
    return tmp_path / "dumps"
