"""Our native Caffe2 operators against real Caffe2, each given the very same OperatorDef."""

import numpy as np
import pytest

from fakelowp.frontends.caffe2.arguments import make_operator
from fakelowp.frontends.caffe2.blobs import Int8Tensor
from fakelowp.frontends.caffe2.evaluating import Evaluator
from fakelowp.frontends.caffe2.operators import PLAIN
from fakelowp.frontends.caffe2.schema import NetDef, TensorProto
from tests.backends.real import real_backend

SEEDS = range(6)
# Random fills draw other numbers, and packed weights are opaque blobs that cannot be fetched.
INCOMPARABLE = {"UniformFill", "UniformIntFill", "GaussianFill", "XavierFill", "MSRAFill"}
INCOMPARABLE |= {"FbGemmPack", "FbFCPacked", "Int8FCPackWeight"}
# Open-source Caffe2 lacks these, which Glow loads. tests/caffe2/test_programs.py has their values.
INCOMPARABLE |= {"GivenTensorFp16Fill", "FillExamplesWithIndicator"}
# Caffe2 computes these in fixed point, and we in floats.
WITHIN_A_CODE = {"Int8AveragePool", "Int8AveragePoolRelu", "Int8Softmax"}


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.n, self.c, self.h, self.w = (int(size) for size in self.rng.integers(3, 8, 4))

    def floats(self, *shape):
        return self.rng.standard_normal(shape or (self.n, self.c, self.h, self.w), np.float32)

    def positive(self, *shape):
        return np.abs(self.floats(*shape)) + np.float32(0.1)

    def whole(self, below, *shape, dtype=np.int32):
        return self.rng.integers(0, below, shape).astype(dtype)

    def int8(self, below, *shape, scale=0.125, dtype=np.uint8):
        return Int8Tensor(self.whole(below, *shape, dtype=dtype), scale, int(self.rng.integers(below)))

    def weights(self, *shape):
        """Of seven bits, since on AVX2 the DNNLOWP engine saturates each pair of products at 16 bits."""
        return Int8Tensor(self.whole(128, *shape, dtype=np.uint8) + 64, 0.125, 120)


def call(op, *inputs, outputs=1, **arguments):
    blobs = {f"x{i}": blob for i, blob in enumerate(inputs)}
    return make_operator(op, blobs, [f"y{i}" for i in range(outputs)], **arguments), blobs


def elementwise(d):
    x, truths = d.floats(), [d.whole(2, d.n, d.c, dtype=bool) for _ in range(2)]
    for op in "Relu Sigmoid Tanh Swish Mish Softplus Softsign Exp Abs Sign Floor Ceil Sin Cos Erf".split():  # noqa: SIM905
        yield call(op, x)
    for op in "Negative IsNaN Copy Alias StopGradient EnsureCPUOutput Sqr FloatToHalf Selu Gelu".split():  # noqa: SIM905
        yield call(op, x)
    yield call("FloatToHalf", x * 1e5, clip=1)
    for op in ("Log", "Sqrt", "Rsqrt", "Reciprocal"):
        yield call(op, d.positive())
    for op in ("LeakyRelu", "Elu", "HardSigmoid"):
        yield from (call(op, x), call(op, x, alpha=0.3))
    for op in ("Add", "Sub", "Mul", "Div", "EQ", "LT", "LE", "GT", "GE"):
        a = d.whole(5, *x.shape) if op == "EQ" else x
        yield call(op, a, a[0, :, :1])
        yield call(op, a, a[0, :, :, 0], broadcast=1, axis=1)
        yield call(op, a, a[0, 0], broadcast=1)
        yield call(op, a, a[0, :, 0, 0], broadcast=1, axis_str="C")
    for op in ("Sum", "Mean", "Max", "Min"):
        yield call(op, x, d.floats(), d.floats())
    for op in ("And", "Or", "Xor"):
        yield call(op, *truths)
    yield call("Not", truths[0])
    yield call("Where", truths[0], d.floats(d.n, d.c), d.floats(d.n, d.c))
    yield call("Scale", x, scale=-1.5)
    yield call("Selu", x, alpha=1.25, scale=1.5)
    yield call("Gelu", x, fast_gelu=True)
    yield from (call("Logit", x, eps=0.01), call("Clip", x, min=-0.5), call("Clip", x, min=0.0, max=1.0))
    yield from (call("Cast", 9 * x, to=TensorProto.INT32), call("HalfToFloat", x.astype(np.float16)))
    yield from (call("Pow", x, exponent=3.0), call("Pow", d.positive(), x))
    yield from (call("PRelu", x, d.floats(d.c)), call("PRelu", x, d.floats(d.w), order="NHWC"))
    yield from (call("PRelu", x, d.floats(1)), call("Dropout", x, is_test=1, ratio=0.3))
    for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"):
        yield from (call(op, x), call(op, x, axes=[3, 1], keepdims=0))


def formulas(d):
    x, whole, row = d.floats(), d.whole(9, d.n, d.c) - 4, (d.c * d.h * d.w,)
    for op in ("Log1p", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Cube", "Cbrt"):
        yield call(op, np.tanh(x))
    odd = d.rng.choice(np.float32([np.nan, 0, -0.0, 1, np.inf]), (3, 40))
    yield from (call("Max", *odd), call("Min", *odd), call("ReplaceNaN", odd, value=2.5))
    for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "NE"):
        yield call(op, whole, whole[0].copy())
    yield from (call("ReluN", x, n=1.0), call("ThresholdedRelu", x), call("IsMemberOf", whole, value=[1, -2]))
    yield from (call("Mod", whole, divisor=3, sign_follow_divisor=follows) for follows in (0, 1))
    yield call("Where", d.whole(2, d.n, dtype=bool), x, -x, broadcast_on_rows=1)
    yield call("Bucketize", np.float32(whole), boundaries=[-1.0, 0.5, 2.0])
    yield call("ElementwiseLinear", x, d.floats(*row), d.floats(*row))
    yield call("ElementwiseLinear", x, d.floats(d.w), d.floats(d.w), axis=3)
    yield call("BatchBoxCox", x, np.float32(d.whole(3, *row) / 2), d.floats(*row))
    yield call("WeightedSum", x, d.floats(1), -x, d.floats(1))
    yield from (call("SumReduceLike", x, x[0, 0]), call("SumReduceLike", x, x[0, :, :, 0], axis=1))


def reductions(d):
    x, matrix, labels = d.floats(), d.floats(d.n, d.c), d.whole(d.c, d.n)
    for kind in ("Sum", "Mean", "Max"):
        for end, lengths in (("Front", d.whole(d.n, d.c)), ("Back", d.whole(d.c, d.n))):
            yield call(f"Reduce{end}{kind}", x, num_reduce_dim=2)
            yield call(f"Reduce{end}{kind}", matrix, lengths + 1)
    for op in ("SumElements", "SumSqrElements", "LpNorm"):
        yield from (call(op, x), call(op, x, average=1))
    for op in ("ArgMax", "ArgMin", "Normalize", "NormalizeL1"):
        yield from (call(op, x), call(op, x, axis=1, keepdims=0))
    for op in ("DotProduct", "SquaredL2Distance", "L1Distance", "CosineSimilarity"):
        yield from (call(op, x, d.floats()), call(op, matrix[0], matrix[1]))
    yield from (call("RowwiseMax", x[0]), call("ColwiseMax", x[0]), call("AveragedLoss", matrix[0]))
    yield call("SumElementsInt", labels)
    yield from (call("LpNorm", x, p=1), call("LabelCrossEntropy", abs(matrix), labels))
    yield from (call("TopK", np.rint(x), outputs=3, k=k, axis=axis) for k, axis in ((2, -1), (9, 1)))
    yield call("SoftmaxWithLoss", matrix, labels, d.positive(d.n), outputs=2, scale=2.0)
    yield call("SoftmaxWithLoss", matrix, np.full_like(matrix, 1 / d.c), outputs=2, label_prob=1)
    yield call("SpatialSoftmaxWithLoss", x, d.whole(d.c + 1, d.n, d.h, d.w) - 1, outputs=2)


def images(d):
    x = d.floats(2, 6, d.h, 6)
    yield call("ConvRelu", x, d.floats(4, 6, 3, 3), d.floats(4), kernel=3, pad=1)
    yield call("ResizeNearest", x, np.float32([2, 0.7]))
    for order in ("NCHW", "NHWC"):
        yield call("LpPool", x, kernel=3, stride=2, pad=1, p=3.0, order=order)
        yield call("LpPool", x, global_pooling=1, order=order)
        yield call("ResizeNearest", x, height_scale=1.5, width_scale=1.7, order=order)
        yield call("ChannelShuffle", x, group=2, order=order)
        yield call("LRN", x, outputs=2, size=3, alpha=0.5, beta=0.75, bias=2.0, order=order)
        for mode in ("constant", "reflect", "edge"):
            yield call("PadImage", x, pads=[1, 2, 0, 1], mode=mode, value=3.0, order=order)
        affine = d.floats(6), d.floats(6)
        yield call("InstanceNorm", x, *affine, outputs=3, order=order)
        yield call("GroupNorm", x, *affine, outputs=3, group=2, order=order)
        op, blobs = call(
            "SpatialBN", x, *affine, d.floats(6), d.positive(6), outputs=5, is_test=0, order=order
        )
        op.output[1:3] = op.input[3:]
        yield op, blobs
    yield call("RMSNorm", x, *affine, outputs=2, axis=3, eps=0.5)
    yield call("C10LayerNorm_DontUseThisOpYet", x, outputs=3, axis=1, epsilon=0.1, elementwise_affine=0)


def int8_layers(d):
    x, other, last = d.int8(256, 2, d.h, d.w, 4), d.int8(256, 2, d.h, d.w, 4, scale=0.0371), {"order": "NHWC"}
    same, bias = {"Y_scale": x.scale, "Y_zero_point": x.zero_point}, Int8Tensor(d.whole(999, 6), 2.0**-6, 0)
    for relu in ("", "Relu"):
        for engine in ("", "DNNLOWP"):
            for group, kernel in ((1, 3), (2, 1)):
                w, window = d.weights(6, kernel, kernel, 4 // group), {"kernel": kernel, "pad": kernel // 2}
                op, blobs = call(
                    f"Int8Conv{relu}", x, w, bias, group=group, **window, Y_scale=9.7, Y_zero_point=99, **last
                )
                op.engine = engine
                yield op, blobs
        yield from (call(f"Int8{op}{relu}", x, other, Y_scale=0.17, Y_zero_point=99) for op in ("Add", "Sum"))
        yield from (call(f"Int8{op}Pool{relu}", x, kernel=2, **same, **last) for op in ("Max", "Average"))
    op, blobs = call(
        "Int8FCRelu", d.int8(256, 3, d.c), d.weights(6, d.c), bias, Y_scale=5.0, Y_zero_point=128
    )
    op.engine = "DNNLOWP"
    yield op, blobs
    yield from (call("Int8Flatten", x, **same), call("Int8Transpose", x, axes=[0, 3, 1, 2], **same))
    yield call("Int8Concat", x, x, axis=3, **same)
    yield call("Int8Reshape", x, outputs=2, shape=[2, -1], **same)
    yield call("Int8Slice", x, starts=[0, 1, 0, 0], ends=[-1, -1, -1, -1], **same)
    yield call("Int8ChannelShuffle", x, group=2, kernel=1, **same, **last)
    yield call("Int8ResizeNearest", x, height_scale=2.0, width_scale=1.5, **same, **last)
    yield call("Int8LeakyRelu", x, alpha=0.3, **same)
    yield from (
        call(op, d.int8(256, 3, d.c, scale=0.03), Y_scale=1 / 256, Y_zero_point=0)
        for op in ("Int8Sigmoid", "Int8Softmax")
    )


def sparse_features(d):
    table, lengths = d.floats(20, 8), d.whole(5, d.n) + 1
    indices, weights = d.whole(20, lengths.sum(), dtype=np.int64), d.floats(lengths.sum())
    yield from (
        call("LengthsMean", table[indices], lengths),
        call("LengthsWeightedSum", table[indices], weights, lengths),
    )
    op, blobs = call("FloatToRowwiseQuantized8Bits", table, outputs=2)
    codes, scales = Evaluator(op, d.rng)(blobs).values()
    yield from ((op, blobs), call("Rowwise8BitQuantizedToFloat", codes, scales))
    for kind, more in (("Sum", ()), ("Mean", ()), ("WeightedSum", (weights,))):
        yield call(f"SparseLengths{kind}8BitsRowwise", codes, *more, indices, lengths, scales)
    yield from (
        call(op, lengths - 1) for op in ("LengthsToSegmentIds", "LengthsRangeFill", "LengthsToRanges")
    )
    yield call("GatherRanges", table.ravel(), d.whole(5, d.n, 3, 2), outputs=2)
    yield from (
        call("SparseToDense", indices, table[indices]),
        call("SparseToDense", indices, np.int32(indices), table),
    )
    ranges, keys = (
        np.stack([d.whole(99, d.n, 2), d.whole(2, d.n, 2) * np.int32([3, 1])], 2),
        d.rng.permutation(160),
    )
    for more in ((), (keys,)):
        yield call("GatherRangesToDense", table.ravel(), ranges, *more, outputs=2, lengths=[3, 1])
    yield call("LengthsGather", table[indices], lengths, d.whole(d.n, 4))
    yield from (call("LengthsToShape", np.int32([d.c] * d.n)), call("ResizeLike", table, table.T.copy()))
    yield call("SparseLengthsPositionalWeightedSum", table, d.floats(5), indices, lengths)
    yield call("BatchDenseToSparse", np.int64(lengths), indices, d.floats(d.n, 20))
    ids = np.repeat(np.arange(d.n, dtype=np.int32), lengths)
    for kind, more in (("Sum", ()), ("Mean", ()), ("WeightedSum", (weights,))):
        for order, segments in (("Sorted", ids), ("Unsorted", 2 * d.rng.permutation(ids))):
            yield call(f"{order}Segment{kind}", table[indices], *more, segments)
            yield call(f"Sparse{order}Segment{kind}", table, *more, indices, segments)
    yield call("UnsortedSegmentSum", table[indices], ids, num_segments=9)
    mask = {"mask": [7, 0, 19, 3], "return_presence_mask": 1, "outputs": 2}
    yield call("SparseToDenseMask", indices, weights, np.array(-1, np.float32), **mask)
    yield call("SparseToDenseMask", indices, table[indices], table[0], lengths, **mask)
    yield call(
        "BatchSparseToDense", np.int64(lengths), indices, weights, dense_last_dim=20, default_value=7.0
    )


def products(d):
    x, columns = d.floats(), d.c * d.h * d.w
    yield call("FC", x, d.floats(5, d.c, d.h, d.w), d.floats(5))
    yield call("FC", x, d.floats(2, 3, d.w), d.floats(6), axis=3, axis_w=2)
    yield call("FCTransposed", x, d.floats(columns, 5), d.floats(5))
    yield call("MatMul", x, d.floats(columns, 2))
    yield call("MatMul", d.floats(d.c, d.n), d.floats(d.h, d.c), trans_a=1, trans_b=1)
    yield call("BatchMatMul", x, d.floats(), trans_b=1)
    yield call("BatchMatMul", x, d.floats(d.h, 2), trans_a=1, broadcast=1)
    yield call("BatchMatMul", x, d.floats(d.w), broadcast=1)


def windows(d):
    x, same, valid = d.floats(), 2, 1
    yield call("Conv", x, d.floats(4, d.c, 3, 3), d.floats(4), kernel=3, pad=1, stride=2)
    yield call("Conv", x, d.floats(d.c, 1, 2, 2), kernel=2, group=d.c, dilation=2)
    yield call("Conv", x, d.floats(4, 2, 3, d.w), d.floats(4), kernel_h=2, kernel_w=3, order="NHWC")
    yield call("Conv", x, d.floats(4, d.c, 2, 2), kernel=2, pad_t=1, pad_l=0, pad_b=0, pad_r=1)
    yield call("Conv", x, d.floats(4, d.c, 2, 2), kernel=2, stride=2, legacy_pad=same)
    yield call("ConvTranspose", x, d.floats(d.c, 2, 3, 3), d.floats(2), kernel=3, stride=2, pad=1, adj=1)
    yield call("ConvTranspose", x, d.floats(d.w, 2, 2, 3), d.floats(3), kernel=2, order="NHWC")
    for rank in (1, 2, 3):
        volume, kernel = d.floats(2, d.c, *(d.h, d.w, 3)[:rank]), [2] * rank
        yield call(f"Conv{rank}D", volume, d.floats(3, d.c, *kernel), kernels=kernel)
        yield call(f"MaxPool{rank}D", volume, kernels=kernel, strides=kernel)
        yield call(f"AveragePool{rank}D", volume, kernels=kernel, pads=[1] * 2 * rank)
    for op in ("MaxPool", "AveragePool"):
        yield call(op, x, kernel=3, stride=2, pad=1, count_include_pad=1)
        yield call(op, x, kernel=2, order="NHWC", legacy_pad=valid)
        yield call(op, x, kernel=3, stride=2, legacy_pad=same)
        yield call(op, x, kernel=3, stride=2, pad=1, legacy_pad=3, count_include_pad=1)
        yield call(op, x, kernel=2, stride=2, legacy_pad=3, count_include_pad=1, order="NHWC")
        yield call(op, x, global_pooling=1)


def normalisations(d):
    x = d.floats()
    for order, channels in (("NCHW", d.c), ("NHWC", d.w)):
        affine = d.floats(channels), d.floats(channels)
        yield call("SpatialBN", x, *affine, d.floats(channels), d.positive(channels), is_test=1, order=order)
        yield call("InstanceNorm", x, *affine, epsilon=0.01, order=order)
        yield call("GroupNorm", x, *affine, group=1, is_test=1, order=order)
    yield call("LayerNorm", x, outputs=3)
    yield call(
        "LayerNorm", x, d.floats(d.h, d.w), d.floats(d.h, d.w), outputs=3, axis=2, elementwise_affine=1
    )
    yield from (call("Softmax", x), call("Softmax", x, axis=-1))


def quantised(d):
    target = {"Y_scale": 0.03, "Y_zero_point": 100}
    codes = d.int8(256, d.n, d.c)
    yield from (call("Int8Quantize", d.floats(), **target), call("Int8Dequantize", codes))
    yield call("Int8Relu", codes, Y_scale=codes.scale, Y_zero_point=codes.zero_point)
    bias = Int8Tensor(d.whole(999, 4), 2.0**-6, 0)
    yield call("Int8FC", codes, d.int8(256, 4, d.c), bias, Y_scale=5.0, Y_zero_point=128)


def embeddings(d):
    table, lengths = d.floats(20, 8), d.whole(5, d.n)
    indices, weights = d.whole(20, lengths.sum(), dtype=np.int64), d.floats(lengths.sum())
    yield call("LengthsSum", table[indices], lengths)
    tables = {"": table}
    for bits in (8, 4):
        op, blobs = call(f"FloatToFused{bits}BitRowwiseQuantized", table)
        packed = tables[f"Fused{bits}BitRowwise"] = Evaluator(op, d.rng)(blobs)["y0"]
        yield from ((op, blobs), call(f"Fused{bits}BitRowwiseQuantizedToFloat", packed))
    yield call("GatherFused8BitRowwise", tables["Fused8BitRowwise"], indices)
    for suffix, rows in tables.items():
        yield call(f"SparseLengthsSum{suffix}", rows, indices, lengths)
        yield call(f"SparseLengthsMean{suffix}", rows, indices, lengths)
        yield call(f"SparseLengthsWeightedSum{suffix}", rows, weights, indices, lengths)


def shapes(d):
    x = d.floats()
    for op in ("Flatten", "FlattenToVec", "Transpose", "NCHW2NHWC", "NHWC2NCHW", "Shape", "Size"):
        yield call(op, x)
    yield from (call("Reshape", x, outputs=2, shape=[0, -1, d.w]), call("Flatten", x, axis=3))
    yield from (call("Reshape", x, dtype([-1, d.h]), outputs=2) for dtype in (np.int64, np.int32))
    yield from (call("ExpandDims", x, dims=[0, 3]), call("Squeeze", x[:, :1].copy(), dims=[1]))
    yield from (call("Transpose", x, axes=[1, 3, 0, 2]), call("Tile", x, tiles=2, axis=2))
    yield from (call("Concat", x, x + 1, outputs=2), call("Concat", x, -x, outputs=2, axis=1, add_axis=1))
    yield call("Concat", x, -x, outputs=2, order="NHWC")
    yield from (call("Split", x, outputs=2, axis=2, split=[1, d.h - 1]), call("Split", x, outputs=d.c))
    yield call("Slice", x, starts=[0, 1, 0, 0], ends=[-1, -2, -1, -1])
    yield from (call("Gather", x, d.whole(d.n, 2, 3)), call("BatchGather", x, d.whole(d.c, 5)))
    yield call("Gather", x, d.whole(d.h, 4), axis=2)
    yield call("BatchGather", x, d.whole(d.c, d.n, 2), match_outer=1)
    yield from (
        call("Tile", x, np.int32([2]), np.int32([1])),
        call("Reshape", x[:0], outputs=2, shape=[0, -1]),
    )


def fills(d):
    whole = d.whole(100, 2, d.c)
    for kind in ("Int", "Int16", "Int64", "Bool"):
        values = whole % 2 if kind == "Bool" else whole
        yield call(f"GivenTensor{kind}Fill", shape=whole.shape, values=values.ravel().tolist())
    for kind in ("", "Double"):
        yield call(f"GivenTensor{kind}Fill", shape=[d.c], values=d.floats(d.c).tolist())
    yield call("GivenTensorDoubleFill", shape=[2], values=[0.5, 2.0], dtype=TensorProto.INT32)
    data, target = whole.astype(np.uint8).tobytes(), {"Y_scale": 0.5, "Y_zero_point": 3}
    yield call("GivenTensorByteStringToUInt8Fill", shape=whole.shape, values=[data])
    yield call("Int8GivenTensorFill", shape=whole.shape, values=data, **target)
    yield call("Int8GivenIntTensorFill", shape=whole.shape, values=whole.ravel().tolist(), **target)
    yield from (call("ConstantFill", d.floats(), value=2.5), call("RangeFill", shape=[2, d.c]))
    yield call("Float16ConstantFill", shape=[d.n], value=0.1)
    yield call("ConstantFill", shape=[d.n], value=7, dtype=TensorProto.INT64)


FAMILIES = [elementwise, products, windows, normalisations, quantised, embeddings, shapes, fills]
FAMILIES += [formulas, reductions, images, int8_layers, sparse_features]


@pytest.mark.parametrize("family", FAMILIES)
def test_native_operators_match_real_caffe2(family):
    caffe2 = real_backend("caffe2")
    for seed in SEEDS:
        draw = Draw(seed)
        for op, blobs in family(draw):
            ours = Evaluator(op, draw.rng)(blobs)
            for name, real in caffe2.run_net(NetDef(op=[op]), blobs, list(op.output)).items():
                own, where = ours[name], f"{name} with seed {seed} of\n{op}"
                if isinstance(real, Int8Tensor):
                    assert np.float32(own[1:]).tolist() == list(real[1:]), where
                    own, real = own.data, real.data
                # This checks meaning, not arithmetic: the orders of summation differ.
                tolerance = 1e-4 if real.dtype == np.float32 else 0
                np.testing.assert_allclose(
                    own, real, tolerance, tolerance + (op.type in WITHIN_A_CODE), err_msg=where, strict=True
                )


def test_every_native_operator_is_compared():
    assert {op.type for family in FAMILIES for op, _ in family(Draw(0))} == PLAIN.keys() - INCOMPARABLE
