import numpy as np

import fakelowp
from fakelowp.checking import Verdict, examine, localise, replay
from fakelowp.dumps import read_dump
from fakelowp.errors import CompileFailure
from fakelowp.graph import Graph, Node, TensorType
from tests.checking.cases import FLUSHING, Device, chain, mismatch, normal


def names(graph):
    return [node.name for node in graph.nodes]


def test_the_dump_is_the_first_node_that_diverges_with_its_real_inputs():
    graph, feeds = chain()
    error = mismatch(graph, feeds, FLUSHING, "reference:nnpi")
    assert "first diverge at Mul 'shrink' (node 3 of 5, in encoder.scale)" in str(error)
    assert "At the model's outputs" in str(error)
    assert "Exposing" not in str(error)
    dump = read_dump(error.dump)
    assert names(dump.graph) == ["shrink"]
    assert fakelowp.compare(dump.feeds, fakelowp.run(graph.pruned(["r"]), feeds)).ok
    assert replay(dump).failed


def test_a_fault_that_exposing_hides_is_found_and_said_to_be_so():
    def fuse_badly(outputs, graph):
        if {"rectify", "shrink"} <= set(names(graph)) and "r" not in graph.outputs:
            return {name: array * 2 if name in "sgy" else array for name, array in outputs.items()}
        return outputs

    finding = localise(examine(*chain(), Device(tamper=fuse_badly), "reference:nnpi", "exact"))
    assert (finding.first_node, names(finding.graph)) == ("shrink", ["rectify", "shrink"])
    assert "Exposing the intermediates changed the outputs of device" in finding.report()
    assert "2 nodes that fail only together" in finding.report()


def test_a_compile_failure_is_cut_down_to_its_node():
    class Fussy(Device):
        def compile(self, graph):
            if "grow" in names(graph):
                raise CompileFailure("no", "cannot grow")
            return super().compile(graph)

    finding = localise(examine(*chain(), Fussy(), "reference:nnpi"))
    assert (finding.verdict, names(finding.graph), finding.stderr) == (
        Verdict.COMPILE_FAILURE,
        ["grow"],
        "cannot grow",
    )


def deep(layers=8):
    nodes = [Node("MatMul", (f"x{i}", f"w{i}"), (f"x{i + 1}",), name=f"layer{i}") for i in range(layers)]
    constants = {f"w{i}": normal(64, 64, scale=0.125, dtype=np.float16, seed=i) for i in range(layers)}
    feeds = {"x0": normal(2, 64, dtype=np.float16)}
    return Graph(tuple(nodes), {"x0": TensorType.of(feeds["x0"])}, (f"x{layers}",), constants), feeds


def test_a_bound_too_wide_for_a_model_is_applied_node_by_node():
    device = Device("reference:fp16-acc32")
    result = fakelowp.check(*deep(), device)
    assert "each node was judged" in result.report()
    assert "0 of 1,024 elements undecided" in result.report()
    assert list(result.comparison.tensors) == ["x8"]


def test_node_by_node_finds_what_the_wide_bound_hides():
    sloppy = Device("reference:fp16")
    assert not examine(*deep(), sloppy, "exact", "bound").failed
    for criterion in ("bound", None):
        assert "first diverge at MatMul 'layer0'" in str(mismatch(*deep(), sloppy, "exact", criterion))


def test_node_by_node_is_no_pass_if_exposing_changed_the_result():
    def differ_when_fused(outputs, graph):
        return outputs if len(graph.outputs) > 1 else {"x8": outputs["x8"] * np.float16(1.5)}

    finding = localise(examine(*deep(), Device("reference:fp16-acc32", differ_when_fused), "exact", "bound"))
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "Exposing the intermediates changed" in finding.report()
    assert examine(*deep(), Device("reference:fp16-acc32", differ_when_fused), "exact").failed  # by noise
