"""ONNX's own backend node tests, for every operator that we list."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import fakelowp
from fakelowp.frontends import load_model
from fakelowp.graph.export import to_onnx
from fakelowp.graph.inference import static_shape
from fakelowp.records import OPERATORS, Trait, names_with
from tests.backends.real import real_backend
from tests.shared_material import ROOT

# What docs/models.md says is out of scope. These must be refused, not answered wrongly.
REFUSED = re.compile(
    r"test_(training_dropout(_default)?(_mask)?$|equal_string|if_opt|identity_(sequence|opt)|loop1[36]|scan_sum"
    r"|scatter.*(mean|add|mul|max|min|duplicate))"
)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def assert_matches(got, want, case):
    assert got.shape == want.shape
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want, strict=True)
        return
    assert got.dtype in (want.dtype, np.float32)  # the fp32 profile does not round to a narrower type
    rtol = 2**-6 if want.dtype.name == "bfloat16" else case.rtol  # as in ONNX's runner
    np.testing.assert_allclose(got.astype(want.dtype).astype(float), want.astype(float), rtol, case.atol)


def check_case(case):
    for inputs, outputs in case.data_sets:
        graph, feeds = load_model(case.model, tuple(map(as_array, inputs)))
        exported = to_onnx(
            graph, {name: as_array(each).ndim for name, each in zip(graph.outputs, outputs, strict=True)}
        )
        onnx.checker.check_model(exported)
        for model, backend in ((graph, "reference:fp32"), (exported, "emulator:fp32")):
            results = fakelowp.run(model, feeds, backend)
            for (name, got), want in zip(results.items(), map(as_array, outputs), strict=True):
                assert_matches(got, want, case)
                assert graph.types[name].dtype == want.dtype
                assert static_shape(graph.types[name]) in (None, want.shape)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [
            case
            for case in collect_testcases()
            if "_expanded" not in case.name
            and all(node.op_type in {*OPERATORS.all, "Constant"} for node in case.model.graph.node)
            and case.name != "test_if_seq"
        ]


@pytest.mark.parametrize("name", ["torch,isolate=false", "caffe2", "mxnet"])
def test_our_adapters_give_onnx_s_results_or_refuse(cases, name):
    backend, ran, failures = real_backend(name), 0, {}
    for case in cases:
        inputs, outputs = case.data_sets[0]
        try:
            results = fakelowp.run(case.model, tuple(map(as_array, inputs)), backend)
            for got, want in zip(results.values(), map(as_array, outputs), strict=True):
                # Their last digits are their own affair.
                np.testing.assert_allclose(got.astype(float), want.astype(float), 0.02, 1e-4, strict=True)
            ran += 1
        except (fakelowp.Error, AssertionError) as error:
            if not isinstance(error, fakelowp.Unsupported):
                failures[case.name] = str(error)[:300]
    failures.pop("test_reduce_log_sum_exp_float16_large_sum", None)  # torch.logsumexp sums halves in half
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())
    assert ran > 200


def test_onnx_node_cases_pass_on_both_engines(cases):
    passed, refused, failures = [], [], {}
    for case in cases:
        try:
            check_case(case)
            passed.append(case)
        except (fakelowp.Error, AssertionError, onnx.checker.ValidationError) as error:
            if isinstance(error, fakelowp.Unsupported) and REFUSED.match(case.name):
                refused.append(case)
            else:
                failures[case.name] = str(error)[:300]
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())
    covered = {node.op_type for case in passed for node in case.model.graph.node}
    assert OPERATORS.all.keys() - covered == {
        *names_with(Trait.OWN),
        *(op for op in OPERATORS.all if "." in op),
    }
    text = (ROOT / "docs/models.md").read_text()
    assert {op for op in covered if not re.search(rf"\b{op}\b", text)} == set()
    if onnx.__version__ in text:
        assert f"{len(passed):,} pass" in text
        assert f"other {len(refused)} " in text
