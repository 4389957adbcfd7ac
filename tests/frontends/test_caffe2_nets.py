import pickle
import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from google.protobuf import descriptor_pool, text_format

import fakelowp
from fakelowp.caffe2 import core
from fakelowp.cli import main
from fakelowp.frontends.caffe2 import graph_from_nets, net_from_graph, read_net
from fakelowp.frontends.caffe2.blobs import Int8Tensor, to_tensors
from fakelowp.frontends.caffe2.exporting import EXPORTERS
from fakelowp.frontends.caffe2.operators import OPERATORS
from fakelowp.frontends.caffe2.reading import parse_net
from fakelowp.frontends.caffe2.schema import NetDef
from fakelowp.graph.model import single_node
from fakelowp.strategies import case_at, operators
from tests.caffe2.goldens import SAMPLE, load
from tests.caffe2.nets import floats, net, op, types

PREDICT = net("FC X W b -> Y", "Relu Y -> Y", name="réseau")
INIT = net(
    op("GivenTensorFill -> W", shape=[1, 2], values=[1.0, 2.0]),
    op("ConstantFill -> b", shape=[1], value=0.5),
    op("ConstantFill -> X", shape=[1]),  # the placeholder that exported init nets have
    outputs="",
)
X = np.float32([[1, 1], [-1, 0]])
TEXT = "# réseau\n" + text_format.MessageToString(PREDICT, as_utf8=True)


def test_the_wire_format_is_caffe2s_and_our_schema_stays_private():
    wire = b'\n\x01n\x12\x17\n\x01X\x12\x01Y"\x04Relu*\t\n\x01a\x18\x01\x30\x02"\x00:\x01XB\x01Y'
    text = 'name: "n" op { input: "X" output: "Y" type: "Relu" arg { name: "a" i: 1 ints: 2 s: "" } }'
    parsed = NetDef.FromString(wire)
    assert parsed == text_format.Parse(text + ' external_input: "X" external_output: "Y"', NetDef())
    assert pickle.loads(pickle.dumps(parsed)) == parsed
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe2.NetDef")


@pytest.mark.parametrize(
    "data",
    [
        PREDICT.SerializeToString(),
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16-be", "utf-32", "cp1252")),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=range(7),
)
def test_a_net_reads_the_same_however_it_was_saved(data, tmp_path):
    (path := tmp_path / "my nét.pb").write_bytes(data)
    assert read_net(path) == PREDICT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PREDICT.SerializeToString()[:-9], "damaged or cut short"),
        (b'name: "n"\nop { tpye: "Relu" }', "unknown field 'tpye' in line 2 of f; did you mean 'type'"),
        (b'op { type: "Relu"', "not a valid Caffe2 text net"),
        (b"op { arg { n { " * 5000, "not a valid Caffe2 text net"),
    ],
    ids=range(4),
)
def test_a_bad_file_is_named(data, message):
    with pytest.raises(fakelowp.Error, match=message):
        parse_net(data, "f")


@pytest.mark.parametrize("feed", [X, np.float64(X), np.asfortranarray(X.astype(">f4"))], ids=range(3))
def test_run_takes_a_predict_net_and_an_init_net(feed, tmp_path):
    (tmp_path / "predict.pbtxt").write_bytes(TEXT.encode("utf-16"))
    (tmp_path / "init.pb").write_bytes(INIT.SerializeToString())
    np.savez(tmp_path / "in.npz", X=feed)
    files = [f"{tmp_path}/predict.pbtxt", f"--init-net={tmp_path}/init.pb", f"--inputs={tmp_path}/in.npz"]
    done = CliRunner().invoke(main, ["run", *files, "--backend=reference", f"--output={tmp_path}/out.npz"])
    assert done.exit_code == 0, done.output
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["Y"], np.float32([[3.5], [0]]), strict=True)
    assert CliRunner().invoke(main, ["check", *files]).exit_code == 0


def test_an_init_net_runs_in_fp32_and_its_results_are_constants():
    table = floats(4, 8) * 1e6
    init = net(
        op("GivenTensorFill -> D", shape=table.shape, values=table), "FloatToFused8BitRowwiseQuantized D -> T"
    )
    predict = net("SparseLengthsSumFused8BitRowwise T I L -> Y")
    graph, feeds = graph_from_nets(predict, init, {"I": np.int64([2]), "L": np.int32([1])})
    assert ([node.op for node in graph.nodes], list(graph.constants)) == (["SparseLengthsReduce"], ["T"])
    np.testing.assert_allclose(fakelowp.run(graph, feeds, "exact")["Y"][0], table[2], atol=2e4)


def test_a_result_that_overwrites_an_input_keeps_its_name():
    results = fakelowp.run(
        net("Negative X -> Y", "Sqr X -> X", "Add X X -> X", outputs="X Y"), {"X": 3 * X}, "exact"
    )
    assert (results["X"][0, 0], results["Y"][0, 0]) == (18, -3)


def test_one_input_needs_no_name():
    assert fakelowp.run(PREDICT, X, "reference", init_net=INIT)["Y"].tolist() == [[3.5], [0]]


@pytest.mark.parametrize(
    ("predict", "feeds", "message"),
    [
        (PREDICT, {"X": X}, "'W' is neither an input nor made by an init net"),
        (PREDICT, {"x": X}, "unknown input 'x'; did you mean 'X'"),
        (net("Relu X -> y"), {"X": X}, "unknown external output 'Y'"),
        (net("Rellu X -> Y"), {"X": X}, "did you mean 'Relu'"),
        (net(op("LayerNorm X -> Y", Epsilom=1.0)), {"X": X}, "did you mean 'epsilon'"),
        (net(), {}, "has no operators"),
    ],
)
def test_a_bad_net_is_named(predict, feeds, message):
    with pytest.raises(fakelowp.Error, match=message):
        fakelowp.run(predict, feeds, "reference")


def test_nhwc_layers_share_their_transposes_so_that_glow_folds_them():
    conv, norm = op("Conv X W -> t", order="NHWC"), op("SpatialBN t v v v v -> Y", order="NHWC", is_test=1)
    graph, _ = graph_from_nets(
        net(conv, norm), None, {"X": floats(1, 4, 4, 2), "W": floats(3, 1, 1, 2), "v": floats(3)}
    )
    assert [node.op for node in graph.nodes] == [
        "Transpose",
        "Transpose",
        "Conv",
        "BatchNormalization",
        "Transpose",
    ]


def test_the_moves_of_a_fake_operator_follow_its_pin_on_any_profile():
    fake, feeds = (
        net("Fp16FCAcc32NNPI X W b -> Y"),
        {"X": floats(2, 3, 4), "W": floats(5, 3, 4), "b": floats(5)},
    )
    expected = fakelowp.run(fake, feeds, "reference:nnpi")["Y"]
    assert np.array_equal(fakelowp.run(fake, feeds, "reference:bf16")["Y"], expected)


def mutated_bytes(data, rng):
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(changed))
        changed[place : place + rng.randint(0, 2)] = [rng.choice([rng.randrange(256), *data])]
    return bytes(changed)


def mutated_fields(original, names, rng):
    changed = NetDef.FromString(original.SerializeToString())
    victim = rng.choice(changed.op)
    arguments = [
        "axis",
        "axes",
        "dims",
        "shape",
        "split",
        "kernel",
        "pads",
        "group",
        "stride",
        "broadcast",
        "ends",
    ]
    choice, value = (
        rng.randrange(4),
        rng.choice([0, 1, -1, 2, 7, -(2**40), 2**62, [], [1, -3], [0, 0], "x", 0.5]),
    )
    if choice == 0:
        victim.type = rng.choice(names)
    elif choice == 1:
        victim.input[:] = rng.choices([*changed.external_input, "nowhere"], k=rng.randrange(6))
    else:
        name = rng.choice([each.name for each in victim.arg] * 4 + arguments)
        victim.arg.extend(op("A ->", **{name: value}).arg)
    return changed.SerializeToString()


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_a_mutated_net_runs_or_is_refused():
    rng, cases, ran = random.Random(0), load(SAMPLE / "glow") + load(SAMPLE / "fakelowp"), 0
    for number in range(1500):
        case = rng.choice(cases)
        forms = case.net.SerializeToString(), text_format.MessageToString(case.net).encode()
        data = (
            mutated_bytes(forms[number % 4], rng)
            if number % 4 < 2
            else mutated_fields(case.net, [*OPERATORS], rng)
        )
        with suppress(fakelowp.Error):
            fakelowp.run(parse_net(data, "net"), to_tensors(case.inputs), "reference:glow")
            ran += 1
    assert 200 < ran < 1300


def exported_and_read_back(graph, feeds):
    """Everything is a weight, since Caffe2 takes as arguments much that ONNX takes as inputs."""
    graph = replace(graph, inputs={}, constants={**graph.constants, **feeds})
    proto, weights = net_from_graph(graph)
    read = {name for each in proto.op for name in each.input}
    return graph_from_nets(proto, None, {key: weights[key] for key in weights if key.rsplit(".")[0] in read})


@pytest.mark.parametrize("name", sorted(EXPORTERS.keys() & set(operators())))
def test_an_exported_graph_means_the_same(name):
    compared = 0
    for index in range(40):
        case = case_at(name, 0, index, dtype="fp32", regime="ordinary")
        with suppress(fakelowp.Unsupported):
            results = fakelowp.run(*exported_and_read_back(case.graph, case.feeds), "exact")
            for output, expected in fakelowp.run(case.graph, case.feeds, "exact").items():
                np.testing.assert_allclose(results[output], expected, 1e-5, 1e-9, strict=True, err_msg=index)
            if (compared := compared + 1) == 6:
                break
    assert compared


def test_gemm_is_exported_as_fc_and_the_inexpressible_is_refused():
    feeds = {"x": X, "w": floats(3, 2), "b": floats(3)}
    assert types(net_from_graph(single_node("Gemm", feeds, transB=1))[0]) == ["FC"]
    with pytest.raises(fakelowp.Unsupported, match="Swish 'y': it needs alpha=1"):
        net_from_graph(single_node("Swish", {"x": X}, alpha=2.0))
    with pytest.raises(fakelowp.Unsupported, match="pinned"):
        net_from_graph(graph_from_nets(net("ReluFakeFp16 X -> Y"), None, {"X": X})[0])


def test_a_file_of_any_name_is_a_net_if_it_comes_with_an_init_net(tmp_path):
    (path := tmp_path / "predict_net").write_bytes(PREDICT.SerializeToString())
    assert fakelowp.run(path, {"X": X}, "reference", init_net=INIT)["Y"].tolist() == [[3.5], [0]]


def test_core_nets_and_int8_tensors_are_taken_as_they_are():
    predict, init = core.Net("predict"), core.Net("init")
    init.ConstantFill([], "b", shape=[3], value=1.0)
    predict.Add([predict.Int8Dequantize(["q"], "x"), "b"], "y")
    feeds = {"q": Int8Tensor(np.uint8([3, 4, 5]), 0.5, 3)}
    assert fakelowp.run(predict, feeds, init_net=init)["y"].tolist() == [1, 1.5, 2]
    assert fakelowp.check(predict, feeds, init_net=init).ok
    for unnamed in (feeds["q"], [feeds["q"]], (feeds["q"],)):
        assert fakelowp.run(predict, unnamed, init_net=init)["y"].tolist() == [1, 1.5, 2]


def test_an_init_net_may_be_empty_and_a_predict_net_may_not(tmp_path):
    (empty := tmp_path / "empty.pbtxt").write_text("# no weights\n")
    assert fakelowp.run(net("Relu X -> Y"), X, init_net=empty)["Y"].tolist() == [[1, 1], [0, 0]]
    with pytest.raises(fakelowp.Error, match=r"empty\.pbtxt has no operators"):
        fakelowp.run(empty, X)


def test_a_shape_may_be_worked_out_by_the_net_or_fed():
    reshape, x = "Reshape X shape -> Y old", floats(2, 6)
    order = op("GivenTensorIntFill -> order", shape=[2], values=[1, 0])
    assert fakelowp.run(net("Shape X -> s", order, "Gather s order -> shape", reshape), x)["Y"].shape == (
        6,
        2,
    )
    run = fakelowp.compile(net(reshape))
    for shape in ((3, 4), (4, 3), (1, 12)):
        assert run({"X": x, "shape": np.array(shape)})["Y"].shape == shape
    with pytest.raises(fakelowp.Unsupported, match="'shape' decides a shape"):
        fakelowp.run(net("Negative n -> shape", reshape), {"X": x, "n": [-12]})


def test_an_int8_product_that_gives_floats_is_refused():
    (product := op("Int8FC X W b -> Y", dequantize_output=1)).engine = "DNNLOWP"
    codes = Int8Tensor(np.ones((2, 2), np.uint8), 1, 0)
    with pytest.raises(fakelowp.Unsupported, match="dequantize_output"):
        fakelowp.run(net(product), {"X": codes, "W": codes, "b": floats(2)})
