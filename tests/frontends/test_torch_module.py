import re

import numpy as np
import pytest

import fakelowp
from fakelowp.frontends import load_model
from tests.shared_material import ROOT

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.* is in training mode")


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
    with pytest.raises(fakelowp.Error, match=r"Net fails on these inputs: .*'offset'"):
        load_model(Net(), IMAGE)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sevens(graph, examples):
    return lambda *inputs: [torch.full_like(y, 7) for y in graph(*inputs)]


def softmax(x):
    return x.softmax(-1)


def compiled_in_place(module):
    module.compile(backend=sevens)
    return module


def with_compiled_forward(module):
    module.forward = torch.compile(module.forward, backend=sevens)
    return module


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: torch.compile(Calling(softmax), backend=sevens), "the module"),
        (lambda: Calling(torch.compile(torch.nn.Softmax(-1), backend=sevens)), "the submodule 'function'"),
        (lambda: compiled_in_place(Calling(softmax)), "the module"),
        (lambda: torch.nn.Sequential(compiled_in_place(Calling(softmax))), "the submodule '0'"),
        (lambda: with_compiled_forward(Calling(softmax)), "the module"),
        (lambda: Calling(torch.compile(softmax, backend=sevens)), "the function 'softmax'"),
        (lambda: Calling(torch.compile(torch.tanh, backend=sevens)), "the function"),
    ],
)
def test_compiled_code_is_refused_and_not_unwrapped(make, named):
    with pytest.raises(fakelowp.Unsupported, match=f"{named}.* is compiled with torch.compile"):
        fakelowp.check(make(), OFFSET.half(), "torch,isolate=false")


def test_hooks_run_and_uncompiled_code_is_taken():
    module = torch.compile(Calling(torch.neg), backend=sevens)._orig_mod
    module.forward = torch.compiler.disable(module.forward)
    module.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    module.register_forward_hook(lambda module, inputs, output: output * 2)
    assert fakelowp.run(module, OFFSET, "emulator:fp32")["output"].tolist() == [-3, 0, -6, -2]


def test_training_mode_is_not_dropped_in_silence(recwarn):
    module = torch.nn.Sequential(torch.nn.Dropout(0), torch.nn.Linear(4, 4), torch.nn.Dropout())
    with pytest.warns(UserWarning, match="Dropout '2' is in training mode"):
        load_model(module, OFFSET)
    load_model(module[:2], OFFSET)
    assert not [each for each in recwarn if "training mode" in str(each.message)]


@pytest.mark.parametrize(
    ("function", "factors"),
    [
        (lambda x: x, {"output": 1}),
        (lambda x: (x, x, y := -x, y), {"output.0": 1, "output.1": 1, "output.2": -1, "output.3": -1}),
        (lambda x: {"x": -x, "same": x}, {"output.x": -1, "same": 1}),
    ],
)
def test_a_module_may_return_its_input(function, factors):
    got = fakelowp.run(Calling(function), OFFSET, "emulator:fp32")
    assert {name: array.tolist() for name, array in got.items()} == {
        name: (factor * OFFSET).tolist() for name, factor in factors.items()
    }


@pytest.mark.parametrize(
    ("shape", "linear"), [((90,), "linear"), ((90, 30), "bilinear"), ((9, 30, 10), "trilinear")]
)
def test_a_module_resizes_as_torch_does(shape, linear):
    modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", linear)]
    modes += [{"mode": linear, "align_corners": True}]
    if len(shape) == 2:
        modes += [{"mode": "bicubic"}, {"mode": "bicubic", "antialias": True}]
    targets = [{"scale_factor": factor} for factor in (1 / 3, 0.7, 3 / 7, 1.01, 2)] + [{"size": 13}]
    module = Calling(
        lambda x: {
            f"{mode} {target}": torch.nn.functional.interpolate(x, **mode, **target)
            for mode in modes
            for target in targets
        }
    )
    x = torch.rand(1, 1, *shape, generator=torch.Generator().manual_seed(0))
    got = fakelowp.run(module, x, "reference:fp32")
    for name, wanted in module(x).items():
        np.testing.assert_allclose(got[name], wanted, atol=1e-4, err_msg=name, strict=True)


def test_a_profile_does_not_narrow_the_places_that_a_module_samples():
    module, x = (
        torch.nn.Upsample(scale_factor=0.7, mode="nearest-exact"),
        torch.arange(5000.0)[None, None] % 7,
    )
    np.testing.assert_array_equal(fakelowp.run(module, x, "emulator:bf16")["output"], module(x))
