import json
import random
import re

import numpy as np
import pytest

from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.partition import cutter, partition
from fakelowp.graph.precision import is_mixed
from tests.shared_material import shared_path


def nodes_of(text):
    """From "Relu x>a, Add a x>y"."""
    parsed = [re.split("[ >]", each) for each in text.split(", ")]
    return tuple(Node(op, tuple(inputs), (output,)) for op, *inputs, output in parsed)


def layout(parts):
    return [("".join(node.name for node in part.nodes), part.taken) for part in parts]


def is_not_sin(node):
    return node.op != "Sin"


def test_the_first_wave_is_the_fallbacks_and_unconnected_nodes_share_a_part():
    parts = partition(nodes_of("Relu x>a, Tanh z>b, Sin x>s, Exp s>c"), is_not_sin)
    assert layout(parts) == [("s", False), ("abc", True)]


def test_a_rejected_part_joins_its_neighbours():
    nodes = nodes_of("Relu x>a, Sin a>b, Exp b>c, Sin c>d, Relu d>e")
    parts = partition(nodes, is_not_sin, lambda offered: offered[0].op != "Exp")
    assert layout(parts) == [("a", True), ("bcd", False), ("e", True)]


@pytest.mark.parametrize("seed", range(20))
def test_parts_read_only_what_is_ready_and_leave_nothing_ready_behind(seed):
    draw, names, nodes = random.Random(seed), ["x"], []
    for i in range(60):
        nodes.append(Node(draw.choice(["Sin", "Add"]), tuple(draw.choices(names[-8:], k=2)), (f"t{i}",)))
        names.append(f"t{i}")
    ready = {"x"}
    for part in partition(nodes, is_not_sin):
        for node in part.nodes:
            assert is_not_sin(node) == part.taken and ready.issuperset(node.inputs)
            ready.add(node.name)
        waiting = [node for node in nodes if node.name not in ready and is_not_sin(node) == part.taken]
        assert not any(ready.issuperset(node.inputs) for node in waiting)
    assert ready == set(names)


def test_the_waves_are_caffe2s():
    compared = 0
    for case in json.loads(shared_path("goldens/glow/partitions.json").read_text())["cases"]:
        wanted = [sorted(op["inner_net_pos"]) for op in case["result"]["ops"] if op["type"] == "Onnxifi"]
        if case["name"] in ("merge_fp32_inputs", "in_place_and_intermediate_output"):
            continue  # these nets are rewritten before they are partitioned
        nodes = [
            Node("", *(tuple(re.findall(f'{key}: "(.*)"', op)) for key in (" input", " output")), name=str(i))
            for i, op in enumerate(case["net"].split("\nop {")[1:])
        ]
        taken = {nodes[position] for part in wanted for position in part}
        parts = partition(nodes, taken.__contains__)
        assert [[int(node.name) for node in part.nodes] for part in parts if part.taken] == wanted
        compared += 1
    assert compared == 18


def test_a_cut_has_its_boundary_its_constants_and_stays_mixed():
    nodes = (*nodes_of("Relu x>a, Mul a w>b, Neg b>c, Abs b>unused"), Node("Cast", ("c",), ("y",), {"to": 1}))
    half = TensorType(np.dtype(np.float16), (2, 3))
    part = cutter(Graph(nodes, {"x": half}, ("y",), {"w": np.ones(3, np.float16)}))(nodes[1:4])
    assert (part.inputs, list(part.constants), part.outputs) == ({"a": half}, ["w"], ("c", "unused"))
    assert is_mixed(part)
