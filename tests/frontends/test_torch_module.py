import re

import numpy as np
import pytest

import fakelowp
from fakelowp.frontends import load_model
from tests.shared_material import ROOT

torch = pytest.importorskip("torch")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(
            torch.nn.Conv2d(2, 4, 3, bias=False), torch.nn.BatchNorm2d(4), torch.nn.GELU(), torch.nn.Dropout()
        )
        self.norm = torch.nn.LayerNorm(4)

    def forward(self, image, offset, double=False):
        features = self.norm(self.body(image).mean((2, 3)) + offset)
        return {"logits": features * (2 if double else 1), "best": features.argmax(1)}


IMAGE = torch.randn(2, 2, 5, 5, generator=torch.Generator().manual_seed(1))
OFFSET = torch.tensor([0.5, -1, 2, 0])


@pytest.mark.parametrize(
    ("feeds", "double"),
    [((IMAGE, OFFSET), False), ({"double": True, "offset": OFFSET.double().numpy(), "image": IMAGE}, True)],
)
def test_a_module_runs_as_torch_does_in_inference(feeds, double):
    module = Net()
    got = fakelowp.run(module, feeds, "emulator:fp32")
    assert module.training
    assert module.body[1].num_batches_tracked == 0
    want = module.eval()(IMAGE, OFFSET, double)
    assert list(got) == ["logits", "best"]
    for name, array in got.items():
        np.testing.assert_allclose(array, want[name].detach(), 1e-5, 1e-6)


def test_scan_names_the_module_and_takes_samples_of_other_shapes():
    large = torch.tensor([300.0, -300, 100, -100])
    first = fakelowp.scan(Net(), [(IMAGE, OFFSET), (IMAGE, -OFFSET), (IMAGE[:1], large)]).findings[0]
    assert (first.module, first.step, first.event, first.sample) == ("norm", "square", "overflow", 2)


def test_check_takes_a_half_module_and_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKELOWP_DUMP_DIR", str(tmp_path))
    module, x = Net().body.half(), IMAGE.half()
    graph, feeds = load_model(module, x)
    assert {name: array.dtype for name, array in feeds.items()} == {"input": np.float16}
    assert [node.module for node in graph.nodes if node.op == "BatchNormalization"] == ["1"]
    fakelowp.check(module, x, backend="emulator:fp16", against="reference:fp16")
    with pytest.raises(fakelowp.Mismatch):
        fakelowp.check(graph, feeds, backend="emulator:fp16,rounding=up", against="reference:fp16")


def test_the_example_in_the_docs():
    example = re.search(r"-->\n```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)[1]
    torch.manual_seed(0)
    exec(f"{example}\ntest_my_block()", {})


def test_bad_feeds_are_explained():
    with pytest.raises(fakelowp.Error, match="did you mean 'offset'"):
        load_model(Net(), {"image": IMAGE, "ofset": OFFSET})
    with pytest.raises(fakelowp.Error, match="torch cannot export Net"):
        load_model(Net(), IMAGE)
