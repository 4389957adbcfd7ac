"""caffe2.python.fakefp16_transform_lib: rewrites a plain net to the fake operators that model NNPI."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from fakelowp.errors import Error
from fakelowp.frontends.caffe2 import flags
from fakelowp.frontends.caffe2.arguments import Arguments, make_argument
from fakelowp.frontends.caffe2.reading import as_net
from fakelowp.frontends.caffe2.schema import NetDef, OperatorDef

_SUFFIXES = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Sum", "Relu", "Sqr", "LengthsSum"), "FakeFp16"),
    **dict.fromkeys(("Swish", "Logit", "SpatialBN"), "FakeFp16NNPI"),
    **dict.fromkeys(("Int8Quantize", "Int8Dequantize"), "NNPI"),
    **{
        f"SparseLengths{kind}": "FakeFP16AccFP16"
        for kind in ("Sum", "WeightedSum", "Mean", "MeanFused8BitRowwise")
    },
    **{
        f"SparseLengths{kind}Fused{bits}BitRowwise": "FakeFP16NNPI"
        for kind in ("Sum", "WeightedSum")
        for bits in (4, 8)
    },
    "LayerNorm": "FakeFP16NNPI",
    "Int8FC": "FakeAcc32NNPI",
}

_LAYER_NORM, _QUANTIZE = "LayerNormFakeFP16NNPI", "Int8QuantizeNNPI"
_FUSIONS = {
    (_LAYER_NORM, "MulFakeFp16", "AddFakeFp16"): _LAYER_NORM,
    ("Int8DequantizeNNPI", "SwishFakeFp16NNPI", _QUANTIZE): "SwishFakeInt8NNPI",
    ("TanhFakeFp16NNPI", _QUANTIZE): "TanhQuantFakeFp16NNPI",
    (_LAYER_NORM, _QUANTIZE): "LayerNormInt8QuantizeFakeNNPI",
}


def fake_types() -> dict[str, str]:
    """The fake operator for each plain one, under the current flags."""
    accumulator = "Acc16" if flags.is_on("fake_fp16_conversion_use_fp16_acc") else "Acc32"
    unary = "FakeFp16NNPI" if flags.is_on("fake_fp16_conversion_use_nnpi") else "FakeFp16"
    return {
        **{name: name + suffix for name, suffix in (_SUFFIXES | {"Sigmoid": unary, "Tanh": unary}).items()},
        **dict.fromkeys(("FC", "FbFCPacked"), f"Fp16FC{accumulator}NNPI"),
        **dict.fromkeys(("MatMul", "BatchMatMul"), f"BatchMatMulFP16{accumulator}Fake"),
    }


def fakeFp16Transform(net: Any) -> NetDef:
    """A copy of the net with fake operators after its last Clip, fused."""
    result = _copy(net)
    types, blocked_types = fake_types(), flags.listed("onnxifi_blacklist_ops")
    blocked = list(map(_positions, flags.listed("onnxifi_blacklist")))
    start = max((position + 1 for position, op in enumerate(result.op) if op.type == "Clip"), default=0)
    for op in result.op[start:]:
        position = Arguments(op).integer("net_pos", -1)
        if op.type not in blocked_types and not any(position in each for each in blocked):
            op.type = types.get(op.type, op.type)
    return fakeFp16FuseOps(result)


def fakeFp16FuseOps(net: Any) -> NetDef:
    """A copy of a net of fake operators, with the chains fused that NNPI runs as one."""
    result = _copy(net)
    for types, fused_type in _FUSIONS.items():
        position = 0
        while position < len(result.op):
            if result.op[position].type == types[0] and (chain := _chain(result, position, types)):
                _fuse(result, chain, fused_type)
            position += 1
    return result


def _copy(net: Any) -> NetDef:
    result = NetDef()
    result.CopyFrom(as_net(net))
    return result


def _positions(text: str) -> range:
    first, _, last = text.partition("-")
    if not (first + last).isdecimal() or not first:
        raise Error(f"--onnxifi_blacklist takes positions and ranges such as 1,4-6, not {text!r}")
    return range(int(first), int(last or first) + 1)


def _chain(net: NetDef, start: int, types: Sequence[str]) -> list[int] | None:
    """The positions of operators of these types, of which each is the only reader of the one before."""
    if len(net.op[start].input) != 1:
        return None
    reads = Counter(name for op in net.op for name in op.input) + Counter(net.external_output)
    chain = [start]
    for wanted in types[1:]:
        blob = next(iter(net.op[chain[-1]].output), "")
        readers = [i for i in range(chain[-1] + 1, len(net.op)) if blob in net.op[i].input]
        if reads[blob] != 1 or not readers or net.op[readers[0]].type != wanted:
            return None
        chain += readers
    # The fused operator runs in the first one's place, so nothing in between may matter to it.
    members = [net.op[i] for i in chain[1:]]
    between = [net.op[i] for i in range(start, chain[-1]) if i not in chain]
    needed, made = {name for op in members for name in op.input}, set(members[-1].output)
    is_hindered = any(needed & set(op.output) or made & {*op.input, *op.output} for op in between)
    axis = Arguments(net.op[start]).integer("axis", 1)
    is_misaligned = any(Arguments(op).integer("axis", axis) not in (axis, -1) for op in members)
    return None if is_hindered or is_misaligned or needed & set(net.op[start].output[1:]) else chain


def _fuse(net: NetDef, chain: list[int], fused_type: str) -> None:
    first: OperatorDef = net.op[chain[0]]
    for op in (net.op[position] for position in chain[1:]):
        first.input.extend([name for name in op.input if name != first.output[0]])
        first.output[0] = op.output[0]
        if op.type == _QUANTIZE:
            given = Arguments(op)
            first.arg.append(make_argument("Y_scale", given.number("Y_scale", -1)))
            first.arg.append(make_argument("Y_zero_point", given.integer("Y_zero_point", -1)))
    first.type = fused_type
    for position in reversed(chain[1:]):
        del net.op[position]
