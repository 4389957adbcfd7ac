import pytest

from fakelowp.backends import load_backend, register_backend
from fakelowp.backends.loading import _load
from fakelowp.backends.registry import unregister_backend
from fakelowp.sweeps import pairs, tasks


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FAKELOWP_DUMP_DIR", str(tmp_path / "loose dumps"))


class Device:
    """The reference, until a test gives it a fault: a function of a graph and its right outputs."""

    name = "device"
    arguments = ("--backend", "device", "--against", "reference:fp16", "--criterion", "exact")

    def __init__(self):
        self.fault = lambda graph, outputs: outputs
        self.refuses = ()

    def supports(self, node, graph):
        return node.op not in self.refuses

    def compile(self, graph):
        program = load_backend("reference:fp16").compile(graph)
        return lambda feeds: self.fault(graph, program(feeds))


@pytest.fixture
def device():
    device = Device()
    register_backend("device", lambda: device)
    yield device
    unregister_backend("device")
    for cached in (_load, pairs.load_bench, tasks._prepare):
        cached.cache_clear()
