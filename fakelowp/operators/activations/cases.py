"""Cases of the activations."""

from functools import partial

from fakelowp.operators.elementwise.cases import broadcast_shape, unary
from fakelowp.operators.reductions.cases import RANKS
from fakelowp.strategies.sketch import Drawn, Layer, Probe, Sketch, cases, probes
from fakelowp.strategies.values import Shape


def per_channel(x: Drawn) -> Shape:
    return (x.shape[1], *(1,) * (x.rank - 2))


def _prelu(s: Sketch, x: Drawn) -> Drawn:
    by_channel = x.rank > 1 and not s.rarely("any slope shape")
    shape = per_channel(x) if by_channel else broadcast_shape(s, "slope", x.shape)
    return s.add("PRelu", [x, s.parameter("slope", shape)], x.shape)


def _softmax(op: str, s: Sketch, x: Drawn) -> Drawn:
    return s.add(op, [x], x.shape, axis=s.axis(x))


cases.update(
    {
        **{op: unary(op) for op in ("Relu", "Sigmoid", "HardSwish", "Softplus", "Softsign", "Mish")},
        "LeakyRelu": unary("LeakyRelu", alpha=(None, 0.5, 0.1, 0.0, -1.7, 2.5)),
        "Elu": unary("Elu", alpha=(None, 0.5, 1.3)),
        **{op: unary(op, alpha=(None, 0.5, 1.3)) for op in ("Celu", "ThresholdedRelu")},
        "Selu": unary("Selu", alpha=(None, None, 1.3), gamma=(None, None, 0.7)),
        "HardSigmoid": unary("HardSigmoid", alpha=(None, 0.25, 1 / 6), beta=(None, 0.3)),
        "Swish": unary("Swish", alpha=(None, None, None, 1.702)),
        "Gelu": unary("Gelu", approximate=(None, "tanh")),
        "Logit": unary("Logit", positive=True, epsilon=(None, None, 1e-3, 0.1)),
        "PRelu": Layer(_prelu),
        **{op: Layer(partial(_softmax, op), RANKS) for op in ("Softmax", "LogSoftmax")},
    }
)
probes.update(
    {
        "Softmax": Probe(((64, 70),), 70),
        "Gelu": Probe(
            variants=({"approximate": "tanh"},),
            apart=lambda approximate: "with tanh" * (approximate == "tanh"),
        ),
    }
)
