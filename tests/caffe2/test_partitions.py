"""onnxifi_caffe2_net against what Caffe2 returned with Glow as its library."""

import json

import numpy as np
import pytest
from google.protobuf import text_format

import fakelowp
from fakelowp.backends.builtin import Reference
from fakelowp.caffe2 import workspace
from fakelowp.caffe2.onnxifi import onnxifi_caffe2_net
from fakelowp.frontends.caffe2.arguments import Arguments
from fakelowp.frontends.caffe2.schema import NetDef
from tests.caffe2.goldens import SAMPLE
from tests.caffe2.nets import feed, floats, types

RECORD = json.loads((SAMPLE / "glow/partitions.json").read_text())
CASES = {case["name"]: case for case in RECORD["cases"]}
GLOW_REFUSES = ["use_onnx_true", "spatialbn_runtime_params", "conv_runtime_filter"]


def supports_as_glow_does(backend, node, graph):
    weights = {"BatchNormalization": node.inputs[1:], "Conv": node.inputs[1:2]}.get(node.op, ())
    return node.op not in ("Sin", "Cos", "Elu", "LeakyRelu") and graph.constants.keys() >= set(weights)


def lowered(case):
    workspace.GlobalInit(RECORD["flags"].split())
    feed(**{name: floats(*shape) for name, shape in case["weights"].items()})
    return onnxifi_caffe2_net(
        text_format.Parse(case["net"], NetDef()), case["input_shapes"], **case["kwargs"]
    )


def described(op):
    fields = {"type": op.type, "inputs": list(op.input), "outputs": list(op.output)}
    if op.type != "Onnxifi":
        return fields
    arguments = Arguments(op)
    inner = NetDef.FromString(arguments.data("onnx_model")).op
    numbers = ("adjust_output_batch", "max_batch_size", "max_seq_size", "backend_id")
    return {
        **fields,
        **{name: arguments.integer(name, -1) for name in numbers},
        "initializers": arguments.texts("initializers"),
        "inner_op_types": [each.type for each in inner],
        "inner_net_pos": [Arguments(each).integer("net_pos", -1) for each in inner],
        "output_shapes": {each.name: list(each.dims) for each in arguments.tensors("output_shape_info")},
    }


def without_incidental_order(op):
    if op["type"] != "Onnxifi":
        return op
    inner = dict(zip(op["inner_net_pos"], op["inner_op_types"], strict=True))
    return {**op, "outputs": set(op["outputs"]), "inner_net_pos": None, "inner_op_types": inner}


def by_output(ops):
    return {min(op["outputs"]): without_incidental_order(op) for op in ops}


@pytest.mark.parametrize("name", [name for name in CASES if name != "use_onnx_true"])
def test_partitions_are_glows_where_the_same_operators_are_supported(name, monkeypatch):
    monkeypatch.setenv("FAKELOWP_BACKEND", "reference:glow")
    monkeypatch.setattr(Reference, "supports", supports_as_glow_does)
    net, expected, run = lowered(CASES[name]), CASES[name]["result"], CASES[name]["run"]
    assert net.name == expected["name"]
    assert sorted(net.external_input) == sorted(expected["external_input"])
    assert sorted(net.external_output) == sorted(expected["external_output"])
    # Independent operators may come in any order. The run below shows that the order is a valid one.
    assert by_output(map(described, net.op)) == by_output(expected["ops"])

    feed(**{name: np.abs(floats(*shape)) for name, shape in run["fed_shapes"].items()})
    if "error" in run:
        with pytest.raises(fakelowp.Error, match=run["error"]):
            workspace.RunNetOnce(net)
    else:
        workspace.RunNetOnce(net)
        assert {name: list(workspace.FetchBlob(name).shape) for name in net.external_output} == run[
            "output_shapes"
        ]


@pytest.mark.parametrize("name", [*GLOW_REFUSES, "unsupported_in_middle", "three_waves"])
def test_our_backends_take_what_glow_refuses(name):
    assert types(lowered(CASES[name])) == ["Onnxifi"]
