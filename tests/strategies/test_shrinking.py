from dataclasses import replace

import numpy as np

import fakelowp
from fakelowp.strategies import case_at, operators
from fakelowp.strategies.shrinking import complexity, shrink


def results(case):
    return fakelowp.run(case.graph, case.feeds, "reference:fp16")


def smallest(operator, fails, tries=400):
    largest = max(filter(fails, (case_at(operator, 0, index) for index in range(40))), key=complexity)
    return shrink(largest, fails, results, tries)


def test_one_input_among_65536_is_found():
    case = smallest("Tanh", lambda case: (case.feeds["x"] == 12.4296875).any())
    assert case.feeds["x"].tolist() == [12.4296875]


def test_a_sum_shrinks_to_just_past_a_boundary():
    case = smallest("Gemm", lambda case: max(case.feeds["x"].shape) > 128 and case.feeds["x"].size)
    assert sorted(case.feeds["x"].shape) == [1, 129]
    assert not case.graph.nodes[0].attributes.keys() - {"transA"}
    assert not any(array.any() for array in case.tensors.values())


def test_a_graph_shrinks_to_the_node_that_matters_and_keeps_its_inputs():
    def fails(case):
        names = tuple(node.name for node in case.graph.nodes if node.op == "Mul")
        products = results(replace(case, graph=replace(case.graph, outputs=names))) if names else {}
        return any((array < -2).any() for array in products.values())

    case = smallest("Graph", fails)
    assert [node.op for node in case.graph.nodes] == ["Mul"]
    assert complexity(case)[1] <= 2
    assert np.prod([array.item() for array in case.tensors.values()]) < -2


def test_the_limit_on_tries_holds():
    tried = []
    start = case_at("DLRM", 0, 0)
    assert shrink(start, lambda case: bool(tried.append(case)), results, tries=7) is start
    assert len(tried) == 7


def test_the_choices_of_every_operator_can_be_simplified():
    for operator in operators():
        for index in range(4):
            case = case_at(operator, 1, index)
            assert complexity(shrink(case, lambda _: True, lambda _: {}, 10)) <= complexity(case)
