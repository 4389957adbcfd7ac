"""ONNX's own backend node tests."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.checking.programs import require_support
from fakelowp.frontends import load_model
from fakelowp.graph.export import to_onnx
from fakelowp.graph.inference import static_shape
from fakelowp.graph.precision import float_formats
from fakelowp.profiles.formats import FP64
from fakelowp.records import OPERATORS, Trait, names_with
from tests.backends.real import real_backend
from tests.shared_material import ROOT

# The kinds that docs/models.md says are out of scope: strings, sequences and optionals, and training.
REFUSED = re.compile(
    r"string|strnormalizer|regex|label_encoder|(?<!reverse)sequence|_seq(_none)?$|_opt$|optional"
    r"|training_dropout(_default)?(_mask)?$|adagrad|adam|momentum|gradient"
)
# These count as failures. Bernoulli's expected values are NumPy's draws, and the inverse DFT's are from
# an FFT in float32, which gives 1.9e-7 for an exact 0.
UNMATCHABLE = re.compile(r"test_(bernoulli|dft_inverse)")


def as_array(value):
    if isinstance(value, list):  # a sequence, which is refused before it is read
        return np.zeros(0)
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
        require_support(load_backend("reference:fp32"), graph)
        exported = to_onnx(
            graph, {name: as_array(each).ndim for name, each in zip(graph.outputs, outputs, strict=True)}
        )
        onnx.checker.check_model(exported)
        profile = "fp32,cast=declared" if float_formats(graph) == {FP64} else "fp32"
        for model, backend in ((graph, f"reference:{profile}"), (exported, f"emulator:{profile}")):
            results = fakelowp.run(model, feeds, backend)
            for (name, got), want in zip(results.items(), map(as_array, outputs), strict=True):
                assert_matches(got, want, case)
                assert graph.types[name].dtype == want.dtype
                assert static_shape(graph.types[name]) in (None, want.shape)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases() if "_expanded" not in case.name]


@pytest.mark.parametrize("name", ["torch,isolate=false", "caffe2", "mxnet"])
def test_our_adapters_give_onnx_s_results_or_refuse(cases, name):
    backend, ran, failures = real_backend(name), 0, {}
    for case in filter(lambda case: not REFUSED.search(case.name), cases):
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
    passed, wrong = [], {}
    for case in cases:
        try:
            check_case(case)
            passed.append(case)
        except fakelowp.Unsupported:
            pass
        except (fakelowp.Error, AssertionError, onnx.checker.ValidationError) as error:
            if not (UNMATCHABLE.match(case.name) and "Not equal to tolerance" in str(error)):
                wrong[case.name] = str(error)[:300]
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    wanted = {case.name for case in cases if not REFUSED.search(case.name)}
    good = wanted.intersection(case.name for case in passed)
    assert len(good) >= 0.97 * len(wanted), sorted(wanted - good)
    text = (ROOT / "docs/models.md").read_text()
    if onnx.__version__ in text:
        assert f"{len(good):,} of the other {len(wanted):,}" in text, sorted(wanted - good)


def test_every_operator_is_in_the_manual():
    words = set(re.findall(r"\w+", (ROOT / "docs/models.md").read_text()))
    assert {op.rpartition(".")[2] for op in OPERATORS.all.keys() - names_with(Trait.OWN)} - words == set()
