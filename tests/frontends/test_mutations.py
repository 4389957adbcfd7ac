"""A damaged model or input file gives a result or a fakelowp.Error, and never a crash."""

import os
import random
from collections import Counter

import numpy as np
import pytest

import fakelowp
from fakelowp.frontends.tensor_files import SUFFIXES, read_tensors, write_tensors
from tests.frontends.onnx_builders import parse

TRIALS = int(os.environ.get("FAKELOWP_MUTATIONS", "400"))
X = np.random.default_rng(0).standard_normal((1, 2, 4, 4), np.float32)
MODEL = """(float[N,2,4,4] x) => (float[?,?] y)
<float[2,2,1,1] w = {1, 2, 3, 4}, float[2] s = {1, 2}, int64[2] n = {-1, 2}, int64[1] i = {1},
 int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, float[4] scales = {1, 1, 2, 2}, float[0] none = {}>
{
    a = Conv<strides = [1, 1], pads = [0, 0, 0, 0], group = 1, dilations = [1, 1]>(x, w, s)
    b = BatchNormalization<epsilon = 0.001>(a, s, s, s, s)
    c = Pad(b, pads)
    d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
    e = Resize<mode = "linear">(d, none, scales)
    f = Transpose<perm = [0, 2, 3, 1]>(e)
    g = Reshape(f, n)
    h, j = Split<axis = 1, split = [1, 1]>(g)
    k = Gather<axis = 1>(g, i)
    l = Concat<axis = 1>(h, j, k)
    m = local.f(l)
    o = Cast<to = 1>(m)
    p = Gemm<transA = 1>(o, g)
    y = ReduceMean<axes = [1]>(p)
}"""
FUNCTION = '<domain: "local", opset_import: ["": 11]> f (a) => (b) { b = Softmax<axis = 0>(a) }'


def mutants(data):
    chance = random.Random(0)
    for _ in range(TRIALS):
        mutant = bytearray(data)
        for _ in range(chance.choice([1, 1, 1, 2, 4])):
            at = chance.randrange(len(mutant))
            byte = chance.choice(
                [0, 1, 2, 3, 127, 255, chance.randrange(256), mutant[at] ^ 1 << chance.randrange(8)]
            )
            mutant[at : at + chance.choice([1] * 8 + [0, 9])] = [byte]
        yield bytes(mutant)


def outcomes(path, use):
    counts = Counter()
    for mutant in mutants(path.read_bytes()):
        path.write_bytes(mutant)
        try:
            use(path)
            counts["read"] += 1
        except fakelowp.Error:
            counts["refused"] += 1
    return counts


@pytest.mark.parametrize("backend", ["reference:fp16", "emulator:fp16"])
def test_mutated_model(tmp_path, backend):
    path = tmp_path / "model.onnx"
    path.write_bytes(parse(MODEL, 11, FUNCTION).SerializeToString())
    assert fakelowp.run(path, X, backend)["y"].shape == (3, 1)
    assert outcomes(path, lambda path: fakelowp.run(path, X, backend)).keys() == {"read", "refused"}


@pytest.mark.parametrize("suffix", [*SUFFIXES, "-compressed.npz"])
def test_mutated_inputs(tmp_path, suffix):
    path = tmp_path / f"inputs{suffix}"
    if suffix in SUFFIXES:
        write_tensors(path, {"x": X[0, 0]})
    else:
        np.savez_compressed(path, x=X, y=np.arange(3))
    assert outcomes(path, read_tensors).keys() == {"read", "refused"}
