import pytest

from fakelowp.caffe2 import workspace
from fakelowp.frontends.caffe2 import flags


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch, tmp_path):
    """Flags and workspaces are process-wide, and old tests write to the current folder."""
    monkeypatch.setattr(flags, "GIVEN", {})
    for name in ("FAKELOWP_BACKEND", "OSS_ONNXIFI_LIB"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FAKELOWP_DUMP_DIR", str(tmp_path / "dumps"))
    monkeypatch.chdir(tmp_path)
    with workspace.WorkspaceGuard("under test"):
        workspace.ResetWorkspace()
        yield
