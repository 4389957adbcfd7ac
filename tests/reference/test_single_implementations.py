"""The engines share the code of these operators, so each is held to an outside one."""

import json
from contextlib import suppress
from math import prod

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import fakelowp
from fakelowp.frontends.onnx_downgrades import set_opset
from fakelowp.graph.model import single_node
from fakelowp.graph.schemas import NEWEST_OPSET
from fakelowp.records import OPERATORS, Trait, names_with
from fakelowp.strategies import case_at, operators
from tests.backends.real import real_backend
from tests.checking.cases import cli
from tests.shared_material import ROOT

i64 = np.int64
SINGLE = [
    name for name, each in OPERATORS.all.items() if each.implementations == 1 and Trait.OWN not in each.traits
]
TESTED_APART = {"If", "Loop", "Scan", *names_with(Trait.RANDOM)}
# By tests/backends/test_caffe2_operators.py, through the operators that are made of them.
HELD_TO_CAFFE2 = ("SegmentPlaces", "GroupIndices", "LastPlaces")


class Draw:
    """Inputs and attributes for the operators that sweeps have no cases of."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.shape = tuple(self.random.integers(1, 5, self.random.integers(2, 5)).tolist())
        self.axis = int(self.random.integers(-len(self.shape), len(self.shape)))
        self.length = self.shape[self.axis]

    def whole(self, low, high, shape=()):
        return np.asarray(self.random.integers(low, high, shape))

    def flag(self):
        return int(self.whole(0, 2))

    def x(self, shape=None):
        return np.float32(self.whole(-4, 5, self.shape if shape is None else shape) / 2)

    def special(self):
        return self.random.choice(np.float32([0, 1, np.inf, -np.inf, np.nan]), self.shape)

    def truths(self):
        return self.x() > 0

    def bytes(self, high=256):
        return np.uint8(self.whole(0, high, self.shape))

    def places(self):
        """A permutation along the axis, so that no two updates meet."""
        return self.random.random(self.shape).argsort(self.axis)

    def rows(self):
        return self.random.permutation(self.shape[0])[:, None]


def _each(names, draw):
    return dict.fromkeys(names.split(), draw)


OTHERS = {
    **_each("Equal Less LessOrEqual Greater GreaterOrEqual", lambda d: ([d.special(), d.special()[0]], {})),
    **_each("And Or Xor", lambda d: ([d.truths(), d.truths()[0]], {})),
    **_each("BitwiseAnd BitwiseOr BitwiseXor", lambda d: ([d.bytes(), d.bytes()[0]], {})),
    **_each("IsNaN Size NonZero Identity Dropout", lambda d: ([d.special()], {})),
    **_each(
        "ArgMax ArgMin",
        lambda d: ([d.x()], {"axis": d.axis, "keepdims": d.flag(), "select_last_index": d.flag()}),
    ),
    "Not": lambda d: ([d.truths()], {}),
    "BitwiseNot": lambda d: ([d.bytes()], {}),
    "BitShift": lambda d: ([d.bytes(), d.bytes(8)], {"direction": ("LEFT", "RIGHT")[d.flag()]}),
    "IsInf": lambda d: ([d.special()], {"detect_negative": d.flag(), "detect_positive": d.flag()}),
    "Mod": lambda d: ([d.whole(-9, 9, d.shape), d.whole(-3, 3, d.shape) * 2 + 1], {"fmod": d.flag()}),
    "TopK": lambda d: ([d.x(), d.whole(1, d.length + 1, 1)], {"axis": d.axis, "largest": d.flag()}),
    "Shape": lambda d: ([d.x()], {"start": d.axis, "end": int(d.whole(-5, 6))}),
    "Expand": lambda d: ([d.x()[:1], i64([2, *d.shape])], {}),
    "Tile": lambda d: ([d.x(), d.whole(1, 3, len(d.shape))], {}),
    "DepthToSpace": lambda d: (
        [d.x((1, 8, *d.shape[:2]))],
        {"blocksize": 2, "mode": ("DCR", "CRD")[d.flag()]},
    ),
    "SpaceToDepth": lambda d: ([d.x((*d.shape[:2], 4, 6))], {"blocksize": 2}),
    "Gather": lambda d: ([d.x(), d.whole(-d.length, d.length, (2, 3))], {"axis": d.axis}),
    "GatherElements": lambda d: ([d.x(), d.places() - d.flag() * d.length], {"axis": d.axis}),
    "GatherND": lambda d: ([d.x(), d.whole(0, d.shape[1], (d.shape[0], 2, 1))], {"batch_dims": 1}),
    "ScatterElements": lambda d: ([d.x(), d.places(), d.x()], {"axis": d.axis}),
    "ScatterND": lambda d: ([d.x(), d.rows(), d.x()], {}),
    "Compress": lambda d: ([d.x(), d.x((d.length,)) > 0], {"axis": d.axis}),
    "Where": lambda d: ([d.truths(), d.x()[0], d.x()], {}),
    "Trilu": lambda d: ([d.x(), d.whole(-4, 5)], {"upper": d.flag()}),
    "Pad": lambda d: (
        [d.x(), d.whole(0, d.shape * 2, 2 * len(d.shape)), d.x(())],
        {"mode": ("constant", "edge", "wrap", "reflect")[d.whole(0, 4)]},
    ),
    "Range": lambda d: ([d.x(()), d.x(()) * 8, d.x(()) + np.float32(0.25)], {}),
    "OneHot": lambda d: ([d.whole(-5, 5, d.shape), i64(5), d.x((2,))], {"axis": d.axis}),
    "ConstantOfShape": lambda d: ([i64(d.shape)], {"value": d.x((1,))}),
    "Cast": lambda d: ([d.x()], {"to": (1, 6, 7, 9, 10)[d.whole(0, 5)]}),
    "CastLike": lambda d: ([d.x(), (d.truths(), d.whole(0, 1))[d.flag()]], {}),
    **_each("HannWindow HammingWindow BlackmanWindow", lambda d: ([d.whole(2, 40)], {"periodic": d.flag()})),
    "MelWeightMatrix": lambda d: (
        [d.whole(2, 20), d.whole(16, 200), i64(16000), np.float32(d.whole(0, 300)), np.float32(7600)],
        {},
    ),
    "EyeLike": lambda d: ([d.x(d.shape[:2])], {"k": int(d.whole(-3, 4)), "dtype": (1, 7)[d.flag()]}),
    "BitCast": lambda d: ([d.x()], {"to": 6}),
    "Unique": lambda d: ([d.x()], {"sorted": d.flag()}),
    "Pack": lambda d: ([d.bytes(8)], {"bits": 3, "axis": d.axis}),
    "Unpack": lambda d: ([d.bytes(), i64(2 * d.length)], {"bits": 4, "axis": d.axis}),
    "ReverseSequence": lambda d: ([d.x(), d.whole(1, d.shape[0] + 1, d.shape[1])], {}),
    "CenterCropPad": lambda d: ([d.x(), d.whole(1, 7, len(d.shape))], {}),
    "MaxUnpool": lambda d: (
        [d.x((1, 2, 3)), d.random.permutation(12)[:6].reshape(1, 2, 3)],
        {"kernel_shape": (2,), "strides": (2,)},
    ),
    "TensorScatter": lambda d: (
        [d.x((2, 6, 3)), d.x((2, d.length, 3)), d.whole(0, 9, 2)],
        {"mode": "circular"},
    ),
    "TfIdfVectorizer": lambda d: (
        [d.whole(0, 3, (2, 9))],
        {"mode": ("TF", "IDF", "TFIDF")[d.whole(0, 3)], "weights": (0.5, 2.0, 3.0, 0.25)}
        | {"min_gram_length": 1 + d.flag(), "max_gram_length": 2, "max_skip_count": int(d.whole(0, 3))}
        | {"pool_int64s": (0, 2, 0, 1, 2, 2), "ngram_counts": (0, 2), "ngram_indexes": (0, 1, 2, 3)},
    ),
    "Squeeze": lambda d: ([d.x((1, prod(d.shape), 1)), i64([0, -1][: 1 + d.flag()])], {}),
}


def cases_of(op):
    for index in range(24 if OPERATORS.all[op].body else 40):
        if op in OTHERS and not (op.startswith("Scatter") and index % 2):  # a sweep's have reductions
            inputs, attributes = OTHERS[op](Draw(index))
            feeds = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs)}
            yield single_node(op, feeds, ("y", "z")[: 1 + (op == "TopK")], **attributes), feeds
        else:
            case = case_at(op, 0, index, format="fp32", regime="ordinary")
            if all(array.size for array in case.tensors.values()):  # which the evaluator often cannot take
                yield case.graph, case.feeds


def oracle(graph, feeds):
    """ONNX's evaluator, or ONNX Runtime for what that cannot run. None if neither can."""
    model = graph.to_onnx()
    set_opset(model, max(model.opset_import[0].version, min(NEWEST_OPSET, 21)))
    if graph.nodes[0].op not in ("RNN", "GRU", "LSTM"):  # it ignores their lengths, clips and activations
        with suppress(Exception):
            return ReferenceEvaluator(model).run(None, feeds)
    with suppress(fakelowp.Error):
        return [*real_backend("onnxruntime,isolate=false").compile(graph)(feeds).values()]


@pytest.mark.parametrize("op", [name for name in SINGLE if name not in TESTED_APART])
def test_it_gives_what_onnx_gives(op, monkeypatch):
    monkeypatch.setenv(
        "FAKELOWP_THREADS", "1"
    )  # each of ONNX Runtime's quantises its own rows of an LSTM's state
    assert op in OTHERS or op in operators()
    # The oracles add the zero point before they round, or round the multiplier, and so break ties otherwise.
    requantises = Trait.QUANTISES | Trait.DEQUANTISES in OPERATORS.all[op].traits
    judged = codes = ties = 0
    for graph, feeds in cases_of(op):
        if wanted := oracle(graph, feeds):
            judged += 1
            for got, want in zip(fakelowp.run(graph, feeds, "reference:fp32").values(), wanted, strict=True):
                got, want = np.float64(got), np.float64(want)
                np.testing.assert_allclose(got, want, 1e-5, 1 if requantises else 1e-6, strict=True)
                codes, ties = codes + got.size, ties + requantises * np.count_nonzero(got != want)
    assert judged >= 16 and ties <= codes / 100


def test_they_are_listed_as_such():
    rows = json.loads(cli("list", "operators", "--json").stdout)["operators"]
    assert {row["name"] for row in rows if row["implementations"] == 1} == {*SINGLE, *HELD_TO_CAFFE2}
    section = (
        (ROOT / "docs/models.md").read_text().partition("only one implementation")[2].partition("\n## ")[0]
    )
    assert [name for name in SINGLE if name.rpartition(".")[2] not in section] == []
