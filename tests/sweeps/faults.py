"""Realistic faults, each planted in a backend that is otherwise the reference.

scripts/benchmark-faults reports how many examples each takes to catch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fakelowp.backends.builtin import Reference
from fakelowp.checking import examine
from fakelowp.graph.program import PlannedProgram
from fakelowp.profiles import load_profile
from fakelowp.profiles.formats import format_of
from fakelowp.reference import ReferenceEngine
from fakelowp.strategies import case_at
from fakelowp.strategies.catalogue import build
from tests.sweeps import tampering


@dataclass(frozen=True)
class Fault:
    name: str
    operator: str  # what to sweep
    profile: str  # what the backend should compute
    knobs: str = ""  # the change of profile that expresses the fault, as `explain` writes it
    kernels: dict[str, Callable] | None = None  # by operator, as in tampering.py
    rewire: Callable | None = None  # a faulty pass over the graph

    @property
    def against(self):
        return Reference(load_profile(self.profile))

    @property
    def backend(self):
        return Planted(self)

    def first_catch(self, seed, examples, uniform=False, criterion="exact"):
        """The number of examples up to the first that fails, with its finding; None if none does."""
        backend, against = self.backend, self.against
        for index in range(examples):
            case = (uniform_case_at if uniform else case_at)(self.operator, seed, index)
            finding = examine(case.graph, case.feeds, backend, against, criterion)
            if finding.failed:
                return index + 1, finding
        return None


class Planted(ReferenceEngine):
    """A black box: it shows no profile."""

    name = "planted"

    def __init__(self, fault):
        super().__init__()
        self._fault = fault
        if fault.knobs.startswith("rewrite="):
            profile = load_profile(fault.profile)
            self._profile = replace(profile, rewrites=(*profile.rewrites, fault.knobs.partition("=")[2]))
        else:
            knobs = dict(knob.split("=") for knob in fault.knobs.split(",") if knob)
            self._profile = load_profile(fault.profile).with_knobs(**knobs)

    def supports(self, node, graph):
        return True

    def compile(self, graph):
        rewired = self._fault.rewire(graph) if self._fault.rewire else graph
        return PlannedProgram(rewired, self._profile, self)

    def compute(self, step, inputs, observer):
        kernel = (self._fault.kernels or {}).get(step.node.op)
        results = kernel(tampering.Call(step, inputs)) if kernel else None
        if results is None:
            return super().compute(step, inputs, observer)
        return [np.asarray(results)] if not isinstance(results, list) else results


def uniform_case_at(operator, seed, index):
    """The traditional inputs, uniform from -1 to 1, with the benefit of our graphs, sizes and attributes."""
    blueprint = case_at(operator, seed, index, regime="ordinary").blueprint
    rng = np.random.default_rng([seed, index])
    arrays = {
        name: np.asarray(rng.uniform(-1, 1, array.shape), array.dtype) if format_of(array.dtype) else array
        for name, array in blueprint.arrays.items()
    }
    return build(replace(blueprint, arrays=arrays))


def _in_kernel(name, operator, profile, kernel, node=None):
    return Fault(name, operator, profile, kernels={node or operator: kernel})


_BLOCKED = "fp16,block=128"

FAULTS = [
    Fault("subnormals flushed", "Mul", "nnpi", "subnormals=flush"),
    Fault("subnormals flushed in a normalisation", "SpatialBN", "nnpi", "subnormals=flush"),
    Fault("subnormal inputs flushed", "MatMul", "nnpi", "input_subnormals=flush"),
    Fault("subnormal products flushed", "MatMul", "fp16", "product_subnormals=flush"),
    Fault("subnormal partial sums flushed", "ReduceSum", "fp16", "accumulator_subnormals=flush"),
    Fault("ties rounded away from zero", "Add", "nnpi", "rounding=nearest_away"),
    Fault("input ties rounded away from zero", "Mul", "nnpi", "input_rounding=nearest_away"),
    Fault("results truncated", "Div", "nnpi", "rounding=toward_zero"),
    Fault("inputs truncated", "Gemm", "nnpi", "input_rounding=toward_zero"),
    Fault("saturation where there should be infinity", "FC", "nnpi", "overflow=saturate"),
    Fault("infinity where there should be saturation", "Add", "nnpi", "overflow=inf"),
    Fault("partial sums saturated", "MatMul", "fp16", "accumulator_overflow=saturate"),
    Fault("no FMA", "MatMul", "nnpi", "fma=false"),
    Fault("FMA where there should be none", "MatMul", "fp16", "fma=true"),
    Fault("an fp16 accumulator", "GlobalAveragePool", "fp16-acc32", "accumulator=fp16"),
    Fault("blocks of 64, not 128", "MatMul", _BLOCKED, "block=64"),
    Fault("blocks of 256, not 128", "FC", _BLOCKED, "block=256"),
    Fault("an fp32 sum in blocks of 128", "MatMul", "nnpi", "block=128"),
    Fault("an fp32 sum in 8 lanes", "ReduceSum", "fp16-acc32", "lanes=8"),
    Fault("a tensor core's block of 16, not 8", "MatMul", "a100", "block=16"),
    Fault("a tensor core one bit short", "MatMul", "h100", "alignment_bits=24"),
    Fault("the bias added after rounding", "FC", "nnpi", "bias=after_rounding"),
    Fault("the bias added last, not first", "FC", "nnpi", "bias=last"),
    Fault("a convolution summed channels last", "Conv", "fp16", "conv_order=channels_last"),
    Fault("padding skipped, not multiplied", "Conv", "fp16-acc32", "padding=skip"),
    Fault("batch norm lowered, not fused", "SpatialBN", "nnpi", "batch_norm=lowered"),
    Fault("epsilon added in fp32", "SpatialBN", "nnpi,batch_norm=lowered", "batch_norm=wide_variance"),
    Fault("embeddings summed in fp32", "SparseLengthsSum", "nnpi", "sparse_lengths=acc32"),
    Fault("batch norm folded into a convolution", "ConvBatchNorm", "nnpi", "rewrite=fold_batch_norm"),
    _in_kernel(
        "double rounding in batch norm's FMA",
        "SpatialBN",
        "nnpi",
        tampering.batch_norm_by_fp32,
        "BatchNormalization",
    ),
    _in_kernel("double rounding in a dot product's FMA", "MatMul", "fp16,fma=true", tampering.fma_by_fp32),
    _in_kernel("double rounding of inputs", "Add", "nnpi", tampering.inputs_rounded_twice),
    _in_kernel("the vector tail skipped", "Add", "nnpi", tampering.tail_skipped),
    _in_kernel("the tail of a dot product skipped", "MatMul", "nnpi", tampering.terms_tail_skipped),
    _in_kernel("no saturation in the vector tail", "Mul", "nnpi", tampering.tail_unsaturated),
    _in_kernel("terms past 2,048 dropped", "ReduceSum", "fp16-acc32", tampering.long_sum_cut),
    _in_kernel("an empty sum left unwritten", "MatMul", "nnpi", tampering.empty_sum_unwritten),
    _in_kernel(
        "epsilon outside the root", "SpatialBN", "nnpi", tampering.epsilon_outside, "BatchNormalization"
    ),
    _in_kernel("epsilon left at its default", "LayerNormalization", "nnpi", tampering.ignoring("epsilon")),
    _in_kernel("the sign of zero lost in Relu", "Relu", "nnpi", tampering.zero_unsigned),
    _in_kernel("the sign of zero lost in a product", "Mul", "nnpi", tampering.zero_unsigned),
    _in_kernel("NaN lost in a maximum", "Max", "fp16", tampering.nan_lost),
    _in_kernel("one wrong table entry", "Sigmoid", "nnpi", tampering.wrong_entry(0x4A37)),
    _in_kernel("one wrong table entry, near zero", "Tanh", "nnpi", tampering.wrong_entry(0x8123)),
    _in_kernel("halves rounded away from zero", "Round", "fp16", tampering.halves_away),
    _in_kernel("division by a reciprocal, when broadcast", "Div", "nnpi", tampering.by_reciprocal),
    _in_kernel("softmax without its maximum", "Softmax", "fp16-acc32", tampering.softmax_unshifted),
    _in_kernel("padding never counted", "AveragePool", "nnpi", tampering.ignoring("count_include_pad")),
    _in_kernel("beta ignored", "Gemm", "nnpi", tampering.ignoring("beta")),
    _in_kernel(
        "an empty segment repeats the last",
        "SparseLengthsSum",
        "nnpi",
        tampering.stale_segment,
        "SparseLengthsReduce",
    ),
    Fault(
        "Mul and Add fused",
        "Graph",
        "fp16",
        kernels={"Sum": tampering.fused_multiply_add},
        rewire=tampering.fuse_mul_add,
    ),
    Fault("Relu in place on a shared tensor", "Graph", "nnpi", rewire=tampering.relu_in_place),
    Fault("Reshape ignores a Transpose", "Graph", "nnpi", rewire=tampering.reshape_ignores_transpose),
]
