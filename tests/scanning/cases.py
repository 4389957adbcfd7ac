"""Small models that break in strict half, each as one node and as its decomposed graph."""

from dataclasses import dataclass

import numpy as np
import onnx

from tests.frontends.onnx_builders import parse

NAN = float("nan")


def model_of(body, inputs="float[N] x", outputs="y"):
    return parse(f"({inputs}) => ({outputs}) {body}", opset=23)


def causes(result):
    return [(finding.node, finding.event) for finding in result.harmful]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rms_norm(x, y):
    return f"""{y}_axis = Constant<value_ints = [-1]>()  {y}_square = Mul({x}, {x})
        {y}_mean = ReduceMean({y}_square, {y}_axis)  {y}_root = Sqrt({y}_mean)  {y} = Div({x}, {y}_root) """


def with_constants(model, **constants):
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()
    )
    return model


def stack_of_norms(layers):
    """Each layer adds to the stream its norm, which it takes after a gain of its own."""
    body = "".join(
        f"""i{k} = Constant<value_int = {k}>()  g{k} = Gather(gains, i{k})  s{k} = Mul(h{k}, g{k})
        {rms_norm(f"s{k}", f"n{k}")}  h{k + 1} = Add(h{k}, n{k})  """
        for k in range(layers)
    )
    return model_of(f"{{ h0 = Identity(x)  {body}  y = Identity(h{layers}) }}", "float[N] x, float[L] gains")


def layer_norm(epsilon, decomposed):
    if not decomposed:
        return f"<float[4] g = {{1, 1, 1, 1}}> {{ y = LayerNormalization<epsilon = {epsilon}>(x, g) }}"
    return f"""<int64[1] last = {{-1}}, float two = {{2}}, float epsilon = {{{epsilon}}}> {{
        mean = ReduceMean(x, last)  centred = Sub(x, mean)  square = Pow(centred, two)
        variance = ReduceMean(square, last)  padded = Add(variance, epsilon)
        deviation = Sqrt(padded)  y = Div(centred, deviation) }}"""


def product_then(norm):
    return f"""<float[2,1] w = {{200, 200}}, float[3] ones = {{1, 1, 1}}, float[4] g = {{1, 1, 1, 1}},
        float epsilon = {{1e-5}}>
        {{ product = MatMul(x, w)  row = Concat<axis = 0>(product, ones)  {norm} }}"""


def masked(softmax):
    return f"<float mask = {{-65504}}> {{ masked = Add(x, mask)  {softmax} }}"


@dataclass(frozen=True)
class Case:
    body: str
    x: list
    half: list
    right: list
    node: str
    step: str
    event: str
    magnitude: float

    @property
    def model(self):
        return parse(f"(float[N] x) => (float[?] y) {self.body}", opset=23)

    @property
    def feeds(self):
        return {"x": np.float32(self.x)}


SQUARE = [300, -300, 100, -100], [0, 0, 0, 0], [1.3416, -1.3416, 0.4472, -0.4472]
LATE_NAN = [200, 200], [NAN, 0, 0, 0], [2, 2.5e-5, 2.5e-5, 2.5e-5], "product", "sum", "overflow", 80_000
EPSILON = [3, 3, 3, 3], [NAN] * 4, [0, 0, 0, 0]
MASK = [-20, -21], [NAN, NAN], [0.731, 0.269], "masked", "result", "overflow", 65_525
STALL = [1] * 3000, [2048], [3000], "y", "sum", "stall", 3000
RMS_NORM = """square = Mul(row, row)  mean = ReduceMean(square)  padded = Add(mean, epsilon)
    root = Sqrt(padded)  y = Div(row, root)"""
SOFTMAX = "top = ReduceMax(masked)  low = Sub(masked, top)  e = Exp(low)  sum = ReduceSum(e)  y = Div(e, sum)"
DOT = """<float[1] one = {1}, int64[1] zero = {0}>
    { n = Shape(x)  ones = Expand(one, n)  row = Unsqueeze(x, zero)  y = MatMul(row, ones) }"""

CASES = {
    "square": Case(layer_norm(1e-5, False), *SQUARE, "y", "square", "overflow", 90_000),
    "square, decomposed": Case(layer_norm(1e-5, True), *SQUARE, "square", "square", "overflow", 90_000),
    "late NaN": Case(product_then("y = RMSNormalization(row, g)"), *LATE_NAN),
    "late NaN, decomposed": Case(product_then(RMS_NORM), *LATE_NAN),
    "epsilon": Case(layer_norm(1e-12, False), *EPSILON, "y", "variance_plus_epsilon", "underflow", 1e-12),
    "epsilon, decomposed": Case(
        layer_norm(1e-12, True), *EPSILON, "padded", "input epsilon", "underflow", 1e-12
    ),
    "mask": Case(masked("y = Softmax(masked)"), *MASK),
    "mask, decomposed": Case(masked(SOFTMAX), *MASK),
    "stall": Case("{ y = ReduceSum(x) }", *STALL),
    "stall, as a product": Case(DOT, *STALL),
}
