"""Scaled formats in `round`, `matmul` and graphs."""

import json

import ml_dtypes
import numpy as np
import pytest

import fakelowp
from fakelowp import reference
from fakelowp.emulator import scaling, steps, sums
from fakelowp.emulator.tensors import Tensor
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.plan import resolve
from fakelowp.profiles import KNOBS, Rounding, load_profile, parse_format, profile_from_toml
from fakelowp.profiles.formats import parse_operand_format
from fakelowp.reference.rounding import stream_of
from fakelowp.reference.scaling import Codes
from fakelowp.reference.sums import scaled_dot
from fakelowp.reference.unit import Unit
from fakelowp.strategies import case_at
from tests.bits import assert_same_bits
from tests.shared_material import shared_path
from tests.test_matrix_units import assert_within_the_bound

FORMATS = ["mxfp8", "mxfp4", "nvfp4", "e4m3@tensor", "e5m2@row", "e4m3@5", "e4m3@3x8", "int8@row", "uint4@8"]
PROFILES = [
    *(f"b200,activations={each},weights={each}" for each in ("nvfp4", "mxfp4")),
    "b200,activations=mxfp8,weights=mxfp4,scale_rounding=rceil",
    "h100,activations=e4m3@row,weights=e4m3@tensor",
    "h100,activations=e4m3@16,weights=e4m3@4x24,scale_order=in_turn,scale_fma=false",
    "h100,activations=e5m2,weights=e4m3@row,split_k=3,split_scheme=pairwise,promotion=32",
    "h100,activations=nvfp4,weights=nvfp4",
    "a100,activations=int8@row,weights=uint4@8",
    "bf16,weights=int4@32",
    "a100,activations=e4m3,weights=e5m2",
]


def spread(rng, *shape):
    return np.float32(rng.normal(size=shape) * 2.0 ** rng.integers(-4, 4, shape))


@pytest.mark.parametrize("name", FORMATS)
def test_engines_round_alike(name):
    rng, format = np.random.default_rng(0), parse_operand_format(name)
    extreme = spread(rng, 8, 70) * np.float32(2.0 ** np.c_[[-149, -140, -126, -110, 0, 0, 100, 122]])
    extreme[4], spoilt = 0, np.float32([[np.inf, *[1] * 40], [1] * 41])
    shapes = ((), (37,), (0, 4), (4, 0), (2, 7, 45))
    for x in (extreme, extreme[:3], extreme[4], spoilt, *(spread(rng, *shape) for shape in shapes)):
        for mode in KNOBS["scale_rounding"].values[: 4 if "mx" in name else 1]:
            expected = reference.round_scaled(x, format, Rounding(format.element, overflow="saturate"), mode)
            assert_same_bits(fakelowp.round(x, name, scale_rounding=mode), expected, (x.shape, mode))
            assert np.isfinite(expected).all() or x is spoilt or mode != "floor"


@pytest.mark.parametrize(
    "name", ["mx_e3m2_e2m3", "mx_e4m3_e2m1", "mx_e4m3_e4m3", "mx_e5m2_e5m2", "mxfp4", "nvfp4"]
)
@np.errstate(all="ignore")
def test_the_block_scaled_instructions(name):
    rows = dict(np.load(shared_path("goldens", "scaled-products", f"blackwell_{name}.npz")))
    meta, families = json.loads(str(rows["meta"])), {"e2m1": "mxfp4", "e3m2": "mxfp6", "e2m3": "mxfp6"}
    codes = [rows[x].view(parse_format(meta[x]).dtype).astype(np.float32)[:, None] for x in "ab"]
    stored = ml_dtypes.float8_e4m3fn if name == "nvfp4" else ml_dtypes.float8_e8m0fnu
    scales = [abs(rows[f"scale_{x}"].view(stored).astype(np.float32))[:, None] for x in "ab"]
    a, b = (name if name == "nvfp4" else f"{families.get(meta[x], 'mxfp8')}_{meta[x]}" for x in "ab")
    arithmetic = load_profile(f"rtx-blackwell,activations={a},weights={b}").arithmetic("MatMul")
    c, d = (rows[x].view(np.float32)[:, None, None] for x in "cd")

    operands = [scaling.Scaled(*map(Tensor.of, each)) for each in zip(codes, scales, strict=True)]
    assert_same_bits(sums.scaled_dot(steps.Steps(arithmetic), *operands, Tensor.of(c)).array(), d)
    size = arithmetic.block_scaling.size
    operands = [Codes(x, np.repeat(s, size, -1)) for x, s in zip(codes, scales, strict=True)]
    assert_same_bits(scaled_dot(Unit(arithmetic, stream_of(0)), *operands, c), d)


@pytest.mark.parametrize("profile", PROFILES)
def test_engines_multiply_alike(profile):
    rng = np.random.default_rng(0)
    for left, right in (((5, 333), (333, 19)), ((2, 3, 40), (2, 40, 5)), ((70,), (70,)), ((2, 0), (0, 3))):
        a, b = spread(rng, *left), spread(rng, *right)
        for c in (None, spread(rng, *(a @ b).shape)):
            got = fakelowp.matmul(a, b, c, profile)
            assert_same_bits(got, fakelowp.matmul(a, b, c, f"reference:{profile}"), left)
            exact = a @ b + (0 if c is None else c)
            assert got.size < 9 or np.linalg.norm(got - exact) < 0.3 * np.linalg.norm(exact) or not a.size


def with_weight(case, position=1):
    name = case.graph.nodes[0].inputs[position]
    if name not in case.feeds:
        return case.graph, case.feeds
    feeds = {key: value for key, value in case.feeds.items() if key != name}
    inputs = {key: case.graph.inputs[key] for key in feeds}
    return Graph(
        case.graph.nodes, inputs, case.graph.outputs, {**case.graph.constants, name: case.feeds[name]}
    ), feeds


@pytest.mark.parametrize("profile", PROFILES)
def test_every_product_agrees_and_lies_within_its_bound(profile):
    for operator in ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"):
        for index in range(3):
            case = case_at(operator, 19, index)
            if len(case.graph.nodes[0].inputs) > 1:
                assert_within_the_bound(profile, *with_weight(case, index % 2 if operator == "MatMul" else 1))


def model(rng):
    nodes = (
        Node("MatMul", ("x", "up.weight"), ("h",), name="layer0/up"),
        Node("MatMul", ("h", "x"), ("scores",), name="layer0/scores"),
        Node("MatMul", ("head.weight", "scores"), ("y",), name="head"),
    )
    weights = {name: spread(rng, 64, 64) / 8 for name in ("up.weight", "head.weight")}
    return Graph(nodes, {"x": TensorType(np.dtype(np.float32))}, ("h", "y"), weights)


def test_a_scaled_format_applies_to_the_products_that_have_a_weight():
    def formats(profile):
        plan = resolve(model(np.random.default_rng(0)), load_profile(profile))
        return [" ".join(map(str, step.arithmetic.operand_formats)) for step in plan.steps]

    profile, plain = "h100,activations=e4m3@row,weights=e4m3@128x128", "fp16 fp16"
    quantised = ["e4m3@row e4m3@128x128", plain, "e4m3@128x128 e4m3@row"]
    assert formats(profile) == quantised
    assert formats(f"{profile},exempt=layer*") == [plain, plain, quantised[2]]
    assert formats(f"{profile},exempt=head.w*|*/up") == [plain] * 3
    assert formats(f"{profile},scaled_products=all")[1] == quantised[0]
    assert formats("h100,activations=e4m3,weights=e5m2")[1] == "e4m3 e5m2"


def test_a_plan_says_how_a_device_without_the_instruction_multiplies():
    graph, knobs = model(np.random.default_rng(0)), "format=bf16,activations=nvfp4,weights=nvfp4"
    assert "from nvfp4 and nvfp4 widened to bf16" in str(resolve(graph, load_profile(f"h100,{knobs}")))
    assert "widened" not in str(resolve(graph, load_profile(f"b200,{knobs}")))
    x, w = spread(np.random.default_rng(1), 64, 64), graph.constants["up.weight"]
    expected = fakelowp.matmul(
        fakelowp.round(x, "nvfp4"), fakelowp.round(w.T, "nvfp4").T, profile="h100,format=bf16"
    )
    assert_same_bits(fakelowp.run(graph, x, f"emulator:h100,{knobs}")["h"], fakelowp.round(expected, "bf16"))


@pytest.mark.parametrize("profile", PROFILES)
def test_a_compiled_model_quantises_each_new_input(profile):
    rng = np.random.default_rng(0)
    graph = model(rng)
    compiled = fakelowp.compile(graph, f"emulator:{profile}")
    for scale in (1, 2, 0.1, 0.5):
        feeds = {"x": spread(rng, 64, 64) * scale / 8}
        got = compiled(feeds)
    for name, expected in fakelowp.run(graph, feeds, f"reference:{profile}").items():
        assert_same_bits(got[name], expected)


def test_a_profile_with_scaled_formats_survives_its_file():
    profile = load_profile("b200,activations=mxfp8,weights=uint4@128,exempt=*Head|embed")
    assert profile_from_toml(profile.to_toml(), "copy") == profile == load_profile(profile.name)
    assert profile_from_toml('exempt = ["a*", "b"]', "list").arithmetic().leaves_alone("b")


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int8", {}, "needs a group"),
        ("e4m3@0", {}, "must be tensor, row"),
        ("fp16@row", {}, "2 to 8 bits"),
        ("int16@row", {}, "2 to 8 bits"),
        ("nvfp4", {"scale_rounding": "ceil"}, "for the MX formats"),
        ("mxfp4", {"scale_rounding": "cel"}, "did you mean 'ceil'"),
        ("int8@row", {"rounding": "up"}, "always rounds to nearest"),
    ],
)
def test_bad_formats(format, options, message):
    with pytest.raises(fakelowp.Error, match=message):
        fakelowp.round([1.0], format, **options)
