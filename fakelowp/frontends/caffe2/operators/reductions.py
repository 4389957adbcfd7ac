"""Reductions, distances, losses and rankings that are formulas of simpler operators."""

import math
from functools import partial

import numpy as np

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.draft import Site, composed
from fakelowp.frontends.caffe2.operators.elementwise import require_one_shape


def _reduce_end(op: str, is_front: bool, site: Site, x: str, lengths: str = "") -> str:
    """`lengths` says how many terms each result takes."""
    shape, count = site.shape(x), site.arguments.integer("num_reduce_dim", 1)
    if not 0 <= count <= len(shape):
        raise Error(f"num_reduce_dim is {count}, but the input has {len(shape)} axes")
    cut = count if is_front else len(shape) - count
    gone, kept = (shape[:cut], shape[cut:])[:: 1 if is_front else -1]
    rows = site("Flatten", x, axis=cut)
    rows = site("Transpose", rows) if is_front else rows
    if lengths:
        is_taken = site(
            "Less", np.arange(math.prod(gone), dtype=site.dtype(lengths)), site("Unsqueeze", lengths, [1])
        )
        rows = site("Where", is_taken, rows, np.array(-np.inf if op == "ReduceMax" else 0, site.dtype(x)))
    if lengths and op == "ReduceMean":
        y = site("Div", site.reduced("ReduceSum", rows, [1]), site.cast(lengths, site.dtype(x)))
    else:
        y = site.reduced(op, rows, [1])
    return site.reshaped("result", y, kept)


def _total(site: Site, x: str, average: bool = False) -> str:
    op = "ReduceMean" if average or site.arguments.integer("average", 0) else "ReduceSum"
    return site.reduced(op, site("Reshape", x, [-1]), [0])


def _lp_norm(site: Site, x: str) -> str:
    if (p := site.arguments.integer("p", 2)) not in (1, 2):
        raise Error(f"p must be 1 or 2, not {p}")
    return site("Reshape", _total(site, site("Abs", x) if p == 1 else site("Mul", x, x)), [1])


def _by_row(site: Site, x: str) -> str:
    shape = require_one_shape(site)
    return site.reduced("ReduceSum", site("Flatten", x, axis=min(len(shape), 1)), [1])


def _dot(site: Site, a: str, b: str) -> str:
    return _by_row(site, site("Mul", a, b))


def _squared_distance(site: Site, a: str, b: str) -> str:
    difference = site("Sub", a, b)
    return site("Mul", _dot(site, difference, difference), 0.5)


def _cosine(site: Site, a: str, b: str) -> str:
    squares = (site("Max", _dot(site, x, x), 1e-12) for x in (a, b))
    return site("Div", _dot(site, a, b), site("Sqrt", site("Mul", *squares)))


def _normalise(op: str, site: Site, x: str) -> str:
    return site("Div", x, site("Max", site.reduced(op, x, [site.axis(site.rank(x), -1)], keepdims=1), 1e-12))


def _place(op: str, site: Site, x: str) -> str:
    return site(op, x, axis=site.axis(site.rank(x), -1), keepdims=site.arguments.integer("keepdims", 1))


def _top(site: Site, x: str, *_: str) -> list[str]:
    """Beyond the last element come zeros, with the index -1."""
    shape, axis = site.shape(x), site.axis(site.rank(x), -1)
    if len(given := site.whole_numbers("k", 1)) != 1 or given[0] < 1:
        raise Error("it needs k, which must be at least 1")
    count = min(given[0], shape[axis])
    values, places = site.several(2, "TopK", x, site.constant("k", [count]), axis=axis)
    flat = site(
        "GatherElements",
        site("Reshape", site("Range", 0, math.prod(shape), 1), shape, allowzero=1),
        places,
        axis=axis,
    )
    if count < given[0]:
        values, places, flat = (
            site("Pad", name, [0, given[0] - count], np.array(fill, site.dtype(name)), [axis])
            for name, fill in ((values, 0), (places, -1), (flat, -1))
        )
    return [values, places, site("Reshape", flat, [-1])]


def _one_hot(site: Site, rows: str, labels: str) -> str:
    classes = np.arange(site.shape(rows)[1], dtype=site.dtype(labels))
    return site.cast(site("Equal", site("Reshape", labels, [-1, 1]), classes), site.dtype(rows))


def _cross_entropy(site: Site, rows: str, targets: str) -> str:
    logarithms = site("Log", site("Max", rows, 1e-20))
    return site("Neg", site.reduced("ReduceSum", site("Mul", logarithms, targets), [1]))


def _loss(site: Site, rows: str, labels: str, *weights: str) -> str:
    """The weighted mean of the rows' cross entropies. A label of -1 leaves its row out."""
    is_soft = site.arguments.integer("label_prob", 0)
    targets = site.reshaped("targets", labels, site.shape(rows)) if is_soft else _one_hot(site, rows, labels)
    counts = site.reduced("ReduceSum", targets, [1])
    counts = site.constant("ones", np.ones(site.shape(counts)), site.dtype(rows)) if is_soft else counts
    for weight in weights:
        counts = site("Mul", counts, site("Reshape", weight, [-1]))
    total = _total(site, site("Mul", _cross_entropy(site, rows, targets), counts))
    count = _total(site, counts)
    mean = site("Where", site("Equal", count, 0.0), count, site("Div", total, count))
    return site("Mul", mean, site.arguments.number("scale", 1))


def _softmax_with_loss(site: Site, x: str, *labels: str) -> list[str]:
    rows = site("Softmax", site("Flatten", x, axis=site.axis(site.rank(x), 1)), axis=-1)
    return [site.reshaped("probabilities", rows, site.shape(x)), _loss(site, rows, *labels)]


def _spatial_softmax_with_loss(site: Site, x: str, *labels: str) -> list[str]:
    p = site("Softmax", x, axis=1)
    return [p, _loss(site, site("Flatten", site("Transpose", p, perm=(0, 2, 3, 1)), axis=3), *labels)]


OPERATORS = {
    **{
        f"Reduce{end}{kind}": composed(
            "X counts? -> Y", partial(_reduce_end, f"Reduce{kind}", end == "Front")
        )
        for end in ("Front", "Back")
        for kind in ("Sum", "Mean", "Max")
    },
    "RowwiseMax": composed("X -> Y", lambda site, x: site.reduced("ReduceMax", x, [2])),
    "ColwiseMax": composed("X -> Y", lambda site, x: site.reduced("ReduceMax", x, [1])),
    **dict.fromkeys(("SumElements", "SumElementsInt"), composed("X -> Y", _total)),
    "SumSqrElements": composed("X -> Y", lambda site, x: _total(site, site("Mul", x, x))),
    "AveragedLoss": composed("X -> Y", partial(_total, average=True)),
    "LpNorm": composed("X -> Y", _lp_norm),
    "Normalize": composed("X -> Y", partial(_normalise, "ReduceL2")),
    "NormalizeL1": composed("X -> Y", partial(_normalise, "ReduceL1")),
    "DotProduct": composed("A B -> Y", _dot),
    "SquaredL2Distance": composed("A B -> Y", _squared_distance),
    "L1Distance": composed("A B -> Y", lambda site, a, b: _by_row(site, site("Abs", site("Sub", a, b)))),
    "CosineSimilarity": composed("A B -> Y", _cosine),
    **{op: composed("X -> Y", partial(_place, op)) for op in ("ArgMax", "ArgMin")},
    "TopK": composed("X sizes? -> Y places flat?", _top),
    "LabelCrossEntropy": composed(
        "P labels -> Y", lambda site, p, labels: _cross_entropy(site, p, _one_hot(site, p, labels))
    ),
    "SoftmaxWithLoss": composed("X labels weight? -> P loss", _softmax_with_loss),
    "SpatialSoftmaxWithLoss": composed("X labels weight? -> P loss", _spatial_softmax_with_loss),
}
