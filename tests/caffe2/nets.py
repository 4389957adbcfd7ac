"""Short ways to write nets and to run them."""

import numpy as np

from fakelowp.caffe2 import workspace
from fakelowp.frontends.caffe2.arguments import make_operator
from fakelowp.frontends.caffe2.schema import NetDef


def op(text, **arguments):
    """Such as `op("FC X W b -> Y", axis=2)`."""
    (op_type, *inputs), outputs = (side.split() for side in text.split("->"))
    return make_operator(op_type, inputs, outputs, **arguments)


def net(*ops, outputs="Y", name="net"):
    ops = [op(each) if isinstance(each, str) else each for each in ops]
    return NetDef(name=name, op=ops, external_output=outputs.split())


def types(proto):
    return [each.type for each in proto.op]


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def feed(**blobs):
    for name, value in blobs.items():
        workspace.FeedBlob(name, value)


def result(proto, blob="Y", **blobs):
    feed(**blobs)
    workspace.RunNetOnce(proto)
    return workspace.FetchBlob(blob)
