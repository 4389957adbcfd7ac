"""Five public models. The first run downloads and exports them."""

import json
import tracemalloc

import onnx
import pytest
from click.testing import CliRunner

import fakelowp
from fakelowp.cli import main
from fakelowp.frontends import load_model
from fakelowp.scanning.measures import relative_error
from tests import real_models
from tests.frontends.onnx_builders import onnx_runtime
from tests.shared_material import require


def real_model(name):
    pytest.importorskip("transformers")
    try:
        return real_models.real_model(name)
    except OSError as error:
        require(False, f"cannot fetch {name}: {error}")


def only(outputs):
    (array,) = outputs.values()
    return array


def overflows(findings):
    return [finding for finding in findings if finding.event == "overflow"]


@pytest.mark.parametrize("name", real_models.NAMES)
def test_fp32_matches_onnx_runtime_within_three_times_the_weights(name):
    path, feeds = real_model(name)
    want = only(onnx_runtime(path, feeds))
    weights = sum(array.nbytes for array in load_model(path)[0].constants.values())
    tracemalloc.start()
    try:
        got = only(fakelowp.run(path, feeds, "emulator:fp32"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert relative_error(got, want) < 1e-4
    assert weights < peak < 3 * weights


def test_flan_t5_gives_zeros_because_of_the_square_in_rms_norm():
    path, feeds = real_model("flan-t5-small")
    assert not only(fakelowp.run(path, feeds, "emulator:fp16")).any()
    first = fakelowp.scan(path, feeds).findings[0]
    assert (first.op, first.step, first.event, first.effect) == ("Pow", "square", "overflow", 1)
    assert first.module.endswith("layer_norm")


def test_the_flan_t5_that_fix_writes_is_right_on_tvm(tmp_path):
    pytest.importorskip("tvm")
    path, feeds = real_model("flan-t5-small")
    fixed = tmp_path / "fixed.onnx"
    arguments = ["fix", path, "--inputs", path.with_name("inputs.npz"), "--output", fixed, "--json"]
    report = json.loads(CliRunner().invoke(main, list(map(str, arguments))).stdout)
    assert report["fixed"] and fixed.stat().st_size < 0.6 * path.with_suffix(".onnx.data").stat().st_size
    onnx.checker.check_model(fixed, full_check=True)
    assert relative_error(only(fakelowp.run(fixed, feeds, "tvm")), only(onnx_runtime(path, feeds))) < 0.02


def test_resnet_has_no_overflow():
    result = fakelowp.scan(*real_model("resnet18"))
    assert not result.harmful
    assert not overflows(result.findings)


def test_only_minilms_mask_overflows():
    """It computes (1 - mask) * -3.4e38, which is harmless unless the constant becomes -inf."""
    path, feeds = real_model("minilm")
    result = fakelowp.scan(path, feeds)
    assert not result.harmful
    assert [finding.node for finding in overflows(result.findings)] == ["/Mul"]
    assert [each.node for each in fakelowp.scan(path, feeds, "fp16,extreme_constants=round").harmful] == [
        "/Mul"
    ]


def test_distilgpt2s_gelu_overflows_harmlessly_and_its_layer_norm_needs_fp32_steps():
    path, feeds = real_model("distilgpt2")
    result = fakelowp.scan(path, feeds, "fp16-acc32")
    assert not result.harmful
    assert "Pow" in {finding.op for finding in overflows(result.findings)}
    strict = fakelowp.scan(path, feeds, "fp16")
    assert {(each.op, each.step) for each in overflows(strict.harmful)} == {("LayerNormalization", "square")}


SENTENCES = [
    ("translate English to German: Thank you.", "Danke."),
    ("translate English to French: Where is the nearest station?", "Où est la gare la plus proche?"),
    ("translate English to Romanian: It rained all night.", "A plouat toată noaptea."),
    ("cola sentence: The book was by written John.", "unacceptable"),
    ("sst2 sentence: a dull film with no idea what it wants to be", "negative"),
    ("stsb sentence1: A man plays a flute. sentence2: A dog runs on the beach.", "0.0"),
    ("question: Who built the mill? context: The mill was built in 1842 by two brothers.", "two brothers"),
    ("translate English to German: 17 + 25 = 42, not 43!", "17 + 25 = 42, nicht 43!"),
    ("The <extra_id_0> walks in <extra_id_1> park", "<extra_id_0> dog <extra_id_1> the"),
    ("HELLO HELLO HELLO HELLO", "HELLO"),
    (
        "translate English to French: Please close the window before you go.",
        "Fermez la fenêtre avant de partir.",
    ),
    ("mnli premise: Nobody came. hypothesis: The hall was full.", "contradiction"),
    ("translate English to German: My sister repairs old clocks.", "Meine Schwester repariert alte Uhren."),
    ("for (i = 0; i < n; i++) total += x[i];", "sum"),
    ("?", "."),
    ("translate English to Romanian: The committee will vote on Tuesday.", "Comisia va vota marţi."),
    ("Das Wetter ist heute schlecht.", "The weather is bad today."),
    ("rte sentence1: Prices rose in May. sentence2: Prices fell.", "not_entailment"),
    (
        "translate English to French: I would like a coffee and two apples.",
        "Je voudrais un café et deux pommes.",
    ),
    (
        "summarize: The river broke its banks on Sunday after a week of storms, and three villages had to be "
        "cleared. Engineers say that the old dam held, but that the road to the coast will stay shut until "
        "the spring. No one was hurt, and most families expect to be home by the end of the month.",
        "three villages were cleared after a river broke its banks. no one was hurt.",
    ),
]


def test_t5_fixed_from_one_sentence_holds_on_twenty_others(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    path, feeds = real_model("t5-small")
    fakelowp.fix(path, feeds, "h100", output=(fixed := tmp_path / "fixed.onnx"))
    assert fixed.stat().st_size <= 0.6 * path.stat().st_size
    mixed, true = fakelowp.compile(fixed, "emulator:h100"), onnxruntime.InferenceSession(path)
    errors = [
        relative_error(only(mixed(each)), *true.run(None, each)) for each in real_models.t5_feeds(SENTENCES)
    ]
    assert len(errors) == 20 and max(errors) < 0.005
