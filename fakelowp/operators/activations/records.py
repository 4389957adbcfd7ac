"""Records of the activations."""

from typing import Any

import numpy as np

from fakelowp.errors import unknown
from fakelowp.graph.builder import Builder
from fakelowp.graph.shapes import axis_of, require_broadcast
from fakelowp.operators.bodies import onnx_body
from fakelowp.operators.elementwise.records import UNARY
from fakelowp.records import Trait, record


def _check_approximation(x: Any, approximate: str) -> None:
    if approximate not in ("none", "tanh"):
        raise unknown("approximation", approximate, ("none", "tanh"))


def _celu(b: Builder, x: str, alpha: float) -> str:
    below = b("Mul", alpha, b("Sub", b("Exp", b("Div", x, alpha), step="exp"), 1))
    return b("Where", b("Less", x, 0), below, x)


record("Celu", UNARY, attributes={"alpha": 1.0}, body=_celu)
record("ThresholdedRelu", UNARY, attributes={"alpha": 1.0}, body=onnx_body)
record("Relu", UNARY, exact=lambda x: np.maximum(x, 0))
record("LeakyRelu", UNARY, attributes={"alpha": 0.01})
record("Elu", UNARY, attributes={"alpha": 1.0})
record("Selu", UNARY, attributes={"alpha": 1.67326319, "gamma": 1.05070102})
record("HardSigmoid", UNARY, attributes={"alpha": 0.2, "beta": 0.5})
record("Swish", UNARY, attributes={"alpha": 1.0}, recipe="swish")
record("Gelu", UNARY, attributes={"approximate": "none"}, recipe="functions", check=_check_approximation)
record("Softplus", UNARY, recipe="functions")
record("Logit", UNARY | Trait.OWN, attributes={"epsilon": 1e-6}, results=("float",), recipe="logit")
for _name in ("Sigmoid", "HardSwish", "Softsign", "Mish"):
    record(_name, UNARY)
record(
    "PRelu",
    Trait.COMPUTES | Trait.WEIGHTED,
    check=lambda x, slope: require_broadcast("the slope", slope.shape, x.shape),
)

_ALONG_AN_AXIS: dict[str, Any] = {"attributes": {"axis": -1}, "check": lambda x, axis: axis_of(axis, x.ndim)}
record("Softmax", Trait.COMPUTES | Trait.SUMS, recipe="softmax", **_ALONG_AN_AXIS)
record("LogSoftmax", Trait.COMPUTES | Trait.SUMS, **_ALONG_AN_AXIS)
