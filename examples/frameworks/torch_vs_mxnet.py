"""Compares PyTorch with MXNet on five layers, forward and backward. Exits with 1 if they disagree."""

import argparse
import sys
from string import Template

import numpy as np
import onnx.parser

import fakelowp

SIZES = {"image": "1,3,224,224", "features": "1,64,112,112", "rows": 32, "maps": "10,64,56,56"}
SMALL_SIZES = {"image": "1,3,16,16", "features": "1,64,8,8", "rows": 2, "maps": "2,64,6,6"}
BATCH_NORM = "(float[$maps] x, float[64] weight, float[64] bias, float[64] mean, float[64] var)"

# ONNX's momentum, like MXNet's, weighs the old statistics: 0.9 here is torch's 0.1.
LAYERS = {
    "Conv2d": """
        (float[$image] x, float[64,3,7,7] weight, float[64] bias) => (float[$features] y) {
            y = Conv <strides = [2, 2], pads = [3, 3, 3, 3]> (x, weight, bias)
        }""",
    "Linear": """
        (float[$rows,1024] x, float[512,1024] weight, float[512] bias) => (float[$rows,512] y) {
            y = Gemm <transB = 1> (x, weight, bias)
        }""",
    "BatchNorm2d-training": f"""
        {BATCH_NORM} => (float[$maps] y, float[64] running_mean, float[64] running_var) {{
            y, running_mean, running_var =
                BatchNormalization <training_mode = 1, momentum = 0.9> (x, weight, bias, mean, var)
        }}""",
    "BatchNorm2d-inference": f"""
        {BATCH_NORM} => (float[$maps] y) {{
            y = BatchNormalization (x, weight, bias, mean, var)
        }}""",
    "PReLU": """
        (float[$maps] x, float[64,1,1] weight) => (float[$maps] y) {
            y = PRelu (x, weight)
        }""",
}


def draw(rng, value):
    shape = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
    values = rng.uniform(0.5, 2, shape) if value.name == "var" else rng.normal(0.5, 1, shape)
    return values.astype(np.float32)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", action="append", choices=LAYERS, help="only this one; may be repeated")
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--against", default="mxnet")
    parser.add_argument("--criterion")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small", action="store_true", help="use small batches and images")
    options = parser.parse_args(arguments)
    status = 0
    for name in options.layer or LAYERS:
        text = Template(LAYERS[name]).substitute(SMALL_SIZES if options.small else SIZES)
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> layer {text}')
        rng = np.random.default_rng(options.seed)
        feeds = {value.name: draw(rng, value) for value in model.graph.input}
        gradients = {"y": draw(rng, model.graph.output[0])}
        if "BatchNorm" in name:
            # A loss's gradient depends on x. Were it pure noise, the weight's gradient would cancel
            # to less than the rounding error that its sum is allowed, and be inconclusive.
            gradients["y"] += feeds["x"]
        try:
            report = fakelowp.check(
                model, feeds, options.backend, options.against, options.criterion, output_gradients=gradients
            ).report()
        except fakelowp.Mismatch as mismatch:
            report, status = mismatch, status or 1
        except fakelowp.Error as error:
            report, status = error, 2
        print(f"{name}: {report}\n", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
