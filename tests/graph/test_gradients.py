"""Each rule against central differences of the forward operator, in float64."""

import numpy as np
import pytest

from fakelowp.backends import load_backend
from fakelowp.errors import Unsupported
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import single_node
from fakelowp.operators.backward import differentiable_inputs, gradient_nodes

UNARY = "Neg Abs Sqrt Reciprocal Exp Log Sin Cos Erf Tanh Sigmoid Softplus Relu Gelu Swish"
UNARY += " Expm1 Log1p Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
CASES = [
    *((op, [(2, 3)], {}) for op in UNARY.split()),
    *((op, [(2, 3)], {"alpha": 0.25}) for op in ("LeakyRelu", "Elu", "Swish")),
    *((op, [(2, 3)], {"axis": 0}) for op in ("Softmax", "LogSoftmax")),
    *((op, [(2, 1, 3), (2, 1)], {}) for op in ("Add", "Sub", "Mul", "Div")),
    ("Sum", [(2, 3), (3,), ()], {}),
    ("PRelu", [(2, 3), (3,)], {}),
    *(
        ("MatMul", shapes, {})
        for shapes in ([(3,), (3,)], [(2, 3), (3,)], [(3,), (2, 3, 2)], [(2, 0), (0, 3)])
    ),
    ("MatMul", [(2, 1, 2, 3), (2, 3, 1)], {}),
    ("Gemm", [(2, 3), (3, 4)], {}),
    ("Gemm", [(3, 2), (3, 4), (4,)], {"transA": 1, "alpha": 0.5, "beta": 2.0}),
    ("Gemm", [(2, 3), (4, 3), (2, 1)], {"transB": 1}),
    ("Gemm", [(3, 2), (4, 3)], {"transA": 1, "transB": 1}),
    ("Conv", [(2, 4, 7), (6, 2, 2), (6,)], {"group": 2, "strides": (3,), "dilations": (2,), "pads": (1, 0)}),
    ("Conv", [(1, 2, 5, 4), (1, 2, 2, 3)], {"strides": (2, 2), "auto_pad": "SAME_LOWER"}),
    ("Conv", [(1, 1, 6), (1, 1, 2)], {"strides": (5,), "pads": (0, 3)}),
    ("LayerNormalization", [(2, 2, 3), (2, 3), (3,)], {"axis": 1}),
    *(("BatchNormalization", [(3, 2, 2), *[(2,)] * 4], {"training_mode": mode}) for mode in (0, 1)),
    *(
        (op, [(2, 3, 4)], {})
        for op in ("Identity", "Flatten", "Transpose", "ReduceMean", "GlobalAveragePool")
    ),
    ("Transpose", [(2, 3, 4)], {"perm": (1, 2, 0)}),
    *((op, [(2, 3, 2), [-1]], {"keepdims": 0}) for op in ("ReduceSum", "ReduceMean")),
    ("Reshape", [(2, 3), [3, -1]], {}),
    ("RMSNormalization", [(2, 3), (3,)], {"epsilon": 0.5}),
]


@pytest.mark.parametrize(("op", "shapes", "attributes"), CASES)
def test_a_rule_gives_the_slope(op, shapes, attributes):
    """A list among the shapes is an integer constant."""
    random, exact = np.random.default_rng(0), load_backend("exact")
    feeds = {
        f"x{i}": np.asarray(random.standard_normal(shape))
        for i, shape in enumerate(shapes)
        if isinstance(shape, tuple)
    }
    integers = {"integers": np.array(shapes[-1])} if isinstance(shapes[-1], list) else {}
    fixed = ("x3", "x4")  # BatchNormalization's statistics
    feeds |= {name: abs(feeds[name]) for name in fixed if name in feeds}
    if op in ("Sqrt", "Log"):
        feeds["x0"] = abs(feeds["x0"])
    if op == "Acosh":
        feeds["x0"] = 1 + abs(feeds["x0"])
    node = Node(op, (*feeds, *integers), ("y",), attributes)
    graph = Graph((node,), {name: TensorType.of(x) for name, x in feeds.items()}, ("y",), integers)
    forward, varied = exact.compile(graph), [name for name in feeds if name not in fixed]
    dy = np.asarray(random.standard_normal(forward(feeds)["y"].shape))
    assert differentiable_inputs(node, graph.types) == list(range(len(varied)))

    names = tuple(f"d{name}" for name in varied)
    nodes, constants = gradient_nodes(node, graph.types, "dy", names)
    backward = Graph((node, *nodes), {**graph.inputs, "dy": TensorType.of(dy)}, names, constants | integers)
    gradients = exact.compile(backward)({**feeds, "dy": dy})
    for name in varied:
        x = feeds[name]
        step = 1e-6 * random.standard_normal(x.shape)
        above, below = (forward({**feeds, name: np.asarray(x + sign * step)})["y"] for sign in (1, -1))
        assert gradients[f"d{name}"].shape == x.shape
        slope = ((above - below) * dy).sum() / 2
        assert (gradients[f"d{name}"] * step).sum() == pytest.approx(slope, rel=1e-5, abs=1e-14)


def test_an_operator_without_a_rule_says_so():
    graph = single_node("Floor", {"x": np.ones(2)})
    with pytest.raises(Unsupported, match="no gradient rule for Floor"):
        differentiable_inputs(graph.nodes[0], graph.types)
