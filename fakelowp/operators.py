"""The names of the operators that compute on floats, and of the graph rewrites.

The reference and the emulator each implement every operator here. Those that only move or select
data are in graph/movement.
"""

from fakelowp.errors import unknown

OWN_DOMAIN = "ai.fakelowp"

# A tensor core, where the profile has one, runs these.
PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention")

# Caffe2 operators that ONNX cannot express. docs/arithmetic.md gives their signatures.
OWN = (
    "Logit",
    "LayerNorm",
    "SparseLengthsReduce",
    "Int8Quantize",
    "Int8Dequantize",
    "Int8Relu",
    "Int8FC",
    "Int8Swish",
    "TanhInt8Quantize",
    "LayerNormInt8Quantize",
)

# These prepare weights in a Caffe2 init net. They have one definition, and only the reference runs them.
PREPARING = ("RowwiseQuantize", "RowwiseDequantize", "Int8FCPackWeight")

COMPUTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "Max", "Min", "Clip"),
    *("Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt"),
    *("Exp", "Log", "Tanh", "Erf", "Sin", "Cos"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("Swish", "Gelu", "Softplus", "Softsign", "Mish", "Softmax", "LogSoftmax"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSumSquare"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "CumSum"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Resize"),
    *("BatchNormalization", "LayerNormalization", "RMSNormalization"),
    *("InstanceNormalization", "GroupNormalization"),
    *PRODUCTS,
    *OWN,
)

# In the order in which graph/rewrites tries them.
REWRITES = (
    "glow_defaults",
    "fold_constants",
    "fold_batch_norm",
    "fold_scale_and_shift",
    "matmul_add_to_gemm",
    "cancel_quantize_pairs",
    "fuse_layer_norm_affine",
    "fuse_int8",
)

_CAFFE2_NAMES = {"FC": "Gemm", "BatchMatMul": "MatMul", "SpatialBN": "BatchNormalization"}
_BY_LOWER_CASE = {name.lower(): _CAFFE2_NAMES.get(name, name) for name in (*COMPUTING, *_CAFFE2_NAMES)}


def operator_named(text: str, where: str = "") -> str:
    """The operator that a profile means by `text`, in any letter case."""
    if text.lower() not in _BY_LOWER_CASE:
        raise unknown("operator", text, [*COMPUTING, *_CAFFE2_NAMES], where)
    return _BY_LOWER_CASE[text.lower()]
