"""Caffe2's fake fp16 operators. Each is a plain operator with pinned arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.frontends.caffe2 import flags
from fakelowp.frontends.caffe2.draft import Site


@dataclass(frozen=True)
class Fake:
    twin: str  # the operator whose blobs and arguments it has
    pin: str = "nnpi"  # at the default flags, but for flushing the embeddings


_Z = "flush_unsigned_and_nan"
_HALF_SUMS = "nnpi,accumulator=fp16,fma=false"
_BLOCKS = "block=128,bias=after_rounding"
_EMBEDDING_ONLY = "nnpi,sparse_lengths=embedding_only"

_FLOAT_SUMS = {
    "FakeFP16": "nnpi,sparse_lengths=acc32",
    "FakeFP16AccFP16": "nnpi",
    "FakeFP16EmbeddingOnly": _EMBEDDING_ONLY,
}
_8_BIT_MEANS = {"FakeFP16": "nnpi,sparse_lengths=acc32", "FakeFP16AccFP16": "nnpi,sparse_lengths=acc16"}
_4_BIT_SUMS = {"FakeFP16NNPI": "nnpi", "FakeFP16EmbeddingOnly": _EMBEDDING_ONLY}
_8_BIT_SUMS = {
    **_8_BIT_MEANS,
    **_4_BIT_SUMS,
    "FakeFP16AccInvScaleFP16": "nnpi,sparse_lengths=acc16_inverse_scale",
    "FakeFP32NNPI": "nnpi,sparse_lengths=nnpi_fp32",
}
_SPARSE_LENGTHS = {
    "SparseLengthsSum": _FLOAT_SUMS,
    "SparseLengthsWeightedSum": _FLOAT_SUMS,
    "SparseLengthsMean": _FLOAT_SUMS,
    "SparseLengthsSumFused8BitRowwise": _8_BIT_SUMS,
    "SparseLengthsWeightedSumFused8BitRowwise": _8_BIT_SUMS,
    "SparseLengthsMeanFused8BitRowwise": _8_BIT_MEANS,
    "SparseLengthsSumFused4BitRowwise": _4_BIT_SUMS,
    "SparseLengthsWeightedSumFused4BitRowwise": _4_BIT_SUMS,
}

# Caffe2's net rewriting names these two, but their code was never published.
UNPUBLISHED = {"Int8FCFakeAcc32NNPI": Fake("Int8FC"), "LengthsSumFakeFp16": Fake("LengthsSum")}

FAKES = {
    **{f"{twin}FakeFp16": Fake(twin) for twin in ("Add", "Sub", "Mul", "Div", "Sum", "Relu", "Sqr")},
    **{f"{twin}FakeFp16": Fake(twin, "fp16-acc32") for twin in ("Sigmoid", "Tanh")},
    **{f"{twin}FakeFp16NNPI": Fake(twin) for twin in ("Sigmoid", "Tanh", "Swish", "Logit", "SpatialBN")},
    "SpatialBNFakeLoweredFp16NNPI": Fake("SpatialBN", "nnpi,batch_norm=lowered"),
    "LayerNormFakeFP16NNPI": Fake("LayerNorm"),
    "Fp16FCAcc32NNPI": Fake("FC"),
    "Fp16FCAcc32": Fake("FC", f"nnpi,{_BLOCKS}"),
    "Fp16FCAcc16NNPI": Fake("FC", f"{_HALF_SUMS},subnormals={_Z}"),
    "Fp16FCAcc16": Fake(
        "FC", f"{_HALF_SUMS},{_BLOCKS},input_subnormals={_Z},product_subnormals={_Z},block_subnormals={_Z}"
    ),
    "BatchMatMulFP16Fake": Fake("BatchMatMul"),
    "BatchMatMulFP16Acc32Fake": Fake("BatchMatMul"),
    "BatchMatMulFP16Acc16Fake": Fake(
        "BatchMatMul", f"{_HALF_SUMS},subnormals={_Z},product_overflow=inf,accumulator_overflow=inf"
    ),
    "Int8QuantizeNNPI": Fake("Int8Quantize"),
    "Int8DequantizeNNPI": Fake("Int8Dequantize"),
    "SwishFakeInt8NNPI": Fake("Int8Swish"),
    "TanhQuantFakeFp16NNPI": Fake("TanhInt8Quantize"),
    "LayerNormInt8QuantizeFakeNNPI": Fake("LayerNormInt8Quantize"),
    **{
        twin + suffix: Fake(twin, pin)
        for twin, pins in _SPARSE_LENGTHS.items()
        for suffix, pin in pins.items()
    },
    **UNPUBLISHED,
}


def pin_of(op_type: str, shapes: Sequence[tuple[int, ...] | None] = ()) -> str:
    """A fake operator's arithmetic under the current flags, for inputs of these shapes."""
    pin = FAKES[op_type].pin
    if op_type == "BatchMatMulFP16Acc16Fake" and [len(shape or ()) for shape in shapes] == [1, 1]:
        pin = "nnpi,subnormals=flush_unsigned"  # Caffe2 sums the product of two vectors in fp32
    if pin == _EMBEDDING_ONLY and flags.is_on(flags.CLAMP_DENORMS):
        pin += ",input_subnormals=flush_unsigned"
    return pin if flags.is_on(flags.CLAMP) else f"{pin},overflow=inf"


def check_fake(site: Site) -> None:
    """Pinned arithmetic leaves float64 alone, which only DivFakeFp16 means to do."""
    if "SpatialBN" in site.op.type and not site.arguments.integer("is_test", 0):
        raise Unsupported("only inference is implemented, so is_test must be 1")
    wide = [name for name in site.inputs if site.dtype(name) == np.float64]
    if wide and not (site.op.type == "DivFakeFp16" and len(wide) == len(site.inputs)):
        raise Error(f"{wide[0]!r} is float64, but fake operators take float32")


# Caffe2's names for what the cases of another name cover.
SAME_CASES = {
    "FbFCPacked": "FC",
    "FCTransposed": "FC",
    "Negative": "Neg",
    "GroupNorm": "GroupNormalization",
    "InstanceNorm": "InstanceNormalization",
    "ExpandDims": "Unsqueeze",
}
