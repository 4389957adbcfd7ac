"""`fakelowp.compile`, whose later calls replay a recording."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
import torch

import fakelowp
from fakelowp.emulator import engine
from fakelowp.strategies import case_at, operators
from tests.backends.real import real_backend
from tests.bits import assert_same_bits

f32 = np.float32


def model(text, **constants):
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()
    )
    return parsed


def layer():
    weights = np.random.default_rng(0).standard_normal((8, 8), f32)
    return model("(float[N,8] x) => (float[N,8] y) { h = MatMul(x, w)  y = Softmax(h) }", w=weights)


def shuffled(feeds, random):
    return {
        name: random.permutation(x.ravel()).reshape(x.shape) if x.dtype.kind == "f" else x
        for name, x in feeds.items()
    }


@pytest.mark.parametrize("profile", ["nnpi", "h100", "glow"])
def test_a_replay_gives_what_a_first_run_gives(profile):
    random = np.random.default_rng(0)
    for name in operators():
        for index in range(40 if name == "Graph" else 2):
            case = case_at(name, 7, index)
            compiled = fakelowp.compile(case.graph, f"emulator:{profile}")
            for _ in range(4):
                feeds = shuffled(case.feeds, random)
                outputs = compiled(feeds)
            for output, want in fakelowp.run(case.graph, feeds, f"emulator:{profile}").items():
                assert_same_bits(outputs[output], want, (name, index))


def test_later_calls_lower_nothing_and_give_arrays_of_their_own(monkeypatch):
    compiled, inputs = fakelowp.compile(layer()), [np.full((2, 8), each, f32) for each in range(5)]
    wanted = [fakelowp.run(layer(), x, "reference:nnpi")["y"] for x in inputs]
    results = [compiled(x) for x in inputs[:2]]
    monkeypatch.delattr(engine, "Steps")
    results += [compiled(x) for x in inputs[2:]]
    assert_same_bits(np.stack([each["y"] for each in results]), np.stack(wanted))
    assert results[-1].placement == {"h": "emulator:nnpi", "y": "emulator:nnpi"}


def test_weights_are_packed_once_for_all_shapes(monkeypatch):
    from fakelowp.emulator import sums

    packs, pack = [], sums.pack
    monkeypatch.setattr(sums, "pack", lambda *arguments: packs.append(1) or pack(*arguments))
    compiled = fakelowp.compile(layer())
    assert [len(compiled(np.ones((rows, 8), f32))["y"]) for rows in (1, 5, 1, 1, 3)] == [1, 5, 1, 1, 3]
    assert len(packs) == 1


@pytest.mark.parametrize(
    ("nodes", "values"),
    [
        ("y = Reshape(x, k)", [[2, 3], [2, 3], [2, 3], [3, 2], [2, 3]]),
        ("y = Gather(x, k)", [[0, 1], [1, 1], [5, 0], [2, -1], [3, 4]]),
        ("s = Slice(x, k, end)  y = Neg(s)", [[1], [1], [1], [4], [0]]),
        (
            "c = Cast<to=1>(k)  g = Greater(x, c)  n = NonZero(g)  y = Cast<to=1>(n)",
            [[1], [1], [1], [3], [9]],
        ),
        ("c = Cast<to=1>(k)  y = Pow(x, c)", [[2], [2], [2], [3], [2]]),
    ],
)
def test_values_that_steer_a_run_are_not_frozen(nodes, values):
    steered, x = model(f"(float[6] x, int64[K] k) => (float[] y) {{ {nodes} }}", end=[6]), f32(range(6))
    compiled = fakelowp.compile(steered)
    for k in map(np.int64, values):
        assert_same_bits(compiled((x, k))["y"], fakelowp.run(steered, (x, k), "reference:nnpi")["y"])


def test_a_bad_index_in_a_replay_gets_its_message():
    compiled = fakelowp.compile(model("(float[6] x, int64[1] k) => (float[1] y) { y = Gather(x, k) }"))
    for k in range(3):
        assert compiled((f32(range(6)), np.int64([k])))["y"] == k
    with pytest.raises(fakelowp.Error, match="Gather 'y'"):
        compiled((f32(range(6)), np.int64([6])))


def test_threads_may_share_it():
    compiled, inputs = fakelowp.compile(layer()), [np.full((2, 8), each / 64, f32) for each in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = [each["y"] for each in pool.map(compiled, inputs)]
    assert_same_bits(np.concatenate(results), compiled(np.concatenate(inputs))["y"])


def test_an_onnx_model_is_read_at_once(tmp_path):
    with pytest.raises(fakelowp.Error, match="cannot read"):
        fakelowp.compile(tmp_path / "missing.onnx")
    given = layer()
    compiled, x = fakelowp.compile(given), np.ones((1, 8), f32)
    wanted = fakelowp.run(given, x)["y"]
    given.Clear()
    assert_same_bits(compiled(x)["y"], wanted)


def test_a_real_backend_and_a_module_take_new_shapes():
    module = torch.nn.Linear(8, 2).eval()
    for subject, backend in ((layer(), real_backend("onnxruntime")), (module, "emulator:fp16")):
        compiled = fakelowp.compile(subject, backend)
        for rows in (1, 3, 1):
            x = torch.randn(rows, 8)
            assert_same_bits(*[*compiled(x).values(), *fakelowp.run(subject, x, backend).values()])
